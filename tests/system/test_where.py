"""Where a stalled rank is, in whichever thread or worker; and what is said when a worker is killed."""

import sys
import textwrap

import pytest

from ccld_analyzer.diagnosis.places import place_of
from ccld_analyzer.state.answers import Examination
from ccld_probe.agent import proc
from ccld_probe.agent.inspection import awaited, stacks
from ccld_proto.v1 import telemetry_pb2 as wire
from support.faults.watch import Watch
from support.lab import verdict, wait_for

PLAIN = """
import concurrent.futures as futures, multiprocessing, os, queue, subprocess, sys, threading, time
def stuck(*_):
    print("ready", flush=True)
    time.sleep(600)
def beside(*_): time.sleep(600)
def start(target, *arguments):
    thread = threading.Thread(target=target, args=arguments, name=target.__name__, daemon=True)
    thread.start()
    return thread
def forked(target):
    child = multiprocessing.Process(target=target, daemon=True)
    child.start()
    return child
class Prefetcher:
    def __init__(self): self.queue = queue.Queue()
    def fill(self): stuck()
    def take(self): self.queue.get()
def train():
    start(beside)
    {}
    start(beside)
    {}
train()
"""
SLEEP = "'echo ready; sleep 600; true'"
WAITS = {
    "joins a thread": ("thread = start(stuck)", "thread.join()", "stuck", "thread stuck"),
    "reads a thread's queue": ("q = queue.Queue(); start(stuck, q)", "q.get()", "stuck", "thread stuck"),
    "reads a prefetcher": ("one = Prefetcher(); start(one.fill)", "one.take()", "stuck", "thread fill"),
    "reads a queue that no thread holds": ("start(stuck)", "queue.Queue().get()", "train", ""),
    "waits for an event": ("start(stuck)", "threading.Event().wait()", "train", ""),
    "waits for a future": (
        "pool = futures.ThreadPoolExecutor(3); list(pool.map(time.sleep, [0.1] * 3))",
        "pool.submit(stuck).result()",
        "stuck",
        "thread ThreadPoolExecutor",
    ),
    "waits for a pool": ("pool = multiprocessing.Pool(3)", "pool.apply(stuck)", "stuck", "its pool's process"),
    "joins a child": ("child = forked(stuck); forked(beside)", "child.join()", "stuck", "its child python"),
    "joins a child for a time": ("child = forked(stuck)", "child.join(600)", "stuck", "its child python"),
    "runs a program": (
        "forked(beside)",
        f"subprocess.run({SLEEP}, shell=True, stderr=subprocess.PIPE)",
        "train",
        "its child sleep",
    ),
    "calls system": ("forked(beside)", f"os.system({SLEEP})", "train", "its child sleep"),
}
LOADER = """
import threading
from torch.utils.data import DataLoader
def read_shard():
    lock = threading.Lock()
    lock.acquire(); lock.acquire()
def other_stream(): time.sleep(600)
class Data(torch.utils.data.Dataset):
    def __init__(self, at, what): self.at, self.what = at, what
    def __len__(self): return 1000
    def __getitem__(self, index):
        if index in self.at: self.what[self.at.index(index)]()
        return torch.ones(4)
"""
SPAWNED = """
import time, torch
def read_shard():
    print("ready", flush=True)
    time.sleep(600)
class Data(torch.utils.data.Dataset):
    def __len__(self): return 100
    def __getitem__(self, index): return read_shard() if index == 3 else index
if __name__ == "__main__":
    list(torch.utils.data.DataLoader(Data(), num_workers=2, multiprocessing_context="{}"))
"""


def function_of(frame):
    return frame.partition(" (")[0].rpartition(".")[2]


def check_place(process, function, waits_for):
    """It may not yet have begun to wait when it says that it is ready."""
    process.until("ready")
    search, seen = awaited.Search(proc.describe(process.pid), tuple), []

    def is_right():
        sample = stacks.sample(process.pid)
        seen[:] = sample.lines(search.follow(sample, process.pid))
        place = place_of(Examination(0, 1, stack=tuple(seen)))
        return function_of(place.frame) == function and place.waits_for[: len(waits_for) or None] == waits_for

    wait_for(is_right, lambda: "\n".join(seen))


@pytest.mark.parametrize("wait", WAITS)
def test_the_stuck_frame_is_found_in_a_process_that(lab, wait):
    first, then, function, waits_for = WAITS[wait]
    check_place(lab.start([sys.executable, lab.script(PLAIN.format(first, then))]), function, waits_for)


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_the_stuck_worker_is_found_when_workers_start_by(lab, method):
    check_place(lab.start([sys.executable, lab.script(SPAWNED.format(method))]), "read_shard", "its DataLoader")


