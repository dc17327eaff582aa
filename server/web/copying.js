import { curlCommand } from "./curl.js";
import { element, find, save } from "./dom.js";

async function copy(textarea) {
  textarea.select();
  try {
    await navigator.clipboard.writeText(textarea.value);
    return true;
  } catch {
    return document.execCommand("copy"); // plain http has no navigator.clipboard
  }
}

const saveButton = (file) =>
  element("button", { type: "button", className: "small", onclick: () => save(file) }, `Save ${file.name}`);

export async function copyAsCurl(request) {
  const [command, note, files] = [find("#curl-command"), find("#curl-note"), Object.values(request.files)];
  command.value = curlCommand(request);
  note.textContent = "";
  find("#curl-files").replaceChildren(...files.map(saveButton));
  find("#curl-dialog").showModal();
  const outcome = (await copy(command)) ? "Copied." : "The browser would not copy it; it is selected for you.";
  note.textContent = files.length ? `${outcome} Run it in a folder with these files:` : outcome;
}
