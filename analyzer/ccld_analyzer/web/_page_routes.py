"""The status page's own files. They say nothing of any job, and get all that they show from REST."""

from pathlib import Path

from fastapi import APIRouter, HTTPException, Response

_FOLDER = Path(__file__).parent / "page"
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",  # or an upgrade would mix two releases' scripts
}


def page_routes() -> APIRouter:
    routes = APIRouter(include_in_schema=False)
    # Read once, so that the page goes on matching this analyzer while the package is upgraded under it.
    files = {file.name: file.read_bytes() for file in _FOLDER.glob("*") if file.suffix in _TYPES}

    @routes.get("/page/{name}")
    async def part(name: str) -> Response:
        if name not in files:
            raise HTTPException(404)
        return Response(files[name], headers=_HEADERS, media_type=_TYPES[Path(name).suffix])

    @routes.get("/")
    async def index() -> Response:
        return await part("index.html")

    return routes
