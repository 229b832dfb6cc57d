"""Splits a job's recent time into computation, waiting for late ranks, transfer and launch overhead.

The last member to reach a collective waits for nobody, so its time is the operation's cost. The other members' extra
time is waiting. The cost has a fixed part, and a part that grows with the bytes. Seconds are summed over ranks.
"""

from typing import NamedTuple

import numpy as np

from ....state.accounts import KIND_BITS, PAGES, SIZE_BITS, KindSums, RankSums
from ....state.columns import Column, run_starts
from ....state.job import Job
from ....state.operations import function_code, is_transfer

# For the host and for a GPU: the largest size at which an operation's fixed cost can be measured, and the bytes a
# second to assume if a communicator has no larger operations from which to measure the rate.
_SMALL_BYTES, _ASSUMED_RATE = np.array([32 << 10, 1 << 20]), np.array([1e9, 25e9])
# The rate is measured only from an operation with this many times the bytes of the small one.
_MIN_SPREAD = 8
# A faster, smaller operation shows that bytes cost more than assumed. They never cost over this many times more.
_SLOWEST = 50
# Members leave an operation at different times, so back-to-back operations each cost more than the shortest member's
# time. Beyond this many times that, some member is computing between them.
_MAX_IN_CHAIN = 3
# Even after fusion, a job with no optimizer is assumed to need one operation this often in each communicator.
_SHORTEST_STEP_S = 0.01
# As nccl-tests defines bus bandwidth: how many times each byte crosses a link, before the factor (n - 1) / n.
_CROSSINGS = np.ones(256)
_CROSSINGS[function_code("all_reduce")] = 2
_THROUGH_ROOT = [function_code(name) for name in ("broadcast", "reduce")]
# For these, the probe records one member's share, but nccl-tests counts the whole buffer.
_BY_SHARE = [function_code(name) for name in ("gather", "scatter")]


class Kinds(NamedTuple):
    """The costs of a job's collectives, with a row for each combination of communicator, function and size."""

    communicators: Column
    functions: Column
    bytes: Column  # of one operation, as are the next three
    bus_bytes: Column
    each_s: Column  # NaN if no operation was sampled by all members
    fixed_s: Column  # the part of `each_s` that does not depend on bytes; NaN if unknown
    per_step: Column  # operations on each member; NaN with no steps
    rates: Column  # operations on each member in a second
    fusable: Column  # the part of `rates` that fusion would remove
    chained: Column  # the part of `fusable` that directly follows another operation
    saving_s: Column  # by fusing them
    cost_s: Column  # including the time that computation hides


class Split(NamedTuple):
    ranks: RankSums
    numbers: Column  # of those ranks
    kinds: Kinds
    computation_s: float
    waiting_s: float
    transfer_s: float
    launch_s: float
    staged_s: float  # the part of `waiting_s` in sends and receives
    undivided_s: float  # the part of `transfer_s` and `launch_s` that may be waiting, for lack of samples
    hidden_s: float  # the cost of operations that computation covers

    @property
    def clock_s(self) -> float:
        return float(self.ranks.clock_s.sum())

    @property
    def span_s(self) -> float:
        """Return the seconds that the split covers on a typical rank."""
        return self.clock_s / np.count_nonzero(self.ranks.clock_s)

    @property
    def step_s(self) -> float | None:
        steps = self.ranks.steps
        return float(self.ranks.clock_s[steps > 0].sum() / steps.sum()) if steps.any() else None

    @property
    def sees_overlap(self) -> bool:
        return not self.ranks.unseen_s.any()


def split_time(job: Job, pages: range = range(PAGES)) -> Split | None:
    ranks, keys, sums = job.accounts.read(len(job.rank_table), pages)
    if not ranks.clock_s.any():
        return None
    staged = is_transfer(keys >> SIZE_BITS & 0xFF)
    staged_s, keys, sums = sums.exposed_s[staged].sum(), keys[~staged], KindSums._make(part[~staged] for part in sums)
    exposed_s = _exposed_costs(sums)
    kinds, fixed_s = _kinds(job, ranks, keys, sums, exposed_s)
    clock_s, free_s = ranks.clock_s.sum(), (ranks.idle_s + ranks.hidden_s).sum()
    # Operations of several communicators can run at once, so scale their costs to fit the time that has passed.
    fits = min((clock_s - free_s) / max(exposed_s.sum(), 1e-9), 1)
    waiting_s, gaps_s = max(clock_s - free_s - fits * exposed_s.sum(), 0), min(sums.launch_s.sum(), free_s)
    launch_s = fits * fixed_s.sum() + gaps_s
    saving_s = kinds.saving_s * min(launch_s / max(kinds.saving_s.sum(), 1e-9), 1)
    return Split(
        ranks,
        job.rank_table.number.copy(),
        kinds._replace(saving_s=saving_s),
        computation_s=float(free_s - gaps_s),
        waiting_s=float(waiting_s),
        transfer_s=float(fits * (exposed_s - fixed_s).sum()),
        launch_s=float(launch_s),
        staged_s=float(min(staged_s, waiting_s)),
        undivided_s=float(fits * (exposed_s - np.minimum(sums.chained_s, exposed_s))[sums.samples == 0].sum()),
        hidden_s=float((kinds.cost_s - exposed_s).sum()),
    )


