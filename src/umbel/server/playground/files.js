// Files that are opened, dropped or pasted. The server reads documents, as `umbel ask --file` does.
import { call } from "./api.js";
import { Problem } from "./dom.js";
import { newPhoto } from "./photos.js";
import { newDocument } from "./work.js";

const isPhoto = (file) => file.type.startsWith("image/");

// Returns the photos among the files, and the document if there is one. `photoCount` are there already.
export async function readFiles(files, photoCount, model, limits) {
  const texts = files.filter((file) => !isPhoto(file));
  const photoFiles = files.filter(isPhoto);
  if (texts.length > 1) throw new Problem("Open one document at a time. `umbel label` takes a whole folder.", "document");
  if (photoFiles.length && !model.takes_photos) throw new Problem(`${photoFiles[0].name} is a photo, and this model reads text only.`, "document");
  if (photoCount + photoFiles.length > limits.max_images) {
    throw new Problem(`This server takes up to ${limits.max_images} photos at once.`, "document");
  }
  const photos = await Promise.all(photoFiles.map(newPhoto));
  return { photos, opened: texts.length ? await readDocument(texts[0], limits) : null };
}

async function readDocument(file, limits) {
  if (file.size > limits.max_file_bytes) {
    const most = Number((limits.max_file_bytes / 2 ** 20).toPrecision(3));
    throw new Problem(`${file.name} is larger than this server's limit of ${most} MB.`, "document");
  }
  const { reply } = await call(`/playground/document?name=${encodeURIComponent(file.name)}`, { body: file }).catch((problem) => {
    problem.place ??= "document";
    throw problem;
  });
  return newDocument({
    text: reply.text,
    isJson: file.name.toLowerCase().endsWith(".json"),
    notes: reply.notes.map((note) => `${file.name}: ${note.replace("give --encoding", "save it as UTF-8")}.`),
    pageStarts: reply.page_starts,
  });
}

export function download(name, text) {
  const link = Object.assign(document.createElement("a"), { download: name, href: URL.createObjectURL(new Blob([text])) });
  link.click();
  URL.revokeObjectURL(link.href);
}

// Calls `open` with the files that are dropped or pasted anywhere on the page.
export function onFilesArriving(open) {
  const carriesFiles = (event) => event.dataTransfer.types.includes("Files");
  addEventListener("dragover", (event) => {
    if (!carriesFiles(event)) return;
    event.preventDefault();
    document.body.classList.add("dropping");
  });
  addEventListener("dragleave", () => document.body.classList.remove("dropping"));
  addEventListener("drop", (event) => {
    if (!carriesFiles(event)) return;
    event.preventDefault();
    document.body.classList.remove("dropping");
    open([...event.dataTransfer.files]);
  });
  addEventListener("paste", (event) => {
    // Text copied from an office program comes with a picture of itself.
    if (!event.clipboardData.files.length || event.clipboardData.getData("text/plain")) return;
    event.preventDefault();
    open([...event.clipboardData.files]);
  });
}
