"""Who may come in: agents by gRPC and readers by HTTP, each through a door of their own."""

import hmac
import os
import ssl
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Door:
    """A client needs the token if there is one, and a certificate from the CA if there is one."""

    token: str | None = field(default=None, repr=False)
    ca: bytes | None = None  # PEM
    own_user_only: bool = False  # the client must also be a process of this host, of the analyzer's user or root

    @property
    def guarded(self) -> bool:
        return self.token is not None or self.ca is not None

    def takes(self, authorization: bytes) -> bool:
        """Whether an `authorization` header, empty if there was none, will do."""
        if self.token is None:
            return True
        scheme, _, shown = authorization.partition(b" ")
        return scheme.lower() == b"bearer" and hmac.compare_digest(shown.strip(), self.token.encode())


def why_not_own_user(uid: int | None) -> str:
    """Says why a door with `own_user_only` refuses a client of this user. Returns "" if it does not."""
    own = os.geteuid()
    if uid in (0, own):
        return ""
    admitted = f"root and its own user (uid {own})" if own else "root"
    client = "the kernel does not name the caller's user" if uid is None else f"the caller is uid {uid}"
    return f"admits only {admitted}, and {client}"


@dataclass(frozen=True)
class Tls:
    """The analyzer's own certificate and key: as PEM for gRPC, and loaded for HTTP."""

    certificate: bytes
    key: bytes = field(repr=False)
    context: ssl.SSLContext


@dataclass(frozen=True)
class Access:
    agents: Door = Door()
    readers: Door = Door()
    tls: Tls | None = None


OPEN = Access()
