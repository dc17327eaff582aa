export const find = (selector, root = document) => root.querySelector(selector);
export const findAll = (selector, root = document) => [...root.querySelectorAll(selector)];

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

export function save(file) {
  const href = URL.createObjectURL(file);
  element("a", { href, download: file.name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

// Chromium's toBlob waits for idle time, which can take seconds.
export function pngOf(canvas, name) {
  const bytes = atob(canvas.toDataURL().split(",")[1]);
  return new File([Uint8Array.from(bytes, (each) => each.charCodeAt(0))], name, { type: "image/png" });
}