STALLS = {
    # Worker 1 has the next batch. Worker 2 blocks on a later one, and so does worker 1 of another loader.
    "worker": """
        other = iter(DataLoader(Data([1], [other_stream]), num_workers=2))
        data = Data([7, 8] * (rank == 0), [read_shard, other_stream])
        for x in DataLoader(data, num_workers=3, persistent_workers=True): dist.all_reduce(x)
    """,
    "thread": """
        def loop():
            for step in range(20):
                if rank == 0 and step == 10: read_shard()
                dist.all_reduce(torch.ones(4))
        threading.Thread(target=loop).start()
        time.sleep(600)
    """,
}


def test_a_stall_says_where_the_training_thread_or_its_worker_is(lab, cluster):
    jobs = {shape: cluster.admit() for shape in STALLS}
    for shape, job in jobs.items():
        lab.gloo_job(2, LOADER + textwrap.dedent(STALLS[shape]), **job)
    for shape, job in jobs.items():
        watch = Watch(lambda job=job: cluster.analyzer.diagnoses(f"job={job['CCLD_JOB']}"))
        assert watch.until(
            lambda found: any(function_of(at["frame"]) == "read_shard" for one in found for at in one["where"][:1]), 60
        ), str(watch)
        (diagnosis,) = watch.latest
        assert verdict(diagnosis) == ("not_entered/stalled", [0], [])
        assert diagnosis["where"][0] | {"frame": ""} == {"frame": "", "ranks": [0], "share": None, "on_cpu": None}
        assert diagnosis["summary"].endswith("Rank 0 is waiting for its DataLoader.") == (shape == "worker")
        stack = diagnosis["culprits"][0]["stack"]
        assert "read_shard" in ("\n".join(stack) if shape == "worker" else stack[0])


DYING = """
def die():
    {}
def train():
    for x in DataLoader(Data([30] * (rank == 0), [die]), num_workers=2):
        time.sleep(0.05)
        dist.all_reduce(x)
{}
"""
KILL = "os.kill(os.getpid(), signal.{})"
ON_A_THREAD = "thread = threading.Thread(target=train); thread.start(); thread.join()"
DEATHS = {
    "killed": (KILL.format("SIGKILL"), "train()", "killed by SIGKILL, which usually means that host memory ran out."),
    "killed, in a rank that handles SIGTERM and cleans up": (
        KILL.format("SIGKILL"),
        "signal.signal(signal.SIGTERM, print)\ntry: train()\nfinally: dist.destroy_process_group()",
        "killed by SIGKILL, which usually means that host memory ran out.",
    ),
    "out of shared memory": (KILL.format("SIGBUS"), "train()", "which usually means that /dev/shm is full."),
    "exits, and the rank catches the error": (
        "os._exit(3)",
        "try: train()\nexcept RuntimeError: sys.exit(1)",
        "exited with status 3.",
    ),
    "crashes, with no handler of SIGCHLD": (KILL.format("SIGSEGV"), ON_A_THREAD, "killed by SIGSEGV."),
}


def test_a_rank_whose_worker_dies_is_the_culprit_and_the_summary_says_how(lab, cluster):
    jobs = {death: cluster.admit() for death in DEATHS}
    for death, job in jobs.items():
        lab.gloo_job(2, LOADER + DYING.format(*DEATHS[death][:2]), **job)
    for death, job in jobs.items():
        watch = Watch(lambda job=job: cluster.analyzer.diagnoses(f"job={job['CCLD_JOB']}"))
        assert watch.until(lambda found: any(one["cause"] == "exited" for one in found), 60), f"{death}: {watch}"
        (diagnosis,) = [one for one in watch.latest if one["cause"] == "exited"]
        assert verdict(diagnosis) == ("not_entered/exited", [0], []), death
        assert "A DataLoader worker of rank 0 (pid" in diagnosis["summary"], death
        assert diagnosis["summary"].endswith(DEATHS[death][2])


def test_a_rank_whose_worker_dies_of_a_signal_to_the_whole_job_was_told_to_end(lab):
    # Not from the rank, whose SIGTERM a worker takes as an order to exit with status 0.
    handling = "signal.signal(signal.SIGTERM, lambda *_: None)\ntrain()"
    die = f"os.kill(os.getppid(), signal.SIGTERM); {KILL.format('SIGTERM')}"
    for process in lab.gloo_job(1, LOADER + DYING.format(die, handling)):
        process.finish(1)
    assert lab.read_rings()[0].header["ending"] == wire.ENDING_SIGNAL
