import { fieldProblem } from "./api.js";
import { element, find, findAll } from "./dom.js";
import { onChoice, onDrop } from "./dropping.js";
import { clearProblems, showProblem } from "./problems.js";
import { uprightWebp } from "./webp.js";

async function opened(chosen) {
  const file = await uprightWebp(chosen);
  const image = element("img", { src: URL.createObjectURL(file) });
  await image.decode().catch((error) => {
    URL.revokeObjectURL(image.src);
    throw error;
  });
  return { file, url: image.src, width: image.naturalWidth, height: image.naturalHeight };
}

/** A place to choose or drop one picture. */
export class Picker {
  picture = null;
  #root;
  #changed;

  constructor(root, changed = () => {}) {
    this.#root = root;
    this.#changed = changed;
    const choose = find("[data-choose]", root);
    onChoice(choose, find('[type="file"]', root), (file) => this.load(file));
    onDrop(root, (file) => this.load(file));
    find("[data-remove]", root).onclick = () => {
      this.#show(null);
      choose.focus();
    };
  }

  async load(file) {
    try {
      this.#show(await opened(file));
      clearProblems();
    } catch {
      const message = `${file.name} is not a picture that this browser can show`;
      showProblem(fieldProblem(this.#root.dataset.field, message));
    }
  }

  #show(picture) {
    if (this.picture) URL.revokeObjectURL(this.picture.url);
    this.picture = picture;
    if (picture) find("img", this.#root).src = picture.url;
    for (const part of findAll("[data-filled], [data-remove]", this.#root)) part.hidden = !picture;
    find("[data-empty]", this.#root).hidden = Boolean(picture);
    find("[data-caption]", this.#root).textContent =
      picture && `${picture.file.name} · ${picture.width}×${picture.height}`;
    this.#changed(picture);
  }
}
