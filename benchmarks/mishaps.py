"""Runs real gloo jobs under `ccld run`, and kills or stops the watcher, the agent or the analyzer at seeded moments.

python benchmarks/mishaps.py [--runs 200] [--lanes 4] [--first-seed 0]
"""

import argparse
import concurrent.futures
import contextlib
import http.client
import http.server
import json
import os
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from support.lab import CCLD, Lab, free_port, helper_of, wait_for

STEPS, PACE_S, STALL_S = 30, 0.05, 8.0
# Each step adds up (rank + 1) * step over 2 ranks.
RIGHT_RESULT = 3 * sum(range(STEPS))
SIGNALS = signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP, signal.SIGRTMIN + 3
ENDINGS = 0, 0, 7, -signal.SIGSEGV, -signal.SIGKILL, -signal.SIGTERM

# A launcher and its two ranks. The launcher prints each signal until SIGRTMAX, and then waits for the ranks.
JOB = f"""
import multiprocessing, os, resource, signal, sys, time
signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
fault, ending, port = sys.argv[1], int(sys.argv[2]), sys.argv[3]
import torch, torch.distributed as dist

def train(rank):
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{{port}}", rank=rank, world_size=2)
    total = 0
    for step in range({STEPS}):
        time.sleep({STALL_S} if (fault, rank, step) == ("stall", 1, 10) else {PACE_S})
        value = torch.tensor([(rank + 1) * step])
        dist.all_reduce(value)
        total += int(value)
        if (fault, step) == ("mismatch", 10):
            dist.all_reduce(torch.ones(4, dtype=torch.int32 if rank else torch.float32))
    dist.destroy_process_group()
    os.write(1, f"result {{total}}\\n".encode())

ranks = [multiprocessing.get_context("fork").Process(target=train, args=[rank]) for rank in range(2)]
[rank.start() for rank in ranks]
os.write(1, b"training\\n")
while (number := signal.sigwait(signal.valid_signals() - {{signal.SIGCHLD}})) != signal.SIGRTMAX:
    os.write(1, f"signal {{number:d}}\\n".encode())
[rank.join() for rank in ranks]
if ending < 0:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.kill(os.getpid(), -ending)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {{-ending}})
os._exit(ending)
"""


class Plan(NamedTuple):
    victim: str
    mishap: signal.Signals
    at_s: float  # after the ranks have started
    lasts_s: float  # until a service is resumed or started again
    own_analyzer: bool
    fault: str
    ending: int
    signals: list[tuple[float, str, int]]

    @classmethod
    def draw(cls, seed: int) -> "Plan":
        chance = random.Random(seed)
        victim, fault = chance.choice(("watcher", "agent", "analyzer")), chance.choice(("none", "mismatch", "stall"))
        span_s = STEPS * PACE_S + (STALL_S if fault == "stall" else 0) + 0.5
        mishaps = (signal.SIGKILL, signal.SIGSTOP, signal.SIGSEGV if victim == "watcher" else signal.SIGTERM)
        ways = ("pid", "group", "each")
        return cls(
            victim,
            chance.choice(mishaps),
            chance.uniform(0, span_s),
            chance.uniform(0, 3),
            victim == "watcher" and chance.random() < 0.5,
            fault,
            chance.choice(ENDINGS),
            [(chance.uniform(0, span_s), chance.choice(ways), number) for number in chance.sample(SIGNALS, 3)],
        )


class Receiver(http.server.ThreadingHTTPServer):
    """The webhook's other end. It is down for a fifth of the posts."""

    def __init__(self, seed: int) -> None:
        self.events: dict[str, tuple[str, str]] = {}
        events, chance = self.events, random.Random(seed)

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_POST(self) -> None:
                body, down = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), chance.random() < 0.2
                if not down:
                    events.setdefault(self.headers["Idempotency-Key"], (body["diagnosis"]["id"], body["event"]))
                self.send_response(503 if down else 204)
                self.end_headers()

            def log_message(self, *_: Any) -> None:
                pass

        super().__init__(("127.0.0.1", 0), Handler)
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def story(self, id: str) -> list[str]:
        return [event for about, event in list(self.events.values()) if about == id]


