"""Scores documents by how well they answer a query. A document's score does not depend on the others."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from umbel.decisions.content import Content, render
from umbel.decisions.exponential import exps
from umbel.decisions.probability import softmax
from umbel.decisions.prompts import Prompts
from umbel.engine.engine import Engine
from umbel.engine.job import Branch, Job, Outcome
from umbel.errors import ContextError, InputError, ModelError
from umbel.generation.scoring import read_scores, scoring_branch
from umbel.io.documents import Document
from umbel.support.batching import batches
from umbel.text.chat import Blanks
from umbel.text.tokenizer import Tokenizer
from umbel.tree.ids import Ids, join, shared_length

WRITE_A_QUESTION = "Write a question that this text answers."
QUESTION_START = "Question:"
# A run holds its documents' states until it ends, so a long list goes a few at a time.
DOCUMENTS_IN_A_RUN = 64
TOKENS_IN_A_RUN = 4096


class Query(NamedTuple):
    """A checked query, with its ids as the ranker uses them."""

    text: str
    ids: Ids


class Ranker(ABC):
    """Ranks in the steps that a `Decider` takes: `plan` makes a job for each document, and `scores` reads the rows."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    def rank(self, query: str, documents: Iterable[Content]) -> list[tuple[int, float]]:
        checked = self.read_query(query)
        if isinstance(documents, str | Mapping | Document) or not isinstance(documents, Iterable):
            raise InputError(f"documents must be a list, not {type(documents).__name__}")
        jobs = [self.plan(checked, document, index) for index, document in enumerate(documents)]
        scores = []
        for batch in batches(jobs, [max(job.path_lengths()) for job in jobs], DOCUMENTS_IN_A_RUN, TOKENS_IN_A_RUN):
            scores += self.scores(checked, self.engine.run(batch))
        return best_first(scores)

    def read_query(self, query: object) -> Query:
        if not isinstance(query, str) or not query.strip():
            raise InputError("the query must be text, and not empty")
        return Query(query, self._query_ids(query))

    def plan(self, query: Query, document: Content, index: int) -> Job:
        """The job for the document at `index`, which an error names."""
        try:
            job = self._job(query, document)
            self.engine.check(job)
        except ContextError as error:
            error.add_note(f"It is document {index} that is too long.")
            raise
        except InputError as error:
            raise type(error)(f"document {index}: {error}") from None
        return job

    def scores(self, query: Query, outcomes: Iterable[Outcome]) -> list[float]:
        """Each is from 0 to 1."""
        return [self._score(query, outcome) for outcome in outcomes]

    @abstractmethod
    def _score(self, query: Query, outcome: Outcome) -> float: ...

    @abstractmethod
    def _query_ids(self, query: str) -> Ids: ...

    @abstractmethod
    def _job(self, query: Query, document: Content) -> Job: ...


class LikelihoodRanker(Ranker):
    """For any language model: the mean probability (geometric) of the query's tokens, as a question on the document.

    The document comes first, as in `ask`, so the cache spares it for later queries and questions.
    """

    def __init__(self, engine: Engine, prompts: Prompts) -> None:
        super().__init__(engine)
        self._prompts = prompts
        self._invitation = prompts.turn(WRITE_A_QUESTION, QUESTION_START)

    def _score(self, query: Query, outcome: Outcome) -> float:
        (scores,) = read_scores(self.engine, [query.ids], [outcome])
        return exps([math.fsum(scores.log_probabilities) / len(query.ids)])[0]

    def _query_ids(self, query: str) -> Ids:
        return join(self._prompts.words(" " + query.strip()))

    def _job(self, query: Query, document: Content) -> Job:
        return Job(join(self._prompts.stem(document), self._invitation), [scoring_branch(query.ids)])


class TemplateRanker(Ranker):
    """For a reranker, such as Qwen3-Reranker: the probability of "yes" against "no" after the model's own prompt."""

    def __init__(self, engine: Engine, tokenizer: Tokenizer, template: Blanks) -> None:
        super().__init__(engine)
        self._tokenizer = tokenizer
        self._template = template
        self._no_and_yes = join(tokenizer.text("no"), tokenizer.text("yes"))
        if len(self._no_and_yes) != 2:
            raise ModelError('this reranker has no tokens for "no" and "yes", from which its score would be read')

    def _score(self, query: Query, outcome: Outcome) -> float:
        (logits,) = self.engine.logits(outcome.branch_rows[0], self._no_and_yes)
        return softmax(logits.tolist())[1]

    def _query_ids(self, query: str) -> Ids:
        """The prompt with no document, whose beginning all documents share."""
        return self._prompt(query, "")

    def _job(self, query: Query, document: Content) -> Job:
        text = render(document, self.engine.decoder.context)
        if text.images:
            raise InputError("a reranker takes text, not images")
        path = self._prompt(query.text, str(text))
        shared = shared_length(path, query.ids)
        return Job(path[:shared], [Branch(path[shared:])])

    def _prompt(self, query: str, document: str) -> Ids:
        texts = self._template.texts([query, document])
        return join(self._tokenizer.filled(self._template.markup, texts, self.engine.decoder.context))


def best_first(scores: Sequence[float]) -> list[tuple[int, float]]:
    """Each score with its index. Equal scores keep their order."""
    return sorted(enumerate(scores), key=lambda entry: -entry[1])
