"""Runs one job under a real agent and analyzer at default settings, and strikes it with one fault after another."""

import contextlib
import re
import time
from pathlib import Path
from typing import NamedTuple

from support.lab import CCLD, free_port, verdict, wait_for

TRAINING = Path(__file__).with_name("training.py")
JOBS = "ddp", "fsdp2", "pipeline", "all_to_all", "graph"
RANKS = 3
CAP_MBIT = 20
# In the order in which they strike. A kernel that never returns ends the job.
VERDICTS = {
    "slow": "computation_slow/straggler",
    "stall": "not_entered/stalled",
    "link": "communication_slow/link",
    "kernel": "not_entered/device_stalled",
}
LASTING = "kernel", "gil"


class Outcome(NamedTuple):
    verdicts: list  # of all diagnoses above `info` that the fault brought, as they were first seen and at the end
    seconds: float  # from the fault to the first of them


def faults_of(job):
    return ("slow", "stall") if job == "graph" else tuple(VERDICTS)


def right_verdict(job, fault, rank):
    # DDP's step begins with a broadcast from rank 0, and nothing shows whether the others' GPUs have got there.
    if (job, fault, rank) == ("ddp", "kernel", 0):
        return VERDICTS[fault], [], [rank]
    # A stage at a pipeline's end has one link, and nothing tells that link's two ends apart.
    if (job, fault) == ("pipeline", "link") and rank != 1:
        return VERDICTS[fault], [], sorted([rank, 1])
    return VERDICTS[fault], [rank], []


class Trial:
    def __init__(self, lab, stand_in, job, network=None, *, before="", nvml=True, **variables):
        """`stand_in` is the command that runs another over the stand-in. Each rank runs the code `before` first."""
        self._lab, self._network, self._known = lab, network, set()
        self.analyzer = lab.analyzer()
        variables |= {"STAND_IN_MACHINE": lab.folder / "machine"}
        agent = [*CCLD, "agent", "--analyzer", self.analyzer.grpc, "--host", "node-a", "--ring-dir", lab.rings]
        lab.start([*stand_in, *agent] if nvml else agent, **variables).until("Agent ready")
        variables |= {"WORLD_SIZE": RANKS, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        variables |= network.variables if network else {}
        script = lab.script(before, f"import runpy; runpy.run_path({str(TRAINING)!r})") if before else TRAINING
        command = [*stand_in, "python", script, job]
        self.ranks = [
            lab.probed(network.inside(rank, command) if network else command, RANK=rank, **variables)
            for rank in range(RANKS)
        ]

    def steps(self):
        logged = re.findall(r"^step (\d+)", self.ranks[0].out, re.MULTILINE)
        return int(logged[-1]) if logged else 0

    def train(self, steps):
        """Let the job make so many more steps, and return the verdicts above `info` that came meanwhile."""
        goal = self.steps() + steps
        while (made := self.steps()) < goal:
            wait_for(lambda made=made: self.steps() > made, self._lab.logs)
        news = self.news()
        self._known.update(one["id"] for one in news)
        return [verdict(one) for one in news]

    def news(self):
        return [one for one in self.analyzer.diagnoses() if one["severity"] != "info" and one["id"] not in self._known]

    def strike(self, fault, rank):
        """Return once the fault is diagnosed, and if it can be lifted once the job has recovered."""
        with self.struck(fault, rank):
            began = time.monotonic()
            first = wait_for(self.news, self._lab.logs, every_s=0.2)
            seconds = time.monotonic() - began
        if fault not in LASTING:
            wait_for(lambda: all(one["state"] == "resolved" for one in self.news()), self._lab.logs, every_s=0.2)
        last = self.news()
        self._known.update(one["id"] for one in first + last)
        verdicts = [verdict(one) for one in first + last]
        return Outcome([one for place, one in enumerate(verdicts) if one not in verdicts[:place]], seconds)

    @contextlib.contextmanager
    def struck(self, fault, rank):
        trigger = self._lab.folder / f"{fault}-{rank}"
        trigger.touch()
        for inbound in (False, True) if fault == "link" else ():
            self._network.cap(rank, CAP_MBIT, inbound=inbound)
        try:
            yield
        finally:
            trigger.unlink()
            for inbound in (False, True) if fault == "link" else ():
                self._network.uncap(rank, inbound=inbound)
