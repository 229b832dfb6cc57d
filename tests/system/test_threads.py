"""A rank is a training thread, with background threads and helper processes around it. Scenes run side by side."""

import time

import pytest

from ccld_probe.agent.ranks.rings import Rings
from support.faults.watch import Watch
from support.lab import GLOO, TIMEOUT_S, free_port, verdict, wait_for

STALLED = "not_entered/stalled"
# Longer than the stall limit and the time that a verdict takes.
LONG_S = 12

PARTS = """
import queue, threading
from concurrent.futures import ThreadPoolExecutor

side = dist.new_group(backend="gloo")
optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=0.1)

def train(steps, stepping=True, pace_s=0.1):
    for _ in range(steps):
        time.sleep(pace_s)
        dist.all_reduce(torch.ones(4))
        if stepping:
            optimizer.step()

def stall():
    threading.Event().wait()

def save(slow_rank, upload, group=side):
    def work():
        dist.barrier(group)
        if rank == slow_rank:
            upload()
        dist.all_reduce(torch.ones(2), group=group)
    return ThreadPoolExecutor(1).submit(work)

def on_thread(work):
    (thread := threading.Thread(target=work, daemon=True)).start()
    return thread

def beat():
    while True:
        dist.all_reduce(torch.ones(1), group=side)
        time.sleep(0.1)
"""

HEALTHY = {
    "a slow save": f"""
        dist.barrier(side)
        train(30)
        saved = save(1, lambda: time.sleep({LONG_S}))
        train({10 * LONG_S + 30})
        saved.result()
    """,
    "a slow save, with no optimizer": f"""
        train(30, stepping=False)
        saved = save(0, lambda: time.sleep({LONG_S}))
        train({10 * LONG_S + 30}, stepping=False)
        saved.result()
    """,
    "all pause during a slow save": f"""
        train(30)
        saved = save(2, lambda: time.sleep({LONG_S + 2}))
        threading.Event().wait({LONG_S})
        train(40)
        saved.result()
    """,
    "a heartbeat outlives its peers": """
        on_thread(beat)
        train(30)
        time.sleep(3 * rank)
        os._exit(0)
    """,
}

# Each with its culprit.
HANGS = {
    "a stall beside a heartbeat": (1, "on_thread(beat); train(30); rank == 1 and stall(); train(1)"),
    "a stall beside a heartbeat, with no optimizer, on a thread": (
        0,
        "on_thread(beat); on_thread(lambda: (train(30, False), rank == 0 and stall(), train(1, False))).join()",
    ),
    "a stall while the rank's saver waits for another": (
        2,
        "train(30); save(1, stall); train(5); rank == 2 and stall(); train(1)",
    ),
    "a stall while the rank's own checkpoint is being written": (
        1,
        """
        import torch.distributed.checkpoint as dcp
        class Endless(dcp.FileSystemWriter):
            def write_data(self, plan, planner):
                with open(os.devnull, "wb", buffering=0) as file:
                    while True:
                        file.write(bytes(1 << 20))
                        time.sleep(0.1)
        train(30)
        dcp.async_save({"weight": torch.ones(4)}, storage_writer=Endless("saved"), process_group=side)
        train(10)
        rank == 1 and stall()
        train(1)
        """,
    ),
    "all wait for a save that hangs": (0, "train(30); saved = save(0, stall); train(5); saved.result()"),
    "one waits for a save that hangs": (
        2,
        "train(30); saved = save(2, stall); train(5); rank == 0 and saved.result(); train(1)",
    ),
    "one waits on an event for a save that hangs": (
        2,
        """
        def write(done):
            rank == 2 and stall()
            dist.barrier(side)
            done.set()
        train(30)
        threading.Thread(target=write, args=[saved := threading.Event()], daemon=True).start()
        train(5)
        rank == 0 and saved.wait()
        train(1)
        """,
    ),
    "a prefetching thread hangs": (
        1,
        """
        def prefetch(batches):
            for number in range(99):
                if (rank, number) == (1, 30):
                    stall()
                dist.all_reduce(torch.ones(1), group=side)
                batches.put(number)
        batches = queue.Queue(2)
        on_thread(lambda: prefetch(batches))
        while True:
            batches.get()
            train(1)
        """,
    ),
    "a thread that fills a global queue for two of the ranks hangs": (
        1,
        """
        def prefetch():
            for number in range(99):
                if (rank, number) == (1, 30):
                    stall()
                if rank < 2:
                    dist.all_reduce(torch.ones(1), group=pair)
                batches.put(number)
        batches, pair = queue.Queue(2), dist.new_group([0, 1])
        on_thread(prefetch)
        while True:
            batches.get()
            train(1)
        """,
    ),
}


