"""The webhook action, which posts each event to a URL as JSON."""

import ipaddress
import logging
import ssl
import urllib.parse
import urllib.request

import httpx

from ..schema.events import Event
from .action import EventFailed, Refused

TIMEOUT_S = 10.0
_RECEIVER_IS_DOWN = frozenset((408, 425, 429, *range(501, 600)))
# A receiver gives these statuses while it is being deployed, but also if it cannot handle one particular event.
_MAY_BE_THE_EVENT = frozenset((401, 403, 404, 500))

logging.getLogger("httpx").setLevel(logging.WARNING)  # at INFO it logs whole URLs, which often hold a secret


class Webhook:
    name = "webhook"

    def __init__(self, url: str) -> None:
        parts = urllib.parse.urlsplit(url)
        self.destination, self.label = url, f"the webhook at {parts.netloc.rpartition('@')[2]}"
        self._proxy = _proxy_for(parts)
        self._tls = ssl.create_default_context()  # trusts the system's CAs, which httpx by default does not

    def apply(self, event: Event) -> None:
        # httpx follows no redirect, and with `stream` does not read the reply's body, which could be endless.
        with httpx.stream(
            "POST",
            self.destination,
            content=event.body,
            headers={"Content-Type": "application/json", "Idempotency-Key": event.id},
            proxy=self._proxy,
            verify=self._tls,
            timeout=TIMEOUT_S,
            trust_env=False,
        ) as reply:
            status = f"HTTP status {reply.status_code}"
        if reply.status_code in _RECEIVER_IS_DOWN:
            raise ConnectionError(status)
        if reply.status_code in _MAY_BE_THE_EVENT:
            raise EventFailed(status)
        if not reply.is_success:
            raise Refused(f"{status}; check --webhook")


def _proxy_for(url: urllib.parse.SplitResult) -> str | None:
    """Return the proxy that `https_proxy` or `http_proxy` names for a URL, unless it is loopback or in `no_proxy`.

    httpx can read these variables too, but fails on some that it does not need, such as a SOCKS `all_proxy`.
    """
    proxy = urllib.request.getproxies().get(url.scheme)
    if not proxy or _is_loopback(url.hostname or "") or urllib.request.proxy_bypass(url.netloc.rpartition("@")[2]):
        return None
    scheme, _, address = proxy.rpartition("://")
    login, at, host = address.rpartition("@")
    # httpx refuses a password that holds a raw # or /, and its error would put a part of that password in the log.
    return f"{scheme or 'http'}://{urllib.parse.quote(login, safe='%:')}{at}{host}"


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
