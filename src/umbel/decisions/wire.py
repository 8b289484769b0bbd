"""Requests and responses as JSON."""

import json
from collections import Counter
from typing import Any, NoReturn

from umbel.decisions.answers import Answer, Answers
from umbel.errors import InputError

EXTRAS = ("readout", "heat", "loops", "window")  # of an answer; the protocol lacks them


def parse_json(text: str, source: str, first_line: int = 1) -> Any:
    """Strict where Python is lenient: a repeated key would lose a question or an option silently."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        values = dict(pairs)
        if len(values) < len(pairs):
            key = Counter(key for key, _ in pairs).most_common(1)[0][0]
            raise InputError(f"{source}: duplicate key {key!r}; question ids, option names and fields must be unique")
        return values

    def refuse(constant: str) -> NoReturn:
        raise InputError(f"{source}: {constant} is not valid JSON")

    try:
        return json.loads(text, object_pairs_hook=unique, parse_constant=refuse)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise InputError(f"{source}: broken JSON at line {line}, column {error.colno}: {error.msg}") from None
    except RecursionError:
        raise InputError(f"{source}: the JSON is nested too deeply") from None
    except InputError:
        raise
    except ValueError as error:  # a number with thousands of digits
        raise InputError(f"{source}: {error}") from None


def check_request(request: object) -> dict[str, Any]:
    if not isinstance(request, dict):
        raise InputError('a request must be a JSON object with "state" and "questions"')
    return request


def _answer_body(answer: Answer) -> dict[str, Any]:
    given = {key: vars(value) if key == "window" else value for key, value in vars(answer).items() if value is not None}
    return {"type": answer.type} | {f"x_{key}" if key in EXTRAS else key: value for key, value in given.items()}


def response_body(model: str, fingerprint: str, answers: Answers) -> dict[str, Any]:
    return {
        "model": model,
        "answers": {name: _answer_body(answer) for name, answer in answers.items()},
        "usage": {"input_tokens": answers.input_tokens, "output_tokens": 0},
        "x_fingerprint": fingerprint,
    }