def start(lab, cluster, body, size=3, **options):
    variables = cluster.admit()
    ranks = lab.ranks(size, lab.script(GLOO, PARTS, body), **variables, **options)
    return ranks, Watch(lambda: cluster.analyzer.diagnoses(f"job={variables['CCLD_JOB']}"))


def alarms(watch):
    """Return the verdicts that were ever above `info`. A busy machine may rightly be short of cores."""
    found = (verdict(one) for one in watch.ever if one["severity"] != "info" and one["cause"] != "cpu_contention")
    return sorted({(name, tuple(culprits), tuple(suspects)) for name, culprits, suspects in found})


def watch_all(scenes, condition):
    def look():
        return all([condition(ranks, watch.look()) for ranks, watch in scenes.values()])  # noqa: C419

    wait_for(look, lambda: "\n".join(f"{name}:\n{watch}" for name, (_, watch) in scenes.items()), every_s=0.5)


def test_background_collectives_raise_no_alarm(lab, cluster):
    scenes = {name: start(lab, cluster, body) for name, body in HEALTHY.items()}
    watch_all(scenes, lambda ranks, _: all(rank.poll() is not None for rank in ranks))
    for name, (ranks, watch) in scenes.items():
        watch.keep_on(1)
        assert [rank.poll() for rank in ranks] == [0] * 3, name
        assert not alarms(watch), f"{name}:\n{watch}"


@pytest.mark.alone  # stacks of 27 ranks are due at once, and ccld rightly names only suspects while some are late
def test_a_hang_is_laid_to_its_rank_whatever_the_other_threads_do(lab, cluster):
    scenes = {name: start(lab, cluster, body) for name, (_, body) in HANGS.items()}
    # A verdict does not wait for stacks, and the place may take those of two ranks.
    watch_all(scenes, lambda _, found: found and any(one["frame"].startswith("stall ") for one in found[0]["where"]))
    quiet_until = time.monotonic() + 3  # for any second alarm
    watch_all(scenes, lambda *_: time.monotonic() > quiet_until)
    assert {name: alarms(watch) for name, (_, watch) in scenes.items()} == {
        name: [(STALLED, (culprit,), ())] for name, (culprit, _) in HANGS.items()
    }
    for name, (_, watch) in scenes.items():
        assert watch.latest[0]["where"][0]["frame"].startswith("stall "), name


def test_a_save_that_times_out_is_laid_to_the_rank_that_never_came(lab, cluster):
    body = """
        import datetime
        brief = dist.new_group(backend="gloo", timeout=datetime.timedelta(seconds=8))
        train(30)
        saved = save(1, stall, brief)
        train(100)
        saved.result()
    """
    ranks, watch = start(lab, cluster, body)
    ranks[0].finish(1)
    assert watch.until(lambda _: alarms(watch), TIMEOUT_S), watch
    watch.keep_on(3)
    assert alarms(watch) == [(STALLED, (1,), ())], watch


def test_a_straggler_is_named_during_another_ranks_slow_save(lab, cluster):
    _, watch = start(lab, cluster, "train(60); save(0, stall); train(9999, pace_s=0.16 if rank == 2 else 0.1)")
    assert watch.until(lambda _: alarms(watch), TIMEOUT_S), watch
    assert alarms(watch) == [("computation_slow/straggler", (2,), ())], watch


def test_a_save_on_the_training_group_is_a_mismatch(lab, cluster):
    _, watch = start(lab, cluster, "train(30); save(1, stall, None); time.sleep(1); train(9)")
    assert watch.until(lambda _: alarms(watch), TIMEOUT_S), watch
    assert {(name.partition("/")[0], *named) for name, *named in alarms(watch)} == {("inconsistent", (1,), ())}, watch


def test_the_ring_names_the_thread_that_has_the_loop(lab):
    body = """
        def loop():
            train(3, stepping=rank)
            print(threading.get_native_id(), threading.get_ident(), flush=True)
            stall()
        on_thread(beat)
        on_thread(loop).join()
    """
    ranks = lab.ranks(2, lab.script(GLOO, PARTS, body))
    threads = [tuple(map(int, rank.until(r"(\d+) (\d+)\n").groups())) for rank in ranks]
    seen = lab.read_rings()
    assert [(seen[rank].thread.tid, seen[rank].thread.ident) for rank in range(2)] == threads


