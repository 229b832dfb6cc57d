"""The facts that all hang rules share in one review of a job, and what earlier rules have explained."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from ...state.answers import GpuUse, Survey
from ...state.columns import Column, marked
from ...state.job import Job
from ...state.ranks import STALE_AFTER_S, Rank
from ...state.requests import Requests
from .waits.gpu_use import lasting_use
from .waits.graph import Graph

# Agents are asked this long before a verdict is due, which is how long they need to answer.
ASK_AHEAD_S = 3.5
# An agent must watch a rank for this long before its answer counts.
_WATCHED_S = 2.0
_EARLIEST_ASK_S = 1.0
# A rank may take this many times its planned time. An uncalibrated cost model can be off by up to half.
_OVERRUN = 2.0


@dataclass
class Case:
    job: Job
    now: float
    stall_limit_s: float
    graph: Graph
    requests: Requests = field(default_factory=Requests)
    explained: set[Rank] = field(default_factory=set)  # ranks whose state an earlier rule accounts for
    disputed: bool = False  # some rank has not yet got past a mismatched call

    @property
    def ask_after_s(self) -> float:
        return max(self.stall_limit_s - ASK_AHEAD_S, _EARLIEST_ASK_S)

    @property
    def overdue(self) -> Column:
        """Return a mask of the waits that have lasted for the stall limit."""
        return np.asarray(self.graph.waits.waited_s >= self.stall_limit_s)

    @property
    def silent(self) -> Column:
        """Return a mask of the graph's ranks that no agent reports. Ranks without a ring count as silent."""
        return self.graph.by_rank(self.job.rank_table.silent(self.now), True)

    @functools.cached_property
    def planned_s(self) -> Column:
        """Return, by rank, how long the work that the DCP trainer planned for it may take, or 0 if it has none."""
        plans = self.job.plans
        return plans.under_way(self.job.rank_table) * _OVERRUN * max(plans.overruns.factor, 1)

    def is_on_plan(self, rank: Rank, waited_s: float) -> bool:
        """Return whether a quiet rank may still be computing the work that the DCP trainer planned for this step."""
        # Its peers may have to wait for as long as the longest plan of any rank takes.
        return bool(rank.quiet_s < self.planned_s[rank.row] and waited_s < self._longest_plan_s)

    @functools.cached_property
    def _longest_plan_s(self) -> float:
        return float(self.planned_s.max())

    @functools.cached_property
    def timed_out(self) -> list[Rank]:
        """Return the ranks on which PyTorch's watchdog has timed out."""
        return self.job.rank_table.at(self.job.rank_table.timed_out)

    @functools.cached_property
    def bypassing(self) -> bool:
        """Return whether GPUs of this job may wait for each other in kernels that are not NCCL's."""
        return bool(self.job.rank_table.bypasses.any())

    def gpu_use(self, rank: Rank, waited_s: float) -> GpuUse | None:
        """Return whether a quiet rank's GPU is idle, busy, mixed or unknown, or None if it is too early to say."""
        if not any(member.on_device for member in rank.members.values()):
            return GpuUse.UNKNOWN
        use = lasting_use(rank, self.now)
        return use or (None if waited_s < self.stall_limit_s + ASK_AHEAD_S else GpuUse.MIXED)

    def is_awaited(self, rank: Rank) -> bool:
        return bool(len(self.graph.lacking(rank)))

    def among(self, ranks: Iterable[Rank]) -> Column:
        """Convert ranks to a mask over the rows of the wait-for graph's ranks."""
        return marked(self.graph.rows(ranks), len(self.graph.ranks))

    def fresh_survey(self, rank: Rank) -> Survey | None:
        return rank.survey if rank.survey and self.now - rank.survey.received_at <= STALE_AFTER_S else None

    def is_still(self, ranks: Iterable[Rank], waited_s: float) -> bool:
        """Return whether these ranks have sent and received no data lately. A large transfer otherwise looks stuck."""
        for rank in ranks:
            if rank.answers_requests and not rank.gone:
                survey = self.fresh_survey(rank)
                if survey is None or survey.watched_s < _WATCHED_S:
                    if waited_s < self.stall_limit_s + ASK_AHEAD_S:
                        return False
                elif survey.still_s < min(survey.watched_s, self.stall_limit_s) - _WATCHED_S / 2:
                    return False
        return True

    def is_working(self, rank: Rank, waited_s: float) -> bool | None:
        """Return whether a quiet rank shows signs of work, such as I/O, or None if it is too early to say."""
        self.requests.examine.add(rank.number)
        if self.timed_out:  # PyTorch then has every rank dump its Flight Recorder
            return False
        found = rank.examination
        found = found if found and self.now - found.received_at <= STALE_AFTER_S else None
        workless_s = found.workless_s if found and found.work else math.inf
        if found and found.computing and found.computed_s_ago < min(workless_s, self.stall_limit_s):
            self.requests.survey.add(rank.number)
            counts = _is_computing(rank, self.now)
            unread = lasting_use(rank, self.now) is None or (rank.survey is None and found.watched_s < ASK_AHEAD_S)
            if counts is None and unread and workless_s > _WATCHED_S:
                return None
            workless_s = found.computed_s_ago if counts else workless_s
        if workless_s < math.inf:
            # Between the two limits, the work may have been a data loader's last, or may come in bursts.
            return True if workless_s <= _WATCHED_S else False if workless_s >= self.stall_limit_s else None
        if found and found.watched_s >= _WATCHED_S:
            return False
        return None if rank.answers_requests and waited_s < self.stall_limit_s + ASK_AHEAD_S else False

    def last_alive_at(self, rows: Column) -> float:
        """Return the latest time at which one of the live ranks at these rows was reported."""
        ranks = self.job.rank_table
        return float(ranks.received_at[rows[~ranks.dead[rows]]].max(initial=-math.inf))


def idle_s(rank: Rank) -> float:
    """Return how long a rank is known to have done no work. While no agent watched, it may have saved a checkpoint."""
    found = rank.examination
    if not rank.answers_requests or (found and found.obstacle and not found.watched_s):
        return rank.quiet_s  # no agent will ever watch it
    watched_s = ASK_AHEAD_S + (found.watched_s if found else 0.0)
    if found and found.computing and _is_computing(rank, found.received_at) is not False:
        watched_s = min(watched_s, found.computed_s_ago)
    return min(rank.quiet_s, watched_s, found.workless_s if found and found.work else watched_s)


def may_be_computing(rank: Rank) -> bool:
    """Return whether a rank uses a core in a call into C, which nothing shows to be a CUDA wait or not to be one."""
    found = rank.examination
    lately = found and found.computing and found.computed_s_ago <= STALE_AFTER_S
    return bool(found and lately and _is_computing(rank, found.received_at) is None)


def _is_computing(rank: Rank, now: float) -> bool | None:
    """Return whether a rank's CPU time in a call into C is work and no CUDA or NCCL wait, or None if unknown."""
    use = lasting_use(rank, now)
    if rank.calling or rank.joining or use is GpuUse.BUSY:
        return False
    if use is None:  # its GPU's use keeps changing, or has only just been read
        return True if rank.survey and rank.survey.watched_s >= ASK_AHEAD_S else None
    if use is not GpuUse.UNKNOWN or not any(member.on_device for member in rank.members.values()):
        return True
    return False if rank.unconfirmed or rank.unstarted or rank.running else None
