import { answerCard } from "./answers.js";
import { EXAMPLES } from "./examples.js";
import { addQuestion, byId, fill, openFiles, readRequest } from "./form.js";
import { SNIPPETS, body } from "./snippets.js";

const ROOT = new URL(".", location).href.replace(/\/$/, "");
let asking = null;

function showError(message) {
  byId("error").textContent = message;
  byId("error").hidden = !message;
  if (message) byId("error").scrollIntoView({ block: "nearest" });
}

const reporting = (action) => async (event) => {
  showError("");
  try {
    await action(event);
  } catch (error) {
    if (error.name !== "AbortError") showError(error.message);
  }
};

async function call(path, options = {}) {
  const key = byId("key").value.trim();
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(ROOT + path, { ...options, headers }).catch((error) => {
    throw error.name === "AbortError" ? error : new Error("The server cannot be reached. Is `umbel serve` running?");
  });
  if (response.ok) return [await response.json(), response.headers];
  if (response.status === 401) {
    byId("key-field").hidden = false;
    byId("key").focus();
    throw new Error(key ? "The API key is wrong." : "This server needs its API key.");
  }
  const { detail } = await response.json().catch(() => ({ detail: { message: `HTTP ${response.status}` } }));
  const describe = ({ loc, msg }) => [loc.slice(1).join(" › "), msg].filter(Boolean).join(": ");
  throw new Error(Array.isArray(detail) ? detail.map(describe).join("; ") : detail.message);
}

async function ask(event) {
  event.preventDefault();
  const request = readRequest();
  asking?.abort();
  const own = (asking = new AbortController());
  const start = performance.now();
  byId("status").textContent = "Reading…";
  byId("answers").ariaBusy = true;
  try {
    const options = { method: "POST", body: body(request, ', "x_show_reuse": true'), signal: own.signal };
    const [reply, headers] = await call("/v1/systemone", options);
    const cards = Object.entries(request.questions).map(([id, question]) => answerCard(id, question, reply.answers[id], request.images[0]));
    byId("answers").replaceChildren(...cards);
    byId("model").textContent = reply.model;
    byId("reused").textContent = reply.x_reuse.reused_text;
    byId("computed").textContent = reply.x_reuse.computed_text;
    byId("reuse").hidden = false;
    byId("status").textContent =
      `${((performance.now() - start) / 1000).toFixed(2)} s for ${reply.usage.input_tokens} tokens. ` +
      `Reused ${headers.get("x-umbel-reused-tokens")} of the ${headers.get("x-umbel-state-tokens")} that come before the questions.`;
    byId("answers-title").scrollIntoView({ block: "start" });
  } catch (error) {
    if (own === asking) clearAnswers();
    throw error;
  } finally {
    if (own === asking) byId("answers").ariaBusy = false;
  }
}

function clearAnswers() {
  byId("answers").replaceChildren();
  byId("status").textContent = "";
  byId("reuse").hidden = true;
}

async function copy({ target }) {
  const code = byId("code");
  code.textContent = SNIPPETS[target.dataset.copy](readRequest(), ROOT, !byId("key-field").hidden);
  code.hidden = false;
  try {
    await navigator.clipboard.writeText(code.textContent);
    byId("copied").textContent = "Copied.";
  } catch {
    // Browsers offer the clipboard on HTTPS and loopback only.
    getSelection().selectAllChildren(code);
    byId("copied").textContent = "Selected: copy it now.";
  }
}

const nameModel = reporting(async () => {
  const [{ models }] = await call("/v1/models");
  byId("model").textContent = models[0].name;
});

for (const [name, example] of Object.entries(EXAMPLES)) {
  const button = Object.assign(document.createElement("button"), { type: "button", textContent: name });
  button.addEventListener("click", reporting(() => {
    asking?.abort();
    fill(example);
    clearAnswers();
  }));
  byId("examples").append(button);
}
for (const button of document.querySelectorAll("[data-copy]")) button.addEventListener("click", reporting(copy));
byId("request").addEventListener("submit", reporting(ask));
byId("request").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
  event.preventDefault();
  byId("request").requestSubmit();
});
byId("add").addEventListener("click", () => addQuestion().elements.instructions.focus());
byId("key").addEventListener("change", nameModel);
byId("open").addEventListener("click", () => byId("file").click());
byId("file").addEventListener("change", reporting(async ({ target }) => {
  const [file] = target.files;
  target.value = ""; // so that the same file can be opened again
  if (file) await openFiles([file]);
}));

const carriesFiles = (event) => event.dataTransfer.types.includes("Files");
addEventListener("dragover", (event) => {
  if (!carriesFiles(event)) return;
  event.preventDefault();
  document.body.classList.add("dropping");
});
addEventListener("dragleave", () => document.body.classList.remove("dropping"));
addEventListener("drop", reporting(async (event) => {
  if (!carriesFiles(event)) return;
  event.preventDefault();
  document.body.classList.remove("dropping");
  await openFiles(event.dataTransfer.files);
}));
addEventListener("paste", reporting(async (event) => {
  // Text copied from an office program comes with a picture of itself.
  if (!event.clipboardData.files.length || event.clipboardData.getData("text/plain")) return;
  event.preventDefault();
  await openFiles(event.clipboardData.files);
}));

fill(Object.values(EXAMPLES)[0]);
nameModel();
