"""Lets readers in, before a request is routed. A route is closed unless it is named here."""

import logging

from fastapi.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from .._access import Door
from .._peer_log import Seldom

_log = logging.getLogger("ccld.analyzer.readers")
_log.addFilter(Seldom())

# They say nothing of any job.
_OPEN_PATHS = frozenset({"/healthz", "/readyz", "/docs", "/openapi.json", "/"})
_PAGES_FILES = "/page/"
CERTIFIED = "certified"  # in a request's state: its connection showed a certificate from the readers' CA


class Gate:
    def __init__(self, app: ASGIApp, door: Door) -> None:
        self._app, self._door = app, door

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] in _OPEN_PATHS or scope["path"].startswith(_PAGES_FILES):
            answer = self._app
        elif self._door.ca is not None and not scope["state"].get(CERTIFIED):
            answer = _refusal(scope, 403, "This analyzer needs a reader's certificate.")
        elif not self._door.takes(dict(scope["headers"]).get(b"authorization", b"")):
            answer = _refusal(scope, 401, "This analyzer needs the readers' token.")
        else:
            answer = self._app
        await answer(scope, receive, send)


def _refusal(scope: Scope, status: int, why: str) -> ASGIApp:
    _log.warning("Refused a request from %s. %s", scope["client"] and scope["client"][0], why)
    return JSONResponse({"detail": why}, status, {"WWW-Authenticate": "Bearer", "Connection": "close"})
