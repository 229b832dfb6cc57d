"""A rank's running totals into its series. A total that falls has been started afresh, and so is its series."""

from collections import deque
from typing import Any

from ccld_proto.v1 import telemetry_pb2 as wire

from ..state._vitals import Ends, Flow, Neighbour, Pace, Sent, Usage, Vitals, growth
from ._text import plain

# An agent reports early when it has news, and readings that close together would only push older ones out.
_LEAST_GAP_S = 0.5
_MOST_FLOWS = 64
_FLOW_KEPT_S = 600.0
# A flow's best rate is one that it kept up for so long, and with so many bytes that latency did not count.
_KEPT_UP_S, _KEPT_UP_BYTES = 3.0, 1 << 20


def apply_vitals(vitals: Vitals, update: wire.RankUpdate, now: float) -> None:
    _append(vitals.usage, Usage(now, update.collection_ns / 1e9, update.run_queue_ns / 1e9))
    vitals.pinned_cores = update.pinned_cores
    if update.HasField("pace"):
        told = update.pace
        if told.reader != vitals.pace_reader:
            vitals.pace_reader = told.reader
            vitals.paces.clear()
        times_ns = told.clock_ns, told.idle_ns, told.longest_operation_ns, told.longest_gap_ns
        seconds = (time_ns / 1e9 for time_ns in times_ns)
        _append(vitals.paces, Pace._make((now, told.steps, *seconds, told.operations, told.overlapping)))
    if update.flows:
        vitals.flows = {key: flow for key, flow in vitals.flows.items() if now - flow.readings[-1].at < _FLOW_KEPT_S}
    for flow in update.flows[:_MOST_FLOWS]:
        _apply_flow(vitals, flow, now)


def _apply_flow(vitals: Vitals, told: wire.Flow, now: float) -> None:
    key: Ends | Neighbour = Neighbour(told.communicator, told.peer)
    if told.address:
        key = Ends(plain(told.address), told.port, plain(told.peer_address), told.peer_port)
    if key not in vitals.flows and len(vitals.flows) >= _MOST_FLOWS:
        del vitals.flows[min(vitals.flows, key=lambda old: vitals.flows[old].readings[-1].at)]
    flow = vitals.flows.setdefault(key, Flow())
    flow.interface = plain(told.interface) or flow.interface
    # NCCL's channels to one peer run side by side.
    busy_s = told.busy_ns / 1e9 / max(told.channels, 1)
    _append(flow.readings, Sent(now, told.clock_ns / 1e9, told.bytes, busy_s, told.held_ns / 1e9))
    sent = growth(flow.readings, _KEPT_UP_S + 1)
    if sent and sent.clock_s >= _KEPT_UP_S and sent.bytes >= _KEPT_UP_BYTES and sent.busy_s > 0:
        flow.best_rate = max(flow.best_rate, sent.bytes / sent.busy_s)


def _append(series: deque[Any], reading: Usage | Pace | Sent) -> None:
    if series and any(after < before for before, after in zip(series[-1], reading, strict=True)):
        series.clear()
    if not series or reading.at - series[-1].at >= _LEAST_GAP_S:
        series.append(reading)
