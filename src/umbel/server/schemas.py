"""The wire format's schemas. They check requests, and describe the API."""

import operator
from collections.abc import Callable
from dataclasses import fields
from functools import reduce
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError, create_model
from pydantic.json_schema import JsonSchemaMode, models_json_schema
from pydantic_core import ErrorDetails

from umbel.decisions.evidence.search import MAX_PASSAGES
from umbel.decisions.kinds import KINDS
from umbel.decisions.kinds.base import Kind
from umbel.decisions.passage import Passage
from umbel.decisions.rich_text import RichText
from umbel.decisions.windows import Window
from umbel.decisions.wire import wire_name
from umbel.server.replies import Refusal, problem

JsonContent = Annotated[Any, Field(description="Text, or any JSON value.")]
QuestionId = Annotated[str, StringConstraints(min_length=1)]

MAX_PROBLEMS = 10  # that one refusal lists
COMMON_ANSWER_FIELDS: dict[str, Any] = {
    "readout": (str, Field(description="`base`, or the trained read-out that gave the answer.")),
    "loops": (int | None, Field(None, description="The loops that a looped adapter took.")),
    "window": (Window | None, Field(None, description="With --windows, the part of a long state that decided.")),
    "sure": (bool | None, Field(None, description="If the question is certified: whether its bound covers this.")),
    "evidence": (list[Passage] | None, Field(None, description="If asked for: where the model looked, best first.")),
}
EXAMPLE: Any = {
    "state": "I was charged twice for one order.",
    "questions": {
        "refund": {"type": "noul", "instructions": "Is a refund due?"},
        "team": {"type": "choice", "instructions": "Which team owns it?", "criteria": {"billing": None, "tech": None}},
    },
}
RERANK_EXAMPLE: Any = {"query": "When do refunds arrive?", "documents": ["We ship daily.", "Refunds take five days."]}


class Schema(BaseModel):
    """The base of all schemas. No value is converted to fit its type."""

    model_config = ConfigDict(strict=True)


def _question_schema(kind: Kind[Any, Any]) -> type[BaseModel]:
    """Makes the schema of a kind's question."""
    properties: dict[str, Any] = {"type": (Literal[kind.name], ...), "instructions": (JsonContent, None)}
    if kind.wire_criteria:
        properties["criteria"] = (kind.wire_criteria.annotation, Field(**kind.wire_criteria.constraints))
    name = f"{kind.question_type.__name__}Question"
    summary, _, _ = kind.question_type.__doc__.partition(" `criteria`")  # Python takes more forms than the wire does
    return create_model(name, __base__=Schema, __doc__=summary, **properties)


def _answer_schema(kind: Kind[Any, Any]) -> type[BaseModel]:
    """Makes the schema of a kind's answer from the fields of its dataclass."""
    properties: dict[str, Any] = {
        field.name: (field.type, Field(**field.metadata)) for field in fields(kind.answer_type)
    }
    properties |= COMMON_ANSWER_FIELDS
    properties["type"] = (Literal[kind.name], ...)
    on_the_wire = {wire_name(name): declaration for name, declaration in properties.items()}
    return create_model(kind.answer_type.__name__, __base__=Schema, **on_the_wire)


def _any_kind(schema_of: Callable[[Kind[Any, Any]], type[BaseModel]]) -> Any:
    """Makes the union of all kinds' schemas, which `type` tells apart."""
    union = reduce(operator.or_, map(schema_of, KINDS.values()))
    return Annotated[union, Field(discriminator="type")]


if TYPE_CHECKING:
    AnyQuestion = BaseModel
    AnyAnswer = BaseModel
else:
    AnyQuestion = _any_kind(_question_schema)
    AnyAnswer = _any_kind(_answer_schema)


class Asset(Schema):
    """An image, as base64 or as a part of the body."""

    type: Literal["image"] = "image"
    data_base64: str | None = None
    part: str | None = Field(None, description="In a multipart body, whose first part is `request`.")


class AskRequest(Schema):
    """A state, and questions about it. Other keys are ignored."""

    model_config = ConfigDict(json_schema_extra={"examples": [EXAMPLE]})

    state: JsonContent
    questions: dict[QuestionId, AnyQuestion] = Field(min_length=1)
    model: str | None = Field(None, description="A named adapter. Without any, every name will do.")
    assets: dict[str, Asset] | None = Field(None, description="Each image takes the place of its key in any text.")
    images: list[str] | None = Field(None, description="Data URLs or base64. They go before the state.")
    x_evidence: int = Field(0, ge=0, le=MAX_PASSAGES, description="Adds up to this many passages to each answer.")
    x_show_reuse: bool = Field(False, description="Adds `x_reuse` to the response.")


