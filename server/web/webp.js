// Some browsers ignore a WebP's EXIF rotation, so the page applies it itself.
import { element, pngOf } from "./dom.js";

const FLAGS_OFFSET = 20;
const EXIF_FLAG = 0x08;
const ORIENTATION_TAG = 0x0112;
// For each EXIF orientation, the matrix that turns the stored image upright about its middle.
const MATRICES = {
  2: [-1, 0, 0, 1],
  3: [-1, 0, 0, -1],
  4: [1, 0, 0, -1],
  5: [0, 1, 1, 0],
  6: [0, 1, -1, 0],
  7: [0, -1, -1, 0],
  8: [0, -1, 1, 0],
};

const textAt = (bytes, start, length) => String.fromCharCode(...bytes.subarray(start, start + length));

function exifChunk(bytes) {
  const view = new DataView(bytes.buffer);
  let start = 12;
  while (start + 8 <= bytes.length) {
    const length = view.getUint32(start + 4, true);
    if (textAt(bytes, start, 4) === "EXIF") return bytes.slice(start + 8, start + 8 + length);
    start += 8 + length + (length % 2);
  }
  return null;
}

function orientationIn(chunk) {
  const tiff = textAt(chunk, 0, 4) === "Exif" ? chunk.slice(6) : chunk;
  const view = new DataView(tiff.buffer);
  const isLittleEndian = textAt(tiff, 0, 2) === "II";
  try {
    const table = view.getUint32(4, isLittleEndian);
    for (let index = 0; index < view.getUint16(table, isLittleEndian); index++) {
      const entry = table + 2 + 12 * index;
      if (view.getUint16(entry, isLittleEndian) === ORIENTATION_TAG) {
        return view.getUint16(entry + 8, isLittleEndian);
      }
    }
  } catch {
    // Damaged EXIF is ignored, as it is on the server.
  }
  return 1;
}

/** Returns a rotated WebP as an upright PNG, and any other file as it is. */
export async function uprightWebp(file) {
  const head = new Uint8Array(await file.slice(0, 16).arrayBuffer());
  if (textAt(head, 8, 8) !== "WEBPVP8X") return file;
  const bytes = new Uint8Array(await file.arrayBuffer());
  const chunk = exifChunk(bytes);
  const matrix = chunk && MATRICES[orientationIn(chunk)];
  if (!matrix) return file;

  bytes[FLAGS_OFFSET] &= ~EXIF_FLAG; // or some browsers would rotate it too
  const stored = await createImageBitmap(new Blob([bytes], { type: "image/webp" }));
  const isSideways = matrix[0] === 0;
  const [width, height] = isSideways ? [stored.height, stored.width] : [stored.width, stored.height];
  const canvas = element("canvas", { width, height });
  const context = canvas.getContext("2d");
  context.setTransform(...matrix, width / 2, height / 2);
  context.drawImage(stored, -stored.width / 2, -stored.height / 2);
  return pngOf(canvas, file.name.replace(/(\.webp)?$/i, ".png"));
}
