// Marks passages in the document. The marks lie in a copy of the text, behind the field in which it is typed.
import { byId, element } from "./dom.js";

// Where a passage lies in the text, as JavaScript counts, or null if that is in doubt.
function rangeOf(passage, { text, isJson }) {
  if (isJson) {
    // The offsets count within one value, so the passage is looked for as JSON spells it.
    const spelled = JSON.stringify(passage.text).slice(1, -1);
    const start = text.indexOf(spelled);
    return start < 0 || text.includes(spelled, start + 1) ? null : { start, end: start + spelled.length };
  }
  let start = 0;
  for (let letters = 0; letters < passage.start; letters++) start += text.codePointAt(start) > 0xffff ? 2 : 1;
  return { start, end: start + passage.text.length };
}

// A passage with its range and, if the text is still that of a PDF, its page.
export function located(passage, asked) {
  const page = asked.isJson ? 0 : asked.pageStarts.filter((start) => start <= passage.start).length;
  return { text: passage.text, place: passage.field ?? (page ? `page ${page}` : ""), range: rangeOf(passage, asked) };
}

let chosen = null; // the passage that was last clicked, which lies on top

// Each of `marked` has a passage and a hue. The earlier ones lie on top.
export function markPassages(text, marked) {
  const shown = marked.filter(({ passage }) => passage.range);
  const edges = [...new Set([0, text.length, ...shown.flatMap(({ passage }) => [passage.range.start, passage.range.end])])];
  edges.sort((a, b) => a - b);
  const pieces = edges.slice(1).map((end, index) => {
    const start = edges[index];
    const covering = shown.filter(({ passage: { range } }) => range.start <= start && end <= range.end);
    const top = covering.find(({ passage }) => passage === chosen) ?? covering[0];
    if (!top) return text.slice(start, end);
    const classes = [top.hue, top.isBest && "best", top.passage === chosen && "chosen"];
    return element("mark", { className: classes.filter(Boolean).join(" ") }, text.slice(start, end));
  });
  byId("marks").replaceChildren(...pieces, "\n"); // a last, empty line takes room too
}

export function choosePassage(passage) {
  chosen = passage;
}

export function scrollToChosen() {
  byId("marks").querySelector(".chosen")?.scrollIntoView({ block: "center" });
}
