export const EXAMPLES = {
  "A ticket": {
    state:
      "I was charged twice for order 4471 and my card is now over its limit. This is the second time I have " +
      "written. Please refund the extra payment today.",
    questions: [
      { name: "refund", type: "noul", instructions: "Does the writer ask for money back?" },
      {
        name: "team",
        type: "choice",
        instructions: "Which team owns it?",
        criteria: "billing: charges, refunds\nshipping: parcels, delivery\ntech: bugs, logging in",
      },
      { name: "mood", type: "score", instructions: "How upset is the writer?", criteria: "calm\nannoyed\nfurious" },
    ],
  },
  "A log": {
    state:
      "02:00:01 backup started\n02:03:40 copied 18 of 40 tables\n02:03:41 warning: disk 97% full\n" +
      "02:04:12 error: no space left on device\n02:04:12 backup aborted\n",
    questions: [
      { name: "failed", type: "noul", instructions: "Did the backup fail?" },
      { name: "cause", type: "choice", instructions: "What went wrong?", criteria: "disk\nnetwork\npassword" },
    ],
  },
  "A JSON record": {
    json: true,
    state: JSON.stringify({ product: "kettle", review: "Boils fast and looks great. I would buy it again." }, null, 2),
    questions: [
      { name: "tone", type: "score", instructions: "What is the tone of `review`?", criteria: "negative\nmixed\npositive" },
    ],
  },
};
