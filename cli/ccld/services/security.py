"""Turns the security options of `ccld analyzer` into access rules, and rejects combinations that are unsafe."""

import logging
import socket
import ssl
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ccld_analyzer.access import Access, AccessPolicy, Tls
from ccld_analyzer.socket_owner import plain_ip

from ..errors import BadInput
from ..settings.secrets import as_pem, check_pair, load_identity, read_certificates, read_token
from ..settings.values import split_address

_log = logging.getLogger("ccld")
# The analyzer does not rate-limit guesses, so only its length protects a token.
_MIN_SAFE_TOKEN_LENGTH = 16


class Guard(NamedTuple):
    """The values of the analyzer's security flags."""

    agent_token_file: Path | None
    reader_token_file: Path | None
    tls_cert: Path | None
    tls_key: Path | None
    agent_ca: Path | None
    reader_ca: Path | None
    insecure: bool


def access_for(guard: Guard, grpc: str, http: str) -> Access:
    """Return the access rules for the agents' gRPC address and the readers' HTTP address."""
    tls = _tls(guard)
    agent_cas, reader_cas = (read_certificates(path) if path else [] for path in (guard.agent_ca, guard.reader_ca))
    agents, readers = (
        AccessPolicy(read_token(path) if path else None, as_pem(cas) or None)
        for path, cas in ((guard.agent_token_file, agent_cas), (guard.reader_token_file, reader_cas))
    )
    if agents.token is not None and agents.token == readers.token:
        raise BadInput(
            "the agents' and the readers' tokens are the same, so every node could read every job's stacks. "
            "Give --reader-token-file a token of its own."
        )
    if set(agent_cas) & set(reader_cas) and not (agents.token and readers.token):
        raise BadInput(
            "--agent-ca and --reader-ca share a CA, so one certificate would work as an agent and as a reader. "
            "Give each a CA of its own, or add both tokens."
        )
    listeners = (("agent", grpc, agents), ("reader", http, readers))
    for who, address, policy in listeners:
        if not (policy.guarded or guard.insecure or _is_loopback(address)):
            raise BadInput(
                f"{address} can be reached from other hosts, but has no authentication. Pass --{who}-token-file, or "
                f"--{who}-ca for mutual TLS, or --insecure if you trust that network."
            )
    for who, _, policy in listeners:
        if policy.token is not None and len(policy.token) < _MIN_SAFE_TOKEN_LENGTH:
            _log.warning("The %ss' token is short enough to guess. Make one with `openssl rand -hex 32`.", who)
    agents, readers = (replace(one, own_user_only=not (one.guarded or guard.insecure)) for one in (agents, readers))
    return Access(agents, readers, tls)


def _tls(guard: Guard) -> Tls | None:
    check_pair(guard.tls_cert, guard.tls_key, "--tls")
    if guard.tls_cert and guard.tls_key:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        return Tls(*load_identity(context, guard.tls_cert, guard.tls_key), context)
    if guard.agent_ca or guard.reader_ca:
        raise BadInput("--agent-ca and --reader-ca need TLS. Give the analyzer --tls-cert and --tls-key.")
    return None


def _is_loopback(address: str) -> bool:
    host, _ = split_address(address)
    try:
        return all(plain_ip(str(found[4][0])).is_loopback for found in socket.getaddrinfo(host, None))
    except (OSError, UnicodeError) as error:
        raise BadInput(f"cannot resolve {host!r}: {error}. Give an address of this host.") from error