class PermuteRequest(Schema):
    """A request, and the choice in it to ask in `n_perm` orders."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"request": EXAMPLE, "question": "team"}]})

    request: AskRequest
    question: str = Field(description="The id of a choice.")
    n_perm: int = Field(6, ge=1, le=64)
    seed: int = 0


class RerankRequest(Schema):
    """A query, and the documents to rank for it. Other keys are ignored, and no document is cut."""

    model_config = ConfigDict(json_schema_extra={"examples": [RERANK_EXAMPLE]})

    query: str
    documents: list[str | dict[str, Any]] = Field(description="Texts, or objects with a `text`.")
    model: str | None = Field(None, description="A named adapter. Without any, every name will do.")
    top_n: int | None = Field(None, ge=1, description="Only this many of the best.")
    rank_fields: list[str] | None = Field(None, description="The fields to read of an object, in place of `text`.")
    return_documents: bool | None = Field(None, description="Adds each document's text to its result.")


class RankedDocument(Schema):
    """A document's place in the request, and its score from 0 to 1."""

    index: int
    relevance_score: float
    document: dict[str, str] | None = None


class RerankUsage(Schema):
    """The tokens of all prompts."""

    total_tokens: int


class RerankResponse(Schema):
    """The documents, best first."""

    model: str
    results: list[RankedDocument]
    usage: RerankUsage
    x_fingerprint: str


class Health(Schema):
    """Which version is up, and what decides the default model's bits."""

    status: str
    version: str
    fingerprint: str


class Usage(Schema):
    """The tokens of the prompt. None are generated."""

    input_tokens: int
    output_tokens: int


class Reuse(Schema):
    """The state as the model read it, in two parts."""

    reused_text: str
    computed_text: str


class AskResponse(Schema):
    """An answer for each question, by its id."""

    model: str
    answers: dict[str, AnyAnswer]
    usage: Usage
    x_fingerprint: str = Field(description="Servers with one fingerprint give the same bits.")
    x_reuse: Reuse | None = None


class PermuteRun(Schema):
    """The answer for one order of the options."""

    order: list[str]
    probabilities: dict[str, float]
    choice: str
    latency_ms: float


class PermuteResponse(Schema):
    """`spread` is each option's highest probability less its lowest."""

    runs: list[PermuteRun]
    argmax_stable: bool
    spread: dict[str, float]


class ModelEntry(Schema):
    """A name that a request may give as its `model`."""

    name: str
    description: str
    release_date: str
    x_fingerprint: str


class ModelList(Schema):
    """The models on offer."""

    models: list[ModelEntry]
    x_fingerprint: str


class FieldProblem(Schema):
    """What is wrong with the value at `loc`."""

    loc: list[str | int]
    msg: str
    type: str


class InvalidBody(Schema):
    """The body of a 422."""

    detail: list[FieldProblem]


class ErrorCause(Schema):
    """Why a request was refused."""

    error_type: str
    message: str


class ErrorBody(Schema):
    """The body of any other refusal."""

    detail: ErrorCause


S = TypeVar("S", bound=Schema)


def validated(schema: type[S], value: dict[str, Any]) -> S:
    """Returns the value as an object of that schema, or refuses it with a list of its problems."""
    try:
        return schema.model_validate(value)
    except ValidationError as error:
        problems = error.errors(include_url=False)[:MAX_PROBLEMS]
        raise Refusal(422, [_as_problem(details) for details in problems]) from None


def _as_problem(details: ErrorDetails) -> dict[str, Any]:
    where = details["loc"]
    value = details["input"]
    if isinstance(value, RichText) and where[-1] == "[key]":  # the keys of criteria are the options' names
        message = "an option's name cannot hold an image; put that in its description"
        return problem(message, [*where[:-2], str(value.as_written), "[key]"], details["type"])
    return problem(details["msg"], where, details["type"])


def request_schemas() -> dict[str, Any]:
    """Returns the OpenAPI components that describe requests."""
    requests: list[tuple[type[BaseModel], JsonSchemaMode]] = [
        (AskRequest, "validation"),
        (PermuteRequest, "validation"),
        (RerankRequest, "validation"),
    ]
    _, description = models_json_schema(requests, ref_template="#/components/schemas/{model}")
    components: dict[str, Any] = description["$defs"]
    return components
