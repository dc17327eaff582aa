import { pictureUrl } from "./api.js";
import { seedOf, stateOf, titleOf } from "./captions.js";
import { element, find, setText } from "./dom.js";
import { allJobs, onJobsChange, pictureCount, select, selection } from "./jobs.js";

const ARROWS = {
  ArrowLeft: "previousElementSibling",
  ArrowRight: "nextElementSibling",
};

const grid = find("#tiles");
let tiles = new Map();

const keyOf = (job, index) => `${job.id}/${index}`;

function updated(tile, job, index) {
  const seed = seedOf(job, index);
  tile.title = seed ? `${titleOf(job)}, seed ${seed}` : titleOf(job);
  if (job.state !== "done") setText(tile, stateOf(job));
  else if (!tile.firstElementChild) {
    tile.replaceChildren(element("img", { loading: "lazy", src: pictureUrl(job, index), alt: tile.title }));
  }
  return tile;
}

function tilesOf(job) {
  return Array.from({ length: job.state === "done" ? pictureCount(job) : 1 }, (_, index) => {
    const tile =
      tiles.get(keyOf(job, index)) ??
      element("button", { type: "button", className: "tile", onclick: () => select(job, index) });
    return [keyOf(job, index), updated(tile, job, index)];
  });
}

// Tiles stay in place, so that they keep the focus and their loaded pictures.
function render() {
  const wanted = new Map(allJobs().flatMap(tilesOf));
  for (const [key, tile] of tiles) if (!wanted.has(key)) tile.remove();
  tiles = wanted;
  const { job, index } = selection();
  [...tiles].forEach(([key, tile], place) => {
    if (grid.children[place] !== tile) grid.insertBefore(tile, grid.children[place] ?? null);
    const current = key === keyOf(job, index);
    tile.setAttribute("aria-current", current);
    tile.tabIndex = current ? 0 : -1;
  });
}

grid.onkeydown = ({ key, target }) => {
  const neighbour = target[ARROWS[key]];
  neighbour?.focus();
  neighbour?.click();
};
grid.onclick = ({ detail: clicks }) => {
  if (clicks) find("#viewer").scrollIntoView({ block: "nearest" });
};
onJobsChange(render);
