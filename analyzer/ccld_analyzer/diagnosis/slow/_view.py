"""What every slow rule needs to know of a job: who does the same work, and whose past is fit to be judged.

Columns and masks are by the rows of ranks, members or communicators.
"""

import functools
import math
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from ...state.columns import Column, distinct, marked, run_starts, spans
from ...state.history import MAX_STRETCHES, Cohort, Stretch
from ...state.job import Job
from ...state.overruns import Spent
from ...state.ranks import STALE_AFTER_S, STEPPING_S, Communicator, Member, Rank
from ...state.vitals import Pace, Usage, growths
from .. import peers
from ..connectivity import components
from ._statistics import FEWEST_STRETCHES, median

# What the findings that are still open asked to be reminded of.
Memory = Mapping[Hashable, Any]

# The slowest of n ranks lies about sqrt(2 ln n) deviations above the others by chance. A straggler lies so many more.
_DEVIATIONS_BEYOND_CHANCE = 1.5
# So many of a stage's ranks give its spread to within a few percent.
MOST_OF_A_STAGE = 1024
# Late ranks in one review, each of which takes a few milliseconds. More take turns.
MOST_REWEIGHED = 16


class Histories(NamedTuple):
    """Of some communicators of one size."""

    cohort: Cohort
    communicators: Column
    rows: Column  # in the cohort

    def part(self, which: Column | slice) -> "Histories":
        return Histories(self.cohort, self.communicators[which], self.rows[which])


class View:
    def __init__(self, job: Job, now: float, memory: Memory) -> None:
        self.job, self.now, self.memory = job, now, memory
        self.planned = job.plans.are_followed(job.rank_table, now)
        self.pipeline_of = peers.pipelines(job, now)
        table = job.communicator_table
        self.lengths, lately = np.zeros(len(table), np.intp), np.zeros(len(table), bool)  # of their histories
        for cohort in table.cohorts.values():
            rows = cohort.stretches.count.nonzero()[0]
            last, communicators = columns(Stretch, cohort.stretches.back(rows)), cohort.communicator[rows]
            self.lengths[communicators] = cohort.stretches.lengths(rows)
            lately[communicators] = now - last.ended_at <= STALE_AFTER_S + 2 * last.seconds
        # Communicators whose members do the same work, those that have had operations lately, and both.
        self.alike = peers.do_the_same_work(job, self.pipeline_of) & (self.lengths > 0)
        self.fresh = lately & (table.present == table.size)
        self.comparable = self.alike & self.fresh

    def histories(self, communicators: Column) -> Iterator[Histories]:
        """Of those in a mask, which all have one."""
        for cohort in self.job.communicator_table.cohorts.values():
            rows = (communicators[cohort.communicator] & (cohort.communicator >= 0)).nonzero()[0]
            if len(rows):
                yield Histories(cohort, cohort.communicator[rows], rows)

    def members(self, communicators: Column) -> Column:
        table = self.job.communicator_table
        return spans(table.first[communicators], table.size[communicators])

    def ranks_in(self, communicator: Communicator) -> Column:
        first = communicator.table.first.item(communicator.row)
        ranks = self.job.member_table.rank[first : first + communicator.size * bool(communicator.members)]
        return np.asarray(ranks[ranks >= 0])

    def numbers(self, ranks: Column) -> tuple[int, ...]:
        """By their rows, or by a mask."""
        return tuple(distinct(self.job.rank_table.number[ranks]).tolist())

    @functools.cached_property
    def timekeepers(self) -> Column:
        """For each rank, its member with the most history, on a GPU's clock if it can be; or -1 if none has enough."""
        table, members, fresh = self.job.communicator_table, self.job.member_table, self.fresh.nonzero()[0]
        rows, merits = self.members(fresh), (table.gpu_clock * (MAX_STRETCHES + 1) + self.lengths)[fresh] << 32
        ranks, merits = members.rank[rows].astype(np.intp), merits.repeat(table.size[fresh]) - members.number[rows]
        best, chosen = np.zeros(len(self.job.ranks), np.int64), np.full(len(self.job.ranks), -1)
        np.maximum.at(best, ranks, merits)
        rows = rows[merits == best[ranks]]
        rows = rows[self.lengths[members.communicator[rows]] >= FEWEST_STRETCHES]
        chosen[members.rank[rows]] = rows
        return chosen

    @functools.cached_property
    def exchanging(self) -> Column:
        """Members that have sent or received."""
        return marked(self.job.member_table.peers.member, len(self.job.member_table))

    def in_pipeline(self, rank: Rank) -> bool:
        return bool(self.pipeline_of.item(rank.row) >= 0)

    def fresh_members(self, rank: Rank) -> list[Member]:
        return [member for member in rank.members.values() if self.fresh[member.communicator.row]]

    @functools.cached_property
    def stage_of(self) -> Column:
        """A label for ranks that do the same work, whether or not they meet. A job with no pipeline has one stage."""
        table, members, alike = self.job.communicator_table, self.job.member_table, self.alike.nonzero()[0]
        if len(self.job.ranks) in table.size[alike]:
            return np.zeros(len(self.job.ranks), np.intp)
        ranks, labels = members.rank[self.members(alike)].astype(np.intp), np.arange(len(self.job.ranks))
        firsts = members.rank[table.first[alike]].astype(np.intp).repeat(table.size[alike])
        # In a grid, two moves to a communicator's first member lead to the stage's, which spares the general search.
        np.minimum.at(labels, ranks, firsts)
        labels = labels[labels]
        apart = labels[ranks] != labels[firsts]
        return np.asarray(components(len(labels), labels[ranks[apart]], labels[firsts[apart]])[labels])

    @functools.cached_property
    def stages(self) -> list[Column]:
        """For each size that a stage has, a table with a row of ranks for each stage, in the order of their numbers."""
        order = (self.stage_of.astype(np.int64) << 32 | self.job.rank_table.number).argsort()
        sizes = np.bincount(self.stage_of)[self.stage_of[order]]
        return [order[sizes == size].reshape(-1, size) for size in set(sizes[run_starts(sizes)].tolist())]

    def stage(self, rank: int) -> Column:
        ranks = (self.stage_of == self.stage_of[rank]).nonzero()[0]
        return np.asarray(ranks[self.job.rank_table.number[ranks].argsort()])

    @functools.cached_property
    def remembered(self) -> list[Any]:
        """The Lateness in open findings, beginning with what was weighed longest ago."""
        known = (late for key, late in self.memory.items() if isinstance(key, tuple) and key[0] == "late")
        return sorted(known, key=lambda late: late.weighed_at)

    @functools.cached_property
    def known_late(self) -> Column:
        return marked(rows_of(late.rank for late in self.remembered), len(self.job.ranks))

    @functools.cached_property
    def postponed(self) -> Column:
        """Those of `known_late` whose turn to be weighed again has not come."""
        return marked(rows_of(late.rank for late in self.remembered[MOST_REWEIGHED:]), len(self.job.ranks))

    @functools.cached_property
    def spent_on_plans(self) -> Spent:
        return self.job.plans.overruns.latest()

    @property
    def deviations_apart(self) -> float:
        return math.sqrt(2 * math.log(len(self.job.ranks))) + _DEVIATIONS_BEYOND_CHANCE

    def delays(self, ranks: Column, span_s: float) -> tuple[Column, Column]:
        """The shares of time that they spent collecting garbage, and waiting for a core."""
        usage = columns(Usage, growths(self.job.rank_table.usage, ranks, span_s))
        spans_s = np.where(usage.at > 0, usage.at, np.inf)
        return usage.collection_s / spans_s, usage.run_queue_s / spans_s

    def paces(self, ranks: Column, most: int) -> tuple[Any, Column]:
        """A Pace of the growth up to each of their readings, newest first; and how many count, if they are `paced`."""
        series = self.job.rank_table.paces
        readings = series.recent(ranks, most + 1)
        grown = columns(Pace, readings[:, :-1] - readings[:, 1:])
        lengths = (series.lengths(ranks) - 1) * self.paced(ranks)
        return grown._replace(clock_s=np.maximum(grown.clock_s, 1e-6)), lengths

    def paced(self, ranks: Column) -> Column:
        """Their paces are neither too few nor too old."""
        series = self.job.rank_table.paces
        last, before = series.recent(ranks, 2, 0).T
        lately = self.now - last <= STALE_AFTER_S + 2 * (last - before)
        return np.asarray(lately & (series.count[ranks] > FEWEST_STRETCHES))


