"""Finds the trained question that an asked one most resembles, and says how the two differ."""

from collections.abc import Mapping
from typing import NamedTuple

from umbel.decisions.content import as_text
from umbel.decisions.kinds import kind_of
from umbel.decisions.questions import Question
from umbel.support.plurals import first_few

MIN_LIKENESS = 0.6  # of a question that is taken for an edit of another
MAX_LISTED = 3  # options in a message
MAX_QUOTED = 40  # characters of a name


class Nearest(NamedTuple):
    """The known question that is most like an asked one."""

    name: str
    is_edited: bool  # the asked one has its id, or most of its words


def nearest(name: str, question: Question, known: Mapping[str, Question]) -> Nearest:
    if name in known:
        return Nearest(name, is_edited=True)
    words = _words(question)
    likeness = {known_name: _shared_share(words, _words(other)) for known_name, other in known.items()}
    best = max(likeness, key=likeness.__getitem__)
    return Nearest(best, likeness[best] >= MIN_LIKENESS)


def differences(question: Question, original: Question) -> str:
    """What was changed to make `question` of `original`, as a phrase such as "it adds the option 'legal'"."""
    kind, original_kind = kind_of(question), kind_of(original)
    if kind is not original_kind:
        return f"it is a {kind.name}, not a {original_kind.name}"
    now, before = _descriptions(question), _descriptions(original)
    options_by_verb = {
        "adds": [key for key in now if key not in before],
        "lacks": [key for key in before if key not in now],
        "rewords": [key for key in now if key in before and now[key] != before[key]],
    }
    noun = "level" if kind.is_ordinal else "option"
    changes = [f"{verb} the {_listed(noun, keys)}" for verb, keys in options_by_verb.items() if keys]
    if kind.is_ordinal and not changes and kind.option_names(question) != kind.option_names(original):
        changes.append("has its levels in another order")
    if _plain(question.instructions) != _plain(original.instructions):
        changes.append("has other instructions")
    return "it " + " and ".join(changes)


def quoted(name: str) -> str:
    return repr(name if len(name) <= MAX_QUOTED else f"{name[:MAX_QUOTED]}...")


def _plain(content: object) -> str:
    return as_text(content).strip()


def _descriptions(question: Question) -> dict[str, str]:
    """Each option's description, by what people call the option."""
    kind = kind_of(question)
    named = zip(kind.option_names(question), kind.ordered_options(question), strict=False)  # a box has no options
    return {name: _plain(option.description) for name, option in named}


def _words(question: Question) -> set[str]:
    kind = kind_of(question)
    names = [] if kind.is_binary else kind.option_names(question)  # all nouls would resemble each other
    texts = [_plain(question.instructions), *names, *_descriptions(question).values()]
    return set(" ".join(texts).casefold().split())


def _shared_share(first: set[str], second: set[str]) -> float:
    return len(first & second) / max(1, len(first | second))


def _listed(noun: str, keys: list[str]) -> str:
    return f"{noun}{'s' if len(keys) > 1 else ''} {first_few(list(map(quoted, keys)), MAX_LISTED)}"
