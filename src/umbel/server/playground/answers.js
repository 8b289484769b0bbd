// One answer: its verdict, its probabilities, and its passages.
import { button, element } from "./dom.js";
import { boxFigure } from "./photos.js";

const MOST_BARS = 5; // of a choice, until the rest are asked for

const percent = (p) => `${(100 * p).toFixed(1)}%`;
const likeliest = (bars) => bars.reduce((best, bar) => (bar[1] > best[1] ? bar : best));

function barsOf(answer) {
  if (answer.type === "noul") return [["yes", answer.noul], ["no", 1 - answer.noul]];
  if (answer.type === "box") return [["confidence", answer.confidence]];
  const bars = Object.entries(answer.probabilities);
  if (answer.type === "score") return bars.map(([level, p]) => [answer.legend[level], p]);
  return bars.sort((a, b) => b[1] - a[1]);
}

function verdictOf(answer, bars) {
  if (answer.type === "box") return Object.entries(answer.box).map(([side, at]) => `${side} ${at.toFixed(2)}`).join(", ");
  if (answer.type === "noul") return answer.noul > 0.5 ? "yes" : "no";
  return answer.choice ?? likeliest(bars)[0];
}

// Only levels that are numbers have a mean that reads as one of them.
function meanOf(answer, bars) {
  if (answer.type !== "score" || bars.some(([level]) => !Number.isFinite(Number(level)))) return [];
  const mean = bars.reduce((sum, [level, p]) => sum + Number(level) * p, 0);
  return [element("span", { className: "quiet" }, `mean ${mean.toFixed(2)}`)];
}

function bar([label, p]) {
  const filled = element("div", {});
  filled.style.width = `${100 * p}%`;
  const share = element("span", { className: "share", title: p }, percent(p));
  return element("div", { className: "bar" }, element("span", {}, label), element("div", { className: "track" }, filled), share);
}

function barList(answer, bars) {
  if (answer.type !== "choice" || bars.length <= MOST_BARS + 1) return bars.map(bar);
  const rest = bars.slice(MOST_BARS);
  const summary = element("summary", {}, `${rest.length} more, together ${percent(rest.reduce((sum, [, p]) => sum + p, 0))}`);
  return [...bars.slice(0, MOST_BARS).map(bar), element("details", {}, summary, ...rest.map(bar))];
}

function badges(answer, isCurrent, isTrained) {
  const badge = (text, className, title) => element("span", { className: `badge ${className}`, title }, text);
  return [
    !isCurrent && badge("out of date", "alarm", "Something has changed since this was asked. Ask again."),
    answer.x_sure === true && badge("sure", "good", "The model's certificate bounds how often such answers are wrong."),
    answer.x_sure === false && badge("not sure", "alarm", "The model's certificate does not cover this answer. Have a person check it."),
    isTrained && badge("trained", "", "The model was trained for this question."),
  ].filter(Boolean);
}

function passageList(passages, isCurrent, onPassage) {
  if (!passages.length) return [element("p", { className: "quiet" }, "No passage stands out.")];
  const items = passages.map((passage) => {
    const quote = button(passage.text, () => onPassage(passage), "passage");
    quote.disabled = !isCurrent || !passage.range;
    quote.title = passage.text;
    return element("li", {}, quote, element("span", { className: "quiet" }, passage.place));
  });
  return [element("ol", { className: "passages", ariaLabel: "Where the model looked" }, ...items)];
}

export function answerParts({ answer, passages, isTrained }, { isCurrent, photo, onPassage }) {
  const bars = barsOf(answer);
  const verdict = element("strong", {}, verdictOf(answer, bars));
  return [
    element("p", { className: "verdict" }, verdict, ...meanOf(answer, bars), ...badges(answer, isCurrent, isTrained)),
    ...(answer.type === "box" && isCurrent ? [boxFigure(photo, answer)] : []),
    ...barList(answer, bars),
    ...(passages ? passageList(passages, isCurrent, onPassage) : []),
  ];
}