class Lane:
    """An analyzer with its database and webhook, and an agent, which run after run share."""

    def __init__(self, lab: Lab, seed: int) -> None:
        self.lab, self.tally, self.receiver = lab, Counter[str](), Receiver(seed)
        lab.environment |= {"CCLD_WEBHOOK": f"http://127.0.0.1:{self.receiver.server_port}/", "no_proxy": "*"}
        self.analyzer = lab.analyzer()
        self.agent, self.script = lab.agent(self.analyzer), lab.script(JOB)
        self.shown: set[str] = set()
        self.done = threading.Event()
        threading.Thread(target=self._read_rest, daemon=True).start()

    def _read_rest(self) -> None:
        while not self.done.wait(0.1):
            with contextlib.suppress(OSError, ValueError, http.client.HTTPException):  # the analyzer is away
                self.shown |= {one["id"] for one in self.analyzer.diagnoses("limit=5")}

    def run(self, seed: int) -> None:
        plan, report = Plan.draw(seed), self.lab.folder / f"report-{seed}.json"
        shared = [] if plan.own_analyzer else ["--analyzer", self.analyzer.grpc, "--ring-dir", self.lab.rings]
        options = ["--job", f"run-{seed}", "--report", report, "--on-hang", "stop", *shared]
        job = [sys.executable, self.script, plan.fault, int(plan.ending), free_port()]
        run = self.lab.start(["setsid", *CCLD, "run", *options, "--", *job])
        run.until("training")
        timers = [threading.Timer(at_s, _send, [run.pid, way, number]) for at_s, way, number in plan.signals]
        for timer in timers:
            timer.start()
        victims = {
            "watcher": helper_of(run.pid, "ccld-watcher"),
            "agent": self.agent,
            "analyzer": self.analyzer.process,
        }
        time.sleep(plan.at_s)
        victims[plan.victim].send_signal(plan.mishap)
        repair = threading.Timer(plan.lasts_s, self._repair, [plan])
        repair.start()
        for timer in timers:
            timer.join()
        run.send_signal(signal.SIGRTMAX)
        status = run.wait(120)
        repair.join()
        words = [line.split() for line in run.out.splitlines()]
        results, got = ([int(line[1]) for line in words if line[0] == kind] for kind in ("result", "signal"))
        checks = {
            "kept its result": results == [RIGHT_RESULT] * 2,
            "kept its status": status == plan.ending,
            "got each signal once": sorted(got) == sorted(number for _, _, number in plan.signals),
            "heard at most one warning": run.err.count("ccld: warning:") <= 1 and "Traceback" not in run.err,
        }
        self.tally.update(["runs", f"{plan.victim}, {plan.mishap.name}", *(name for name in checks if checks[name])])
        if not all(checks.values()):
            print(f"seed {seed}: {plan}: {checks}, status {status}\n{run.out}{run.err}", flush=True)
        if shared and report.exists():
            self.shown |= {one["id"] for one in json.loads(report.read_text())["diagnoses"]}

    def _repair(self, plan: Plan) -> None:
        if plan.victim == "watcher":
            return
        service = self.agent if plan.victim == "agent" else self.analyzer.process
        if plan.mishap == signal.SIGSTOP:
            return service.send_signal(signal.SIGCONT)
        service.wait()
        if plan.victim == "agent":
            self.agent = self.lab.agent(self.analyzer)
        else:
            self.analyzer.start()

    def audit(self) -> Counter[str]:
        """Compare all that was ever shown with the database, and with the webhook's events."""
        with contextlib.suppress(AssertionError):  # what is missing then is counted below
            wait_for(lambda: all(self._has_its_events(one) for one in self.analyzer.diagnoses("limit=1000")))
        self.done.set()
        self.analyzer.process.kill()
        self.analyzer.process.wait()
        stored = {one["id"]: one for one in self.analyzer.start().diagnoses("limit=1000")}
        for id in self.shown:
            kept, told = id in stored, id in stored and self._has_its_events(stored[id])
            self.tally.update(["diagnoses shown", *["diagnoses kept"] * kept, *["with all events, in order"] * told])
            if not told:
                print(f"diagnosis {id}: {stored.get(id)}, events {self.receiver.story(id)}", flush=True)
        for one in stored.values():
            named = [rank["rank"] for rank in one["culprits"]]
            if named and one["severity"] != "info" and (Plan.draw(int(one["job"][4:])).fault, named) != ("stall", [1]):
                self.tally["innocent ranks named"] += 1
                print(f"{one['job']}: {one['summary']}", flush=True)
        return self.tally + Counter({"webhook events": len(self.receiver.events)})

    def _has_its_events(self, diagnosis: dict[str, Any]) -> bool:
        story = [event for event in self.receiver.story(diagnosis["id"]) if event != "updated"]
        in_order = story == (["opened", "resolved"] * len(story))[: len(story)]
        return in_order and story[-1:] == ["opened" if diagnosis["state"] == "open" else "resolved"]


def _send(run: int, way: str, number: int) -> None:
    if way == "each":
        for process in (psutil.Process(run), *psutil.Process(run).children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)
    else:
        (os.killpg if way == "group" else os.kill)(run, number)


def _run_lane(seeds: range) -> Counter[str]:
    with tempfile.TemporaryDirectory(prefix="ccld-mishaps-") as folder, contextlib.closing(Lab(Path(folder))) as lab:
        lane = Lane(lab, seeds.start)
        for seed in seeds:
            lane.run(seed)
        return lane.audit()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, default in (("--runs", 200), ("--lanes", 4), ("--first-seed", 0)):
        parser.add_argument(flag, type=int, default=default)
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.runs)
    with concurrent.futures.ProcessPoolExecutor(options.lanes) as pool:
        tally = sum(
            pool.map(_run_lane, [seeds[lane :: options.lanes] for lane in range(options.lanes)]), Counter[str]()
        )
    for name, count in sorted(tally.items()):
        print(f"{count:5} {name}")
    jobs_well = {tally[name] for name in ("kept its result", "kept its status", "got each signal once")} == {len(seeds)}
    return int(not jobs_well or tally["with all events, in order"] < tally["diagnoses shown"])


if __name__ == "__main__":
    sys.exit(main())
