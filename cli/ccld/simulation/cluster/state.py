"""The position of every simulated rank at any moment. Times are seconds since the job started, and never go back."""

import math
from collections import deque
from typing import NamedTuple

import numpy as np

from ccld_analyzer.schema.verdicts import Verdict

from ..timing.layout import Array
from .calls import Calls
from .faults import Injection, timeline_fault
from .groups import TENSOR, USED, groups_of
from .hangs import Hang
from .jobs import job_for, layout_for
from .links import links_of
from .programs import Programs, stage_programs
from .steps import Step, steps_of

# The range of how many kernels a rank submits ahead of its GPU. It waits for the GPU at the end of each step.
_LEADS = 48, 96
# Agents read every second. One that is more steps behind than this loses records, as with a real ring.
_STEPS_KEPT = 8


class Places(NamedTuple):
    """For each of some ranks: how many of this step's kernels have completed, started and been submitted, and when."""

    completed: Array
    started: Array
    submitted: Array
    since_s: Array


class Cluster:
    def __init__(self, ranks: int, seed: int = 0, injection: Injection | None = None) -> None:
        self.layout, self.injection = layout_for(ranks), injection
        self.scenario = job_for(self.layout, seed, timeline_fault(injection, self.layout))
        self.groups = groups_of(self.layout)
        self.links = links_of(self.groups)
        self._coming = steps_of(self.scenario)
        first = next(self._coming)
        self.programs = Programs(stage_programs(self.scenario, first.run))
        self.roles = np.arange(ranks) // (ranks // self.layout.stages)
        self.calls = Calls(self.programs)
        self.hang: Hang | None = None
        # The fault's start and the job's end are infinite until shortly before they happen.
        self.onset_s = injection.after_s if injection and not (injection.hangs or injection.slows) else math.inf
        self.ends_s = math.inf
        self.steps: deque[Step] = deque(maxlen=_STEPS_KEPT)
        self._leads = np.random.default_rng([seed, 8]).integers(*_LEADS, size=ranks)
        after_passes = self.programs.each_step[:, :USED].sum(axis=1) - self.programs.each_step[:, TENSOR]
        self._passes = (self.programs.lengths - after_passes)[self.roles]
        self._begin(first)

    def advance(self, now: float) -> None:
        while now >= self.steps[-1].ends_s and not self.hang and self.ends_s == math.inf:
            self._begin(next(self._coming))

    def end(self, now: float) -> None:
        """Make the current step the job's last. A hung job is cancelled at once."""
        self.advance(now)
        self.ends_s = min(self.ends_s, now if self.hang else self.steps[-1].ends_s)

    def active_fault(self, now: float, *verdicts: Verdict) -> Injection | None:
        """Return the injected fault if it has begun and is one of the given verdicts, and otherwise None."""
        has_begun = self.onset_s <= min(now, self.ends_s)
        return self.injection if has_begun and self.injection and self.injection.verdict in verdicts else None

    def places(self, ranks: Array, now: float) -> Places:
        step, now = self.steps[-1], min(now, self.ends_s)
        passes, lengths = self._passes[ranks], self.programs.lengths[self.roles[ranks]]
        most = [limit[ranks] for limit in self.hang.limits] if self.hang else [lengths] * 3
        completed = np.minimum(step.places(ranks, passes, lengths, now), most[0])
        launching = step.launching_s[ranks] <= now
        started = np.minimum(completed + 1, most[1]) * launching
        submitted = np.minimum(completed + self._leads[ranks], most[2]) * launching
        since_s = np.where(launching, step.reached_s(ranks, passes, completed), step.began_s)
        return Places(completed, started, submitted, since_s)

    def totals(self, ranks: Array, places: Array) -> Array:
        """Return how many operations the ranks have passed at these places since the job began, by rank and counter."""
        roles = self.roles[ranks]
        return self.programs.counts[roles, places] + self.steps[-1].number * self.programs.each_step[roles]

    def _begin(self, step: Step) -> None:
        self.steps.append(step)
        self.calls.add_step(step.number)
        injection = self.injection
        if injection is None or step.began_s < injection.after_s or self.onset_s < math.inf:
            return
        self.onset_s = step.began_s
        if injection.hangs:
            hang = self.hang = Hang(injection, step, self.programs, self.roles, self.groups, self.links)
            self.programs, self.roles, self.calls.odd = hang.programs, hang.roles, hang.odd
            ranks = np.array(injection.ranks(self.layout))
            self.onset_s = float(step.reached_s(ranks, self._passes[ranks], hang.limits.completed[ranks]).max())
