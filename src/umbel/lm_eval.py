"""A back end for lm-evaluation-harness, under the name `umbel`. It needs the package `lm-eval`.

`python -m umbel.lm_eval` is the harness's own command, with this back end registered.
"""

import inspect
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from umbel.engine.job import Job
from umbel.errors import InputError, ModelError
from umbel.generation.scoring import TokenScores, read_scores, scoring_branch
from umbel.loading import load
from umbel.model import Model, runtime_of
from umbel.support.batching import batches
from umbel.support.progress import Console, Progress
from umbel.text.messages import Messages, roles_and_contents
from umbel.tree.ids import join

__all__ = ["UmbelLM"]

Pair = tuple[list[int], list[int]]  # the ids of a context and of its continuation

CONTEXTS_IN_A_RUN = 64
TOKENS_IN_A_RUN = 16384
GENERATION_KEYS = {"until", "max_gen_toks", "do_sample", "temperature", "top_p"}
HARNESS_DEFAULT_DEVICE = "cuda:0"  # which it passes when the user names none


@register_model("umbel")
class UmbelLM(TemplateLM):  # type: ignore[misc]
    """An Umbel model for the harness. No result depends on the other requests, or on their order.

    `pretrained` is a `Model`, or a name that `umbel.load` gets with `options`. It needs no batch size, and runs no
    remote code, though it accepts both settings.

    The harness writes its own markup into prompts, so here, unlike in the rest of Umbel, text may spell control tokens.
    """

    def __init__(
        self,
        pretrained: Model | str | None = None,
        *,
        seed: int = 0,
        batch_size: object = None,
        max_batch_size: object = None,
        trust_remote_code: object = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if options.get("device") == HARNESS_DEFAULT_DEVICE:
            Console()("umbel: running on the CPU; for a GPU, give --device cuda")
            del options["device"]
        if unknown := sorted(set(options) - set(inspect.signature(load).parameters)):
            raise InputError(f"Umbel does not take {', '.join(unknown)}; its arguments are those of umbel.load")
        self._model = pretrained if isinstance(pretrained, Model) else load(pretrained, **options)
        self._seed = seed
        runtime = runtime_of(self._model)
        self._engine = runtime.engine
        self._tokenizer = runtime.encoder.tokenizer
        self._template = runtime.language_model.framing.template

    @property
    def eot_token_id(self) -> int:
        """The harness puts it before a text that has no context."""
        if not self._template.start_token:
            raise ModelError(f"{self._model.name} names no bos_token or eos_token, so every text needs a context")
        return self._tokenizer.markup(self._template.start_token)[0]

    @property
    def tokenizer_name(self) -> str:
        return self._model.name.replace("/", "__")

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        ids = self._tokenizer.markup(string)
        start = self._tokenizer.start
        if add_special_tokens is False or ids[: len(start)] == start:
            return ids
        return start + ids

    def apply_chat_template(self, chat_history: Messages, add_generation_prompt: bool = True) -> str:
        """The harness turns the last argument off exactly when the last message is a reply that is to go on."""
        roles, contents = roles_and_contents(chat_history)
        blanks = self._template.conversation(roles)
        return "".join(markup + text for markup, text in zip(blanks.markup, [*blanks.texts(contents), ""], strict=True))

    def _loglikelihood_tokens(
        self, requests: list[tuple[tuple[str, str], list[int], list[int]]], **_: Any
    ) -> list[tuple[float, bool]]:
        scores = self._scores([(context, continuation) for _, context, continuation in requests])
        return [(math.fsum(log_probabilities), is_greedy) for log_probabilities, is_greedy in scores]

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        """Each text's log-likelihood. One that is longer than the context is read in the harness's own windows."""
        windows = [self._windows(request.args[0]) for request in requests]
        scores = iter(self._scores([pair for pairs in windows for pair in pairs]))
        return [math.fsum(value for _ in pairs for value in next(scores).log_probabilities) for pairs in windows]

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        """Requests that are the same get different samples, each with the next seed."""
        groups = defaultdict(list)  # the indexes of the requests, by their settings
        repeats: Counter[str] = Counter()
        for index, request in enumerate(requests):
            groups[repr(request.args[1]), repeats[repr(request.args)]].append(index)
            repeats[repr(request.args)] += 1
        texts = [""] * len(requests)
        for (_, repeat), indexes in groups.items():
            settings = _generation_settings(requests[indexes[0]].args[1])
            prompts = [self.tok_encode(requests[index].args[0]) or [self.eot_token_id] for index in indexes]
            completions = self._model.generate(prompts, seed=self._seed + repeat, **settings)
            for index, completion in zip(indexes, completions, strict=True):
                texts[index] = completion.text
        return texts

    def _windows(self, text: str) -> list[Pair]:
        windows = get_rolling_token_windows(self.tok_encode(text), self.eot_token_id, self._model.context_length, 1)
        return list(map(make_disjoint_window, windows))

    def _scores(self, pairs: Sequence[Pair]) -> list[TokenScores]:
        """Runs each context once with all its continuations. Sorting brings those together that begin alike."""
        by_context = defaultdict(list)
        for index, (context, continuation) in enumerate(pairs):
            if continuation:
                by_context[tuple(context)].append(index)
        indexes_of = {}
        for shared, indexes in sorted(by_context.items()):
            job = Job(join(shared), [scoring_branch(join(pairs[index][1])) for index in indexes], cache=False)
            self._engine.check(job)  # all of them before any work
            indexes_of[job] = indexes

        scores = [TokenScores([], is_greedy=True)] * len(pairs)
        progress = Progress("scoring", len(indexes_of), Console())
        sizes = [len(job.stem) + job.branch_tokens() for job in indexes_of]
        for jobs in batches(indexes_of, sizes, CONTEXTS_IN_A_RUN, TOKENS_IN_A_RUN):
            indexes = [index for job in jobs for index in indexes_of[job]]
            found = read_scores(self._engine, [join(pairs[index][1]) for index in indexes], self._engine.run(jobs))
            for index, token_scores in zip(indexes, found, strict=True):
                scores[index] = token_scores
            progress.advance(len(jobs))
        return scores


def _generation_settings(given: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `Model.generate` for a task's `generation_kwargs`."""
    settings = normalize_gen_kwargs(given)
    if unknown := sorted(set(settings) - GENERATION_KEYS):
        raise InputError(f"Umbel cannot generate with {', '.join(unknown)}")
    return {
        "stop": [text for text in settings["until"] if text],
        "max_tokens": settings["max_gen_toks"],
        "temperature": settings.get("temperature", 1 if settings["do_sample"] else 0),
        "top_p": settings.get("top_p", 1),
    }


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
