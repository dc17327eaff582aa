export const seedOf = ({ settings }, index) =>
  "seed" in settings ? String(BigInt(settings.seed) + BigInt(index)) : null;

export const titleOf = ({ settings }) =>
  "prompt" in settings ? settings.prompt || "No prompt" : `Upscaled with ${settings.upscaler}`;

export function fileNameOf(job, index) {
  return `latentd-${seedOf(job, index) ?? "upscaled"}-${job.id.slice(0, 6)}.${job.settings.format}`;
}

export function stateOf(job) {
  switch (job.state) {
    case "queued":
      return job.position ? `No. ${job.position} in the queue` : "Queued";
    case "running":
      return job.steps ? `Step ${job.step} of ${job.steps}` : "Starting";
    case "done":
      return `Done in ${(job.finished - (job.started ?? job.created)).toFixed(1)} s`;
    default:
      return "Failed";
  }
}

export function factsOf(job, index) {
  const { settings } = job;
  if (!("prompt" in settings)) return `${settings.scale ** settings.repeats}× the size`;
  const { width, height } = settings.hires ?? settings;
  const adapters = [...(settings.loras ?? []), ...(settings.controlnets ?? [])];
  return [
    settings.model,
    `${width}×${height}`,
    `${settings.steps} steps`,
    settings.sampler,
    `seed ${seedOf(job, index)}`,
    ...adapters.map(({ name }) => name),
  ].join(" · ");
}
