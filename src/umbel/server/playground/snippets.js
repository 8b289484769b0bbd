// A request as code. Code names a photo's file and the key's variable, and holds neither.
import { questionsJson, requestJson, stateJson } from "./request.js";

const shellWord = (text) => `'${text.replaceAll("'", "'\\''")}'`;

// Outside its strings, JSON differs from Python in three words. Inside, Python lacks \/ and joins no surrogates.
const PYTHON_WORDS = { null: "None", true: "True", false: "False" };
const asPython = (json) =>
  json.replace(/"(?:[^"\\]|\\.)*"|null|true|false/g, (found) => PYTHON_WORDS[found] ?? JSON.stringify(JSON.parse(found)));

function curl(work, root, needsKey) {
  const { photos } = work.document;
  const body = requestJson(work.model, stateJson(work.document), work.questions);
  const command = [
    `curl ${shellWord(`${root}/v1/systemone`)}`,
    "-H 'Content-Type: application/json'",
    ...(needsKey ? ['-H "Authorization: Bearer $UMBEL_API_KEY"'] : []),
    "--data-binary @-",
  ].join(" \\\n  ");
  // The body goes through a pipe, since it may be too long for a program's argument.
  const print = (text) => `printf %s ${shellWord(text)}`;
  if (!photos.length) return `${print(body)} | ${command}`;
  const encoded = photos.map(({ name }) => `base64 < ${shellWord(name)} | tr -d '\\r\\n'`).join(`\n${print('", "')}\n`);
  return `{\n${print(`${body.slice(0, -1)}, "images": ["`)}\n${encoded}\n${print('"]}')}\n} | ${command}`;
}

function python(work, root, needsKey) {
  const names = work.document.photos.map(({ name }) => JSON.stringify(name));
  const imports = [names.length && "import base64", needsKey && "import os", names.length && "from pathlib import Path"].filter(Boolean);
  const key = needsKey ? 'os.environ["UMBEL_API_KEY"]' : '"local"';
  const images = `images = [base64.b64encode(Path(name).read_bytes()).decode() for name in [${names.join(", ")}]]`;
  const more = names.length ? ', extra_body={"images": images}' : "";
  return [
    ...(imports.length ? [...imports, ""] : []),
    "from typesafe_sdk import TypeSafeClient  # pip install typesafe-sdk",
    "",
    `client = TypeSafeClient(base_url=${JSON.stringify(root)}, api_key=${key}, timeout=600)`,
    `state = ${asPython(stateJson(work.document))}`,
    `questions = ${asPython(questionsJson(work.questions))}`,
    ...(names.length ? [images] : []),
    `response = client.system_one(model=${JSON.stringify(work.model)}, state=state, questions=questions${more})`,
    "print(response.answers)",
    "",
  ].join("\n");
}

export const SNIPPETS = { curl, python };
