// The work as a request: what is wrong with it, and its JSON.
import { Problem } from "./dom.js";

const MOST_OPTIONS = 255;
export const LISTS = { choice: "option", score: "level" }; // the kinds that have a list, and what it holds

// Objects are written from Maps, which keep keys such as "10" and "2" in their order.
export function toJson(value, indent = "") {
  if (!(value instanceof Map)) return Array.isArray(value) ? `[${value.map((item) => toJson(item)).join(", ")}]` : JSON.stringify(value);
  const lines = [...value].map(([key, item]) => `${indent}  ${JSON.stringify(key)}: ${toJson(item, `${indent}  `)}`);
  return `{\n${lines.join(",\n")}\n${indent}}`;
}

export function onTheWire({ type, text, options, descriptions }) {
  const described = new Map(descriptions.filter(([, description]) => description.trim()));
  const sides = ["true", "false"].filter((side) => described.has(side));
  const question = new Map([["type", type], ["instructions", text]]);
  if (type === "choice") question.set("criteria", new Map(options.map((name) => [name, described.get(name) ?? null])));
  if (type === "score") question.set("criteria", options);
  if (type === "noul" && sides.length) question.set("criteria", new Map(sides.map((side) => [side, described.get(side)])));
  return question;
}

export const questionsJson = (questions) => toJson(new Map(questions.map((question) => [question.id, onTheWire(question)])));

// JSON is sent as it was typed: parsing it here would round long numbers and reorder keys.
export const stateJson = ({ text, isJson }) => (isJson ? text.trim() : JSON.stringify(text));

// `more` has further keys, each with its JSON.
export function requestJson(model, state, questions, more = {}) {
  const parts = { model: JSON.stringify(model), state, questions: questionsJson(questions), ...more };
  return `{${Object.entries(parts).map(([key, json]) => `"${key}": ${json}`).join(", ")}}`;
}

// Equal for two moments if the question would get the same answer. It is a hash, since each answer keeps one.
export function stamp(model, { text, isJson, photos }, question) {
  const asked = JSON.stringify([model.name, model.fingerprint, text, isJson, photos, toJson(onTheWire(question))]);
  let hash = 2166136261;
  for (let index = 0; index < asked.length; index++) hash = Math.imul(hash ^ asked.charCodeAt(index), 16777619);
  return `${asked.length} ${hash}`;
}

export function documentProblems({ text, isJson, photos }, model) {
  const problem = (message) => [new Problem(message, "document")];
  if (photos.length && !model.takes_photos) return problem("This model reads text only. Remove the photo, or choose another model.");
  if (!text.trim() && !photos.length) return problem("There is nothing to ask about yet. Type a text, or open a file.");
  try {
    if (isJson) JSON.parse(text);
  } catch (error) {
    return problem(`This is not valid JSON (${error.message}). Mend it, or untick "It is JSON".`);
  }
  return [];
}

export function questionProblems(questions) {
  if (!questions.length) return [new Problem("Add at least one question.", "questions")];
  return questions.flatMap((question, index) => {
    const messages = {
      text: textProblem(question),
      options: LISTS[question.type] && optionsProblem(question.options, LISTS[question.type]),
      id: idProblem(question.id, questions.slice(0, index)),
    };
    return Object.entries(messages).flatMap(([field, message]) => (message ? [new Problem(message, question, field)] : []));
  });
}

export function boxProblems(questions, { photos }, model) {
  const message = model.finds_boxes
    ? photos.length !== 1 && "To find a place, the document needs exactly one photo."
    : "This model cannot find a place in a photo. Choose another kind of answer.";
  return questions.filter(({ type }) => type === "box" && message).map((question) => new Problem(message, question));
}

// A model's own question may consist of its options alone.
const textProblem = ({ text, isReadyMade }) => !text.trim() && !isReadyMade && "Write the question, or remove it.";

function optionsProblem(options, noun) {
  const repeated = options.find((name, index) => options.indexOf(name) < index);
  if (options.length === 1 && /[,;]/.test(options[0])) return `Put each ${noun} on a line of its own.`;
  if (options.length < 2) return `Give at least two ${noun}s, one on each line.`;
  if (options.length > MOST_OPTIONS) return `There are ${options.length} ${noun}s, and the most is ${MOST_OPTIONS}.`;
  return repeated !== undefined && `The ${noun} "${repeated}" is there twice.`;
}

function idProblem(id, earlier) {
  if (!id.trim()) return "Give the question a name.";
  return earlier.some((other) => other.id === id) && `Another question is named "${id}" too.`;
}
