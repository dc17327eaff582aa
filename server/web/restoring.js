import * as api from "./api.js";
import { usableModel } from "./catalogue.js";
import { writeRequest } from "./form.js";
import { notify } from "./notices.js";

function caveats(request, text) {
  return [
    request.model && !usableModel(request.model) && `This server has no model “${request.model}”.`,
    "strength" in request && "It was drawn from a source picture, which it does not hold.",
    /, ControlNet \d+: /.test(text) && "Its ControlNet needs adding again, with the picture.",
    /, PhotoMaker: /.test(text) && "It used PhotoMaker, which only the API offers.",
  ].filter(Boolean);
}

export async function restoreFrom(file) {
  const { text, request } = await api.parameters(file);
  if (!text) {
    notify(`${file.name} carries no settings.`);
    return;
  }
  writeRequest(request);
  notify([`Restored the settings of ${file.name}.`, ...caveats(request, text)].join(" "));
}
