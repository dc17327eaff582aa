import { find, findAll } from "./dom.js";
import { offer } from "./fields.js";

/** The editable list of a request's `loras` or `controlnets`, whichever is the section's id. */
export class Rows {
  #section;
  #list;
  #names = [];

  constructor(section) {
    this.#section = section;
    this.#list = find("[data-rows]", section);
    find("[data-add]", section).onclick = () => find("select", this.#add()).focus();
  }

  offer(names) {
    this.#names = names;
    find("[data-none]", this.#section).hidden = names.length > 0;
    find("[data-add]", this.#section).disabled = names.length === 0;
  }

  reset(count) {
    this.#list.replaceChildren();
    for (let i = 0; i < count; i++) this.#add();
    this.#renumber();
  }

  #add() {
    const row = find("template", this.#section).content.firstElementChild.cloneNode(true);
    offer(find('[data-key="name"]', row), this.#names);
    find("[data-remove-row]", row).onclick = () => {
      row.remove();
      this.#renumber();
      find("[data-add]", this.#section).focus();
    };
    this.#list.append(row);
    this.#renumber();
    return row;
  }

  #renumber() {
    const rows = findAll('[role="group"]', this.#list);
    rows.forEach((row, index) => {
      row.setAttribute("aria-label", `${this.#section.dataset.title} ${index + 1}`);
      for (const control of findAll("[data-key]", row)) {
        control.name = `${this.#section.id}.${index}.${control.dataset.key}`;
      }
    });
    find(".badge", this.#section).textContent = rows.length || "";
    for (const part of findAll("[data-with-rows]", this.#section)) part.hidden = !rows.length;
  }
}
