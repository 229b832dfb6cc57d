"""The faults that `ccld simulate` can inject. Each is named by the verdict that the analyzer should give."""

from typing import NamedTuple

from ccld_analyzer.schema.verdicts import HANG_CLASSES, SILENCES, SLOW_CLASSES, Verdict, VerdictClass

from ..timing.layout import RANKS_PER_HOST, Layout
from ..timing.scenario import Fault
from .jobs import MIN_HOSTS, MIN_REPLICAS

# The causes that can be simulated, by class. The first is the default.
CAUSES = {
    "not_entered": ("stalled", "busy", "frozen", "exited", "device_stalled", "all_stalled"),
    "inconsistent": ("op_mismatch", "size_mismatch", "dtype_mismatch", "root_mismatch", "deadlock"),
    "hardware_fault": ("gpu", "link", "host", "unknown"),
    "computation_slow": ("straggler", "throttled", "gc", "cpu_contention", "workload_imbalance"),
    "communication_slow": ("link",),
    "mixed_slow": ("straggler",),
    "undetermined": ("telemetry_missing",),
}

# Slowdown factors for computation and for transfers. Each adds at least a fifth to the step time.
_SLOWER, _SLOWER_LINK = 1.5, 3.5
# With a slow link, the analyzer counts a rank as late only from 15% of a step, which the link has made longer.
_SLOWER_IF_MIXED = 1.7
_COLLECTION_STEPS = 0.5
_MAX_TURN_STEPS = 200
_LENGTHS_SIGMA = 0.25


class Injection(NamedTuple):
    verdict: Verdict
    culprit: int
    after_s: float

    @property
    def hangs(self) -> bool:
        return self.verdict.kind in HANG_CLASSES

    @property
    def slows(self) -> bool:
        return self.verdict.kind in SLOW_CLASSES

    def ranks(self, layout: Layout) -> range:
        """Return the ranks that have the fault."""
        if self.verdict in (Verdict.ALL_STALLED, Verdict.GC, Verdict.WORKLOAD_IMBALANCE):
            return range(layout.size)
        if self.verdict in SILENCES or self.verdict is Verdict.CPU_CONTENTION:
            return layout.host_of(self.culprit)
        return range(self.culprit, self.culprit + 1)


def can_blame_a_nic(layout: Layout) -> bool:
    """Return whether the job spans enough hosts to blame a NIC. In a smaller job, the GPU's transfers are slowed."""
    return layout.data * layout.tensor >= MIN_HOSTS * RANKS_PER_HOST


def timeline_fault(injection: Injection | None, layout: Layout) -> Fault:
    if injection is None or not injection.slows:
        return Fault()
    ranks, onset_s = tuple(injection.ranks(layout)), injection.after_s
    if injection.verdict.kind != VerdictClass.COMPUTATION_SLOW:
        # Without a data-parallel ring over several hosts, all of a GPU's transfers must be slow to single it out.
        tensor_too = layout.data < MIN_REPLICAS or not can_blame_a_nic(layout)
        mixed = injection.verdict.kind == VerdictClass.MIXED_SLOW
        kind, factor = ("mixed", _SLOWER_IF_MIXED) if mixed else ("link", 1.0)
        return Fault(kind, ranks, onset_s, factor, _SLOWER_LINK, tensor_too=tensor_too)
    if injection.verdict is Verdict.GC:
        return Fault("gc", (), onset_s, 1 + _COLLECTION_STEPS, turn_steps=min(2 * layout.size, _MAX_TURN_STEPS))
    if injection.verdict is Verdict.WORKLOAD_IMBALANCE:
        return Fault("uneven", (), onset_s, 1 + _LENGTHS_SIGMA)
    return Fault(injection.verdict.cause, ranks, onset_s, _SLOWER)
