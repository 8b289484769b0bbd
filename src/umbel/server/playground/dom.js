// Users' text only ever becomes text nodes, never markup.
export const byId = (id) => document.getElementById(id);

export function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export function button(text, onClick, className = "") {
  return element("button", { type: "button", className, onclick: onClick }, text);
}

// A mistake of the user's, in the page's own words. `place` is "document", "questions", "key", or a question.
export class Problem extends Error {
  constructor(message, place = null, field = "text") {
    super(message);
    this.place = place;
    this.field = field;
  }
}
