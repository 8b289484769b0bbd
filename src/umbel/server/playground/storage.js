// Keeps the work in this browser. Each tab has its own, and a new tab starts from the latest.
const NAME = "umbel-playground-1"; // the number is the format's version
const PHOTOS = "photos";

export function readSaved() {
  try {
    return JSON.parse(sessionStorage.getItem(NAME) ?? localStorage.getItem(NAME));
  } catch {
    return null; // the browser forbids storage, which `save` will report
  }
}

// Returns whether the browser took it.
export function save(work) {
  try {
    const text = JSON.stringify(work);
    sessionStorage.setItem(NAME, text);
    localStorage.setItem(NAME, text);
    return true;
  } catch {
    return false;
  }
}

const result = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

// Photos are too large for localStorage.
let database = null;
async function withPhotos(action) {
  if (!database) {
    const opening = indexedDB.open(NAME);
    opening.onupgradeneeded = () => opening.result.createObjectStore(PHOTOS);
    database = result(opening);
  }
  return result(action((await database).transaction(PHOTOS, "readwrite").objectStore(PHOTOS)));
}

export const savePhoto = (id, file) => withPhotos((store) => store.put(file, id));
export const readPhoto = (id) => withPhotos((store) => store.get(id));
export const photoIds = () => withPhotos((store) => store.getAllKeys());
export const deletePhoto = (id) => withPhotos((store) => store.delete(id));

export async function eraseAll() {
  sessionStorage.removeItem(NAME);
  localStorage.removeItem(NAME);
  await withPhotos((store) => store.clear());
}
