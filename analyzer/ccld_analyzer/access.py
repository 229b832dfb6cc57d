"""Who may connect to the analyzer. Agents (gRPC) and readers (HTTP) each have their own policy."""

import hmac
import os
import ssl
from dataclasses import dataclass, field


@dataclass(frozen=True)
class AccessPolicy:
    """What a client must present: the token, if one is set, and a certificate from the CA, if one is set."""

    token: str | None = field(default=None, repr=False)
    ca: bytes | None = None  # PEM
    own_user_only: bool = False  # the client must also run on this host, as the analyzer's user or root

    @property
    def guarded(self) -> bool:
        return self.token is not None or self.ca is not None

    def accepts(self, authorization: bytes) -> bool:
        """Return whether a request's `authorization` header (empty if absent) passes the token check."""
        if self.token is None:
            return True
        scheme, _, shown = authorization.partition(b" ")
        return scheme.lower() == b"bearer" and hmac.compare_digest(shown.strip(), self.token.encode())


def why_not_own_user(uid: int | None) -> str:
    """Return why a policy with `own_user_only` refuses a client that runs as `uid`, or "" if it admits the client."""
    own = os.geteuid()
    if uid in (0, own):
        return ""
    admitted = f"root and its own user (uid {own})" if own else "root"
    client = "the kernel cannot identify the caller's user" if uid is None else f"the caller is uid {uid}"
    return f"admits only {admitted}, and {client}"


@dataclass(frozen=True)
class Tls:
    """The analyzer's own certificate and key: as PEM for gRPC, and loaded for HTTP."""

    certificate: bytes
    key: bytes = field(repr=False)
    context: ssl.SSLContext


@dataclass(frozen=True)
class Access:
    agents: AccessPolicy = AccessPolicy()
    readers: AccessPolicy = AccessPolicy()
    tls: Tls | None = None


OPEN = Access()
