"""Builds a hang rule's finding, with the fields and sentences that all such findings share."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...schema.verdicts import Remedy, Severity, Verdict
from ...state.columns import Column
from ...state.ranks import Rank
from ..finding import Finding, numbers
from ..wording import counted, listed
from .case import Case
from .waits.graph import Wait

WAITING_FOR = "What is the job waiting for?"


@dataclass(frozen=True)
class Scene:
    """The ranks that a rule names, the first operation that they affect, and the ranks that wait as a result."""

    case: Case
    named: Collection[Rank]
    wait: Wait | None
    waiting: list[Rank]
    waited_s: float

    @classmethod
    def around(cls, case: Case, named: Collection[Rank], waits: Iterable[Wait] | Column = ()) -> "Scene":
        """Build the scene from these waits, which may be a mask, or else from those that the named ranks block."""
        graph, table, mask = case.graph, case.graph.waits, case.among(named)
        direct = np.flatnonzero(waits) if isinstance(waits, np.ndarray) else np.array([w.row for w in waits], int)
        firsts = direct = direct if len(direct) else np.flatnonzero(graph.waits_lacking(mask))
        for precedence in (table.guessed, table.may_be_early, -np.rint(table.waited_s), table.number):
            if len(firsts) > 1:
                firsts = firsts[precedence[firsts] == precedence[firsts].min()]
        first = graph.wait(min(firsts.tolist(), key=graph.anchor)) if len(firsts) else None
        return cls(case, named, first, graph.ranks_at(graph.behind(direct) & ~mask), first.waited_s if first else 0.0)

    def finding(self, verdict: Verdict, *, sure: bool = False, fallback_anchor: str = "", **fields: Any) -> Finding:
        """Return a finding whose named ranks are culprits if `sure`, or else suspects. `fields` override defaults."""
        defaults: dict[str, Any] = {
            "culprits" if sure else "suspects": numbers(self.named),
            "severity": self.severity,
            "remedy": Remedy.INVESTIGATE,
            "anchor": self.wait.anchor if self.wait else fallback_anchor,
            "since": self.case.now - self.waited_s,
            "waiting": numbers(self.waiting),
            "communicator": self.wait.communicator.label if self.wait and self.wait.communicator else None,
            "hung": self.waited_s >= self.case.stall_limit_s,
        }
        return Finding(verdict=verdict, **defaults | fields)

    @property
    def title(self) -> str:
        return self.wait.title if self.wait else "its next operation"

    @property
    def severity(self) -> Severity:
        """Rate a hang that might still end by itself: a warning at first, and critical after --hang-after."""
        return Severity.CRITICAL if self.waited_s >= self.case.job.hang_after_s else Severity.WARNING

    @property
    def victims(self) -> str:
        """Return a clause such as "3 ranks have waited 8 s"."""
        if self.wait is None:
            return "the job cannot go on"
        count = len(self.waiting) or len(self.wait.holders)
        if self.wait.failed_on or self.waited_s < 1 or not self.case.job.coverage.has_timing:
            return f"{counted(count, 'rank')} {'was' if count == 1 else 'were'} left waiting"
        return f"{counted(count, 'rank')} {'has' if count == 1 else 'have'} waited {self.waited_s:.0f} s"

    @property
    def first_question(self) -> str:
        if not self.case.job.coverage.has_timing:
            return f"Does the evidence show an unfinished operation? {f'Yes: {self.title}' if self.wait else 'No'}."
        if self.wait is None:
            return "Is an operation stuck? No: no rank was waiting yet."
        if self.wait.failed_on:
            return f"Is an operation stuck? Yes: {self.title} failed on {listed(self.wait.failed_on)}."
        limit_s = self.case.stall_limit_s
        limit = f" (the stall limit is {limit_s:.0f} s)" if self.waited_s >= limit_s else ""
        return f"Is an operation stuck? Yes: {self.title}, for {self.waited_s:.0f} s{limit}."

    def path(self, *questions: str) -> tuple[str, ...]:
        """Return a finding's decision path: whether an operation is stuck, that no calls differ, then `questions`."""
        answer = "No" if self.case.job.coverage.has_every_call else "Not as far as the evidence shows"
        return self.first_question, f"Do the ranks disagree on a call? {answer}.", *questions

    @property
    def who_waits(self) -> tuple[str, ...]:
        """Return lines of evidence that list the ranks in the first affected operation, and those that wait behind."""
        if self.wait is None:
            return ()
        indirect = set(self.waiting) - set(self.wait.holders)
        entered = f"{listed(self.wait.holders).capitalize()} entered {self.title}."
        return (entered, f"Blocked in other operations as a result: {listed(indirect)}.") if indirect else (entered,)
