"""Checks a reader's credentials before a request is routed. Every route needs them unless it is listed here."""

import logging
import re
from collections.abc import Collection

from fastapi.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from ..access import AccessPolicy, why_not_own_user
from ..peer_log import RateLimitFilter
from ..socket_owner import plain_ip

_log = logging.getLogger("ccld.analyzer.readers")
_log.addFilter(RateLimitFilter())

# These reveal nothing about any job.
_OPEN_PATHS = frozenset({"/healthz", "/readyz", "/docs", "/openapi.json", "/"})
_PAGE_FILES = "/page/"
CERTIFIED = "certified"  # key in a request's state: the client presented a certificate from the readers' CA
UID = "uid"  # key in a request's state: the client's user, or None if the client is not on this host
_PORT = re.compile(r":\d*$")


class Gate:
    def __init__(self, app: ASGIApp, policy: AccessPolicy, host_names: Collection[str]) -> None:
        self._app, self._policy, self._host_names = app, policy, host_names

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] in _OPEN_PATHS or scope["path"].startswith(_PAGE_FILES):
            answer = self._app
        elif self._policy.ca is not None and not scope["state"].get(CERTIFIED):
            answer = _refusal(scope, 403, "This analyzer needs a reader's certificate. Give it as --client-cert.")
        elif not self._policy.accepts(dict(scope["headers"]).get(b"authorization", b"")):
            answer = _refusal(scope, 401, "This analyzer needs the readers' token.")
        elif self._policy.own_user_only and (why := self._why_not_local(scope)):
            answer = _refusal(scope, 403, why)
        else:
            answer = self._app
        await answer(scope, receive, send)

    def _why_not_local(self, scope: Scope) -> str:
        why = why_not_own_user(scope["state"].get(UID))
        if self._policy.guarded:  # only inside `ccld run`
            return why and f"This analyzer {why}. Connect as the user who started the job."
        if why:
            return (
                f"With no token, this analyzer {why}. Connect as a user that it admits, or start it with "
                "--reader-token-file, or with --insecure to admit all users."
            )
        # DNS rebinding: a hostile page whose name resolves to loopback connects as the browser's user, with its Host.
        host = dict(scope["headers"]).get(b"host", b"localhost").decode("latin-1")
        if not self._is_own_name(_PORT.sub("", host).lower().removesuffix(".")):
            return (
                "The request's Host header is not a name of this analyzer. Use localhost, or start the analyzer with "
                "that name in --public-url, or with --reader-token-file."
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
