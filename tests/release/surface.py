"""Lists what programs can rely on, a line for each fact, as seen from outside the package."""

import contextlib
import dataclasses
import inspect
import io
import json
import re
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

import umbel
from umbel.cli import main
from umbel.cli.commands import COMMANDS

MADE_BY_UMBEL = ("Model", "Session", "Prefix")  # their constructors are private
QUESTIONS = {
    "late": {"type": "noul", "instructions": "Late?"},
    "what": {"type": "choice", "instructions": "What?", "criteria": {"a parcel": None, "a text": None}},
    "how": {"type": "score", "instructions": "How?", "criteria": ["not", "very"]},
}


def signature_facts(name, function):
    """A new parameter is no break, unless it is required or moves an old one."""
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    for place, parameter in enumerate(parameters):
        yield f"{name}({parameter.name}=)"
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            yield f"{name}({parameter.name}) is argument {place + 1}"
    required = [each.name for each in parameters if each.default is each.empty]
    yield f"{name} requires only ({', '.join(required)})"


def class_facts(name, kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("umbel")]
    if issubclass(kind, Exception | dict) or name.startswith("nn."):
        yield from (f"{name} is a {base.__name__}" for base in kind.__mro__[1:-1])
    if dataclasses.is_dataclass(kind):
        yield from (f"{name}.{field.name}" for field in dataclasses.fields(kind))
    if name not in MADE_BY_UMBEL and any("__init__" in vars(base) for base in ours):
        yield from signature_facts(name, kind.__init__)
    for member in {member for base in ours for member in vars(base)}:
        if not member.startswith("_") or member in ("__len__", "__enter__", "__exit__"):
            yield f"{name}.{member}"
            if inspect.isfunction(method := getattr(kind, member)) and not member.startswith("_"):
                yield from signature_facts(f"{name}.{member}", method)


def module_facts(module, prefix=""):
    for name in module.__all__:
        value = getattr(module, name)
        yield prefix + name
        if inspect.isclass(value):
            yield from class_facts(prefix + name, value)
        elif inspect.isfunction(value):
            yield from signature_facts(prefix + name, value)


def attribute_facts(name, value):
    return (f"{name}.{attribute}" for attribute in dir(value) if not attribute.startswith("_"))


def library_facts(folder):
    yield from module_facts(umbel)
    yield f"__version__ is a {type(umbel.__version__).__name__}"
    model = umbel.load(folder)
    yield from attribute_facts("Model", model)
    yield from attribute_facts("Model.stats", model.stats)
    yield from attribute_facts("Session.stats", model.session().stats)
    yield from attribute_facts("Answers", model.ask("late", QUESTIONS))
    yield from attribute_facts("ContextError", umbel.ContextError(2, 1))
    yield from attribute_facts("AuditError", umbel.AuditError(2, 1))
    (row,) = model.label(["late"], QUESTIONS, probabilities=True)
    yield from (f"label column {column}" for column in row)


def torch_facts():
    from umbel import hf, nn

    yield from module_facts(nn, "nn.")
    yield from module_facts(hf, "hf.")
    tree = hf.Tree([[3, 4], [3, 5]])
    yield from (f"hf.Tree.{name}" for name in ("inputs", "ends", "counters") if hasattr(tree, name))
    yield from attribute_facts("hf.Tree.counters", tree.counters)


def output_of(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.suppress(SystemExit):
        main([str(argument) for argument in arguments])
    return output.getvalue()


def key_facts(name, value):
    """Each path of keys in a JSON value."""
    if isinstance(value, list):
        for item in value:
            yield from key_facts(f"{name}[]", item)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield f"{name}.{key}"
            yield from key_facts(f"{name}.{key}", item)


def flag_facts():
    for command in ["", *COMMANDS]:
        usage = output_of(*command.split(), "--help").partition("\n\n")[0]
        for flag, choices in re.findall(r"(--[\w-]+)(?:\s+\{(.*?)\})?", usage):
            yield f"umbel {command} {flag}"
            yield from (f"umbel {command} {flag} {choice}" for choice in choices.split(",") if choice)


def json_output_facts(folder, scratch: Path):
    questions, table = scratch / "questions.json", scratch / "rows.csv"
    questions.write_text(json.dumps(QUESTIONS))
    rows = [f"parcel {number},{('yes,a parcel,not', 'no,a text,very')[number % 2]}" for number in range(12)]
    table.write_text("\n".join(["text,late,what,how", *rows]))
    for command, *arguments in (
        ["ask", questions, "--state", "late"],
        ["eval", table, "--questions", questions, "--target-precision", 0],
        ["train", table, "--questions", questions, "--target-precision", 0, "--out", scratch / "adapter"],
        ["generate", "late", "--max-tokens", 1],
        ["verify"],
        ["bench", "--workload", "ticket", "--repeats", 1, "--no-peers"],
    ):
        printed = output_of(command, *arguments, "--model", folder, "--json")
        yield from key_facts(f"umbel {command} --json: ", json.loads(printed))


def command_facts(folder, scratch):
    yield from flag_facts()
    yield from json_output_facts(folder, scratch)


def schema_facts(name, schema, components):
    """Each path of fields in an OpenAPI schema. The schemas' own names play no part."""
    if "$ref" in schema:
        schema = components[schema["$ref"].rpartition("/")[2]]
    fields = schema.get("properties", {})
    if kind := fields.get("type", {}).get("const"):
        name = f"{name}<{kind}>"
    for key, field in fields.items():
        yield f"{name}.{key}"
        yield from schema_facts(f"{name}.{key}", field, components)
    for other in (*schema.get("anyOf", ()), *schema.get("oneOf", ())):
        yield from schema_facts(name, other, components)
    for key in ("items", "additionalProperties"):
        if isinstance(schema.get(key), dict):
            yield from schema_facts(f"{name}[]", schema[key], components)


def server_facts(server):
    description = server.client.get("/openapi.json").json()
    components = description["components"]["schemas"]
    for path, methods in description["paths"].items():
        for method, operation in methods.items():
            for part, body in {"request": operation.get("requestBody", {}), **operation["responses"]}.items():
                yield f"{method} {path} {part}"
                schema = body.get("content", {}).get("application/json", {}).get("schema", {})
                yield from schema_facts(f"{method} {path} {part} ", schema, components)
    for method, path in (("GET", "/"), ("GET", "/docs"), ("GET", "/health"), ("HEAD", "/health")):
        yield f"{method} {path} gives {server.client.request(method, path).status_code}"
    request = {"state": "late", "questions": QUESTIONS, "x_show_reuse": True}
    permute = {"request": request, "question": "what"}
    for route, body in (("", request), ("/separate", request), ("/permute", permute)):
        reply = server.post(body, route)
        yield from key_facts(f"/v1/systemone{route} replies ", reply.json())
        yield from (f"/v1/systemone{route} header {header}" for header in reply.headers)
    yield from key_facts("/v1/models replies ", server.client.get("/v1/models").json())
    yield from key_facts("/health replies ", server.client.get("/health").json())
    metrics = text_string_to_metric_families(server.client.get("/metrics").text)
    yield from (f"metric {family.name}" for family in metrics if family.name.startswith("umbel"))
