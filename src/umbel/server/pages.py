"""Serves the playground's files."""

import mimetypes
from pathlib import Path

from fastapi import FastAPI, Request, Response
from starlette.staticfiles import StaticFiles

FOLDER = Path(__file__).with_name("playground")
MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
PAGE_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src data: blob:; base-uri 'none'; frame-ancestors 'none'",
    "cache-control": "no-cache",
}


def add_playground(app: FastAPI) -> list[str]:
    """Gives each file a route, so that no request ever names a path on disk. Returns the routes."""
    for suffix, media_type in MEDIA_TYPES.items():
        mimetypes.add_type(media_type, suffix)  # Windows may call a script plain text, which browsers will not run
    files = StaticFiles(directory=FOLDER)
    name_by_route = {_route_of(file): file.name for file in FOLDER.iterdir() if file.suffix in MEDIA_TYPES}

    async def send_file(request: Request) -> Response:
        response = await files.get_response(name_by_route[request.scope["route"].path], request.scope)
        response.headers.update(PAGE_HEADERS)
        return response

    for route in name_by_route:
        app.add_api_route(route, send_file, include_in_schema=False)
    return list(name_by_route)


def _route_of(file: Path) -> str:
    return "/" if file.name == "index.html" else f"/playground/{file.name}"
