// The work on the page: a document, questions with their last answers, and the steps that can be undone.
export const newDocument = (fields = {}) => ({ text: "", isJson: false, notes: [], pageStarts: [], photos: [], ...fields });

// `descriptions` are pairs of an option's name and its text: an object would reorder names that are numbers.
export const newQuestion = (fields = {}) => ({
  id: freeId(),
  type: "noul",
  text: "",
  options: [],
  descriptions: [],
  isReadyMade: false, // it came from an example or a model, and has not been edited
  last: null, // its last answer, with a stamp of what was asked
  ...structuredClone(fields),
});

export const work = { model: null, fingerprint: null, document: newDocument(), questions: [] };

function freeId() {
  let number = work.questions.length + 1;
  while (work.questions.some(({ id }) => id === `q${number}`)) number++;
  return `q${number}`;
}

// A step is a function that undoes a change, and returns the step that does it again.
export const history = { undo: [], redo: [] };

export function perform(step) {
  history.undo.push(step());
  history.redo = [];
}

export function travel(from, to) {
  if (history[from].length) history[to].push(history[from].pop()());
}

// Each of these makes a step. It touches only its own part, so undoing it keeps what was typed elsewhere since.

export const replacing = (parts) => () => {
  const before = Object.fromEntries(Object.keys(parts).map((name) => [name, work[name]]));
  Object.assign(work, parts);
  return replacing(before);
};

export const removing = (listOf, item) => () => {
  const index = listOf().indexOf(item);
  listOf().splice(index, 1);
  return inserting(listOf, item, index);
};

export const inserting = (listOf, item, index) => () => {
  listOf().splice(index, 0, item);
  return removing(listOf, item);
};
