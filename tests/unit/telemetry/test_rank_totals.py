"""The totals and samples that the agent computes from records built by hand."""

from collections import Counter

import numpy as np
import pytest

from ccld_probe.agent.ranks import sampling
from ccld_probe.agent.ranks.durations import OwnTimes, Predecessors
from ccld_probe.agent.ranks.link_flows import LinkFlows
from ccld_probe.agent.ranks.pace import Pace
from ccld_probe.agent.ring import layout
from ccld_probe.agent.uplink.encoder import Encoder
from ccld_proto import codes
from ccld_proto.tables import PACE
from ccld_proto.v1 import telemetry_pb2 as wire

ALL_REDUCE = 1


class Paced(Pace):
    """Fed as a rank's is."""

    def __init__(self):
        super().__init__()
        self._own_times = OwnTimes()

    def add(self, records, communicators, *, after_loss):
        super().add(self._own_times.of(records, communicators, after_loss=after_loss), after_loss=after_loss)


def finishes(**columns):
    records = np.zeros(max(map(np.size, columns.values())), layout.RECORD)
    for name, values in ({"kind": layout.RECORD_FINISH, "communicator": 1, "function": ALL_REDUCE} | columns).items():
        records[name] = values
    return records


def communicators(*clocks):
    table = np.zeros(len(clocks), layout.COMMUNICATOR)
    table["number"], table["clock"], table["timed"] = range(1, len(clocks) + 1), clocks, 1
    return table


def test_a_send_in_flight_counts_even_by_the_clock_of_another_time_namespace():
    second = 10**9
    flows, links = LinkFlows(100 * second), np.zeros(2, layout.LINK)
    links["communicator"], links["route"] = 1, [5, 1 << 24 | 5]

    def busy_s(now_s, wire_s, since_s):
        links["bytes"] += 1
        links["wire_ns"], links["wire_since_ns"] = wire_s * second, since_s * second
        (flow,) = flows.read(links, communicators(1), now_s * second)
        return flow["busy_ns"] / flow["channels"] / second

    assert [busy_s(101, 0, 7), busy_s(102, 0, 7), busy_s(104, 0, 7), busy_s(105, 4, 0)] == [0, 1, 3, 4]


def test_a_duration_leaves_out_the_time_in_the_queue_across_reads():
    records = finishes(communicator=[1, 2, 1, 1], start_ns=[10, 15, 11, 12], end_ns=[20, 40, 25, 24])
    predecessors = Predecessors()
    rows = [*sampling.timings(records[:2], predecessors), *sampling.timings(records[2:], predecessors)]
    assert [row["duration_ns"] for row in rows] == [10, 25, 5, 0]


@pytest.mark.parametrize("counts", [(22,), (11, 11), (11, 3000), (3, 3, 3000)])
def test_a_communicator_with_few_operations_is_sent_whole(counts):
    parts = [finishes(communicator=number, sequence=np.arange(count) + 1) for number, count in enumerate(counts)]
    sent = Counter(sampling.timings(np.concatenate(parts), Predecessors())["communicator"].tolist())
    assert sent[0] == counts[0] and len(sent) == len(counts) and sent.total() <= sampling.TIMINGS_PER_READ


def steps_of_100_ns(count):
    """Each has a gap of 60, a collective of 30, a gap of 6, and a wait of 4 for a receive that was posted early."""

    def each_step(increase, *offsets):
        return (increase * np.arange(count)[:, None] + offsets).ravel()

    return finishes(
        communicator=each_step(0, 1, 2),
        function=each_step(0, ALL_REDUCE, codes.RECV),
        step=each_step(1, 0, 0),
        start_ns=each_step(100, 60, 1),
        end_ns=each_step(100, 90, 100),
        idle_ns=each_step(66, 60, 66),
        busy_ns=np.outer(np.arange(count) + 1, [30, 4]).ravel(),
    )


def pace_of(steps, reader, overlapping=0):
    each = {"clock_ns": 100, "idle_ns": 66, "longest_operation_ns": 30, "longest_gap_ns": 60, "operations": 2}
    totals = {name: value * steps for name, value in each.items()}
    return dict.fromkeys(PACE.names, 0) | dict(reader=reader, steps=steps, overlapping=overlapping, **totals)


@pytest.mark.parametrize("reads", [1, 3, 20])
def test_pace_is_the_same_however_the_records_are_read(reads):
    pace = Paced()
    for part in np.array_split(steps_of_100_ns(10), reads):
        pace.add(part, communicators(0, 0), after_loss=False)
    assert pace.totals == pace_of(8, pace.totals["reader"])


def test_pace_skips_steps_with_dropped_records_and_starts_afresh_on_another_clock():
    pace, records = Paced(), steps_of_100_ns(20)
    pace.add(records[:7], communicators(0, 0), after_loss=False)
    pace.add(records[11:20], communicators(0, 0), after_loss=True)
    reader = pace.totals["reader"]
    assert pace.totals == pace_of(2 + 3, reader)
    pace.add(records[20:], communicators(1, 1), after_loss=False)
    assert pace.totals["reader"] != reader and pace.totals == pace_of(8, pace.totals["reader"], overlapping=16)


def test_hardware_is_sent_early_when_a_gpu_slows():
    encoder = Encoder("node")

    def is_sent(now, sm_mhz, reasons):
        batch, gpu = wire.Batch(), wire.GpuHealth(sm_mhz=sm_mhz, throttle_reasons=reasons)
        encoder.add_hardware([batch], wire.Hardware(gpus=[gpu]), now)
        return batch.HasField("hardware")

    assert is_sent(0, 2000, 0)
    assert not is_sent(3, 1850, 0x4)  # the power cap, which a busy GPU meets all the time
    assert is_sent(4, 1750, 0x4)
    assert not is_sent(5, 1750, 0x40)
    assert is_sent(6, 1750, 0x40)
    assert not is_sent(15, 1750, 0x40)
