"""A model as a notebook shows it."""

from collections.abc import Mapping
from typing import Any

from umbel.decisions.certificate_words import certificate_lines
from umbel.decisions.content import as_text
from umbel.decisions.kinds import kind_of
from umbel.decisions.questions import Question
from umbel.runtime.runtime import Runtime
from umbel.support import notebook
from umbel.support.plurals import counted, first_few

NAMES_SHOWN = 6  # of a question's options


def model_html(runtime: Runtime) -> str:
    """Its name, its own questions with how they did in training, and its certificate."""
    parts = [notebook.heading(f"Umbel model {runtime.name}, {runtime.precision}")]
    held_out = (runtime.adapter.training or {}).get("held_out", {}).get("questions", {})
    if questions := runtime.questions:
        rows = [
            (name, as_text(question.instructions), _options(question), _accuracy(held_out.get(name)))
            for name, question in questions.items()
        ]
        parts.append(notebook.table(rows, titles=("id", "question", "answers", "accuracy on held-out rows")))
    if runtime.certificate:
        parts.append(notebook.lines(certificate_lines(runtime.certificate)))
    return notebook.display(*parts)


def _options(question: Question) -> str:
    return first_few(kind_of(question).option_names(question), NAMES_SHOWN)


def _accuracy(figures: Mapping[str, Any] | None) -> str:
    return f"{figures['accuracy']:.3f} on {counted(figures['n'], 'row')}" if figures else "not measured"
