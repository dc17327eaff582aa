// Points are fractions of the picture's sides, and a stroke's size is one of its longer side.

import { element, find, pngOf, save } from "./dom.js";
import { notify } from "./notices.js";

const LONGEST_SIDE = 1024;
const INK = "#ff2fb3";

export const canvas = find("#mask");
const context = canvas.getContext("2d", { willReadFrequently: true });
let strokes = [];

function trace({ size, erases }, ...points) {
  context.globalCompositeOperation = erases ? "destination-out" : "source-over";
  context.lineWidth = size * LONGEST_SIDE;
  context.lineCap = context.lineJoin = "round";
  context.strokeStyle = context.fillStyle = INK;
  const pixels = points.map(({ x, y }) => [x * canvas.width, y * canvas.height]);
  context.beginPath();
  context.arc(...pixels[0], context.lineWidth / 2, 0, 2 * Math.PI);
  context.fill();
  context.beginPath();
  for (const pixel of pixels) context.lineTo(...pixel);
  context.stroke();
}

function setStrokes(kept) {
  strokes = kept;
  context.clearRect(0, 0, canvas.width, canvas.height);
  for (const stroke of strokes) {
    stroke.points.forEach((point, index) => trace(stroke, stroke.points[index - 1] ?? point, point));
  }
}

export function startStroke(brush, point) {
  strokes.push({ ...brush, points: [point] });
  trace(brush, point, point);
}

export function extendStroke(point) {
  const stroke = strokes.at(-1);
  if (!stroke) return;
  stroke.points.push(point);
  trace(stroke, ...stroke.points.slice(-2));
}

export function fitMaskTo({ width, height }) {
  const factor = LONGEST_SIDE / Math.max(width, height);
  canvas.width = Math.ceil(width * factor);
  canvas.height = Math.ceil(height * factor);
  canvas.parentElement.style.setProperty("--shape", width / height);
  setStrokes([]);
}

/** White on black, or null where nothing is painted. */
export function maskFile() {
  const { width, height } = canvas;
  const pixels = context.getImageData(0, 0, width, height);
  let strongest = 0;
  for (let i = 0; i < pixels.data.length; i += 4) {
    const level = pixels.data[i + 3];
    strongest = Math.max(strongest, level);
    pixels.data[i] = pixels.data[i + 1] = pixels.data[i + 2] = level;
    pixels.data[i + 3] = 255;
  }
  if (strongest < 128) return null;
  const flat = element("canvas", { width, height });
  flat.getContext("2d").putImageData(pixels, 0, 0);
  return pngOf(flat, "mask.png");
}

find("#undo-stroke").onclick = () => setStrokes(strokes.slice(0, -1));
find("#clear-mask").onclick = () => setStrokes([]);
find("#save-mask").onclick = () => {
  const file = maskFile();
  if (file) save(file);
  else notify("Nothing is painted yet.");
};
