// Asks the server, and gives each question its answer.
import { call } from "./api.js";
import { located } from "./passages.js";
import { dataUrlOf } from "./photos.js";
import { requestJson, stamp, stateJson } from "./request.js";

const PASSAGES = 2; // for each answer

// What the model would make of each question, as a Map by id. With `load`, it first loads all that they need.
export async function adviceOn(model, questions, { load = false, signal } = {}) {
  const body = requestJson(model.name, '""', questions);
  const { reply } = await call(`/playground/questions?load=${load}`, { body, signal, questions });
  return new Map(Object.entries(reply));
}

// Returns the tokens that the document has, and how many of them the server had read before.
export async function askAll(model, currentDocument, questions, signal) {
  // The user may go on typing, and the answers are for what stands there now.
  const asked = structuredClone(currentDocument);
  const originals = new Map(questions.map((question) => [structuredClone(question), question]));
  const copies = [...originals.keys()];
  const advice = await adviceOn(model, questions, { load: true, signal });
  const photos = asked.photos.length ? { images: JSON.stringify(await Promise.all(asked.photos.map(dataUrlOf))) } : {};

  // A request has passages for all its questions or for none. Splitting it changes no answer.
  const hasPassages = (question) => !asked.photos.length && advice.get(question.id).has_evidence;
  const groups = [
    { group: copies.filter((question) => !hasPassages(question)), more: photos },
    { group: copies.filter(hasPassages), more: { x_evidence: PASSAGES } },
  ];
  let counts;
  for (const { group, more } of groups.filter(({ group }) => group.length)) {
    const body = requestJson(model.name, stateJson(asked), group, more);
    const { reply, headers } = await call("/v1/systemone", { body, signal, questions });
    for (const question of group) {
      const { x_evidence: evidence, ...answer } = reply.answers[question.id];
      const passages = evidence?.map((passage) => located(passage, asked));
      const isTrained = advice.get(question.id).is_known && answer.x_readout !== "base";
      originals.get(question).last = { answer, passages, isTrained, stamp: stamp(model, asked, question) };
    }
    counts = { tokens: Number(headers.get("x-umbel-state-tokens")), reused: Number(headers.get("x-umbel-reused-tokens")) };
  }
  return counts;
}
