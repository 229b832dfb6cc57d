"""One review of a job's waits: the facts that the rules share, and the words that their findings do."""

import functools
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..schema.verdicts import Severity
from ..state.answers import GpuUse, Survey
from ..state.columns import Column, marked
from ..state.job import Job
from ..state.ranks import STALE_AFTER_S, Rank
from ..state.requests import Requests
from ._gpu_use import lasting_use
from ._graph import Graph
from ._wait import Wait
from .finding import numbers
from .wording import listed

# Agents are asked this long before a verdict is due, which is how long they need to answer.
ASK_AHEAD_S = 3.5
# What an agent has watched for less than this says nothing yet.
_WATCHED_S = 2.0
_EARLIEST_ASK_S = 1.0
# A plan is clearly overrun at so many times its time. A cost model is off by up to half before that has been measured.
_OVERRUN = 2.0


@dataclass
class Case:
    job: Job
    now: float
    patience_s: float
    graph: Graph
    requests: Requests = field(default_factory=Requests)
    explained: set[Rank] = field(default_factory=set)  # an earlier rule accounts for their state
    disputed: bool = False  # a mismatch lies ahead of some rank, or holds it

    @property
    def ask_after_s(self) -> float:
        return max(self.patience_s - ASK_AHEAD_S, _EARLIEST_ASK_S)

    @property
    def overdue(self) -> Column:
        """By wait."""
        return np.asarray(self.graph.waits.waited_s >= self.patience_s)

    @property
    def silent(self) -> Column:
        """By rank of the graph. Any stranger may be."""
        return self.graph.by_rank(self.job.rank_table.silent(self.now), True)

    @functools.cached_property
    def planned_s(self) -> Column:
        """By rank's row: how long the passes that its trainer has given it may take, or 0 if it is in none."""
        plans = self.job.plans
        return plans.under_way(self.job.rank_table) * _OVERRUN * max(plans.overruns.factor, 1)

    def is_on_plan(self, rank: Rank, waited_s: float) -> bool:
        """It may only be computing. Others may have waited for as long as any rank's passes take."""
        return bool(rank.quiet_s < self.planned_s[rank.row] and waited_s < self._longest_plan_s)

    @functools.cached_property
    def _longest_plan_s(self) -> float:
        return float(self.planned_s.max())

    @functools.cached_property
    def timed_out(self) -> list[Rank]:
        """The ranks on which PyTorch's watchdog has given up."""
        return self.job.rank_table.at(self.job.rank_table.timed_out)

    @functools.cached_property
    def bypassing(self) -> bool:
        """Whether GPUs of this job may wait for each other in kernels that are not NCCL's."""
        return bool(self.job.rank_table.bypasses.any())

    def gpu_use(self, rank: Rank, waited_s: float) -> GpuUse | None:
        """Return how a resting rank on NCCL uses its GPU, or None if it is too early to say."""
        if not any(member.on_device for member in rank.members.values()):
            return GpuUse.UNKNOWN
        use = lasting_use(rank, self.now)
        return use or (None if waited_s < self.patience_s + ASK_AHEAD_S else GpuUse.MIXED)

    def lacking(self, rank: Rank) -> list[Wait]:
        return self.graph.select(self.graph.lacking(rank))

    def holding(self, rank: Rank) -> list[Wait]:
        return self.graph.select(self.graph.holding(rank))

    def is_lacked(self, rank: Rank) -> bool:
        return bool(len(self.graph.lacking(rank)))

    def among(self, ranks: Iterable[Rank]) -> Column:
        """By rank of the graph."""
        return marked(self.graph.rows(ranks), len(self.graph.ranks))

    def fresh_survey(self, rank: Rank) -> Survey | None:
        return rank.survey if rank.survey and self.now - rank.survey.received_at <= STALE_AFTER_S else None

    def is_still(self, ranks: Iterable[Rank], waited_s: float) -> bool:
        """Whether no data has lately moved to or from these ranks. A large transfer looks stuck in all else."""
        for rank in ranks:
            if rank.answers_requests and not rank.gone:
                survey = self.fresh_survey(rank)
                if survey is None or survey.watched_s < _WATCHED_S:
                    if waited_s < self.patience_s + ASK_AHEAD_S:
                        return False
                elif survey.still_s < min(survey.watched_s, self.patience_s) - _WATCHED_S / 2:
                    return False
        return True

    def is_working(self, rank: Rank, waited_s: float) -> bool | None:
        """Whether a rank that makes no call shows other signs of progress, or None if it is too early to say."""
        self.requests.examine.add(rank.number)
        if self.timed_out:  # PyTorch then has every rank dump its Flight Recorder
            return False
        found = rank.examination
        fresh = found is not None and self.now - found.received_at <= STALE_AFTER_S
        if found is not None and fresh and found.work:
            # In between, the work may be its data loader's last, or may come in bursts.
            return True if found.workless_s <= _WATCHED_S else False if found.workless_s >= self.patience_s else None
        if found is not None and fresh and found.watched_s >= _WATCHED_S:
            return False
        return None if rank.answers_requests and waited_s < self.patience_s + ASK_AHEAD_S else False

    def scene(self, ranks: Collection[Rank], waits: Iterable[Wait] | Column = ()) -> "Scene":
        """Around these waits, which may be a mask, or else around those that lack the ranks that are named."""
        graph, table, named = self.graph, self.graph.waits, self.among(ranks)
        direct = np.flatnonzero(waits) if isinstance(waits, np.ndarray) else np.array([w.row for w in waits], int)
        firsts = direct = direct if len(direct) else np.flatnonzero(graph.waits_lacking(named))
        for precedence in (table.guessed, table.may_be_early, -np.rint(table.waited_s), table.number):
            if len(firsts) > 1:
                firsts = firsts[precedence[firsts] == precedence[firsts].min()]
        first = graph.wait(min(firsts.tolist(), key=graph.anchor)) if len(firsts) else None
        return Scene(self, first, graph.ranks_at(graph.behind(direct) & ~named), first.waited_s if first else 0.0)


