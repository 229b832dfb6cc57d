"""What every slow rule needs to know of a job: who does the same work, and how each rank has lately spent its time."""

import functools
import math
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ...state._history import Stretch
from ...state._job import STALE_AFTER_S, STEPPING_S, Communicator, Job, Member, Rank
from ...state._vitals import Pace, growth
from .. import _peers
from ._statistics import FEWEST_STRETCHES, Shares

# What the findings that are still open asked to be reminded of.
Memory = Mapping[Hashable, Any]

# A rank that spends this share of its time in operations on the other clock has that time counted as computation.
_OTHER_CLOCK_SHARE = 0.05
# The slowest of n ranks lies about sqrt(2 ln n) deviations above the others by chance. A straggler lies so many more.
_DEVIATIONS_BEYOND_CHANCE = 1.5


class Timeline(NamedTuple):
    """Oldest first."""

    idle: Shares
    seconds: Shares

    def idle_share(self, span_s: float) -> float:
        return float(self.idle[-covering(self.seconds, span_s) :].mean())


class View:
    def __init__(self, job: Job, now: float, memory: Memory) -> None:
        self.job, self.now, self.memory = job, now, memory
        self.pipeline_of = _peers.pipelines(job, now)
        timed = [one for one in job.communicators.values() if one.history.stretches and len(one.members) == one.size]
        # As ordered sets: those whose members do the same work, and those that have had operations lately.
        self.alike = dict.fromkeys(one for one in timed if _peers.do_the_same_work(one, self.pipeline_of))
        self.fresh = dict.fromkeys(one for one in timed if self._is_fresh(one.history.stretches[-1]))

    @functools.cached_property
    def stages(self) -> list[list[Rank]]:
        """Ranks that do the same work, whether or not they meet. A job with no pipeline has one stage."""
        stage_of = {rank: [rank] for rank in self.job.ranks.values()}
        for communicator in self.alike:
            members = iter(communicator.members.values())
            first = stage_of[next(members).rank]
            for member in members:
                if (other := stage_of[member.rank]) is not first:
                    first, other = (first, other) if len(first) >= len(other) else (other, first)
                    first += other
                    for rank in other:
                        stage_of[rank] = first
        return list({id(stage): stage for stage in stage_of.values()}.values())

    @functools.cached_property
    def stage_of(self) -> dict[Rank, list[Rank]]:
        return {rank: stage for stage in self.stages for rank in stage}

    @property
    def deviations_apart(self) -> float:
        return math.sqrt(2 * math.log(len(self.job.ranks))) + _DEVIATIONS_BEYOND_CHANCE

    def timeline(self, rank: Rank) -> Timeline | None:
        """By its communicator with the most history, or in a pipeline that has no collectives by its steps."""
        members = [member for member in rank.members.values() if member.communicator in self.fresh]
        if members:
            member = max(members, key=lambda one: (one.communicator.gpu_clock, len(one.communicator.history.stretches)))
            history = member.communicator.history
            if len(history.stretches) >= FEWEST_STRETCHES:
                seconds = history.elapsed[:, member.local_rank]
                return Timeline(history.idle[:, member.local_rank] / np.maximum(seconds, 1e-6), seconds)
        paces = self.paces(rank)
        if paces is None:
            return None
        return Timeline(paces.idle_s / paces.clock_s, paces.clock_s)

    def paces(self, rank: Rank) -> Any:
        """A Pace of arrays, with the growth from each reading to the next; or None, if they are too few or too old."""
        paces = rank.vitals.paces
        if len(paces) <= FEWEST_STRETCHES or self.now - paces[-1].at > STALE_AFTER_S + 2 * (
            paces[-1].at - paces[-2].at
        ):
            return None
        grown = Pace(*np.diff(np.array(paces), axis=0).T)
        return grown._replace(clock_s=np.maximum(grown.clock_s, 1e-6))

    def idle_shares(self, ranks: Iterable[Rank], span_s: float) -> dict[Rank, float]:
        timelines = ((rank, self.timeline(rank)) for rank in ranks)
        return {rank: timeline.idle_share(span_s) for rank, timeline in timelines if timeline}

    def busy_share(self, member: Member, span_s: float) -> float:
        """Of the time, inside its communicator's operations; 0 if it has had none lately."""
        if member.communicator not in self.fresh:
            return 0.0
        history = member.communicator.history
        seconds = history.elapsed[:, member.local_rank]
        count = covering(seconds, span_s)
        return float(history.busy[-count:, member.local_rank].sum() / max(seconds[-count:].sum(), 1e-6))

    def may_wait_unseen(self, member: Member, span_s: float) -> bool:
        """The rank may have been kept by another in an operation whose time is missing from its totals."""
        others = (
            other for other in member.rank.members.values() if other is not member and other.communicator.size > 1
        )
        return member.rank.incomplete or any(other.unseen_at > self.now - span_s / 2 for other in others)

    def waits_on_other_clock(self, member: Member, span_s: float) -> bool:
        """A GPU's totals do not show waits in gloo, nor the host's those in NCCL."""
        gpu_clock = member.communicator.gpu_clock
        others = (other for other in member.rank.members.values() if other.communicator.gpu_clock != gpu_clock)
        return any(self.busy_share(other, span_s) > _OTHER_CLOCK_SHARE for other in others)

    def _is_fresh(self, last: Stretch) -> bool:
        return self.now - last.ended_at <= STALE_AFTER_S + 2 * last.seconds