def _exposed_costs(sums: KindSums) -> Column:
    """Return, for each kind of collective, the time that members waited for the operation and not for each other."""
    each_s = sums.least_exposed_s / np.maximum(sums.samples, 1)
    chained = np.minimum(sums.chained, sums.operations)
    in_chain_s = np.minimum(sums.chained_s / np.maximum(chained, 1e-9), _MAX_IN_CHAIN * each_s)
    # If most operations run back to back, the other gaps are mostly waits for a core, so all cost the same.
    others_s = np.where(2 * chained >= sums.operations, in_chain_s, each_s)
    costs_s = chained * in_chain_s + (sums.operations - chained) * others_s
    return np.where(sums.samples > 0, np.minimum(costs_s, sums.exposed_s), sums.exposed_s)


def _kinds(job: Job, ranks: RankSums, keys: Column, sums: KindSums, exposed_s: Column) -> tuple[Kinds, Column]:
    """Return the costs of each kind of collective, and the fixed part of each kind's `exposed_s`."""
    if not len(keys):
        return Kinds._make([np.empty(0, np.int64)] * len(Kinds._fields)), np.empty(0)
    table, communicators, functions = job.communicator_table, keys >> KIND_BITS, keys >> SIZE_BITS & 0xFF
    members, on_gpu = table.size[communicators], table.gpu_clock[communicators].astype(np.intp)
    sizes = sums.bytes / sums.operations * np.where(np.isin(functions, _BY_SHARE), members, 1)
    bus_bytes = sizes * np.where(np.isin(functions, _THROUGH_ROOT), 1, _CROSSINGS[functions] * (members - 1) / members)
    sampled = sums.samples > 0
    each_s = np.where(sampled, sums.least_s / np.maximum(sums.durations, 1), sums.duration_s / sums.operations)
    # With no samples, the time of an operation that follows computation may be all waiting.
    small = (sizes <= _SMALL_BYTES[on_gpu]) & (each_s > 0) & (sampled | (2 * sums.chained >= sums.operations))
    assumed_s = 1 / _ASSUMED_RATE[on_gpu]
    fixed_s = _fixed_costs(communicators, bus_bytes, each_s, small, sums.samples, assumed_s)
    fixed_s = np.minimum(fixed_s, np.maximum(_fastest(keys, each_s), each_s - _SLOWEST * assumed_s * bus_bytes))
    fixed_exposed_s = exposed_s * np.nan_to_num(fixed_s) / np.maximum(each_s, 1e-12)

    def of_members(by_rank: Column) -> Column:
        return table.over(np.add, np.append(by_rank, 0)[job.member_table.rank]).take(communicators)

    def in_communicator(by_kind: Column) -> Column:
        return np.bincount(communicators, by_kind * small).take(communicators)

    clock_s, steps = np.maximum(of_members(ranks.clock_s), 1e-9), of_members(ranks.steps)
    count, chained = np.maximum(in_communicator(sums.operations), 1e-9), in_communicator(sums.chained)
    fused = np.where(steps > 0, count - steps, np.maximum(chained, count - clock_s / _SHORTEST_STEP_S))
    shares, rates = small * (fused / count).clip(0, 1), sums.operations / clock_s
    kinds = Kinds(
        communicators=communicators,
        functions=functions,
        bytes=sizes,
        bus_bytes=bus_bytes,
        each_s=np.where(sampled, each_s, np.nan),
        fixed_s=fixed_s,
        per_step=sums.operations / np.where(steps > 0, steps, np.nan),
        rates=rates,
        fusable=shares * rates,
        chained=np.minimum(sums.chained / clock_s, shares * rates),
        saving_s=shares * (fixed_exposed_s + sums.launch_s),
        cost_s=exposed_s
        + sums.operations * (sums.least_s - sums.least_exposed_s).clip(0) / np.maximum(sums.samples, 1),
    )
    return kinds, fixed_exposed_s


def _fastest(keys: Column, each_s: Column) -> Column:
    """Return, for each kind of collective, the shortest time of its function in its communicator. Keys are sorted."""
    starts = run_starts(keys >> SIZE_BITS)
    shortest_s = np.minimum.reduceat(np.where(each_s > 0, each_s, np.inf), np.flatnonzero(starts))
    return np.asarray(shortest_s[starts.cumsum() - 1])


def _fixed_costs(
    communicators: Column, sizes: Column, each_s: Column, small: Column, samples: Column, assumed_s: Column
) -> Column:
    """Estimate each kind's fixed cost, from a line through its communicator's most sampled small kind and largest kind.

    `assumed_s` is the time of one byte, for communicators in which no such line can be drawn.
    """
    order = np.lexsort((np.where(small, -samples, sizes), communicators))
    starts = run_starts(communicators[order])
    which = np.empty(len(order), np.intp)
    which[order] = starts.cumsum() - 1
    smallest, largest = order[starts][which], order[np.roll(starts, -1)][which]
    shown = (sizes[largest] > _MIN_SPREAD * sizes[smallest]) & ~small[largest] & (each_s[largest] > each_s[smallest])
    slope = (each_s[largest] - each_s[smallest]) / np.maximum(sizes[largest] - sizes[smallest], 1)
    byte_s = np.where(shown, slope, assumed_s)
    beyond_bytes_s = np.maximum(each_s - byte_s * sizes, 0)
    of_large_s = np.where(small[smallest], np.minimum(beyond_bytes_s[smallest], each_s), np.nan)
    return np.where(small, beyond_bytes_s, of_large_s)
