const choice = (id, text, descriptions) => ({ id, text, type: "choice", options: descriptions.map(([name]) => name), descriptions });

export const EXAMPLES = {
  "A lease": {
    text: `FLAT LEASE

1. The tenant pays 950 euros on the first day of each month.

2. The lease runs for one year from 1 March. After that, either side may end it with three months' written notice.

3. The tenant may keep one cat or one small dog. Other animals need the landlord's consent.

4. The tenant must not sublet the flat, or offer it on a holiday site.

5. The landlord repairs the heating, the pipes and the roof at the landlord's own cost. The tenant replaces light bulbs and fuses.

6. The deposit is two months' rent. It is returned within 30 days after the keys are handed back.`,
    questions: [
      { id: "cat", text: "May the tenant keep a cat?" },
      { id: "sublet", text: "May the tenant sublet the flat?" },
      { id: "heating", type: "choice", text: "Who pays if the heating breaks?", options: ["the landlord", "the tenant"] },
    ],
  },
  "A ticket": {
    text:
      "I was charged twice for order 4471 and my card is now over its limit. This is the second time I have " +
      "written. Please refund the extra payment today.",
    questions: [
      { id: "refund", text: "Does the writer ask for money back?" },
      choice("team", "Which team owns it?", [["billing", "charges, refunds"], ["shipping", "parcels, delivery"], ["tech", "bugs, logging in"]]),
      { id: "mood", type: "score", text: "How upset is the writer?", options: ["calm", "annoyed", "furious"] },
    ],
  },
  "A JSON record": {
    isJson: true,
    text: JSON.stringify({ product: "kettle", review: "Boils fast and looks great. I would buy it again." }, null, 2),
    questions: [{ id: "tone", type: "score", text: "What is the tone of `review`?", options: ["negative", "mixed", "positive"] }],
  },
};
