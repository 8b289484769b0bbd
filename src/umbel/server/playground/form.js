// The form, and the request that it stands for.
import { addPicture, clearPictures, readPictures } from "./pictures.js";

export const byId = (id) => document.getElementById(id);

const HINTS = { choice: "Options, one on each line: name, or name: description", score: "Levels, one on each line, lowest first" };
const MOST_FILE_BYTES = 8 << 20;

const cards = () => [...byId("questions").children];

export function addQuestion(values = {}) {
  const card = byId("question").content.firstElementChild.cloneNode(true);
  const fields = card.elements;
  let number = cards().length + 1;
  while (cards().some((other) => other.elements.name.value === `q${number}`)) number++;
  for (const [key, value] of Object.entries({ name: `q${number}`, ...values })) fields[key].value = value;
  const showCriteria = () => {
    card.querySelector(".criteria").hidden = !HINTS[fields.type.value];
    card.querySelector(".criteria span").textContent = HINTS[fields.type.value] ?? "";
  };
  showCriteria();
  fields.type.addEventListener("change", showCriteria);
  fields.remove.addEventListener("click", () => {
    card.remove();
    byId("add").focus();
  });
  byId("questions").append(card);
  return card;
}

export function fill(example) {
  byId("state").value = example.state;
  byId("is-json").checked = Boolean(example.json);
  clearPictures();
  byId("questions").replaceChildren();
  example.questions.forEach((question) => addQuestion(question));
}

// Object.fromEntries keeps a key such as __proto__ as plain data.
function unique(entries, what) {
  const repeated = entries.find(([name], index) => entries.findIndex(([other]) => other === name) < index);
  if (repeated) throw new Error(`The ${what} "${repeated[0]}" is used twice.`);
  return Object.fromEntries(entries);
}

function readQuestion({ elements: { name, type, instructions, criteria } }) {
  const id = name.value.trim();
  if (!id) throw new Error("Each question needs an id.");
  const question = { type: type.value, instructions: instructions.value };
  if (!HINTS[type.value]) return [id, question];
  const lines = criteria.value.split("\n").map((line) => line.trim()).filter(Boolean);
  if (!lines.length) throw new Error(`Question "${id}" needs its ${type.value === "score" ? "levels" : "options"}.`);
  const options = lines.map((line) => line.match(/^(.+?): +(.+)$/)?.slice(1) ?? [line, null]);
  return [id, { ...question, criteria: type.value === "score" ? lines : unique(options, "option") }];
}

// A JSON state is sent as it was typed: parsing it here would round long numbers and reorder keys.
export function readRequest() {
  const text = byId("state").value;
  const isJson = byId("is-json").checked;
  try {
    if (isJson) JSON.parse(text);
  } catch (error) {
    throw new Error(`The document is not valid JSON: ${error.message}`);
  }
  if (!cards().length) throw new Error("Add at least one question.");
  const questions = unique(cards().map(readQuestion), "id");
  return { state: isJson ? text.trim() : JSON.stringify(text), questions, images: readPictures() };
}

function decode(bytes) {
  const marked = { "255,254": "utf-16le", "254,255": "utf-16be" }[bytes.slice(0, 2).join()];
  try {
    return new TextDecoder(marked ?? "utf-8", { fatal: true }).decode(bytes);
  } catch {
    // Damaged UTF-8 still has some whole multi-byte letters; guessing Windows-1252 would garble them.
    const damaged = marked || /[^\0-\x7f\ufffd]/.test(new TextDecoder().decode(bytes));
    return damaged ? null : new TextDecoder("windows-1252").decode(bytes);
  }
}

export async function openFiles([...files]) {
  const isPicture = (file) => file.type.startsWith("image/");
  if (files.filter((file) => !isPicture(file)).length > 1) throw new Error("Drop one file at a time.");
  for (const file of files) await (isPicture(file) ? addPicture(file) : openText(file));
}

async function openText(file) {
  if (file.size > MOST_FILE_BYTES) throw new Error(`${file.name} is larger than the limit of 8 MiB.`);
  const text = decode(new Uint8Array(await file.arrayBuffer()));
  if (text === null || text.includes("\0") || text.startsWith("%PDF-")) {
    throw new Error(`${file.name} is not plain text or a picture. Save it as UTF-8 text first.`);
  }
  byId("state").value = text;
  byId("is-json").checked = file.name.toLowerCase().endsWith(".json");
}
