"""`umbel serve`"""

import argparse
import os
import re
from dataclasses import Field, fields, replace
from functools import partial
from typing import Any

from umbel.cli.flags import let_environment_set
from umbel.cli.model_options import add_command, add_store_flags, load_settings, model_name, warn_of_flags_idle_in
from umbel.decisions.content import MAX_NESTING
from umbel.decisions.windows import MIN_WINDOW
from umbel.errors import InputError
from umbel.runtime import Runtime
from umbel.runtime.loader import DEFAULT_CACHE_BYTES, Loader
from umbel.server.catalogue import Catalogue
from umbel.server.settings import Access, Limits
from umbel.support.arguments import whole_number

MIN_NESTING = 4  # a body, its questions, one of them, and its criteria
MAX_PORT = 65535
NOTES = """to move from the hosted service:
  export TYPESAFE_BASE_URL=http://127.0.0.1:8000 TYPESAFE_API_KEY=local
to offer several adapters, each under a model name:
  umbel serve --adapter tickets=./tickets --adapter reviews=./reviews
The playground is at / and the API's description at /docs."""


def register(commands: Any) -> None:
    parser = add_command(commands, "serve", run, NOTES)
    add = parser.add_argument_group("server (UMBEL_PORT, UMBEL_MAX_TOKENS and so on set these too)").add_argument
    add("--api-key", help="require this bearer key (or set UMBEL_API_KEY, which `ps` does not show)")
    flags = [
        add("--host", default="127.0.0.1", help="default: %(default)s"),
        add("--port", type=int, default=8000, help="0 picks a free one (default: %(default)s)"),
        add("--allow-host", action="append", default=[], metavar="NAME", help="a local proxy's host name"),
        add("--cors-origin", action="append", default=[], metavar="URL", help="let this site's pages call"),
        add("--log-format", choices=("text", "json"), default="text", help="default: %(default)s"),
        add(
            "--cache-bytes",
            type=int,
            default=DEFAULT_CACHE_BYTES,
            metavar="N",
            help="default: a quarter of the memory, at most 16 GiB",
        ),
        add("--image-cache-bytes", type=int, metavar="N", help="default: as --cache-bytes"),
    ]
    add = parser.add_argument_group("limits").add_argument
    flags += [add(_flag(limit.name), type=int, metavar="N", help=_limit_help(limit)) for limit in fields(Limits)]
    let_environment_set(parser, flags)
    add_store_flags(parser)


def run(options: argparse.Namespace) -> int:
    from umbel.server.process import serve  # the web stack is slow to import, and other commands need none of it

    limit_flags = _limit_flags(options)
    access = Access(api_key=_api_key(options), hosts=_allowed_hosts(options), origins=_allowed_origins(options))
    port = whole_number("--port", options.port, 0, MAX_PORT)
    loader = _loader(options, limit_flags.get("max_tokens", Limits.max_tokens))
    load = partial(_load_catalogue, options, loader)
    serve(load, options.host, port, limit_flags, access, json_log=options.log_format == "json")
    return 0


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _limit_help(limit: Field[Any]) -> str:
    default = str(limit.default)
    if limit.metadata["with_vision"] != limit.default:
        default += f", or {limit.metadata['with_vision']} for a vision model"
    return f"{limit.metadata['meaning']} (default: {default})"


def _limit_flags(options: argparse.Namespace) -> dict[str, int]:
    """Returns the limits that were given, by their names in `Limits`."""
    given = {}
    for limit in fields(Limits):
        value = getattr(options, limit.name)
        if value is not None:
            given[limit.name] = whole_number(_flag(limit.name), value, 1)
    whole_number("--max-nesting", Limits(**given).max_nesting, MIN_NESTING, MAX_NESTING)
    return given


def _api_key(options: argparse.Namespace) -> str | None:
    key: str | None = options.api_key
    if key is None:
        key = os.environ.get("UMBEL_API_KEY") or None
    if key is None:
        return None
    if not re.fullmatch(r"[!-~]+", key.strip()):
        raise InputError("the API key must be printable ASCII without spaces, and not empty")
    return key.strip()


def _allowed_hosts(options: argparse.Namespace) -> tuple[str, ...]:
    from umbel.server.guards import host_name

    hosts = tuple(host_name(name.rpartition("://")[2]) for name in options.allow_host)
    if not all(hosts):
        raise InputError("--allow-host must be a host name such as example.com")
    return hosts


def _allowed_origins(options: argparse.Namespace) -> tuple[str, ...]:
    origins = tuple(origin.lower().rstrip("/") for origin in options.cors_origin)
    for origin in origins:
        if not re.fullmatch(r"\*|[a-z][a-z+.-]*://[^/]+", origin):
            raise InputError(f"--cors-origin must look like https://example.com, or be *, not {origin!r}")
    return origins


def _adapter_sources(options: argparse.Namespace) -> dict[str | None, str]:
    """Returns each `--adapter [NAME=]SOURCE` by its name, which is None for the one that has none."""
    sources: dict[str | None, str] = {}
    for text in options.adapter:
        named = None if os.path.isdir(text) else re.fullmatch(r"([\w.-]+)=(.+)", text)
        name, source = named.groups() if named else (None, text)
        if name in sources:
            if name is None:
                raise InputError("name all adapters but one: --adapter NAME=FOLDER")
            raise InputError(f"two adapters are named {name}")
        sources[name] = source
    return sources


def _loader(options: argparse.Namespace, max_tokens: int) -> Loader:
    """Makes the loader that all runtimes share. It cuts windows so that they keep to `max_tokens`."""
    settings = load_settings(options)
    if settings.prompt_options.windows and max_tokens < MIN_WINDOW:
        flag = "--windows" if options.window_tokens is None else "--window-tokens"
        raise InputError(f"with {flag}, --max-tokens must be at least {MIN_WINDOW}, not {max_tokens}")
    settings = replace(
        settings,
        cache_bytes=options.cache_bytes,
        image_cache_bytes=options.image_cache_bytes,
        prompt_options=settings.prompt_options.within(max_tokens),
    )
    return Loader(settings)


def _load_catalogue(options: argparse.Namespace, loader: Loader) -> Catalogue:
    """Reads the adapters anew each time. Base models stay loaded."""
    sources = _adapter_sources(options)
    try:
        runtimes = {name: loader.load(options.model, options.revision, source) for name, source in sources.items()}
        named = {name: runtime for name, runtime in runtimes.items() if name is not None}
        catalogue = Catalogue(runtimes.get(None) or _default_beside(named, options, loader), named)
    finally:
        loader.forget_adapted()
    warn_of_flags_idle_in(options, catalogue.runtimes)
    return catalogue


def _default_beside(named: dict[str, Runtime], options: argparse.Namespace, loader: Loader) -> Runtime:
    """The model that answers when every adapter has a name: the first one's base."""
    if not named:
        return loader.load(model_name(options), options.revision)
    first = next(iter(named.values()))
    if not first.needs_decoder():  # it hands all other questions to its base, and loads that only then
        return first
    return loader.load(*first.source.origin)
