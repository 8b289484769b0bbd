// The card of one question: its fields, what the model says of it, and its answer.
import { answerParts } from "./answers.js";
import { button, byId, element } from "./dom.js";
import { LISTS } from "./request.js";

const LIST_LABELS = { choice: "Options, one on each line", score: "Levels, one on each line, lowest first" };
const SIDES = [["true", "What yes means"], ["false", "What no means"]];

export class Card {
  // `on` has what to do when the question is edited or removed, a passage is clicked, or a near miss is mended.
  constructor(question, on) {
    this.question = question;
    this.on = on;
    this.node = byId("question").content.firstElementChild.cloneNode(true);
    this.shownAnswer = null;

    this.bind("text", question.text, (value) => (question.text = value));
    this.bind("id", question.id, (value) => (question.id = value));
    this.bind("options", question.options.join("\n"), (value) => {
      question.options = value.split("\n").map((line) => line.trim()).filter(Boolean);
      this.showDescriptions();
    });
    this.bind("type", question.type, (value) => {
      question.type = value;
      this.showDescriptions();
      if (LISTS[value]) this.part("details").open = true;
    });
    this.field("remove").addEventListener("click", () => on.remove(question));
    this.showDescriptions();
  }

  part(selector) {
    return this.node.querySelector(`:scope > ${selector}`);
  }

  field(name) {
    return this.node.querySelector(`[name=${name}]`);
  }

  bind(name, value, store) {
    this.field(name).value = value;
    this.field(name).addEventListener("input", ({ target }) => {
      store(target.value);
      this.on.edit(this.question);
    });
  }

  showDescriptions() {
    const { question } = this;
    const ofOptions = question.options.map((name) => [name, `What "${name}" means`]);
    const described = { noul: SIDES, choice: ofOptions }[question.type] ?? [];
    const fields = described.map(([name, label]) => {
      const input = element("input", { value: new Map(question.descriptions).get(name) ?? "", placeholder: "optional" });
      input.addEventListener("input", () => {
        question.descriptions = [...new Map(question.descriptions).set(name, input.value)];
        this.on.edit(question);
      });
      return element("label", {}, label, input);
    });
    this.node.querySelector(".descriptions").replaceChildren(...fields);
  }

  update({ hue, model, isCurrent, photo }) {
    const { type, options, id, last } = this.question;
    this.node.className = hue;
    this.node.ariaLabel = `Question ${id}`;
    this.field("remove").ariaLabel = `Remove question ${id}`;
    const box = this.field("type").querySelector("[value=box]");
    box.hidden = box.disabled = !model?.finds_boxes;
    this.node.querySelector(".options").hidden = !LISTS[type];
    this.node.querySelector(".options span").textContent = LIST_LABELS[type] ?? "";
    const list = LISTS[type] ? `${options.length} ${LISTS[type]}${options.length === 1 ? "" : "s"}` : "details";
    this.part("details > summary").textContent = `${id}: ${list}`;

    // Drawing an answer anew would take the focus from its passages.
    if (this.shownAnswer?.last === last && this.shownAnswer.isCurrent === isCurrent) return;
    this.shownAnswer = { last, isCurrent };
    this.part(".answer").classList.toggle("stale", !isCurrent);
    this.part(".answer").replaceChildren(...(last ? answerParts(last, { isCurrent, photo, onPassage: this.on.passage }) : []));
  }

  // `advice` is what the server says of the question, if anything.
  showAdvice(advice, model) {
    const parts = [];
    if (advice?.near_miss) {
      const { id, how } = advice.near_miss;
      const mend = button("Use the model's own", () => this.on.mend(this.question, id), "link");
      parts.push(`This is nearly the model's own question "${id}", but ${how.replace("a noul", "yes or no")}. The model was neither trained nor certified for this version. `, mend);
    } else if (advice && !advice.is_known && model.questions.length) {
      parts.push("This is not one of the model's own questions.");
    }
    if (advice?.loads_model) parts.push(" Asking it first loads a general model, which may be a long download.");
    this.part(".advice").replaceChildren(...parts);
  }

  // Returns the field at which the problem is shown.
  showProblem({ message, field }) {
    const line = this.node.querySelector(`.problem[data-field=${field}]`);
    line.textContent = message;
    if (line.closest("details")) this.part("details").open = true;
    return this.field(field);
  }
}
