// A request as a body, and as code. Code names the key's variable and never holds the key.
export const body = ({ state, questions, images }, extra = "") =>
  `{"state": ${state}, "questions": ${JSON.stringify(questions, null, 2)}${images.length ? `, "images": ${JSON.stringify(images)}` : ""}${extra}}`;

const shellWord = (text) => `'${text.replaceAll("'", "'\\''")}'`;

// Outside its strings, JSON differs from Python in three words. Inside, Python lacks \/ and joins no surrogates.
const PYTHON_WORDS = { null: "None", true: "True", false: "False" };
const asPython = (json) =>
  json.replace(/"(?:[^"\\]|\\.)*"|null|true|false/g, (found) => PYTHON_WORDS[found] ?? JSON.stringify(JSON.parse(found)));

export const SNIPPETS = {
  curl: (request, root, needsKey) =>
    [
      `curl ${shellWord(`${root}/v1/systemone`)}`,
      "-H 'Content-Type: application/json'",
      ...(needsKey ? ['-H "Authorization: Bearer $UMBEL_API_KEY"'] : []),
      // A picture is too long for a command's argument.
      request.images.length ? `--data-binary @- <<'JSON'\n${body(request)}\nJSON` : `--data-binary ${shellWord(body(request))}`,
    ].join(" \\\n  "),

  python: ({ state, questions, images }, root, needsKey) =>
    `${needsKey ? "import os\n\n" : ""}from typesafe_sdk import TypeSafeClient  # pip install typesafe-sdk

client = TypeSafeClient(base_url=${JSON.stringify(root)}, api_key=${needsKey ? 'os.environ["UMBEL_API_KEY"]' : '"local"'}, timeout=120)
state = ${asPython(state)}
questions = ${asPython(JSON.stringify(questions, null, 4))}
response = client.system_one(state=state, questions=questions${images.length ? `, extra_body={"images": ${JSON.stringify(images)}}` : ""})
print(response.answers)
`,
};
