// The photos that go before the text, and a box drawn on one.
import { Problem, element } from "./dom.js";
import { deletePhoto, photoIds, readPhoto, savePhoto } from "./storage.js";

const MOST_BYTES = 16 << 20;
const UNUSED_MILLISECONDS = 7 * 24 * 3600 * 1000;
const HUES = { top_left: "0 114 255", bottom_right: "255 102 0" };

const files = new Map(); // by id; those that were removed stay, so that they can come back
const savedIds = new Set();

const newId = () => `${Date.now()}-${crypto.getRandomValues(new Uint32Array(1))}`;
const isOld = (id) => Date.now() - parseInt(id) > UNUSED_MILLISECONDS;
const remember = (id, file) => files.set(id, { file, url: URL.createObjectURL(file) });
export const urlOf = ({ id }) => files.get(id).url;

export async function newPhoto(file) {
  if (file.size > MOST_BYTES) throw new Problem(`${file.name} is larger than the limit of 16 MB.`, "document");
  const photo = { id: newId(), name: file.name };
  // A copy, since the file on disk may change or go.
  remember(photo.id, new Blob([await file.arrayBuffer()], { type: file.type }));
  await element("img", { src: urlOf(photo) }).decode().catch(() => {
    throw new Problem(`${file.name} is not a photo that this browser can read.`, "document");
  });
  return photo;
}

// Returns those of the photos that the browser still has, and deletes other photos once they are old.
export async function restorePhotos(photos) {
  for (const { id } of photos) {
    const file = await readPhoto(id).catch(() => null);
    if (!file) continue;
    remember(id, file);
    savedIds.add(id);
  }
  photoIds().then((ids) => Promise.all(ids.filter((id) => !files.has(id) && isOld(id)).map(deletePhoto))).catch(() => {});
  return photos.filter(({ id }) => files.has(id));
}

// A photo that is removed stays in the browser until it is old, since another tab may still show it.
export function keepPhotos(photos) {
  const unsaved = photos.filter(({ id }) => !savedIds.has(id));
  return Promise.all(unsaved.map(({ id }) => savePhoto(id, files.get(id).file).then(() => savedIds.add(id))));
}

export const forgetSavedPhotos = () => savedIds.clear();

export const dataUrlOf = ({ id }) =>
  new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(files.get(id).file);
  });

function area(className, { left, top, right, bottom }, background = "") {
  const node = element("div", { className });
  node.style.inset = [top, 1 - right, 1 - bottom, left].map((share) => `${100 * share}%`).join(" ");
  node.style.background = background;
  return node;
}

export function boxFigure(photo, { box, x_heat }) {
  const cells = Object.entries(x_heat).flatMap(([corner, rows]) =>
    rows.flatMap((row, r) =>
      row.flatMap((p, c) => {
        const edges = { left: c / row.length, right: (c + 1) / row.length, top: r / rows.length, bottom: (r + 1) / rows.length };
        return p < 0.005 ? [] : [area("heat", edges, `rgb(${HUES[corner]} / ${0.7 * Math.sqrt(p)})`)];
      }),
    ),
  );
  const alt = "The photo with the box. Blue shows where its top left corner may be, and orange its bottom right.";
  return element("figure", {}, element("img", { src: urlOf(photo), alt, title: alt }), ...cells, area("box", box));
}
