"""Serves the status page's static files. They hold no job data: the scripts get that from REST."""

from pathlib import Path

from fastapi import APIRouter, HTTPException, Response

_FOLDER = Path(__file__).parents[1] / "page"
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",  # or an upgrade would mix two releases' scripts
}


def page_routes() -> APIRouter:
    routes = APIRouter(include_in_schema=False)
    # Read once, so that the page still matches this analyzer if the package is upgraded while it runs.
    # A request only looks up this table, so no path in it can reach another file.
    files = {str(file.relative_to(_FOLDER)): file.read_bytes() for file in _FOLDER.rglob("*") if file.suffix in _TYPES}

    @routes.get("/page/{name:path}")
    async def part(name: str) -> Response:
        if name not in files:
            raise HTTPException(404)
        return Response(files[name], headers=_HEADERS, media_type=_TYPES[Path(name).suffix])

    @routes.get("/")
    async def index() -> Response:
        return await part("index.html")

    return routes
