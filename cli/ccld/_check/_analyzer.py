"""Whether the analyzer would accept this node's agent."""

import contextlib

import grpc

from ccld_probe.agent._complaints import CURES, cure_for
from ccld_probe.agent._credentials import Credentials
from ccld_probe.agent._uplink import open_channel
from ccld_proto.v1.telemetry_pb2_grpc import AnalyzerStub

from ._result import Result, failed, ok, skipped

# An overloaded analyzer takes seconds to accept a stream.
_LIMIT_S = 10.0
_LONGEST_QUOTE = 200


def check_analyzer(address: str | None, credentials: Credentials) -> Result:
    """It opens an agent's stream and sends no batch, so the analyzer learns of no host or job."""
    if address is None:
        return skipped("None is named. Give --analyzer to try one.")
    with contextlib.closing(open_channel(address, credentials)) as channel:
        call = AnalyzerStub(channel).Stream(iter(()), metadata=credentials.metadata, timeout=_LIMIT_S)
        with contextlib.suppress(grpc.RpcError):
            if list(call):
                return ok(f"The analyzer at {address} accepts this node{', over TLS' * bool(credentials.ca)}.")
        code, words = call.code(), call.details() or ""
    if code in CURES:
        return failed(f"The analyzer at {address} refuses this node ({words[:_LONGEST_QUOTE]}).", CURES[code])
    if code == grpc.StatusCode.DEADLINE_EXCEEDED:
        cure = "Check that this is its --grpc address, that it runs, and that no firewall is in the way."
        return failed(f"The analyzer at {address} gave no answer in {_LIMIT_S:g} s.", cure)
    # failed to connect to all addresses; last error: ... Failed to connect to remote host: Connection refused
    cause = words.rpartition(": ")[2][:_LONGEST_QUOTE] or code.name
    return failed(f"The analyzer at {address} is out of reach ({cause}).", cure_for(words.lower(), credentials))
