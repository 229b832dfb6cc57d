"""One slow job, from its start to its verdict."""

import itertools
import statistics
import sys
import time
from dataclasses import dataclass

from support.faults import mishaps
from support.faults.trial import SETTLE_S
from support.faults.watch import Watch
from support.lab import TIMEOUT_S
from support.system.network import Network

from . import burdens
from .catalogue import Fault
from .jobs import STEP_S, Job
from .truth import Truth

# About 6 s of healthy training.
LATE_STEP = 60
# The first steps make connections and buckets.
WARM_UP_STEPS = 5
# Reached only when something is wrong.
PATIENCE_S = 60

SCRIPT = """
import gc, os, time, torch.distributed as dist
from support.faults.layouts import Layout
from support.faults.training import start_together
from support.slowdowns.burdens import *
from support.slowdowns.jobs import Job
from support.slowdowns.training import trainer
rank, shape, work = int(os.environ["RANK"]), {job!r}, Work()
layout = shape.layout
{fault.prologue}
start_together(*{imports})
dist.init_process_group("gloo")
job = trainer(shape, work.compute)
for step in timed_steps(rank, {first}):
    if step >= {first}:
        {fault.script}
    job.train()
"""
HOG = """
import os
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
while True: pass
"""


@dataclass(frozen=True)
class Case:
    fault: Fault
    job: Job
    late: bool = True  # or from the start

    def __str__(self):
        return f"{self.fault.name}-{self.job}" + "-from_the_start" * (not self.late)

    @property
    def script(self):
        imports = [] if self.job.layout.model == "flat" else ["torch._dynamo"]  # as the first optimizer would
        return SCRIPT.format(job=self.job, fault=self.fault, imports=imports, first=LATE_STEP * self.late)

    def truth(self, onset=None, cost=None):
        fault = self.fault
        kind, cause = fault.kind.split("/") if fault.kind else (None, None)
        return Truth(str(self), fault.family, kind, cause, fault.culprits, fault.suspects, onset, cost, fault.limit_s)


class Trial:
    """Starts the job. Closing `lab` ends it."""

    def __init__(self, case, lab, cluster):
        self.case, self.lab = case, lab
        fault, size, variables = case.fault, case.job.layout.size, cluster.admit()
        self._network = lab.closing(Network(size)) if fault.network else None
        node_b = {"CCLD_RING_DIR": lab.folder / "node-b"}
        if fault.second_node:
            lab.agent(cluster.analyzer, node_b["CCLD_RING_DIR"], host="node-b")
        if not case.late:
            self._sabotage()
        self.processes = lab.ranks(
            size,
            lab.script(case.script),
            network=self._network,
            each=lambda rank: node_b if rank in fault.second_node else {},
            **variables,
        )
        self.watch = Watch(lambda: cluster.analyzer.diagnoses(f"job={variables['CCLD_JOB']}"))

    def __str__(self):
        fault = self.case.fault
        onset = f"{self.onset - self.watch.changes[0][0]:5.1f} s onset" if self.onset else "no onset"
        expected = f"{fault.kind}, culprits {fault.culprits}, suspects {fault.suspects}"
        return f"{self.case}: expected {expected}\n{onset}\n{self.watch}"

    @property
    def onset(self):
        return min(self._times(mishaps.ONSET), default=None)

    @property
    def cost(self):
        """A steady delay is known. Any other fault is measured against the job's healthy steps, if it had some."""
        case, starts = self.case, self._times(burdens.STEPS)
        steps_s = [end - start for start, end in itertools.pairwise(starts)]
        slow_s = statistics.mean(steps_s[LATE_STEP if case.late else WARM_UP_STEPS :])
        if case.fault.excess:
            return case.fault.excess * case.job.busy_share * STEP_S / slow_s
        if case.late and case.fault.kind:
            return 1 - statistics.median(steps_s[WARM_UP_STEPS:LATE_STEP]) / slow_s
        return None

    @property
    def truth(self):
        return self.case.truth(self.onset, self.cost)

    def run(self, patience_s=PATIENCE_S):
        """Watches until a little after the right verdict, or for `patience_s` after the onset."""
        self._come_to_the_onset()
        if self.watch.until(self.case.truth().is_right, patience_s):
            self.watch.keep_on(SETTLE_S)
        return self

    def run_for(self, seconds):
        """Watches until so long after the onset, whatever the verdict."""
        self._come_to_the_onset()
        self.watch.keep_on(self.onset + seconds - time.monotonic())
        assert not self._ended(), self.lab.logs()
        return self

    def _come_to_the_onset(self):
        """It looks at the onset more often than at the verdicts, so that a cap comes within that step."""
        deadline, look_at = time.monotonic() + TIMEOUT_S, 0
        while not self.onset:
            now = time.monotonic()
            assert now < deadline and not self._ended(), f"the job never came to its fault\n{self.lab.logs()}"
            if now >= look_at:
                self.watch.look()
                look_at = now + self.watch.look_every_s
            time.sleep(STEP_S / 4)
        if self.case.late:
            self._sabotage()

    def _sabotage(self):
        if self.case.fault.cap:
            self.case.fault.cap.apply(self._network)
        if self.case.fault.hog:
            self.lab.start([sys.executable, "-c", HOG])

    def _ended(self):
        return any(process.poll() is not None for process in self.processes)

    def _times(self, name):
        path = self.lab.folder / name
        return [float(line) for line in path.read_text().split()] if path.exists() else []
