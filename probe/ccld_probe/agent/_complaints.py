"""What a client says when the analyzer refuses it or cannot be reached: the cause, and the cure."""

import grpc

from ._credentials import Credentials

_LONGEST_QUOTE = 300
CURES = {
    grpc.StatusCode.UNAUTHENTICATED: "Give the analyzer's token for agents as --agent-token-file.",
    grpc.StatusCode.RESOURCE_EXHAUSTED: "If it lasts, give this job another analyzer.",
    grpc.StatusCode.INVALID_ARGUMENT: "If it lasts, check that the analyzer's ccld is no older than this one.",
}


def refusal(address: str, code: grpc.StatusCode, words: str) -> str | None:
    if code not in CURES:
        return None
    return (
        f"the analyzer at {address} refuses this node ({_quoted(words)}), so there are no verdicts. "
        f"Training is not affected. {CURES[code]}"
    )


def no_room(address: str, words: str) -> str:
    return (
        f"the analyzer at {address} does not follow some of this node's ranks ({_quoted(words)}). "
        "Training is not affected. Give their job another analyzer."
    )


def outage(address: str, failure: str, credentials: Credentials) -> str:
    return (
        f"cannot reach the analyzer at {address}, so there are no verdicts until it answers. "
        f"Training is not affected. {cure_for(failure.lower(), credentials)}"
    )


def _quoted(words: str) -> str:
    return "".join(letter if letter.isprintable() else "?" for letter in words[:_LONGEST_QUOTE])


def cure_for(failure: str, credentials: Credentials) -> str:
    """gRPC has one code for every failure to connect, so its words have to do."""
    if "certificate_verify_failed" in failure:
        return "Its certificate has expired, or another CA signed it. Check --tls-ca."
    if "hostname verification" in failure or "not in peer certificate" in failure:
        return "Its certificate is for another name. Give --analyzer a name that the certificate lists."
    if "wrong_version_number" in failure:
        return "It does not use TLS. Leave out --tls-ca, or give the analyzer --tls-cert."
    hung_up = any(sign in failure for sign in ("closed", "reset", "broken pipe", "handshake", "alert", "end of tcp"))
    if not (hung_up and "failed to connect" in failure):
        return "Check that `ccld analyzer` runs there."
    if credentials.ca is None:
        return "It hangs up. If it uses TLS, pass --tls-ca. Else check that this is its --grpc address."
    return "It hangs up. Pass --client-cert and --client-key from its --agent-ca, and check that it uses TLS."
