"""Lets readers in, before a request is routed. A route is closed unless it is named here."""

import logging
import re
from collections.abc import Collection

from fastapi.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from .._access import Door, why_not_own_user
from .._peer_log import Seldom
from .._socket_owner import plain_ip

_log = logging.getLogger("ccld.analyzer.readers")
_log.addFilter(Seldom())

# They say nothing of any job.
_OPEN_PATHS = frozenset({"/healthz", "/readyz", "/docs", "/openapi.json", "/"})
_PAGES_FILES = "/page/"
CERTIFIED = "certified"  # in a request's state: its connection showed a certificate from the readers' CA
UID = "uid"  # also there: the user at the connection's other end, or None if that is no process of this host
_PORT = re.compile(r":\d*$")


class Gate:
    def __init__(self, app: ASGIApp, door: Door, host_names: Collection[str]) -> None:
        self._app, self._door, self._host_names = app, door, host_names

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] in _OPEN_PATHS or scope["path"].startswith(_PAGES_FILES):
            answer = self._app
        elif self._door.ca is not None and not scope["state"].get(CERTIFIED):
            answer = _refusal(scope, 403, "This analyzer needs a reader's certificate. Give it as --client-cert.")
        elif not self._door.takes(dict(scope["headers"]).get(b"authorization", b"")):
            answer = _refusal(scope, 401, "This analyzer needs the readers' token.")
        elif self._door.own_user_only and (why := self._why_not_local(scope)):
            answer = _refusal(scope, 403, why)
        else:
            answer = self._app
        await answer(scope, receive, send)

    def _why_not_local(self, scope: Scope) -> str:
        why = why_not_own_user(scope["state"].get(UID))
        if self._door.guarded:  # only inside `ccld run`
            return why and f"This analyzer {why}. Connect as the user who started the job."
        if why:
            return (
                f"With no token, this analyzer {why}. Connect as a user that it admits, or start it with "
                "--reader-token-file, or with --insecure to admit all users."
            )
        # A web page whose own name was made to resolve to loopback calls as the browser's user, but under that name.
        host = dict(scope["headers"]).get(b"host", b"localhost").decode("latin-1")
        if not self._is_own_name(_PORT.sub("", host).lower().removesuffix(".")):
            return (
                "The request's Host is not a name of this analyzer. Call it as localhost, or start it with that "
                "name in --public-url, or with --reader-token-file."
            )
        return ""

    def _is_own_name(self, name: str) -> bool:
        try:
            return name in self._host_names or plain_ip(name.strip("[]")).is_loopback
        except ValueError:
            return False


def _refusal(scope: Scope, status: int, why: str) -> ASGIApp:
    _log.warning("Refused a request from %s. %s", scope["client"] and scope["client"][0], why)
    return JSONResponse({"detail": why}, status, {"WWW-Authenticate": "Bearer", "Connection": "close"})