def is_between_steps(job: Job, now: float) -> bool:
    """It has stepped no optimizer for a while, as when it evaluates, saves or hangs, and may well go on."""
    rank = job.rank_table.views[job.rank_table.stepped_at.argmax()] if job.ranks else None
    if rank is None or not STALE_AFTER_S < now - rank.stepped_at < STEPPING_S:
        return False
    histories = (member.communicator.history.stretches for member in rank.members.values())
    steps_s = [one.seconds / one.steps for stretches in histories for one in stretches[-5:] if one.steps]
    step = usual_step(rank, -math.inf)
    return now - rank.stepped_at > 2 * (step.clock_s if step else min(steps_s, default=math.inf))


def columns(kind: Any, readings: Column) -> Any:
    """A tuple of that kind, of arrays. The fields of `readings` are along its last axis."""
    return kind._make(readings.transpose(-1, *range(readings.ndim - 1)))


def rows_of(ranks: Iterable[Rank]) -> Column:
    return np.array([rank.row for rank in ranks], np.intp)


def latest(communicator: Communicator, count: int = MAX_STRETCHES) -> Any:
    """A Stretch of arrays over the last so many, oldest first."""
    return columns(Stretch, communicator.history.stretches.array()[-count:])


def beginning(communicator: Communicator, count: int) -> tuple[float, str]:
    """When the last so many stretches began, and an anchor for their first operation."""
    stretches = latest(communicator, count)
    return float(stretches.ended_at[-1] - stretches.seconds.sum()), f"{communicator.id:x}:late:{stretches.first[0]:.0f}"


def usual_step(rank: Rank, since: float, until: float = math.inf) -> Pace | None:
    """Its totals for one step between two moments, as medians, which a checkpoint does not move."""
    paces = rank.paces.array()
    paces = paces[paces[:, 0].searchsorted(since) : paces[:, 0].searchsorted(until, "right")]
    if len(paces) < 2:
        return None
    grown = paces[1:] - paces[:-1]
    step = Pace._make(median(grown / np.maximum(grown[:, 1:2], 1)).tolist())
    return step if step.clock_s > 0 else None


def seconds_an_operation(communicator: Communicator, since: float, until: float = math.inf) -> float | None:
    """From one operation to the next, as the median of the stretches between two moments, if there are a few."""
    stretches = latest(communicator)
    middles = stretches.ended_at - stretches.seconds / 2
    each_s = (stretches.seconds / stretches.operations)[(since <= middles) & (middles <= until)][-32:]
    return float(median(each_s)) if len(each_s) >= FEWEST_STRETCHES - 1 else None
