"""Plans a request's jobs, or refuses it. These functions render and tokenise, so they run off the event loop."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from umbel.decisions.content import Content, render
from umbel.decisions.decider import PreparedRequest
from umbel.decisions.questions import Question, read_question
from umbel.errors import ContextError, InputError, ModelError, NoVisionError
from umbel.runtime import Runtime
from umbel.server.replies import Location, bad_request, invalid, refusal, too_many_tokens
from umbel.server.schemas import AskRequest
from umbel.server.settings import Limits

log = logging.getLogger("umbel")

LONGEST_PATH = "the state and its longest question"
WHOLE_REQUEST = "the state and all its questions"
LONG_TEXT_PER_TOKEN = 8  # characters for each token allowed; twice what prose takes


def read_questions_of(request: AskRequest, runtime: Runtime, limits: Limits, where: Location) -> dict[str, Question]:
    """Checks the request's questions, which stand at `where` in the body."""
    count = len(request.questions)
    if count > limits.max_questions:
        message = f"there are {count:,} questions but the limit is {limits.max_questions:,} (--max-questions)"
        raise invalid(message, where, "too_long")
    as_sent = {name: vars(question) for name, question in request.questions.items()}
    # Each is rendered and tokenised by itself later, so only their sum bounds that work.
    with refusing(where, WHOLE_REQUEST, limits.max_request_tokens):
        check_long_text(list(as_sent.values()), runtime, limits.max_request_tokens)
    questions = {}
    for name, question in as_sent.items():
        try:
            questions[name] = read_question(question)
        except InputError as error:
            raise invalid(str(error), [*where, name]) from None
    return questions


def load_decoder_for(questions: Mapping[str, Question], runtime: Runtime, where: Location) -> None:
    """Loads the decoder that a question without a head needs, unless such questions are refused."""
    try:
        with loading_decoder(runtime):
            runtime.decider.assign(questions)
    except InputError as error:
        raise invalid(str(error), where) from None


@contextmanager
def loading_decoder(runtime: Runtime) -> Iterator[None]:
    """Refuses the request if the block fails to load the decoder that the runtime's own heads do not need."""
    try:
        yield
    except ModelError as error:
        log.error("the base model of %s could not be loaded: %s", runtime.name, error)
        message = "no head answers this, and the model that would could not be loaded; see the server's log"
        raise refusal(503, "api_error", message) from None


def prepare(
    state: Content, questions: Mapping[str, Question], runtime: Runtime, limits: Limits, evidence: int = 0
) -> PreparedRequest:
    """Plans the jobs that answer the questions, within the limits on tokens."""
    decider = runtime.decider
    with refusing(["questions"], WHOLE_REQUEST, limits.max_request_tokens):
        assignment = decider.assign(questions, evidence)
    max_path_tokens = limits.path_tokens(runtime.decoder.context) if assignment.reads_stem else limits.max_tokens
    if runtime.has_windows or not assignment.reads_stem:  # the library then takes far longer states than the server
        with refusing(["state"], WHOLE_REQUEST, limits.max_request_tokens):
            check_long_text(state, runtime, limits.max_request_tokens)
    with refusing(["state"], LONGEST_PATH, max_path_tokens):
        tokens = decider.tokenise(state, assignment)
    if runtime.has_windows and len(tokens.stem) > limits.max_request_tokens:  # before it is cut into windows
        raise too_many_tokens(WHOLE_REQUEST, len(tokens.stem), limits.max_request_tokens, estimated=True)
    with refusing(["questions"], LONGEST_PATH, max_path_tokens):
        prepared = decider.plan(tokens, assignment)
    if not assignment.reads_stem and prepared.input_tokens > max_path_tokens:
        raise too_many_tokens(LONGEST_PATH, prepared.input_tokens, max_path_tokens)
    if prepared.longest_path > max_path_tokens:
        raise too_many_tokens(LONGEST_PATH, prepared.longest_path, max_path_tokens)
    if prepared.input_tokens > limits.max_request_tokens:
        raise too_many_tokens(WHOLE_REQUEST, prepared.input_tokens, limits.max_request_tokens)
    return prepared


def check_long_text(content: Content, runtime: Runtime, max_tokens: int) -> None:
    """Raises `ContextError` for content whose start alone is far above `max_tokens`. Ordinary text is not tokenised."""
    text = str(render(content, max_tokens))
    if len(text) <= LONG_TEXT_PER_TOKEN * max_tokens:
        return
    if runtime.sentence_encoder:
        runtime.sentence_encoder.tokenizer.pieces(text, limit=max_tokens)
    if runtime.needs_decoder():
        runtime.encoder.tokenizer.text(text, limit=max_tokens)


@contextmanager
def refusing(where: Location, what: str, max_tokens: int) -> Iterator[None]:
    """Turns the library's errors about the value at `where` into refusals. `what` is that which `max_tokens` bounds."""
    try:
        yield
    except ContextError as error:
        raise too_many_tokens(what, error.tokens, max_tokens, error.estimated) from None
    except NoVisionError as error:
        raise bad_request(str(error)) from None
    except InputError as error:
        raise invalid(str(error), where) from None
