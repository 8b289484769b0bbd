"""A tiny model with a template of the kind that Qwen3-Reranker has: it shows a query and a document."""

import tokenizers

from support.skeletons import write_checkpoint

PROMPT = (
    "<|im_start|>system\nSay yes or no.<|im_end|>\n<|im_start|>user\nQuery: {query}\nText: {document}<|im_end|>\n"
    "<|im_start|>assistant\n"
)


def write_reranker(folder):
    write_checkpoint(folder, "qwen3")
    by_role = "{{{{ messages | selectattr('role', 'eq', '{}') | map(attribute='content') | first }}}}"
    template = PROMPT.format(query=by_role.format("query"), document=by_role.format("document"))
    (folder / "chat_template.jinja").write_text(template + "\n")  # Jinja drops one line end
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(["no", "yes"])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder
