"""Checks whether the analyzer would accept this node's agent."""

import contextlib

import grpc

from ccld_probe.agent.uplink.credentials import Credentials
from ccld_probe.agent.uplink.explanations import FIXES, fix_for
from ccld_probe.agent.uplink.stream import open_channel
from ccld_proto.v1.telemetry_pb2_grpc import AnalyzerStub

from .result import Result, failed, ok, skipped

# An overloaded analyzer takes seconds to accept a stream.
_LIMIT_S = 10.0
_MAX_QUOTE_LENGTH = 200


def check_analyzer(address: str | None, credentials: Credentials) -> Result:
    """Open a stream as an agent would, but send no batch, so that the analyzer records no host or job."""
    if address is None:
        return skipped("No analyzer was given. Pass --analyzer to test one.")
    with contextlib.closing(open_channel(address, credentials)) as channel:
        call = AnalyzerStub(channel).Stream(iter(()), metadata=credentials.metadata, timeout=_LIMIT_S)
        with contextlib.suppress(grpc.RpcError):
            if list(call):
                return ok(f"The analyzer at {address} accepts this node{', over TLS' * bool(credentials.ca)}.")
        code, details = call.code(), call.details() or ""
    if code in FIXES:
        return failed(f"The analyzer at {address} refuses this node ({details[:_MAX_QUOTE_LENGTH]}).", FIXES[code])
    if code == grpc.StatusCode.DEADLINE_EXCEEDED:
        cure = "Check that this is its --grpc address, that it is running, and that no firewall blocks it."
        return failed(f"The analyzer at {address} did not answer within {_LIMIT_S:g} s.", cure)
    # failed to connect to all addresses; last error: ... Failed to connect to remote host: Connection refused
    cause = details.rpartition(": ")[2][:_MAX_QUOTE_LENGTH] or code.name
    return failed(f"The analyzer at {address} is unreachable ({cause}).", fix_for(details.lower(), credentials))