def test_saver_processes_are_no_job(lab, cluster):
    script = lab.script(
        """
        import time, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
        from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

        if __name__ == "__main__":
            dist.init_process_group("gloo")
            state, how = {"weight": torch.ones(4)}, AsyncCheckpointerType.PROCESS
            dcp.async_save(state, checkpoint_id="saved", async_checkpointer_type=how).result()
            print("saved", flush=True)
            time.sleep(3)
            dist.destroy_process_group()
        """
    )
    variables = cluster.admit()
    for rank in lab.ranks(2, script, fresh=True, **variables):
        rank.finish()
    assert len([job for job in cluster.analyzer.jobs() if job["job"] == variables["CCLD_JOB"]]) == 1


CHILD = """
import os, subprocess, sys, torch, torch.distributed as dist

def join(rank, size, port):
    dist.init_process_group("gloo", init_method=f"tcp://127.0.0.1:{port}", rank=rank, world_size=size)

def start(*place):
    return subprocess.Popen([sys.executable, __file__, *map(str, place)])

if sys.argv[1:]:
    join(*map(int, sys.argv[1:4]))
    if sys.argv[4:]:
        torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=0.1).step()
    print("joined", flush=True)
    signal.pause()
first, second = map(int, os.environ["PORTS"].split())
"""


@pytest.mark.parametrize(
    ("parent", "children", "watched"),
    [
        ("join(0, 1, first); start(0, 1, second)", 1, 0),
        ("join(0, 1, first); start(0, 1, second, 'trains')", 1, 1),
        ("join(0, 1, first); dist.destroy_process_group(); start(0, 1, second)", 1, 1),
        ("join(0, 1, first); start(0, 2, second); start(1, 2, second)", 2, 2),
        ("start(1, 2, first); join(0, 2, first)", 1, 1),
    ],
    ids=["a helper", "a child that trains", "the child of a former rank", "a larger world", "a peer"],
)
def test_a_ranks_child_is_a_rank_unless_it_is_a_helper(lab, parent, children, watched):
    script = lab.script("import signal", CHILD, parent, "signal.pause()")
    process = lab.forked(script, PORTS=f"{free_port()} {free_port()}")
    wait_for(lambda: process.out.count("joined") == children, lab.logs)
    ranks = Rings(lab.rings).read(time.monotonic())
    assert (len(ranks), sum(rank.identity is not None for rank in ranks)) == (1 + children, 1 + watched)


def test_on_nccl_a_side_streams_collectives_are_in_the_background(lab, stand_in, cluster):
    body = """
        import threading, time, torch, torch.distributed as dist
        dist.init_process_group("nccl")
        rank, side, saving = dist.get_rank(), dist.new_group(backend="nccl"), dist.new_group(backend="gloo")
        optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=0.1)
        dist.all_reduce(torch.ones(1, device="cuda"), group=side)

        def beat():
            with torch.cuda.stream(torch.cuda.Stream()):
                while True:
                    dist.all_reduce(beats := torch.ones(1, device="cuda"), group=side)
                    beats.item()
                    time.sleep(0.2)

        for step in range(31):
            if step == 5:
                threading.Thread(target=beat, daemon=True).start()
                if rank:
                    threading.Thread(target=dist.barrier, args=[saving], daemon=True).start()
            if (rank, step) == (1, 30):
                threading.Event().wait()
            time.sleep(0.1)
            dist.all_reduce(loss := torch.ones(4, device="cuda"))
            loss[0].item()
            optimizer.step()
    """
    command = [*stand_in, "python", lab.script(body)]
    for detail in ("auto", "kernels"):
        variables = cluster.admit() | {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        ranks = [lab.probed(command, RANK=rank, CCLD_DETAIL=detail, **variables) for rank in range(2)]
        watch = Watch(lambda job=variables["CCLD_JOB"]: cluster.analyzer.diagnoses(f"job={job}"))
        assert watch.until(lambda found: any(one["class"] == "not_entered" for one in found), 2 * TIMEOUT_S), lab.logs()
        watch.keep_on(3)
        assert alarms(watch) == [(STALLED, (1,), ())], f"{detail}: {watch}"
        for rank in ranks:
            rank.end()