def is_between_steps(job: Job, now: float) -> bool:
    """It has stepped no optimizer for a while, as when it evaluates, saves or hangs, and may well go on."""
    rank = max(job.ranks.values(), key=lambda rank: rank.stepped_at, default=None)
    if rank is None or not STALE_AFTER_S < now - rank.stepped_at < STEPPING_S:
        return False
    histories = (member.communicator.history.stretches for member in rank.members.values())
    steps_s = [one.seconds / one.steps for stretches in histories for one in list(stretches)[-5:] if one.steps]
    step = usual_step(rank, -math.inf)
    return now - rank.stepped_at > 2 * (step.clock_s if step else min(steps_s, default=math.inf))


def covering(seconds: Shares, span_s: float) -> int:
    """How many of the last stretches make up about `span_s`."""
    return min(int(np.searchsorted(np.cumsum(seconds[::-1]), span_s * 0.99)) + 1, len(seconds))


def latest(communicator: Communicator, count: int) -> Any:
    """A Stretch of arrays, but for its `kind`, over the last so many."""
    stretches = list(communicator.history.stretches)[-count:]
    return Stretch._make((*np.array([stretch[:-1] for stretch in stretches], float).T, stretches[-1].kind))


def beginning(communicator: Communicator, count: int) -> tuple[float, str]:
    """When the last so many stretches began, and an anchor for their first operation."""
    history = communicator.history
    since = history.stretches[-1].ended_at - float(history.elapsed[-count:].max(axis=1).sum())
    return since, f"{communicator.id:x}:late:{history.stretches[-count].first}"


def ranks_of(communicator: Communicator) -> list[Rank]:
    return [member.rank for member in communicator.members.values()]


def delays(rank: Rank, span_s: float) -> tuple[float, float]:
    """The shares of time that it spent collecting garbage, and waiting for a core."""
    usage = growth(rank.vitals.usage, span_s)
    return (usage.collection_s / usage.at, usage.run_queue_s / usage.at) if usage else (0.0, 0.0)


def usual_step(rank: Rank, since: float, until: float = math.inf) -> Pace | None:
    """Its totals for one step between two moments, as medians, which a checkpoint does not move."""
    paces = [pace for pace in rank.vitals.paces if since <= pace.at <= until]
    if len(paces) < 2:
        return None
    grown = np.diff(np.array(paces), axis=0)
    step = Pace._make(np.median(grown / np.maximum(grown[:, 1:2], 1), axis=0).tolist())
    return step if step.clock_s > 0 else None


def gap_share(rank: Rank, readings: int) -> float:
    """The share of time in each step's longest gap, over its last so many readings; 0 if it has too few."""
    paces = rank.vitals.paces
    if len(paces) <= FEWEST_STRETCHES:
        return 0.0
    first, last = paces[-min(readings + 1, len(paces))], paces[-1]
    return (last.longest_gap_s - first.longest_gap_s) / max(last.clock_s - first.clock_s, 1e-6)


def seconds_an_operation(communicator: Communicator, since: float, until: float = math.inf) -> float | None:
    """From one operation to the next, as the median of the stretches between two moments, if there are a few."""
    stretches = (one for one in communicator.history.stretches if since <= one.ended_at - one.seconds / 2 <= until)
    each_s = [stretch.seconds / stretch.operations for stretch in stretches][-32:]
    return float(np.median(each_s)) if len(each_s) >= FEWEST_STRETCHES - 1 else None
