import * as api from "./api.js";
import { factsOf, fileNameOf, seedOf, stateOf, titleOf } from "./captions.js";
import { find, findAll, setText } from "./dom.js";
import { setMode, source, writeRequest } from "./form.js";
import { isActive, onJobsChange, pictureCount, removeJob, selection } from "./jobs.js";
import { notify, notifyingFailure, tellScreenReader } from "./notices.js";
import { watch } from "./watching.js";

const [preview, result, bar] = [find("#preview"), find("#result"), find("#job-progress progress")];
let live = null;

// Of a job's pictures, one is previewed until its last step, and then the next that reports.
function hear({ image, step, steps, data }) {
  live.fractions[image] = step / steps;
  if (live.previewed === undefined || live.fractions[live.previewed] === 1) live.previewed = image;
  if (image === live.previewed) {
    live.step = { state: "running", step, steps };
    if (data) preview.src = `data:image/jpeg;base64,${data}`;
    live.hasPreview ||= Boolean(data);
  }
  render();
}

function follow(job) {
  const active = job && isActive(job) ? job : null;
  if (live && live.id === job?.id && !active) tellScreenReader(stateOf(job));
  if (live?.id !== active?.id) live = active && { id: active.id, fractions: [] };
  watch(active, hear);
}

function showPicture(job, index) {
  const url = api.pictureUrl(job, index);
  if (result.getAttribute("src") !== url) result.src = url;
  result.alt = titleOf(job);
  Object.assign(find("#download"), { href: url, download: fileNameOf(job, index) });
}

function showProgress(job) {
  const heard = live.fractions.reduce((sum, each) => sum + each, 0) / pictureCount(job);
  bar.value = Math.max(job.progress, heard);
}

function render() {
  const { job, index } = selection();
  const done = job?.state === "done";
  follow(job);
  if (done) showPicture(job, index);
  if (live) showProgress(job);
  result.hidden = !done;
  preview.hidden = !live?.hasPreview;
  const state = job ? stateOf(live?.step ?? job) : "";
  const message = job ? (job.error?.detail ?? state) : "Your picture will appear here.";
  setText(find("#viewer-message"), done || live?.hasPreview ? "" : message);
  setText(find("#job-state"), state);
  setText(find("#result-prompt"), job ? titleOf(job) : "");
  setText(find("#result-facts"), job ? factsOf(job, index) : "");
  find("#job-progress").hidden = !live;
  find("#job-actions").hidden = !job || Boolean(live);
  for (const action of findAll("[data-needs-picture]")) action.hidden = !done;
  if (job) setText(find("#delete"), pictureCount(job) > 1 ? `Delete all ${pictureCount(job)}` : "Delete");
}

async function useAsSource(mode, { job, index }) {
  const file = new File([await api.picture(job, index)], fileNameOf(job, index));
  setMode(mode);
  await source.load(file);
  find("#source [data-choose]").focus();
}

const actions = {
  edit: (selected) => useAsSource("img2img", selected),
  enlarge: (selected) => useAsSource("upscale", selected),
  delete: ({ job }) => removeJob(job),
  async cancel({ job }) {
    await removeJob(job);
    notify("Cancelled.");
  },
  reuse({ job, index }) {
    writeRequest({ ...job.settings, seed: seedOf(job, index) });
    notify("Restored its settings.");
  },
};

for (const [id, act] of Object.entries(actions)) {
  find(`#${id}`).onclick = notifyingFailure(() => act(selection()));
}
onJobsChange(render);
