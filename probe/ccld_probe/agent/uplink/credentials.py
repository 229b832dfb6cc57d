"""The token and TLS settings for calling the analyzer. gRPC is imported late, so that `ccld run` starts quickly."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Credentials:
    """A client's credentials, by default no token and no TLS. Certificates and the key are in PEM format."""

    token: str | None = field(default=None, repr=False)
    ca: bytes | None = None  # the CA that signed the analyzer's certificate; turns TLS on
    certificate: bytes | None = None
    key: bytes | None = field(default=None, repr=False)

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        """The gRPC metadata that every call must carry."""
        return (("authorization", f"Bearer {self.token}"),) if self.token else ()

    def channel(self, address: str, options: Sequence[tuple[str, int | str]], *, aio: bool = False) -> Any:
        """Open a gRPC channel, or with `aio` one for asyncio."""
        import grpc

        api = grpc.aio if aio else grpc
        if self.ca is None:
            return api.insecure_channel(address, options)
        return api.secure_channel(address, grpc.ssl_channel_credentials(self.ca, self.key, self.certificate), options)


NO_CREDENTIALS = Credentials()