def idle_s(rank: Rank) -> float:
    """For how long it is known to have done nothing. Time that nobody watched may have been a checkpoint's."""
    found = rank.examination
    if not rank.answers_requests or (found and found.obstacle and not found.watched_s):
        return rank.quiet_s  # nobody will ever watch it
    watched_s = ASK_AHEAD_S + (found.watched_s if found else 0.0)
    return min(rank.quiet_s, watched_s, found.workless_s if found and found.work else watched_s)


@dataclass(frozen=True)
class Scene:
    case: Case
    wait: Wait | None  # the first affected operation
    waiting: list[Rank]
    waited_s: float

    def fields(self, anchor: str = "", **instead: Any) -> dict[str, Any]:
        """`anchor` serves where no operation is affected yet."""
        return {
            "anchor": self.wait.anchor if self.wait else anchor,
            "since": self.case.now - self.waited_s,
            "waiting": numbers(self.waiting),
            "communicator": self.wait.communicator.label if self.wait and self.wait.communicator else None,
            "hung": self.waited_s >= self.case.patience_s,
            **instead,
        }

    @property
    def title(self) -> str:
        return self.wait.title if self.wait else "its next operation"

    @property
    def severity(self) -> Severity:
        """Of a hang that might yet end by itself."""
        return Severity.CRITICAL if self.waited_s >= self.case.job.hang_after_s else Severity.WARNING

    @property
    def victims(self) -> str:
        count = len(self.waiting) or (len(self.wait.holders) if self.wait else 0)
        ranks = f"{count} rank{'s' * (count != 1)}"
        if self.wait is None:
            return "the job cannot go on"
        if self.wait.failed_on or self.waited_s < 1 or not self.case.job.coverage.has_timing:
            return f"{ranks} {'was' if count == 1 else 'were'} left waiting"
        return f"{ranks} {'has' if count == 1 else 'have'} waited {self.waited_s:.0f} s"

    @property
    def first_question(self) -> str:
        if not self.case.job.coverage.has_timing:
            return f"Do the files show an operation that did not finish? {f'Yes: {self.title}' if self.wait else 'No'}."
        if self.wait is None:
            return "Is an operation stuck? No: no rank was waiting yet."
        if self.wait.failed_on:
            return f"Is an operation stuck? Yes: {self.title} failed on {listed(self.wait.failed_on)}."
        patience_s = self.case.patience_s
        limit = f" (the limit is {patience_s:.0f} s)" if self.waited_s >= patience_s else ""
        return f"Is an operation stuck? Yes: {self.title}, for {self.waited_s:.0f} s{limit}."

    def path(self, *questions: str) -> tuple[str, ...]:
        answer = "No" if self.case.job.coverage.has_every_call else "Not as far as the files show"
        return self.first_question, f"Do the ranks disagree on a call? {answer}.", *questions

    @property
    def holders(self) -> tuple[str, ...]:
        if self.wait is None:
            return ()
        indirect = set(self.waiting) - set(self.wait.holders)
        entered = f"{listed(self.wait.holders).capitalize()} entered {self.title}."
        return (entered, f"Held in other operations as a result: {listed(indirect)}.") if indirect else (entered,)
