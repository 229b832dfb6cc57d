"""Splits a job's recent time into computation, waiting for late ranks, transfer and launch overhead.

The last member to come to a collective waits for nobody, so its time is what the operation costs. The others' time
beyond that is waiting. That cost is in part fixed, and in part that of its bytes. Seconds are summed over ranks.
"""

from typing import NamedTuple

import numpy as np

from ...state.accounts import KIND_BITS, PAGES, SIZE_BITS, KindSums, RankSums
from ...state.columns import Column, run_starts
from ...state.job import Job
from ...state.operations import function_code, is_transfer

# By whether it is on a GPU. Up to this size, an operation's fixed cost can be told from that of its bytes. Where a
# communicator has no larger ones to show what bytes cost, they are charged at this rate, in bytes a second.
_SMALL_BYTES, _ASSUMED_RATE = np.array([32 << 10, 1 << 20]), np.array([1e9, 25e9])
# A larger one shows it if it has so many times the bytes of the smallest.
_LEAST_SPREAD = 8
# A smaller operation that is faster shows that bytes cost more than that, though never so many times more.
_SLOWEST = 50
# Members leave an operation at different moments, so in a chain of them each costs more than its shortest member's
# time. Beyond so many times that, it is some member that computes in between.
_MOST_IN_CHAIN = 3
# A job that steps no optimizer is taken to need an operation this often in each communicator, however it is fused.
_SHORTEST_STEP_S = 0.01
# As nccl-tests defines bus bandwidth: how many times each byte crosses a link, before the factor (n - 1) / n.
_CROSSINGS = np.ones(256)
_CROSSINGS[function_code("all_reduce")] = 2
_THROUGH_ROOT = [function_code(name) for name in ("broadcast", "reduce")]
# The ring has one member's share of these, and nccl-tests counts the whole buffer.
_BY_SHARE = [function_code(name) for name in ("gather", "scatter")]


class Kinds(NamedTuple):
    """A row for each communicator, function and size of collective."""

    communicators: Column
    functions: Column
    bytes: Column  # of one operation, as are the next three
    bus_bytes: Column
    each_s: Column  # NaN if no operation was sampled by all members
    fixed_s: Column  # the part of `each_s` that its bytes do not explain; NaN where that cannot be told
    per_step: Column  # operations on each member; NaN with no steps
    rates: Column  # the same in a second
    fusable: Column  # of those, as is the next
    chained: Column
    saving_s: Column  # by fusing them
    cost_s: Column  # hidden or not


class Split(NamedTuple):
    ranks: RankSums
    numbers: Column  # of those ranks
    kinds: Kinds
    computation_s: float
    waiting_s: float
    transfer_s: float
    launch_s: float
    staged_s: float  # the part of `waiting_s` in sends and receives
    undivided_s: float  # the part of the last two that may be waiting, for lack of samples
    hidden_s: float  # the cost of operations that computation covers

    @property
    def clock_s(self) -> float:
        return float(self.ranks.clock_s.sum())

    @property
    def span_s(self) -> float:
        """For a typical rank."""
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
    # Operations of several communicators can run at once, and no part can be more than the whole.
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
    """Of each kind: the time that its members waited for the operations themselves, and not for one another."""
    each_s = sums.least_exposed_s / np.maximum(sums.samples, 1)
    chained = np.minimum(sums.chained, sums.operations)
    in_chain_s = np.minimum(sums.chained_s / np.maximum(chained, 1e-9), _MOST_IN_CHAIN * each_s)
    # Where most are chained, the other gaps are mostly a thread's wait for its core, and those operations are alike.
    others_s = np.where(2 * chained >= sums.operations, in_chain_s, each_s)
    costs_s = chained * in_chain_s + (sums.operations - chained) * others_s
    return np.where(sums.samples > 0, np.minimum(costs_s, sums.exposed_s), sums.exposed_s)


def _kinds(job: Job, ranks: RankSums, keys: Column, sums: KindSums, exposed_s: Column) -> tuple[Kinds, Column]:
    """Also the fixed part of `exposed_s`."""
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
    """For each kind, the least time of its function in its communicator. The keys are in order."""
    starts = run_starts(keys >> SIZE_BITS)
    return np.asarray(
        np.minimum.reduceat(np.where(each_s > 0, each_s, np.inf), np.flatnonzero(starts))[starts.cumsum() - 1]
    )


def _fixed_costs(
    communicators: Column, sizes: Column, each_s: Column, small: Column, samples: Column, assumed_s: Column
) -> Column:
    """By the line through each communicator's best known small kind and its largest. `assumed_s` is for a byte."""
    order = np.lexsort((np.where(small, -samples, sizes), communicators))
    starts = run_starts(communicators[order])
    which = np.empty(len(order), np.intp)
    which[order] = starts.cumsum() - 1
    least, most = order[starts][which], order[np.roll(starts, -1)][which]
    shown = (sizes[most] > _LEAST_SPREAD * sizes[least]) & ~small[most] & (each_s[most] > each_s[least])
    byte_s = np.where(shown, (each_s[most] - each_s[least]) / np.maximum(sizes[most] - sizes[least], 1), assumed_s)
    beyond_bytes_s = np.maximum(each_s - byte_s * sizes, 0)
    of_large_s = np.where(small[least], np.minimum(beyond_bytes_s[least], each_s), np.nan)
    return np.where(small, beyond_bytes_s, of_large_s)
