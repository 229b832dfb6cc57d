"""Messages for when the analyzer refuses a client or cannot be reached. Each gives the cause and the fix."""

import grpc

from .credentials import Credentials

_MAX_QUOTE_LENGTH = 300
FIXES = {
    grpc.StatusCode.UNAUTHENTICATED: "Pass the analyzer's agent token with --agent-token-file.",
    grpc.StatusCode.RESOURCE_EXHAUSTED: "If this continues, use another analyzer for this job.",
    grpc.StatusCode.INVALID_ARGUMENT: "If this continues, check that the analyzer's ccld is not older than this one.",
}


def refusal(address: str, code: grpc.StatusCode, details: str) -> str | None:
    if code not in FIXES:
        return None
    return (
        f"the analyzer at {address} refuses this node ({_quoted(details)}), so there are no verdicts. "
        f"Training is not affected. {FIXES[code]}"
    )


def partial_refusal(address: str, details: str) -> str:
    return (
        f"the analyzer at {address} does not track some of this node's ranks ({_quoted(details)}). "
        "Training is not affected. Use another analyzer for their job."
    )


def outage(address: str, failure: str, credentials: Credentials) -> str:
    return (
        f"cannot reach the analyzer at {address}, so there are no verdicts until it answers. "
        f"Training is not affected. {fix_for(failure.lower(), credentials)}"
    )


def _quoted(details: str) -> str:
    return "".join(letter if letter.isprintable() else "?" for letter in details[:_MAX_QUOTE_LENGTH])


def fix_for(failure: str, credentials: Credentials) -> str:
    """Return the fix for a failure to connect, chosen by gRPC's message because all such failures share one code."""
    if "certificate_verify_failed" in failure:
        return "The analyzer's certificate has expired, or another CA signed it. Check --tls-ca."
    if "hostname verification" in failure or "not in peer certificate" in failure:
        return "The analyzer's certificate is for another name. Set --analyzer to a name that the certificate lists."
    if "wrong_version_number" in failure:
        return "The analyzer does not use TLS. Leave out --tls-ca, or start the analyzer with --tls-cert."
    closed = any(sign in failure for sign in ("closed", "reset", "broken pipe", "handshake", "alert", "end of tcp"))
    if not (closed and "failed to connect" in failure):
        return "Check that `ccld analyzer` runs there."
    if credentials.ca is None:
        return "The analyzer closed the connection. If it uses TLS, pass --tls-ca. If not, check its --grpc address."
    return (
        "The analyzer closed the connection. Check that it uses TLS, and pass a --client-cert and --client-key "
        "that its --agent-ca signed."
    )
