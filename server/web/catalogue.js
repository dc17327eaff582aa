// Fills the form with what the server offers. A blank field shows, and gets, the model's default.

import { find } from "./dom.js";
import { offer } from "./fields.js";

const LATENT_UPSCALERS = ["latent", "latent_bicubic", "latent_nearest"];
const WITH_DEFAULTS = ["steps", "cfg_scale", "guidance", "clip_skip", "flow_shift"];
const SIDES = ["width", "height", "hires.width", "hires.height"];

const controls = find("#request").elements;
let catalogue = { models: [] };

export const usableModel = (name) => catalogue.models.find((each) => each.name === name && !each.error);
export const currentModel = () => usableModel(controls.model.value);

export function offerCatalogue(listing, adapters) {
  catalogue = listing;
  const labelled = (names) => Object.fromEntries(names.map((name) => [name, name]));
  controls.model.replaceChildren(
    ...listing.models.map(({ name, error }) =>
      Object.assign(new Option(error ? `${name}: ${error}` : name, name), { disabled: Boolean(error) }),
    ),
  );
  offer(controls.sampler, { "": "Default", ...listing.samplers });
  offer(controls.scheduler, { "": "Default", ...listing.schedulers });
  offer(controls.decoder, { "": "VAE", ...labelled(adapters.decoders) });
  offer(controls.upscaler, adapters.upscalers);
  offer(controls["hires.upscaler"], [...LATENT_UPSCALERS, ...adapters.upscalers]);
}

// It is text and not a placeholder, since an empty one must be possible too.
function suggestNegativePrompt(usual) {
  const control = controls.negative_prompt;
  if (control.value === control.defaultValue) control.value = usual;
  control.defaultValue = usual;
}

export function showModel() {
  const model = currentModel();
  if (!model) return;
  const { defaults, pinned } = model;
  find("#model-description").textContent = model.description;
  find("#guidance").hidden = !("guidance" in defaults);
  find("#skip-layers").hidden = model.family !== "sd3";
  for (const name of WITH_DEFAULTS) controls[name].placeholder = defaults[name] ?? "Auto";
  suggestNegativePrompt(defaults.negative_prompt ?? "");
  for (const name of SIDES) controls[name].min = controls[name].step = model.size_multiple;
  for (const [name, labels] of [["sampler", catalogue.samplers], ["scheduler", catalogue.schedulers]]) {
    controls[name].options[0].text = `${labels[defaults[name]] ?? "Auto"} (default)`;
  }
  for (const control of [...controls].filter((each) => each.name)) {
    if (control.disabled) control.value = control.defaultValue ?? "";
    control.disabled = control.name in pinned;
    control.title = control.disabled ? "The server fixes this for the model" : "";
    if (control.disabled) control.value = pinned[control.name];
  }
}

/** The picture's shape, with no more pixels than the model usually draws. */
export function sizeFor({ width, height }) {
  const { defaults, size_multiple: multiple } = currentModel();
  if (!multiple) return {}; // it is not downloaded yet
  const factor = Math.min(1, Math.sqrt((defaults.width * defaults.height) / (width * height)));
  const side = (length) => Math.max(1, Math.round((length * factor) / multiple)) * multiple;
  return { width: side(width), height: side(height) };
}
