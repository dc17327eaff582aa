import { asFormText } from "./api.js";

const quoted = (word) => (/^[\w@=./:-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);

// Inside -F, curl gives commas, semicolons and quotes a meaning of its own.
const formFileName = (name) => (/^\w[\w.-]*$/.test(name) ? name : `"./${name.replace(/["\\]/g, "\\$&")}"`);

function bodyOptions(fields, files) {
  if (!Object.keys(files).length) {
    return [["-H", "Content-Type: application/json"], ["-d", JSON.stringify(fields)]];
  }
  return [
    ...Object.entries(files).map(([name, file]) => ["-F", `${name}=@${formFileName(file.name)}`]),
    ...Object.entries(fields).map(([name, value]) => ["--form-string", `${name}=${asFormText(value)}`]),
  ];
}

export function curlCommand({ kind, fields, files }) {
  const several = fields.count > 1;
  const lines = [
    ["curl", "--fail-with-body", new URL(kind, document.baseURI).href],
    ["-H", `Accept: ${several ? "application/json" : "image/png"}`],
    ...bodyOptions(fields, files),
    ["-o", several ? "out.json" : "out.png"],
  ];
  return lines.map((words) => words.map(quoted).join(" ")).join(" \\\n  ");
}
