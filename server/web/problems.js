import { element, find, findAll } from "./dom.js";

const general = find("#request-problem");
const shown = new Map();
let notesMade = 0;

function placeOf(field) {
  if (!field) return null;
  const name = CSS.escape(field.replace(/^controlnets\.\d+\.image$/, "control_image"));
  const places = findAll(`[name="${name}"], [data-field="${name}"]`);
  const owner = field.split(".").slice(0, -1).join(".");
  return places.find((place) => !place.closest("[hidden]")) ?? placeOf(owner);
}

function titleOf(place) {
  if (!place.name) return place.dataset.title;
  return [...place.labels[0].childNodes].find((node) => node instanceof Text).data;
}

function mark(place, text) {
  const note = element("p", { className: "problem wide", id: `problem-${notesMade++}` }, text);
  note.setAttribute("role", "alert");
  const control = place.name ? place : find("button:not([hidden])", place);
  const fold = place.closest("details");
  if (fold) fold.open = true;
  if (place.name) (place.closest(".columns") ?? place.closest("label")).after(note);
  else place.append(note);
  control.setAttribute("aria-invalid", "true");
  control.setAttribute("aria-errormessage", note.id);
  shown.set(note, control);
  return control;
}

export function clearProblems() {
  for (const [note, control] of shown) {
    note.remove();
    control.removeAttribute("aria-invalid");
    control.removeAttribute("aria-errormessage");
  }
  shown.clear();
  general.textContent = "";
}

export function showProblem({ message, errors = [] }) {
  clearProblems();
  const unplaced = errors.length ? [] : [message];
  const marked = [];
  for (const { field, message } of errors) {
    const place = placeOf(field);
    if (place) marked.push(mark(place, `${titleOf(place)}: ${message}`));
    else unplaced.push(`${field}: ${message}`);
  }
  general.textContent = unplaced.join(" ");
  marked[0]?.focus();
}
