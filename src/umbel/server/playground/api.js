// Calls the server, and puts its refusals into the page's own words.
import { Problem } from "./dom.js";

export const ROOT = new URL(".", location).href.replace(/\/$/, "");
export const access = { key: "" };

export async function call(path, { body, signal, questions = [] } = {}) {
  const headers = access.key ? { Authorization: `Bearer ${access.key}` } : {};
  let response;
  try {
    response = await fetch(ROOT + path, { method: body === undefined ? "GET" : "POST", headers, body, signal });
  } catch (error) {
    throw error.name === "AbortError" ? error : new Problem("The server cannot be reached. Is it still running?");
  }
  if (response.ok) return { reply: await response.json(), headers: response.headers };
  const { detail } = await response.json().catch(() => ({ detail: { message: `The server answered with ${response.status}.` } }));
  throw Array.isArray(detail) ? fieldProblem(detail[0], questions) : refusalProblem(response.status, detail);
}

function fieldProblem({ loc: [, part, id], msg }, questions) {
  if (part !== "questions") return new Problem(`This cannot be read: ${msg}.`, "document");
  return new Problem(`This cannot be asked: ${msg}.`, questions.find((question) => question.id === id) ?? "questions");
}

function refusalProblem(status, { error_type: type, message }) {
  if (status === 401) return new Problem(access.key ? "That is not this server's key." : "This server needs its API key.", "key");
  if (status === 429) return new Problem("The server is busy. Try again in a moment.");
  if (status === 413) return new Problem("This is more than the server takes at once. Shorten the text, or use smaller photos.", "document");
  if (type !== "max_tokens_exceeded") return new Problem(message);
  const [, needed, limit] = message.match(/(\d+) tokens but the limit is (\d+)/);
  const share = Math.max(1, Math.floor((100 * limit) / needed));
  return new Problem(`This is too long for the model: with the questions, only about ${share}% of it fits. Shorten it.`, "document");
}
