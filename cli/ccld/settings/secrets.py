"""Reads tokens, certificates and keys from files. The error messages never quote a file's contents."""

import re
import ssl
from pathlib import Path

from ccld_probe.agent.uplink.credentials import Credentials

from ..errors import BadInput
from ..files import read_text

# Well below the 8 KiB of headers that gRPC always accepts.
_MAX_TOKEN_LENGTH = 4096
_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----")
# The DER prefixes of Ed25519 and Ed448 public keys.
_EDWARDS_KEYS = bytes.fromhex("302a300506032b6570032100"), bytes.fromhex("3043300506032b6571033a00")


def read_token(path: Path) -> str:
    token = read_text(path).strip()
    if not (0 < len(token) <= _MAX_TOKEN_LENGTH and token.isascii() and token.isprintable()):
        raise BadInput(
            f"{path} does not hold a token. It should be one line of ASCII, as `openssl rand -hex 32` writes."
        )
    return token


def read_certificates(path: Path) -> list[bytes]:
    """Read a PEM file, and return each of its certificates as DER."""
    text = read_text(path)
    try:
        certificates = [ssl.PEM_cert_to_DER_cert(block) for block in _CERTIFICATE.findall(text)]
        if not certificates or len(certificates) != text.count("-----BEGIN CERTIFICATE"):
            raise ValueError
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=b"".join(certificates))
    except (ValueError, ssl.SSLError) as error:
        raise BadInput(
            f"{path} does not hold complete PEM certificates. Give a file whose blocks start with BEGIN CERTIFICATE."
        ) from error
    return certificates


def as_pem(certificates: list[bytes]) -> bytes:
    return "".join(map(ssl.DER_cert_to_PEM_cert, certificates)).encode()


def load_identity(context: ssl.SSLContext, certificate: Path, key: Path) -> tuple[bytes, bytes]:
    """Load a certificate and its private key into `context`, and return both as PEM for gRPC.

    Loading them here validates them. gRPC would not say what is wrong with a bad pair.
    """

    def refuse_to_prompt() -> str:
        raise BadInput(f"{key} needs a passphrase. Save a copy without one, with `openssl pkey`.")

    certificates = read_certificates(certificate)
    if any(marker in certificates[0] for marker in _EDWARDS_KEYS):
        raise BadInput(f"{certificate} has an Ed25519 or Ed448 key, which gRPC cannot use. Make one with P-256 or RSA.")
    chain, secret = as_pem(certificates), read_text(key).encode()
    for path in (certificate, key):
        if not path.is_file():  # OpenSSL opens the file again, and would block forever on a pipe
            raise BadInput(f"{path} is not a regular file. Give a PEM file.")
    try:
        context.load_cert_chain(certificate, key, refuse_to_prompt)
    except OSError as error:
        reason = getattr(error, "reason", None) or "unreadable"
        raise BadInput(
            f"cannot use {certificate} with the key {key} ({reason.lower().replace('_', ' ')}). "
            "Give a certificate and its own private key, as PEM in plain ASCII."
        ) from error
    return chain, secret


def check_pair(certificate: Path | None, key: Path | None, prefix: str) -> None:
    if (certificate is None) != (key is None):
        raise BadInput(f"{prefix}-cert and {prefix}-key must be used together. Give both.")


def agent_credentials(
    token_file: Path | None, ca: Path | None, certificate: Path | None, key: Path | None
) -> Credentials:
    check_pair(certificate, key, "--client")
    chain = secret = None
    if certificate and key:
        if ca is None:
            raise BadInput("--client-cert needs TLS. Give the CA of the analyzer's certificate as --tls-ca.")
        chain, secret = load_identity(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), certificate, key)
    return Credentials(
        token=read_token(token_file) if token_file else None,
        ca=as_pem(read_certificates(ca)) if ca else None,
        certificate=chain,
        key=secret,
    )
