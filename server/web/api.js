export class Problem extends Error {
  constructor(detail, errors = []) {
    super(detail);
    this.errors = errors;
  }
}

export const fieldProblem = (field, message) => new Problem(message, [{ field, message }]);

async function call(path, options) {
  const response = await fetch(path, options).catch(() => {
    throw new Problem("The server cannot be reached.");
  });
  if (response.ok) return response;
  const problem = await response.json().catch(() => ({}));
  throw new Problem(problem.detail ?? `The server answered ${response.status}.`, problem.errors);
}

// A seed has 63 bits, and a JavaScript number only 53.
const withSeedsAsText = (json) => json.replace(/"seed": ?(\d+)/g, '"seed": "$1"');

async function json(path, options) {
  const response = await call(path, options);
  return JSON.parse(withSeedsAsText(await response.text()));
}

export const asFormText = (value) =>
  typeof value === "object" ? JSON.stringify(value) : String(value);

function bodyOf(fields, files) {
  if (!Object.keys(files).length) return JSON.stringify(fields);
  const form = new FormData();
  for (const [name, value] of Object.entries(fields)) {
    const text = asFormText(value);
    // Browsers turn the line breaks of a text part into CRLF.
    form.append(name, text.includes("\n") ? new Blob([text]) : text);
  }
  for (const [name, file] of Object.entries(files)) form.append(name, file);
  return form;
}

const post = (path, fields, files) => json(path, { method: "POST", body: bodyOf(fields, files) });

export const models = () => json("models");
export const adapters = () => json("adapters");
export const devices = () => json("devices");
export const jobs = async () => (await json("jobs")).jobs;
export const parameters = (image) => post("parameters", {}, { image });
export const submit = ({ kind, fields, files }) => post("jobs", { kind, ...fields }, files);
export const remove = (job) =>
  json(`jobs/${job.id}?forget=${Boolean(job.finished)}`, { method: "DELETE" });
export const events = (job) => new EventSource(`jobs/${job.id}/events`);
export const pictureUrl = (job, index) => `jobs/${job.id}/images/${index}`;
export const picture = async (job, index) => (await call(pictureUrl(job, index))).blob();
