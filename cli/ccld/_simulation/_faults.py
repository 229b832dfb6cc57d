"""The faults that can be injected, each named by its right verdict."""

from typing import NamedTuple

from ccld_analyzer.schema.verdicts import HANG_CLASSES, SILENCES, SLOW_CLASSES, Verdict, VerdictClass

from ._jobs import LEAST_HOSTS, LEAST_REPLICAS
from ._layout import RANKS_PER_HOST, Layout
from ._scenario import Fault

_NOT_SIMULATED = {
    Verdict.NEVER_JOINED,
    Verdict.LATE_UNKNOWN,
    Verdict.LAUNCH_OVERHEAD,
    Verdict.SLOW_TRANSFERS,
    Verdict.INSUFFICIENT_EVIDENCE,
}
# By class. The first is the default.
CAUSES = {
    str(kind): tuple(one.cause for one in Verdict if one.kind is kind and one not in _NOT_SIMULATED)
    for kind in VerdictClass
}

# How many times longer work and transfers take. Each costs a fifth of step time or more.
_SLOWER, _SLOWER_LINK = 1.5, 3.5
# Beside a slow link, the analyzer believes lateness only from 15% of a step, which the link has made longer.
_SLOWER_IF_MIXED = 1.7
_COLLECTION_STEPS = 0.5
_MOST_TURN_STEPS = 200
_LENGTHS_SIGMA = 0.25


class Injection(NamedTuple):
    verdict: Verdict
    culprit: int
    after_s: float

    @property
    def name(self) -> str:
        return self.verdict.value

    @property
    def hangs(self) -> bool:
        return self.verdict.kind in HANG_CLASSES

    @property
    def slows(self) -> bool:
        return self.verdict.kind in SLOW_CLASSES

    @property
    def silences(self) -> bool:
        return self.verdict in SILENCES

    def ranks(self, layout: Layout) -> range:
        """Those that have the fault."""
        if self.verdict in (Verdict.ALL_STALLED, Verdict.GC, Verdict.WORKLOAD_IMBALANCE):
            return range(layout.size)
        if self.silences or self.verdict is Verdict.CPU_CONTENTION:
            return layout.host_of(self.culprit)
        return range(self.culprit, self.culprit + 1)


def has_a_slow_wire(layout: Layout) -> bool:
    """Whether slow transfers are a NIC's fault. In a smaller job they are the GPU's, and no flow shows them."""
    return layout.data * layout.tensor >= LEAST_HOSTS * RANKS_PER_HOST


def timeline_fault(injection: Injection | None, layout: Layout) -> Fault:
    if injection is None or not injection.slows:
        return Fault()
    ranks, onset_s = tuple(injection.ranks(layout)), injection.after_s
    if injection.verdict.kind != VerdictClass.COMPUTATION_SLOW:
        # With no ring of replicas over several hosts, it takes all of a GPU's transfers to point at its rank.
        tensor_too = layout.data < LEAST_REPLICAS or not has_a_slow_wire(layout)
        kind, factor = (
            ("mixed", _SLOWER_IF_MIXED) if injection.verdict.kind == VerdictClass.MIXED_SLOW else ("link", 1.0)
        )
        return Fault(kind, ranks, onset_s, factor, _SLOWER_LINK, both_ways=True, tensor_too=tensor_too)
    if injection.verdict is Verdict.GC:
        return Fault("gc", (), onset_s, 1 + _COLLECTION_STEPS, turn_steps=min(2 * layout.size, _MOST_TURN_STEPS))
    if injection.verdict is Verdict.WORKLOAD_IMBALANCE:
        return Fault("uneven", (), onset_s, 1 + _LENGTHS_SIGMA)
    return Fault(injection.verdict.cause, ranks, onset_s, _SLOWER)
