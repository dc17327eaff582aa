// Browsers allow a host six connections over all tabs, so only a visible tab streams, and one job.

import * as api from "./api.js";
import { refreshJobs } from "./jobs.js";

const RETRY_MS = 1000;

let watched = null;

function stop() {
  watched?.stream.close();
  watched = null;
}

/** `hear` gets each step, with `data` where there is a preview. No `job` ends the watching. */
export function watch(job, hear) {
  if (document.hidden || job?.id !== watched?.id) stop();
  if (document.hidden || !job || watched) return;
  const stream = api.events(job);
  watched = { id: job.id, stream };
  for (const name of ["progress", "preview"]) {
    stream.addEventListener(name, ({ data }) => hear(JSON.parse(data)));
  }
  for (const name of ["result", "cancelled", "error"]) {
    stream.addEventListener(name, ({ data }) => {
      stop();
      const connectionLost = data === undefined;
      setTimeout(refreshJobs, connectionLost ? RETRY_MS : 0);
    });
  }
}
