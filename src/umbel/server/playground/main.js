// What each control does.
import { ROOT, access, call } from "./api.js";
import { adviceOn, askAll } from "./asking.js";
import { Problem, button, byId } from "./dom.js";
import { EXAMPLES } from "./examples.js";
import { download, onFilesArriving, readFiles } from "./files.js";
import { forgetSavedPhotos, keepPhotos, restorePhotos } from "./photos.js";
import { boxProblems, documentProblems, questionProblems, questionsJson } from "./request.js";
import { SNIPPETS } from "./snippets.js";
import { eraseAll, readSaved, save } from "./storage.js";
import { cards, clearProblems, currentModel, draw, refresh, say, server, showProblems } from "./view.js";
import { inserting, newDocument, newQuestion, perform, removing, replacing, travel, work } from "./work.js";

const TYPING_PAUSE = 400; // milliseconds, after which the questions are shown to the server
const NOT_KEPT = "This browser has no room to keep your work, so a reload would lose the latest changes.";

let asking = null; // the controller of the request that is under way
let codeLanguage = null; // of the code that is shown
let adviceTimer = null;
let isUntouched = true; // nothing was saved, and nothing has been changed yet

// Runs an action, and shows what goes wrong with it.
const guarded = (action) => async (event) => {
  try {
    await action(event);
  } catch (error) {
    if (error.name !== "AbortError") showProblems([error instanceof Problem ? error : new Problem(error.message)]);
  }
};

// Changes

function keep() {
  isUntouched = false;
  if (!save(work)) say(NOT_KEPT, true);
  keepPhotos(work.document.photos).catch(() => say(NOT_KEPT, true));
}

function edited(within) {
  clearProblems(within);
  if (!asking) say("");
  refresh();
  refreshCode();
  keep();
}

function redraw(message) {
  clearProblems();
  draw(handlers);
  refreshCode();
  adviseSoon();
  say(message);
}

function change(step, message) {
  perform(step);
  redraw(message);
  keep();
}

const readyMade = (fields) => newQuestion({ ...fields, isReadyMade: true });
const fromExample = ({ questions, ...fields }) => ({ document: newDocument(fields), questions: questions.map(readyMade) });

const handlers = {
  edit(question) {
    question.isReadyMade = false;
    edited(cards.get(question).node);
    adviseSoon();
  },
  remove(question) {
    change(removing(() => work.questions, question), `Removed the question ${question.id}.`);
    byId("undo").focus();
  },
  removePhoto(photo) {
    change(removing(() => work.document.photos, photo), `Removed ${photo.name}.`);
    byId("undo").focus();
  },
  mend(question, ownId) {
    const own = readyMade({ ...currentModel().questions.find(({ id }) => id === ownId), id: question.id });
    change(replacing({ questions: work.questions.map((other) => (other === question ? own : other)) }), "Put the model's own question back.");
    cards.get(own).field("text").focus();
  },
};

function addQuestion() {
  const question = newQuestion();
  change(inserting(() => work.questions, question, work.questions.length), "");
  cards.get(question).field("text").focus();
}

// The model's own questions go before those that are kept.
function useModel(name, kept) {
  const own = server.models.find((model) => model.name === name).questions;
  const added = own.filter(({ id }) => !kept.some((question) => question.id === id)).map(readyMade);
  change(replacing({ model: name, questions: [...added, ...kept] }), added.length ? "The model's own questions are ready." : "");
}

// They take the place of those that nobody has edited.
function chooseModel(name) {
  const hasOwn = server.models.find((model) => model.name === name).questions.length;
  useModel(name, work.questions.filter(({ isReadyMade }) => !isReadyMade || !hasOwn));
}

const openFiles = guarded(async (files) => {
  if (!files.length) return;
  await requireModel();
  say(`Opening ${files[0].name}…`);
  const { photos, opened } = await readFiles(files, work.document.photos.length, currentModel(), server.limits);
  if (opened) perform(replacing({ document: { ...opened, photos: [...work.document.photos] } }));
  for (const photo of photos) perform(inserting(() => work.document.photos, photo, work.document.photos.length));
  redraw(`Opened ${files.map(({ name }) => name).join(", ")}.`);
  keep();
  byId("sheet").scrollTop = 0;
});

async function clearAll() {
  asking?.abort();
  change(replacing({ document: newDocument(), questions: [] }), "Cleared, also from this browser's storage.");
  forgetSavedPhotos();
  await eraseAll();
}

function goThroughHistory(from, to, message) {
  travel(from, to);
  redraw(message);
  keep();
  if (byId(from).hidden) byId(to).focus();
}

// The server

async function loadModels() {
  Object.assign(server, (await call("/playground/models")).reply);
  byId("key-form").hidden = true;
  if (!currentModel()) work.model = server.models[0].name;
  const own = currentModel().questions;
  if (isUntouched && own.length) Object.assign(work, { document: newDocument(), questions: own.map(readyMade) });
}

async function requireModel() {
  if (currentModel()) return;
  await loadModels();
  redraw("");
}

function adviseSoon() {
  clearTimeout(adviceTimer);
  adviceTimer = setTimeout(async () => {
    const model = currentModel();
    const faulty = questionProblems(work.questions).map(({ place }) => place);
    const complete = work.questions.filter((question) => !faulty.includes(question));
    const timer = adviceTimer;
    // Advice is a courtesy: if the server fails, asking will say so.
    const advice = model?.questions.length && complete.length ? await adviceOn(model, complete).catch(() => null) : null;
    if (timer !== adviceTimer) return;
    for (const [question, card] of cards) card.showAdvice(complete.includes(question) ? advice?.get(question.id) : null, model);
  }, TYPING_PAUSE);
}

