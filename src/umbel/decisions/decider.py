"""Questions about a state become jobs for the engine, and its rows become answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from umbel.decisions.answers import Answer, Answers, answer
from umbel.decisions.boxes import box_answer, candidates
from umbel.decisions.prompts import Prompts
from umbel.decisions.questions import Box, Question, Questions, kind_of, read_questions
from umbel.decisions.readers import JobRows, Reader, Share
from umbel.decisions.readout import softmax
from umbel.engine.engine import Engine
from umbel.engine.snapshot import Snapshot
from umbel.tree.ids import Ids


@dataclass(frozen=True, eq=False)
class Inquiry:
    """A checked request."""

    stem: Ids
    questions: dict[str, Question]
    shares: list[Share]

    @property
    def input_tokens(self) -> int:
        return len(self.stem) + sum(share.prompt_tokens for share in self.shares)

    @property
    def longest_path(self) -> int:
        return max(max(share.jobs[0].path_lengths()) for share in self.shares)


class Decider:
    """A question goes to the first reader that accepts it. `temperatures` are by the kind of question."""

    def __init__(
        self, engine: Engine, prompts: Prompts, readers: Sequence[Reader], temperatures: Mapping[str, float]
    ) -> None:
        self.engine, self.prompts, self._readers, self._temperatures = engine, prompts, readers, temperatures

    def ask(self, stem: Ids, questions: Questions, start: Snapshot | None = None) -> Answers:
        return self.answer_all([self.prepare(stem, questions, start)])[0]

    def prepare(self, stem: Ids, questions: Questions, start: Snapshot | None = None) -> Inquiry:
        """`stem` comes from `prompts`. A caller that holds a point on it, from `engine`, passes that as `start`."""
        checked, shares = read_questions(questions), []
        readers = {name: next(r for r in self._readers if r.accepts(question)) for name, question in checked.items()}
        for reader in self._readers:
            if own := {name: question for name, question in checked.items() if readers[name] is reader}:
                shares.append(share := reader.share(stem, own))
                share.engine.check(share.jobs[0])
                if share.engine is self.engine:
                    share.jobs[0] = replace(share.jobs[0], start=start)
        return Inquiry(stem, checked, shares)

    def answer_all(self, inquiries: Sequence[Inquiry]) -> list[Answers]:
        """As one forest for each engine."""
        shares, rows = [share for inquiry in inquiries for share in inquiry.shares], dict[Share, JobRows]()
        for engine in dict.fromkeys(share.engine for share in shares):
            own = [share for share in shares if share.engine is engine]
            outcomes = iter(engine.run([job for share in own for job in share.jobs]))
            rows |= {share: [next(outcomes).rows for _ in share.jobs] for share in own}
        return [self.finish(inquiry, [rows[share] for share in inquiry.shares]) for inquiry in inquiries]

    def finish(self, inquiry: Inquiry, rows: Sequence[JobRows]) -> Answers:
        found: dict[str, Answer] = {}
        for share, own_rows in zip(inquiry.shares, rows, strict=True):
            loops = share.loops(own_rows)
            for name, scores in share.scores(own_rows).items():
                question = inquiry.questions[name]
                temperature = 1 if share.readout == "base" else self._temperatures.get(kind_of(question), 1)
                scores, half = [score / temperature for score in scores], len(scores) // 2
                if isinstance(question, Box):
                    corners = softmax(scores[:half]), softmax(scores[half:])
                    found[name] = box_answer(corners, candidates(inquiry.stem).shape[1], share.readout)
                else:
                    found[name] = answer(question, softmax(scores), share.readout, loops.get(name))
        return Answers({name: found[name] for name in inquiry.questions}, inquiry.input_tokens)

    def forget(self) -> None:
        for reader in self._readers:
            reader.forget()
