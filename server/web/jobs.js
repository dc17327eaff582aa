// The caller's jobs, newest first, and which of their pictures is on show.

import * as api from "./api.js";

const POLL_MS = { active: 1000, quiet: 10_000 };

const listeners = [];
let jobs = [];
let chosen = null;
let latestListing = 0;
let timer;

export const isActive = (job) => job.state === "queued" || job.state === "running";
export const pictureCount = (job) => job.settings.count ?? 1;
export const allJobs = () => jobs;
export const onJobsChange = (listener) => listeners.push(listener);

const isShown = (job) => job.state !== "cancelled" && !("frames" in job.settings);

function tell() {
  for (const listener of listeners) listener();
}

/** What the user chose; else the job that will end first; else the newest. */
export function selection() {
  const kept = jobs.find(({ id }) => id === chosen?.id);
  if (kept) return { job: kept, index: chosen.index };
  const running = jobs.findLast(({ state }) => state === "running");
  return { job: running ?? jobs.findLast(isActive) ?? jobs[0], index: 0 };
}

export function select(job, index) {
  chosen = { id: job.id, index };
  tell();
}

export async function refreshJobs() {
  const listing = ++latestListing;
  clearTimeout(timer);
  const found = await api.jobs().catch(() => jobs);
  if (listing !== latestListing) return;
  jobs = found.filter(isShown);
  if (!document.hidden) timer = setTimeout(refreshJobs, POLL_MS[jobs.some(isActive) ? "active" : "quiet"]);
  tell();
}

export async function submitJob(request) {
  const job = await api.submit(request);
  jobs = [job, ...jobs.filter(({ id }) => id !== job.id)];
  chosen = null;
  tell();
  refreshJobs();
}

export async function removeJob(job) {
  try {
    await api.remove(job);
  } finally {
    await refreshJobs();
  }
}

document.addEventListener("visibilitychange", refreshJobs);
