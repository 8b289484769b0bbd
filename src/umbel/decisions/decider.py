"""Questions about a state become jobs for the engine, and its rows become answers."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from umbel.decisions.answers import Answers
from umbel.decisions.assurance import Assurance
from umbel.decisions.content import Content, render
from umbel.decisions.evidence.search import MAX_PASSAGES, Finder, Part, Search, SearchPlan
from umbel.decisions.evidence.source import Source
from umbel.decisions.kinds import kind_of
from umbel.decisions.kinds.base import Scores
from umbel.decisions.prompts import Prompts
from umbel.decisions.questions import Question, Questions, read_questions
from umbel.decisions.readouts.base import UNTRAINED, AnyReadout, Outcomes, ReadoutPlan, TokenisedState
from umbel.decisions.request import Assignment, Route, longest_path
from umbel.decisions.request import PreparedRequest as PreparedRequest
from umbel.decisions.rich_text import RichText
from umbel.decisions.style import Style
from umbel.decisions.windows import MAX_TOKENS, Window, spans, window_size
from umbel.engine.engine import Engine
from umbel.engine.job import Job, Outcome
from umbel.errors import ContextError, InputError, NoVisionError
from umbel.support.arguments import whole_number
from umbel.support.deferred import Deferred
from umbel.text.sentence_encoder import Pieces, SentenceEncoder
from umbel.tree.ids import NO_IDS, Ids
from umbel.tree.tokens import tiles_of

FIRST_WORDS = 12  # tokens that name a window


@dataclass(frozen=True, eq=False)
class DecoderSide:
    """A decoder, and the ways to ask it. The last of its read-outs takes any question."""

    engine: Engine
    prompts: Prompts
    readouts: Sequence[AnyReadout]
    temperatures: Mapping[str, float]  # by the kind of question
    style: Style  # of the untrained read-out, with its own temperatures
    window_tokens: int | None  # a question whose path would be longer is answered on windows of the state
    window_by_evidence: bool  # of those, the one with its best passage decides


@dataclass(frozen=True, eq=False)
class EncoderSide:
    """A sentence encoder, and the read-outs that need nothing else. It has none if heads read the decoder too."""

    encoder: SentenceEncoder
    readouts: Sequence[AnyReadout]
    temperatures: Mapping[str, float]

    def answers(self, question: Question) -> bool:
        return any(readout.accepts(question) for readout in self.readouts)


class Decider:
    """Answers questions in three steps: `prepare` plans jobs, the engine runs them, and `finish` reads the answers.

    A question goes to the first read-out that accepts it. The encoder's come first, and the decoder is not touched
    unless a question is left for it.
    """

    def __init__(
        self,
        decoder_side: Deferred[DecoderSide],
        encoder_side: EncoderSide | None,
        finder: Deferred[Finder],
        assurance: Assurance,
        *,
        has_windows: bool,
    ) -> None:
        self._decoder_side = decoder_side
        self._encoder_side = encoder_side
        self._finder = finder
        self.assurance = assurance
        self.has_windows = has_windows

    @property
    def engine(self) -> Engine:
        return self._decoder_side.get().engine

    @property
    def prompts(self) -> Prompts:
        return self._decoder_side.get().prompts

    @property
    def finder(self) -> Finder:
        return self._finder.get()

    @property
    def window_tokens(self) -> int | None:
        return self._decoder_side.get().window_tokens if self.has_windows else None

    @property
    def points_into_images(self) -> bool:
        return any(readout.points_into_images for readout in self._decoder_side.get().readouts)

    def ask(self, state: Content, questions: Questions, evidence: int = 0) -> Answers:
        (answers,) = self.answer_all([self.prepare(state, self.assign(questions, evidence))])
        return answers

    def prepare(self, state: Content | Ids, questions: Questions | Assignment) -> PreparedRequest:
        """`assign`, `tokenise` and `plan` in one. The state may also be a stem that `prompts` has made."""
        assignment = questions if isinstance(questions, Assignment) else self.assign(questions)
        if isinstance(state, np.ndarray):
            return self.plan(self._of_stem(state, assignment), assignment)
        return self.plan(self.tokenise(state, assignment), assignment)

    def assign(self, questions: Questions, evidence: int = 0) -> Assignment:
        """Checks the questions, and finds the read-out for each. Each answer is to have up to `evidence` passages."""
        count = whole_number("evidence", evidence, 0, MAX_PASSAGES)
        checked = read_questions(questions)
        self.assurance.check(checked, self._is_trained_for)  # before a decoder is loaded for a question without a head
        routes = {name: self._route(name, question) for name, question in checked.items()}
        return Assignment(routes, self._search(routes, count))

    def tokenise(self, state: Content, assignment: Assignment, stem: Ids | None = None) -> TokenisedState:
        """The state's tokens for the models that these questions need. A caller that has its `stem` may pass that."""
        pieces = self._pieces(render(state, MAX_TOKENS)) if assignment.reads_pieces else ()
        if not assignment.reads_stem:
            return TokenisedState(NO_IDS, pieces)
        stem = self.prompts.stem(state) if stem is None else stem
        return TokenisedState(stem, pieces, Source(state) if assignment.search else None)

    def plan(self, state: TokenisedState, assignment: Assignment) -> PreparedRequest:
        """Plans the jobs that answer the questions."""
        request = PreparedRequest(state.stem, assignment, assignment.plans(state))
        parts: Mapping[Window | None, Part] = {None: Part(state.stem, list(assignment.questions))}
        limit = self.window_tokens if assignment.reads_stem else None
        if limit and request.longest_path > limit and not tiles_of(state.stem):
            request, parts = self._in_windows(state, assignment, limit)
        if assignment.search and (searched := assignment.search.parts_to_read(parts)):
            if state.source is None:
                raise InputError("evidence is a passage of text, so it cannot be given for a state of token ids")
            request = replace(request, search=SearchPlan(assignment.search, state.source, searched))
        for job in request.jobs:
            self.engine.check(job)
        return request

    def answer_all(self, requests: Sequence[PreparedRequest], cache: bool = True) -> list[Answers]:
        """Runs the requests as one forest. Without `cache`, and for windows, only what their states share is kept."""
        jobs: dict[Job, Job] = {}  # each as it was planned, and as it is run
        for request in requests:
            is_cached = cache and not request.windows
            jobs |= {job: job if is_cached else replace(job, cache=False) for job in request.jobs}
        outcomes: list[Outcome] = self.engine.run(list(jobs.values())) if jobs else []
        return self._finish_all(requests, dict(zip(jobs, outcomes, strict=True)))

    def finish(self, request: PreparedRequest, outcomes: Outcomes) -> Answers:
        """Reads the answers from the outcomes of the request's jobs. A sentence encoder runs in this step."""
        return self._finish_all([request], outcomes)[0]

    def forget(self) -> None:
        """Frees what the read-outs remember of earlier requests."""
        for side in (self._decoder_side.if_made, self._encoder_side):
            if side:
                for readout in side.readouts:
                    readout.forget()

    def _route(self, name: str, question: Question) -> Route:
        side: EncoderSide | DecoderSide
        if self._encoder_side and self._encoder_side.answers(question):
            side = self._encoder_side
        else:
            side = self._decoder_side.get()
        readout = next(readout for readout in side.readouts if readout.accepts(question))
        temperatures = self._decoder_side.get().style.temperatures if readout.name == UNTRAINED else side.temperatures
        temperature = temperatures.get(kind_of(question).name, 1)
        return Route(question, readout, temperature, self.assurance.guarantee_of(name, question))

    def _search(self, routes: Mapping[str, Route], count: int) -> Search | None:
        """The search for `count` passages behind each answer, or for the window that decides. None if neither."""
        searchable = {}
        for name, route in routes.items():
            if route.readout.reads_stem:
                searchable[name] = route.question
            elif count:
                raise InputError(f"question {name!r} can have no evidence: its head reads only a sentence encoder")
        if not searchable:  # so the decoder need not be loaded
            return None
        chooses_windows = self._decoder_side.get().window_by_evidence
        if count or chooses_windows:
            return Search(self.finder, searchable, count, chooses_windows)
        return None

    def _is_trained_for(self, question: Question) -> bool:
        """Whether the first of all read-outs takes it."""
        if self._encoder_side and self._encoder_side.readouts:
            return self._encoder_side.answers(question)
        return self._decoder_side.get().readouts[0].accepts(question)

    def _finish_all(self, requests: Sequence[PreparedRequest], outcomes: Outcomes) -> list[Answers]:
        plans_by_readout: defaultdict[AnyReadout, list[ReadoutPlan]] = defaultdict(list)
        for request in requests:
            for plan, readout in request.readouts.items():
                plans_by_readout[readout].append(plan)
        scores: dict[ReadoutPlan, dict[str, Scores]] = {}
        for readout, plans in plans_by_readout.items():
            scores.update(zip(plans, readout.scores_of(plans, outcomes), strict=True))
        return [request.answers(scores, outcomes) for request in requests]

    def _pieces(self, text: RichText) -> Pieces:
        assert self._encoder_side is not None
        encoder = self._encoder_side.encoder
        if text.images:
            raise NoVisionError(
                f"there is an image, but these questions' heads read {encoder.reference.name}, which takes text only"
            )
        return encoder.tokenizer.pieces(str(text), MAX_TOKENS)

    def _of_stem(self, stem: Ids, assignment: Assignment) -> TokenisedState:
        """A state that is known only by the decoder's tokens. The encoder reads the text that they spell."""
        if not assignment.reads_pieces:
            return TokenisedState(stem)
        if tiles_of(stem):
            raise NoVisionError("there is an image, but these questions' heads read text only")
        text = self.prompts.decode(self.prompts.state_of(stem).tolist())
        return TokenisedState(stem, self._pieces(RichText.of(text)))

    def _in_windows(
        self, whole: TokenisedState, assignment: Assignment, limit: int
    ) -> tuple[PreparedRequest, dict[Window | None, Part]]:
        """Plans each question by its own length alone: on the whole state if that fits, and otherwise on windows."""
        prompts = self.prompts
        state = prompts.state_of(whole.stem)
        if len(state) > MAX_TOKENS:
            raise ContextError(len(state), MAX_TOKENS)
        fitting = set()
        by_window_size: defaultdict[int, set[str]] = defaultdict(set)
        for name in assignment.questions:
            path_tokens = longest_path(assignment.only([name]).plans(whole))
            if path_tokens <= limit:
                fitting.add(name)
            else:
                by_window_size[window_size(limit, path_tokens - len(state))].add(name)

        plans = assignment.only(fitting).plans(whole)
        windows: dict[ReadoutPlan, Window] = {}
        parts: dict[Window | None, Part] = {None: Part(whole.stem, sorted(fitting))} if fitting else {}
        for size, names in by_window_size.items():
            group = assignment.only(names)
            cuts = spans(len(state), size)
            for number, (start, end) in enumerate(cuts, 1):
                begins = prompts.decode(state[start : start + FIRST_WORDS].tolist())
                window = Window(number, len(cuts), start, end, begins)
                stem = prompts.stem_of_ids(state[start:end])
                window_plans = group.plans(self._of_stem(stem, group))
                plans |= window_plans
                windows |= dict.fromkeys(window_plans, window)
                parts.setdefault(window, Part(stem, [])).names.extend(group.questions)
        return PreparedRequest(whole.stem, assignment, plans, windows), parts
