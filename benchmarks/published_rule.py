"""CCL-D's rule for slowdowns (arXiv 2605.04478, with the constants of its public implementation), on a recording.

It keeps its thresholds. Its periods are scaled down, so that it has a baseline before a late fault begins and
at least two whole windows after that. It gets the rates of TCP connections in place of those of NCCL's channels.
"""

import collections
import math
import statistics
from dataclasses import dataclass

from support.batches import rows
from support.slowdowns.recordings import Recording

WINDOW_S = 4  # published: 60
BASELINE_ROUNDS, BASELINE_S = 30, 5  # published: 100 and 120
SLOW_RATIO, SLOW_WINDOWS = 3, 2
COMPUTATION_ABOVE_P, COMMUNICATION_BELOW_P = 0.6, 0.4
# A connection that carries less than this share of the busiest one's bytes has only control messages.
DATA_SHARE = 0.1

SCALING = (
    f"CCL-D's rule keeps its thresholds, but these runs are shorter than its periods. Its windows are {WINDOW_S} s"
    f" here, for 60 s, and its baseline is {BASELINE_ROUNDS} rounds or {BASELINE_S} s, for 100 rounds or 120 s."
    " Its rates are those of the TCP connections. It gives no causes or suspects, so it counts as right with the"
    " right class and exactly the culprits, or else with any of the suspects."
)


@dataclass(frozen=True)
class Alarm:
    at: float
    kind: str
    ranks: frozenset[int]


@dataclass(frozen=True)
class _Round:
    at: float  # when its last member was heard of
    communicator: int
    durations: dict[int, int]  # by rank

    @property
    def longest(self) -> int:
        return max(self.durations.values())

    @property
    def spread(self) -> int:
        return self.longest - min(self.durations.values())


def alarms(recording: Recording) -> list[Alarm]:
    rounds = _rounds(recording)
    baselines, later = _baselines(rounds)
    windows = collections.defaultdict(list)
    for one in later:
        windows[int((one.at - later[0].at) / WINDOW_S)].append(one)
    raised, slow_windows = [], 0
    for window in windows.values():
        worst = max(window, key=lambda one: one.spread)
        excess = worst.longest - baselines[worst.communicator]
        if excess > SLOW_RATIO * baselines[worst.communicator]:
            slow_windows += 1
            if slow_windows >= SLOW_WINDOWS:
                rates = _rates(recording, window[0].at, window[-1].at)
                raised.append(Alarm(window[-1].at, *_locate(worst, worst.spread / excess, rates)))
    return raised


def _locate(worst: _Round, p: float, rates: dict[int, list[float]]) -> tuple[str, frozenset[int]]:
    shortest = min(worst.durations, key=worst.durations.__getitem__)
    # The two ends of the slowest connection tie, and the next slowest decides between them.
    lowest = min(worst.durations, key=lambda rank: [*sorted(rates[rank]), math.inf])
    if p > COMPUTATION_ABOVE_P:
        return "computation_slow", frozenset({shortest})
    if p < COMMUNICATION_BELOW_P:
        return "communication_slow", frozenset({lowest})
    return "mixed_slow", frozenset({shortest, lowest})


def _ranks(recording: Recording) -> dict[int, int]:
    updates = (update for _, batch in recording.batches for update in batch.ranks)
    return {update.process: update.identity.rank for update in updates if update.HasField("identity")}


def _rounds(recording: Recording) -> list[_Round]:
    """The collectives that every member reported."""
    ranks, memberships, durations, rounds = _ranks(recording), {}, collections.defaultdict(dict), []
    for at, batch in recording.batches:
        for update in batch.ranks:
            memberships |= {(update.process, one.number): one for one in update.memberships}
        processes = rows(batch, "ranks")["process"].tolist()
        timings = rows(batch, "timings")[["rank", "communicator", "sequence", "duration_ns"]]
        for index, number, sequence, duration_ns in timings.tolist():
            process = processes[index]
            if membership := memberships.get((process, number)):
                heard = durations[membership.id, sequence]
                heard[ranks[process]] = duration_ns
                if len(heard) == membership.size > 1:
                    rounds.append(_Round(at, membership.id, durations.pop((membership.id, sequence))))
    return rounds


def _baselines(rounds: list[_Round]) -> tuple[dict[int, float], list[_Round]]:
    """Each communicator's Tbase, as a median so that start-up does not spoil it, and the rounds that came after."""
    first, later = collections.defaultdict(list), []
    for one in rounds:
        learned = first[one.communicator]
        learning = not learned or (len(learned) < BASELINE_ROUNDS and one.at - learned[0].at < BASELINE_S)
        (learned if learning else later).append(one)
    return {key: statistics.median(one.longest for one in learned) for key, learned in first.items()}, later


def _rates(recording: Recording, start: float, end: float) -> dict[int, list[float]]:
    """For each rank, the rates at which it sent and received data."""
    ranks, owners, readings = _ranks(recording), {}, collections.defaultdict(list)
    for at, batch in recording.batches:
        for update in batch.ranks:
            for flow in update.flows:
                ends = (flow.address, flow.port), (flow.peer_address, flow.peer_port)
                owners[ends] = ranks[update.process]
                if start <= at <= end:
                    readings[ends].append(flow)
    sent = {
        ends: (flows[-1].bytes - flows[0].bytes, flows[-1].busy_ns - flows[0].busy_ns)
        for ends, flows in readings.items()
    }
    most = max((size for size, _ in sent.values()), default=0)
    rates = collections.defaultdict(list)
    for ends, (size, busy_ns) in sent.items():
        if busy_ns > 0 and size >= DATA_SHARE * most:
            for rank in (owners[ends], owners.get(ends[::-1])):
                rates[rank].append(size / busy_ns)
    return rates
