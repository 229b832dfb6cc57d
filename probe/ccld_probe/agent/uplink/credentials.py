"""The token and TLS settings for calling the analyzer. gRPC is imported late, so that `ccld run` starts quickly."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import grpc

ChannelOptions = Sequence[tuple[str, int | str]]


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

    def channel(self, address: str, options: ChannelOptions) -> "grpc.Channel":
        import grpc

        if self.ca is None:
            return grpc.insecure_channel(address, options)
        return grpc.secure_channel(address, grpc.ssl_channel_credentials(self.ca, self.key, self.certificate), options)

    def aio_channel(self, address: str, options: ChannelOptions) -> "grpc.aio.Channel":
        import grpc

        if self.ca is None:
            return grpc.aio.insecure_channel(address, options)
        tls = grpc.ssl_channel_credentials(self.ca, self.key, self.certificate)
        return grpc.aio.secure_channel(address, tls, options)


NO_CREDENTIALS = Credentials()
