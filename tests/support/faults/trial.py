"""One faulty job, from its start to its verdict."""

import json
from dataclasses import dataclass

from support.lab import TIMEOUT_S, torchrun, verdict
from support.system.network import Network

from . import mishaps
from .catalogue import FAULTS
from .layouts import Layout
from .watch import Watch, ranks

# Long enough for two more reads of the rings, in which a verdict could go wrong again.
SETTLE_S = 2.0
# Reached only when something is wrong.
PATIENCE_S = 30

PRELUDE = """
import os, signal, sys, time, torch, torch.distributed as dist
from support.faults.layouts import Layout
from support.faults.mishaps import *
from support.faults.training import *
rank, layout, faulty = int(os.environ["RANK"]), {layout!r}, {faulty}
strikes = striking(rank in faulty)
start_together(*{imports})
{prologue}
dist.init_process_group("gloo")
job = trainer(layout)
"""


def prelude(layout, faulty=(), prologue=""):
    imports = [] if layout.model == "flat" else ["torch._dynamo"]  # as the first optimizer would
    return PRELUDE.format(layout=layout, faulty=faulty, imports=imports, prologue=prologue)


@dataclass(frozen=True)
class Case:
    name: str
    layout: Layout
    rank: int  # the faulty one, or one of them
    launched: bool = False  # by `ccld run -- torchrun`, rather than one by one under a shared agent

    def __str__(self):
        return f"{self.name}-{self.layout}-rank{self.rank}" + "-torchrun" * self.launched

    @property
    def fault(self):
        return FAULTS[self.name]

    @property
    def faulty(self):
        return self.fault.faulty(self.layout, self.rank)

    @property
    def culprits(self):
        return self.fault.culprits(self.layout, self.rank)

    @property
    def suspects(self):
        return self.fault.suspects(self.layout, self.rank)

    def is_right(self, diagnoses):
        """Resolved diagnoses count too: one incident leaves nothing else behind."""
        kinds = {verdict(diagnosis)[0] for diagnosis in diagnoses}
        named = [set(ranks(diagnoses, side)) for side in ("culprits", "suspects")]
        return bool(kinds) and kinds <= set(self.fault.kinds) and named == [set(self.culprits), set(self.suspects)]


class Trial:
    """Starts the job. Closing `lab` ends it."""

    def __init__(self, case, lab, cluster, *, recorded=False, **variables):
        self.case, self.lab = case, lab
        self._analyzer = cluster.analyzer
        prologue = "from support.faults.recorder import stand_by; stand_by()\n" * recorded + case.fault.prologue
        script = lab.script(prelude(case.layout, case.faulty, prologue), case.fault.script)
        if case.launched:
            self._launch(script, variables)
        else:
            self._start_ranks(script, cluster.admit() | variables)

    def __str__(self):
        expected = f"{' or '.join(self.case.fault.kinds)}, culprits {self.case.culprits}, suspects {self.case.suspects}"
        onset = f"{self.onset - self.watch.changes[0][0]:5.1f} s onset" if self.onset else "no onset"
        return f"{self.case}: expected {expected}\n{onset}\n{self.watch}"

    @property
    def onset(self):
        return min(map(float, self._read(mishaps.ONSET).split()), default=None)

    @property
    def right(self):
        return self.case.is_right(self.watch.latest)

    @property
    def seconds(self):
        """From the onset to the first right verdict."""
        at = self.watch.first(self.case.is_right)
        return at and at - self.onset

    @property
    def innocent(self):
        """Those that were culprits at any moment."""
        return [rank for rank in ranks(self.watch.ever, "culprits") if rank not in self.case.culprits]

    def run(self, patience_s=PATIENCE_S):
        """Watches until a little after the right verdict, or for `patience_s` after the onset."""
        if self.case.fault.sabotage:
            self._sabotage()
        self._await(lambda: self.onset)
        if self.watch.until(self.case.is_right, patience_s):
            self.watch.keep_on(SETTLE_S)
        return self

    def release(self):
        """Lets a checkpoint finish."""
        (self.lab.folder / mishaps.RELEASED).touch()

    def _launch(self, script, variables):
        command = torchrun(self.case.layout.size, script)
        self.launcher = self.lab.ccld("run", "--report", "report.json", "--", *command, **variables)
        self.watch = Watch(lambda: json.loads(self._read("report.json") or "{}").get("diagnoses", []))

    def _start_ranks(self, script, variables):
        size, needs = self.case.layout.size, self.case.fault.needs
        self.query = f"job={variables['CCLD_JOB']}"
        options = {"fresh": needs == "fresh"}
        if needs == "network":
            self.network = options["network"] = self.lab.closing(Network(size))
        if needs == "second_node":
            self.second_agent = self.lab.agent(self._analyzer, host="node-b")
            options["each"] = lambda rank: {"CCLD_RING_DIR": self.lab.rings} if rank in self.case.faulty else {}
        self.processes = self.lab.ranks(size, script, **options, **variables)
        self.watch = Watch(lambda: self._analyzer.diagnoses(self.query))

    def _sabotage(self):
        size = self.case.layout.size
        self._await(lambda: len(self._read(mishaps.HOLDING)) == size)
        self._await(lambda: [job["ranks_seen"] for job in self._analyzer.jobs(self.query)] == [size])
        self.case.fault.sabotage(self)
        mishaps.onset(self.lab.folder)
        (self.lab.folder / mishaps.GO).touch()

    def _await(self, condition):
        assert self.watch.until(lambda _: condition(), TIMEOUT_S), f"the job never came to its fault\n{self.lab.logs()}"

    def _read(self, name):
        path = self.lab.folder / name
        return path.read_text() if path.exists() else ""
