"""The faults that can be injected, each named by its right verdict."""

from typing import NamedTuple

from ._jobs import LEAST_HOSTS, LEAST_REPLICAS
from ._layout import RANKS_PER_HOST, Layout
from ._scenario import Fault

# By class. The first is the default.
CAUSES = {
    "not_entered": ("stalled", "busy", "frozen", "exited", "device_stalled", "all_stalled"),
    "inconsistent": ("op_mismatch", "size_mismatch", "dtype_mismatch", "root_mismatch", "deadlock"),
    "hardware_fault": ("gpu", "link", "host", "unknown"),
    "computation_slow": ("straggler", "throttled", "gc", "cpu_contention", "workload_imbalance"),
    "communication_slow": ("link",),
    "mixed_slow": ("straggler",),
    "undetermined": ("telemetry_missing",),
}
_HANGS = ("not_entered", "inconsistent", "hardware_fault")

# How many times longer work and transfers take. Each costs a fifth of step time or more.
_SLOWER, _SLOWER_LINK = 1.5, 3.5
# Beside a slow link, the analyzer believes lateness only from 15% of a step, which the link has made longer.
_SLOWER_IF_MIXED = 1.7
_COLLECTION_STEPS = 0.5
_MOST_TURN_STEPS = 200
_LENGTHS_SIGMA = 0.25


class Injection(NamedTuple):
    kind: str  # the class
    cause: str
    culprit: int
    after_s: float

    @property
    def name(self) -> str:
        return f"{self.kind}/{self.cause}"

    @property
    def hangs(self) -> bool:
        return self.kind in _HANGS

    @property
    def slows(self) -> bool:
        return self.kind.endswith("_slow")

    @property
    def silences(self) -> bool:
        return self.cause in ("host", "telemetry_missing")

    def ranks(self, layout: Layout) -> range:
        """Those that have the fault."""
        if self.cause in ("all_stalled", "gc", "workload_imbalance"):
            return range(layout.size)
        if self.silences or self.cause == "cpu_contention":
            return layout.host_of(self.culprit)
        return range(self.culprit, self.culprit + 1)


def has_a_slow_wire(layout: Layout) -> bool:
    """Whether slow transfers are a NIC's fault. In a smaller job they are the GPU's, and no flow shows them."""
    return layout.data * layout.tensor >= LEAST_HOSTS * RANKS_PER_HOST


def timeline_fault(injection: Injection | None, layout: Layout) -> Fault:
    if injection is None or not injection.slows:
        return Fault()
    ranks, onset_s = tuple(injection.ranks(layout)), injection.after_s
    if injection.kind != "computation_slow":
        # With no ring of replicas over several hosts, it takes all of a GPU's transfers to point at its rank.
        tensor_too = layout.data < LEAST_REPLICAS or not has_a_slow_wire(layout)
        kind, factor = ("mixed", _SLOWER_IF_MIXED) if injection.kind == "mixed_slow" else ("link", 1.0)
        return Fault(kind, ranks, onset_s, factor, _SLOWER_LINK, both_ways=True, tensor_too=tensor_too)
    if injection.cause == "gc":
        return Fault("gc", (), onset_s, 1 + _COLLECTION_STEPS, turn_steps=min(2 * layout.size, _MOST_TURN_STEPS))
    if injection.cause == "workload_imbalance":
        return Fault("uneven", (), onset_s, 1 + _LENGTHS_SIGMA)
    return Fault(injection.cause, ranks, onset_s, _SLOWER)
