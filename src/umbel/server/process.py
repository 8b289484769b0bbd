"""The server's process, from its first words to its end."""

import signal
import socket
import sys
import threading
from collections.abc import Callable, Mapping

import uvicorn
from starlette.types import ASGIApp

from umbel.runtime import Runtime
from umbel.server.access_log import log, start_log
from umbel.server.app import build_app
from umbel.server.catalogue import Catalogue
from umbel.server.guards import is_loopback
from umbel.server.scheduler import Scheduler
from umbel.server.service import Service
from umbel.server.settings import Access, Limits
from umbel.server.sockets import HeaderTimeoutProtocol, bind, listen, url_of
from umbel.server.speed import CLIENT_TIMEOUT, TYPICAL_QUESTIONS, Speed, measure_speed
from umbel.support.notices import showing_warnings

GIL_TURN_SECONDS = 0.0005  # the model's thread needs the GIL between kernels, while others parse


def serve(
    load: Callable[[], Catalogue],
    host: str,
    port: int,
    limit_flags: Mapping[str, int],
    access: Access,
    json_log: bool,
) -> None:
    """Serves until SIGTERM or SIGINT, and returns once all accepted requests are answered.

    `load` is called at the start, and again for each reload.
    """
    with bind(host, port) as listener, showing_warnings(lambda warning: log.warning("warning: %s", warning.for_log)):
        # The port comes before the model, so that a busy one is reported at once.
        start_log(json_log)
        loopback = is_loopback(listener.getsockname()[0])
        service, speed = _start_service(load(), limit_flags)
        server = _http_server(build_app(service, access, loopback, load), service.limits)
        _stop_on_signals(server)
        listen(listener, server.config.backlog)
        _announce(service.catalogue.default, url_of(listener), speed)
        if not loopback and not access.api_key:
            log.warning("warning: anyone who can reach this address can use the server; set --api-key or UMBEL_API_KEY")
        if not loopback and access.hosts:
            log.warning("warning: --allow-host has no effect here: only a server on loopback checks host names")
        _run(server, listener, service.scheduler)


def _start_service(catalogue: Catalogue, limit_flags: Mapping[str, int]) -> tuple[Service, Speed]:
    runtime = catalogue.default
    limits = Limits.from_flags(limit_flags, has_vision=any(loaded.sees for loaded in catalogue.runtimes))
    max_tokens = limits.path_tokens(runtime.decoder.context) if runtime.needs_decoder() else limits.max_tokens
    speed = measure_speed(runtime, max_tokens)
    return Service(catalogue, limits, speed.tokens_per_second), speed


def _http_server(app: ASGIApp, limits: Limits) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        http=HeaderTimeoutProtocol,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=limits.upload_seconds,
    )
    return uvicorn.Server(config)


def _stop_on_signals(server: uvicorn.Server) -> None:
    """Handles a signal that comes before uvicorn runs, and the one that uvicorn raises again at its end."""

    def stop(*_: object) -> None:
        server.should_exit = True

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, stop)


def _announce(runtime: Runtime, url: str, speed: Speed) -> None:
    """Starts the log with what is served, and with how long a state may be for a client that keeps its defaults."""
    log.info("serving %s (%s, fingerprint %s) at %s", runtime.name, runtime.precision, runtime.fingerprint, url)
    if speed.state_tokens_in_time == speed.max_state_tokens:
        state = f"any state up to the limit of {speed.max_state_tokens:,}"
    else:
        state = f"a state of about {speed.state_tokens_in_time:,}"
    log.info(
        "in %d s, the official client's default timeout, this machine answers %d questions on %s tokens",
        CLIENT_TIMEOUT,
        TYPICAL_QUESTIONS,
        state,
    )


def _run(server: uvicorn.Server, listener: socket.socket, scheduler: Scheduler) -> None:
    """Runs the event loop on this thread, and the model on another."""
    sys.setswitchinterval(GIL_TURN_SECONDS)
    model_thread = threading.Thread(target=scheduler.run, name="scheduler")
    model_thread.start()
    try:
        server.run([listener])
    finally:
        scheduler.close()
        model_thread.join()
