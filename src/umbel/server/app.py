"""Puts the routes, the playground and the middleware together."""

from collections.abc import Callable
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from umbel.server.access_log import ID_HEADER, AccessLog
from umbel.server.catalogue import Catalogue
from umbel.server.guards import Guard, key_required, local_only
from umbel.server.metrics import Metrics
from umbel.server.pages import add_playground
from umbel.server.playground_routes import add_playground_routes
from umbel.server.replies import Refusal, refusal
from umbel.server.routes import REUSED_HEADER, STATE_HEADER, add_routes
from umbel.server.schemas import request_schemas
from umbel.server.service import Service
from umbel.server.settings import Access
from umbel.support.version import VERSION

CLIENT_LEFT = 499  # a status for the log; nobody is there to read it
EXPOSED_HEADERS = (ID_HEADER, STATE_HEADER, REUSED_HEADER, "retry-after", "server-timing")  # to other sites' pages
# A browser cannot send a key for these. They are the same on every server.
REFERENCE_FILES = ("swagger-ui-bundle.js", "swagger-ui.css", "favicon.png")
REFERENCE_ROUTES = ("/docs", "/openapi.json", *(f"/static-offline-docs/{name}" for name in REFERENCE_FILES))


def build_app(service: Service, access: Access, loopback: bool, load: Callable[[], Catalogue]) -> ASGIApp:
    """Returns the whole application. `loopback` says that it listens on this machine only, and `load` reloads."""
    api = FastAPIOffline(
        title="Umbel",
        version=VERSION,
        description="A local System One server. Request bodies may be compressed with zstd or gzip.",
        redoc_url=None,
        redirect_slashes=False,
        swagger_ui_parameters={"validatorUrl": None},
        exception_handlers=dict.fromkeys((Refusal, ClientDisconnect, HTTPException, Exception), _reply_to_error),
    )
    metrics = Metrics(service)
    add_routes(api, service, metrics, load)
    playground_routes = add_playground_routes(api, service)
    page_routes = [*add_playground(api), *REFERENCE_ROUTES]
    description = _complete_description(api, access)

    # From the inside out.
    app: ASGIApp = api
    if access.api_key:
        app = Guard(app, key_required(access.api_key, open_paths=["/health", *page_routes]))
    if access.origins:  # outside the key's guard, because a preflight carries no key
        app = CORSMiddleware(
            app,
            allow_origins=access.origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=EXPOSED_HEADERS,
        )
    if loopback:
        app = Guard(app, local_only(access))
    return AccessLog(app, metrics, routes={*description["paths"], *page_routes, *playground_routes})


def _complete_description(api: FastAPI, access: Access) -> dict[str, Any]:
    """Adds to the OpenAPI description what FastAPI cannot see: the request bodies and the key."""
    description = api.openapi()  # kept by FastAPI, so these additions last
    description["components"]["schemas"] |= request_schemas()
    if access.api_key:
        description["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        description["security"] = [{"key": []}]
        description["paths"]["/health"]["get"]["security"] = []
    return description


async def _reply_to_error(request: Request, error: Exception) -> Response:
    """Puts any error into the wire format."""
    if isinstance(error, Refusal):
        return error.reply()
    if isinstance(error, ClientDisconnect):
        return Response(status_code=CLIENT_LEFT)
    if isinstance(error, HTTPException):
        error_type = "not_found_error" if error.status_code == 404 else "api_usage_error"
        hint = "; a base URL must not end in /v1" if request.scope["path"].startswith("/v1/v1/") else ""
        return refusal(error.status_code, error_type, error.detail + hint, error.headers).reply()
    return refusal(500, "api_error", f"the server failed with {type(error).__name__}; see its log").reply()
