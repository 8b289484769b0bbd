"""What a training run can tell from its data before it starts: whether it can learn, and with which read-out."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from umbel.decisions.kinds import kind_of
from umbel.decisions.questions import Question, images_of, wording
from umbel.decisions.readouts.heads import suits_shared_head
from umbel.errors import InputError
from umbel.support.plurals import counted, first_few
from umbel.training.data import Dataset, Example, by_state

MIN_STATES = 10
MIN_CLASS_STATES = 5
NAMES_IN_A_NOTE = 8


def starts_from_names(question: Question) -> bool:
    """Whether its options' words tell a sentence encoder what they mean. Yes, no and a scale's levels do not."""
    kind = kind_of(question)
    return not (kind.is_binary or kind.is_ordinal or kind.points_into_image or images_of(question))


def check_learnable(data: Dataset, heads_only: bool, excused: Collection[str] = ()) -> None:
    """Refuses data with too few rows or classes. With `heads_only`, each question must suit a head of its own.

    The questions whose ids are `excused` need no labels.
    """
    if heads_only and data.points_into_images():
        raise InputError(
            f"{data.source} has boxes, which a head cannot learn; use --method lora with a pointing read-out"
        )
    state_count = len(by_state(data.examples))
    if state_count < MIN_STATES and not excused:
        raise InputError(
            f"{data.source}: too few rows: there are {state_count} different text(s), and training needs {MIN_STATES}"
        )
    if heads_only:
        _check_fixed(data)
    for name in dict.fromkeys([*data.expected_ids, *data.by_question]):
        if name in excused:
            continue
        examples = data.by_question.get(name, [])
        # Tuned weights serve all questions, so there one question may have few rows.
        if heads_only or not examples:
            _check_enough_states(data.source, name, examples)
        if heads_only or len(examples) >= MIN_STATES:
            _check_two_classes(data.source, name, examples)


def _check_fixed(data: Dataset) -> None:
    for name, examples in data.by_question.items():
        first = wording(examples[0].labels[name].question)
        for example in examples:
            if wording(example.labels[name].question) != first:
                raise InputError(
                    f"{data.source}, line {example.line}: question {name!r} differs from line {examples[0].line}, "
                    "but a head fits one fixed question; use --method lora"
                )


def check_distinct(questions: Mapping[str, Question]) -> None:
    """A head is found by its question's wording, so no two may share one."""
    name_of: dict[str, str] = {}  # by wording
    for name, question in questions.items():
        first = name_of.setdefault(wording(question), name)
        if first != name:
            raise InputError(f"questions {first!r} and {name!r} read the same, so one head would answer both")


def _check_enough_states(source: str, name: str, examples: Sequence[Example]) -> None:
    count = len(by_state(examples))
    if count < MIN_STATES:
        raise InputError(f"{source}: too few rows: {name!r} has {count} different text(s) and needs {MIN_STATES}")


def _check_two_classes(source: str, name: str, examples: Sequence[Example]) -> None:
    labels = [example.labels[name] for example in examples]
    classes = {kind_of(label.question).option_names(label.question)[label.best] for label in labels}
    targets = {label.target for label in labels}  # soft labels and boxes can differ within one class
    if len(classes) == 1 and len(targets) == 1:
        raise InputError(f"{source}: one class only: every label of {name!r} is {classes.pop()!r}")


def small_class_notes(name: str, question: Question, counts: Sequence[float], knows_names: bool) -> Iterator[str]:
    """Names the options that have too few texts. `knows_names` if the head has also learnt from the options' words."""
    options = dict(zip(kind_of(question).option_names(question), counts, strict=True))
    if not any(counts):
        yield f"{name!r} has no labels, so its head rests on the names and descriptions of its options"
        return
    if unseen := [repr(option) for option, count in options.items() if not count]:
        outcome = "knows that only from its name and description" if knows_names else "cannot learn when that is right"
        yield f"{name!r} has no row for {first_few(unseen, NAMES_IN_A_NOTE)}, so its head {outcome}"
    small = sorted((count, option) for option, count in options.items() if 0 < count < MIN_CLASS_STATES)
    if small:
        listed = first_few([f"{option!r} ({counted(round(count), 'row')})" for count, option in small], NAMES_IN_A_NOTE)
        yield f"{name!r} has too few rows to learn {listed} well; aim for {MIN_CLASS_STATES} or more of each"


class HeadQuestions(NamedTuple):
    """How heads would share out the data's questions."""

    fixed: dict[str, Question]  # each gets a head of its own
    any_noul: bool  # the rest share one


def head_questions(data: Dataset) -> HeadQuestions | None:
    """The heads that would answer all of the data's questions, or None if heads cannot."""
    candidates = data.fixed_questions()
    uses = Counter(map(wording, candidates.values()))
    fixed = {
        name: question
        for name, question in candidates.items()
        if uses[wording(question)] == 1 and len(by_state(data.by_question[name])) >= MIN_STATES
    }
    rest = [label.question for example in data.examples for name, label in example.labels.items() if name not in fixed]
    if not all(map(suits_shared_head, rest)):
        return None
    # With a shared head, all heads read their questions, and they cannot see images there.
    if rest and any(map(images_of, fixed.values())):
        return None
    return HeadQuestions(fixed, any_noul=bool(rest))


def choose_readout(data: Dataset) -> str:
    """Heads learn most from few rows. Options that vary by row need label logits."""
    if data.points_into_images():
        return "pointer"
    return "head" if head_questions(data) else "labels"
