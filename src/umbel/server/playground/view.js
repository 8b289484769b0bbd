// Draws the work. `draw` follows a change of its parts, and `refresh` any edit within them.
import { Card } from "./card.js";
import { button, byId, element } from "./dom.js";
import { choosePassage, markPassages, scrollToChosen } from "./passages.js";
import { urlOf } from "./photos.js";
import { stamp } from "./request.js";
import { history, work } from "./work.js";

const HUES = 6; // in style.css

export const server = { models: [], limits: {} };
export const currentModel = () => server.models.find(({ name }) => name === work.model);
const missingOwnQuestions = () =>
  (currentModel()?.questions ?? []).filter((own) => !work.questions.some(({ id }) => id === own.id));

export const cards = new Map(); // by their questions

export function say(message, isProblem = false) {
  byId("status").textContent = message;
  byId("status").classList.toggle("alarm", isProblem);
}

// `on` has what to do when a question is edited, removed or mended, and when a photo is removed.
export function draw(on) {
  const { text, isJson, photos } = work.document;
  byId("text").value = text;
  byId("is-json").checked = isJson;
  byId("photos").replaceChildren(...photos.map((photo) => photoButton(photo, on.removePhoto)));

  const earlier = new Map(cards);
  cards.clear();
  for (const question of work.questions) cards.set(question, earlier.get(question) ?? new Card(question, { ...on, passage: showPassage }));
  byId("questions").replaceChildren(...[...cards.values()].map(({ node }) => node));

  const hasChoice = server.models.length > 1;
  byId("model").replaceChildren(...server.models.map(({ name, title }) => element("option", { value: name }, title)));
  byId("model").value = work.model;
  byId("model-field").hidden = !hasChoice;
  byId("only-model").textContent = hasChoice ? "" : (currentModel()?.title ?? "");
  byId("add-photo").hidden = !currentModel()?.takes_photos;
  refresh();
}

export function refresh() {
  const model = currentModel();
  // Until a key is typed, no model is known, and the last one is assumed.
  work.fingerprint = model?.fingerprint ?? work.fingerprint;
  const answering = { name: work.model, fingerprint: work.fingerprint };
  const marked = [];
  work.questions.forEach((question, index) => {
    const hue = `hue-${index % HUES}`;
    const isCurrent = Boolean(question.last) && question.last.stamp === stamp(answering, work.document, question);
    cards.get(question).update({ hue, model, isCurrent, photo: work.document.photos[0] });
    if (isCurrent) marked.push(...(question.last.passages ?? []).map((passage, rank) => ({ passage, hue, isBest: !rank })));
  });
  markPassages(work.document.text, marked.sort((a, b) => b.isBest - a.isBest));
  byId("text").scrollTop = 0; // the sheet around it scrolls, so that the marks move along
  byId("notes").textContent = work.document.notes.join(" ");
  byId("own-questions").hidden = !missingOwnQuestions().length;
  byId("undo").hidden = !history.undo.length;
  byId("redo").hidden = !history.redo.length;
}

function photoButton(photo, remove) {
  const node = button("Remove", () => remove(photo));
  node.ariaLabel = `Remove ${photo.name}`;
  node.prepend(element("img", { src: urlOf(photo), alt: photo.name }));
  return node;
}

function showPassage(passage) {
  choosePassage(passage);
  refresh();
  scrollToChosen();
}

// Without `within`, all of them.
export function clearProblems(within = document) {
  for (const line of within.querySelectorAll(".problem")) line.textContent = "";
  for (const field of within.querySelectorAll("[aria-invalid]")) field.ariaInvalid = null;
}

// Shows each problem at its field, and goes to the first.
export function showProblems(problems) {
  const fields = problems.map(showProblem).filter(Boolean);
  fields.forEach((field) => (field.ariaInvalid = "true"));
  if (!fields.length) return;
  say(problems.length === 1 ? "One thing needs mending." : `${problems.length} things need mending.`, true);
  fields[0].focus({ preventScroll: true });
  document.querySelector(".problem:not(:empty)").scrollIntoView({ block: "center" });
}

const FIELDS = { document: "text", questions: "add", key: "key" }; // by a problem's place

function showProblem(problem) {
  const { place, message } = problem;
  if (cards.has(place)) return cards.get(place).showProblem(problem);
  if (typeof place !== "string") return say(message, true);
  if (place === "key") byId("key-form").hidden = false;
  byId(`${place}-problem`).textContent = message;
  return byId(FIELDS[place]);
}
