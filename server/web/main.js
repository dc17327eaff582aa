import "./brush.js";
import "./gallery.js";
import "./viewer.js";
import * as api from "./api.js";
import { copyAsCurl } from "./copying.js";
import { find } from "./dom.js";
import { onChoice, onDrop } from "./dropping.js";
import { form, prepareForm, readRequest } from "./form.js";
import { refreshJobs, submitJob } from "./jobs.js";
import { notifyingFailure } from "./notices.js";
import { watchPool } from "./pool.js";
import { clearProblems, showProblem } from "./problems.js";
import { restoreFrom } from "./restoring.js";

const RETRY_MS = 3000;

async function withRequest(use) {
  clearProblems();
  try {
    await use(readRequest());
  } catch (problem) {
    showProblem(problem);
  }
}

async function generate(request) {
  await submitJob(request);
  find("#viewer").scrollIntoView({ block: "nearest" });
}

async function loadCatalogue() {
  try {
    prepareForm(...(await Promise.all([api.models(), api.adapters()])));
    clearProblems();
  } catch (problem) {
    showProblem(problem);
    setTimeout(loadCatalogue, RETRY_MS);
  }
}

form.onsubmit = (event) => {
  event.preventDefault();
  withRequest(generate);
};
find("main").onkeydown = (event) => {
  if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
  event.preventDefault();
  if (!event.repeat) find("#submit").click();
};
find("#copy-curl").onclick = () => withRequest(copyAsCurl);
onDrop(document.body, notifyingFailure(restoreFrom));
onChoice(find("#open-settings"), find("#settings-file"), notifyingFailure(restoreFrom));

loadCatalogue();
refreshJobs();
watchPool();
