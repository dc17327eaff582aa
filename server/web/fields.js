// A control's name is its field's path in the request, such as `hires.scale` or `loras.0.name`.

import { fieldProblem } from "./api.js";
import { findAll } from "./dom.js";

const isBlank = (control) => (control.type === "checkbox" ? !control.checked : control.value === "");
const isInUse = (control) => !control.disabled && !control.closest("[hidden]");
const numberIfExact = (text) => (String(Number(text)) === text && Number.isSafeInteger(+text) ? +text : text);

export const filledControls = (root) =>
  findAll("[name]", root).filter((control) => isInUse(control) && !isBlank(control));

function valueOf(control) {
  switch (control.dataset.type ?? control.type) {
    case "group":
      return {};
    case "checkbox":
      return true;
    case "number":
      return control.valueAsNumber;
    case "seed":
      return numberIfExact(control.value.trim());
    case "list":
      return control.value.split(/[\s,]+/).filter(Boolean).map(numberIfExact);
    default:
      return control.value;
  }
}

function put(target, [key, ...rest], value) {
  if (!rest.length) target[key] = value;
  else put((target[key] ??= /^\d+$/.test(rest[0]) ? [] : {}), rest, value);
}

export function readFields(form) {
  const garbled = findAll("input", form).find((each) => isInUse(each) && each.validity.badInput);
  if (garbled) throw fieldProblem(garbled.name, "must be a number");
  const fields = {};
  for (const control of filledControls(form)) put(fields, control.name.split("."), valueOf(control));
  return fields;
}

// A choice that the server lacks is kept, so that it is refused by name and not silently replaced.
function choose(select, value) {
  const match = [...select.options].find((each) => each.value.toLowerCase() === value.toLowerCase());
  (match ?? select.appendChild(new Option(value, value))).selected = true;
}

export function writeFields(root, fields) {
  for (const control of findAll("[name]", root)) {
    const value = control.name.split(".").reduce((owner, key) => owner?.[key], fields);
    if (control.type === "checkbox") control.checked = Boolean(value);
    else if (!control.options) control.value = Array.isArray(value) ? value.join(", ") : (value ?? "");
    else if (value) choose(control, value);
    else control.selectedIndex = 0;
  }
}

export function offer(select, choices) {
  const pairs = Array.isArray(choices) ? choices.map((name) => [name, name]) : Object.entries(choices);
  select.replaceChildren(...pairs.map(([value, label]) => new Option(label, value)));
}