function allProblems() {
  const model = currentModel();
  if (model.only_ranks) return [new Problem("This model only ranks documents, at /v1/rerank. It answers no questions.")];
  const { document: asked, questions } = work;
  return [...documentProblems(asked, model), ...questionProblems(questions), ...boxProblems(questions, asked, model)];
}

// Shows the problems if there are any, and says whether there are none.
function isFreeOf(problems) {
  clearProblems();
  showProblems(problems);
  return !problems.length;
}

async function ask() {
  if (asking) return;
  await requireModel();
  if (!isFreeOf(allProblems())) return;
  asking = new AbortController();
  const start = performance.now();
  const showClock = () => (byId("clock").textContent = `${((performance.now() - start) / 1000).toFixed(1)} s`);
  const ticking = setInterval(showClock, 100);
  showBusy(true);
  say("Reading…");
  try {
    Object.assign(server, (await call("/playground/models", { signal: asking.signal })).reply); // adapters may have been reloaded
    const { tokens, reused } = await askAll(currentModel(), work.document, work.questions, asking.signal);
    say(reused >= tokens ? "Answered. The document did not have to be read again." : "Answered.");
  } finally {
    clearInterval(ticking);
    showClock();
    asking = null;
    showBusy(false);
    refresh();
    adviseSoon();
    keep();
  }
  // On a narrow screen the answers lie below the document.
  const first = byId("questions").firstElementChild;
  if (first?.getBoundingClientRect().top > innerHeight / 2) first.scrollIntoView({ block: "start" });
}

function showBusy(isBusy) {
  if (document.activeElement === byId("cancel")) byId("ask").focus();
  byId("ask").ariaDisabled = isBusy;
  byId("cancel").hidden = !isBusy;
  byId("questions").ariaBusy = isBusy;
}

function cancel() {
  if (!asking) return;
  asking.abort();
  say("Cancelled. Ask again to go on from there.");
}

// Taking the work elsewhere

const currentCode = () => SNIPPETS[codeLanguage](work, ROOT, Boolean(access.key));

// The code always follows the work. What is on the clipboard cannot, so that is said.
function refreshCode() {
  if (!codeLanguage) return;
  const code = allProblems().length ? "" : currentCode();
  if (code === byId("code").textContent) return;
  byId("code").textContent = code;
  byId("code").hidden = !code;
  byId("copied").textContent = "What you copied is out of date.";
}

async function copyCode({ target }) {
  await requireModel();
  if (!isFreeOf(allProblems())) return;
  codeLanguage = target.dataset.language;
  refreshCode();
  const names = work.document.photos.map(({ name }) => name);
  try {
    await navigator.clipboard.writeText(byId("code").textContent);
    byId("copied").textContent = names.length ? `Copied. Run it beside ${names.join(" and ")}.` : "Copied.";
  } catch {
    // Browsers offer the clipboard on HTTPS and loopback only.
    getSelection().selectAllChildren(byId("code"));
    byId("copied").textContent = "Selected: copy it now.";
  }
}

function exportQuestions() {
  if (!isFreeOf(questionProblems(work.questions))) return;
  download("questions.json", `${questionsJson(work.questions)}\n`);
  say("Saved. Use it with: umbel label TABLE --questions questions.json --out OUT");
}

// The controls

const CLICKS = {
  ask,
  cancel,
  add: addQuestion,
  clear: clearAll,
  export: exportQuestions,
  open: () => byId("file").click(),
  "add-photo": () => byId("photo").click(),
  "own-questions": () => useModel(work.model, work.questions),
  undo: () => goThroughHistory("undo", "redo", "Undone."),
  redo: () => goThroughHistory("redo", "undo", "Done again."),
};
for (const [id, action] of Object.entries(CLICKS)) byId(id).addEventListener("click", guarded(action));
for (const node of document.querySelectorAll("[data-language]")) node.addEventListener("click", guarded(copyCode));
for (const [name, example] of Object.entries(EXAMPLES)) {
  byId("examples").append(button(name, () => change(replacing(fromExample(example)), "Opened the example."), "link"));
}
for (const chooser of [byId("file"), byId("photo")]) {
  chooser.addEventListener("change", () => {
    openFiles([...chooser.files]);
    chooser.value = ""; // so that the same file can be opened again
  });
}
onFilesArriving(openFiles);
byId("model").addEventListener("change", ({ target }) => chooseModel(target.value));
byId("text").addEventListener("input", ({ target }) => {
  Object.assign(work.document, { text: target.value, pageStarts: [] }); // after an edit, the pages are no longer known
  if (!target.value) work.document.notes = [];
  edited(byId("document"));
});
byId("is-json").addEventListener("change", ({ target }) => {
  work.document.isJson = target.checked;
  edited(byId("document"));
});
byId("key-form").addEventListener("submit", guarded(async (event) => {
  event.preventDefault();
  access.key = byId("key").value.trim();
  await loadModels();
  redraw("");
  byId("text").focus();
}));
addEventListener("keydown", (event) => {
  if (event.key === "Escape") cancel();
  if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
  event.preventDefault();
  guarded(ask)();
});

async function start() {
  const saved = readSaved();
  isUntouched = !saved;
  Object.assign(work, saved ?? fromExample(Object.values(EXAMPLES)[0]));
  const { photos } = work.document;
  work.document.photos = await restorePhotos(photos);
  const lost = photos.filter((photo) => !work.document.photos.includes(photo));
  try {
    await loadModels();
  } finally {
    for (const part of document.querySelectorAll("main, footer")) part.hidden = false;
    redraw(lost.length ? `This browser no longer has ${lost.map(({ name }) => name).join(", ")}.` : "");
  }
}
guarded(start)();
