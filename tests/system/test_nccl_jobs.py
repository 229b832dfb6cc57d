"""PyTorch on its NCCL backend, over the stand-in, at ccld's default settings. `make test-stand-in` runs these."""

import json
import re

import pytest

from ccld_analyzer.state.members import Condition
from ccld_probe.agent.ring import layout
from support.lab import free_port, torchrun, verdict, wait_for
from support.nccl_jobs.trial import JOBS, RANKS, TRAINING, Trial, faults_of, right_verdict
from support.paths import ROOT

HEALTHY_STEPS, REST_STEPS = 45, 15
STALLED = "not_entered/stalled"


def launcher(*script):
    return ["torchrun", *torchrun(RANKS, *script)[3:]]


def run_alone(lab, stand_in, script, size=2, **variables):
    world = {"WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "CCLD_RUN": "test"}
    command = [*stand_in, "python", lab.script(script)]
    return [rank.finish() for rank in [lab.probed(command, RANK=rank, **world, **variables) for rank in range(size)]]


@pytest.mark.parametrize("options", [[], ["--fsdp"]], ids=["ddp", "fsdp2"])
def test_a_job_has_the_same_losses_under_ccld_run_which_says_nothing(lab, stand_in, options):
    command, report = launcher(ROOT / "examples/train_gpu.py", *options), lab.folder / "report.json"
    bare = lab.start([*stand_in, *command]).finish()
    watched = lab.start(
        [*stand_in, "ccld", "run", "--report", report, "--ring-dir", lab.rings, "--", *command]
    ).finish()
    assert watched.out == bare.out and bare.out.count("loss") == 6
    assert not watched.said
    report = json.loads(report.read_text())
    assert (report["ranks_seen"], report["blind_spots"], report["diagnoses"]) == (RANKS, [], [])
    assert 0.1 <= report["time"]["step_seconds"] < 1 and report["time"]["shares"]["computation"] > 0.5


@pytest.mark.parametrize("job", JOBS)
def test_a_healthy_job_is_left_alone_and_each_fault_is_laid_to_its_rank(lab, stand_in, hosts, job):
    trial = Trial(lab, stand_in, job, hosts)
    assert not trial.train(HEALTHY_STEPS)
    for place, fault in enumerate(faults_of(job), JOBS.index(job)):
        assert trial.strike(fault, place % RANKS).verdicts == [right_verdict(job, fault, place % RANKS)]
        assert fault == "kernel" or not trial.train(REST_STEPS)
    assert not any(rank.said for rank in trial.ranks)


def test_nccl2_tells_what_has_ended_with_no_help_from_utilisation(lab, stand_in):
    trial = Trial(lab, stand_in, "all_to_all", BACKEND="nccl2", nvml=False)
    assert not trial.train(REST_STEPS)
    assert trial.strike("stall", 0).verdicts == [(STALLED, [0], [])]
    assert trial.strike("kernel", 2).verdicts == [("not_entered/device_stalled", [2], [])]


def test_ranks_that_time_different_shares_of_their_steps_are_compared(lab, stand_in):
    fewer = """
        import importlib, os, torch
        importlib.import_module("_ccld_hook._sampling")._MOST_TIMED_PER_S = (5, 500, 3)[int(os.environ["RANK"])]
    """
    trial = Trial(lab, stand_in, "two_groups", before=fewer, nvml=False)
    assert not trial.train(2 * HEALTHY_STEPS)
    ranks = lab.read_rings()
    shares = [ranks[rank].communicators["timed"].sum() / ranks[rank].header["operations"] for rank in range(RANKS)]
    assert shares[0] < 0.6 < 0.9 < shares[1] and shares[2] < 0.8
    assert trial.analyzer.get(f"/v1/jobs/{ranks[0].identity.job}/report")["step_seconds"] == pytest.approx(0.25, 0.3)
    assert trial.strike("slow", 0).verdicts == [("computation_slow/straggler", [0], [])]
    assert trial.strike("stall", 1).verdicts == [(STALLED, [1], [])]


def test_a_rank_that_holds_the_gil_is_named_by_its_idle_gpu(lab, stand_in):
    trial = Trial(lab, stand_in, "ddp")
    assert not trial.train(REST_STEPS)
    assert trial.strike("gil", 1).verdicts == [(STALLED, [1], [])]


def test_with_blocking_waits_and_so_no_watchdog_a_stalled_rank_is_named(lab, stand_in):
    trial = Trial(lab, stand_in, "ddp", TORCH_NCCL_BLOCKING_WAIT=1)
    assert not trial.train(REST_STEPS)
    assert trial.strike("stall", 1).verdicts == [(STALLED, [1], [])]


def test_the_rank_that_another_waits_for_outside_nccl_is_the_culprit(lab, stand_in):
    trial = Trial(lab, stand_in, "bypass")
    assert not trial.train(REST_STEPS)
    (lab.folder / "stall-2").touch()
    (diagnosis,) = wait_for(trial.news, lab.logs)
    assert (verdict(diagnosis), diagnosis["waiting"]) == ((STALLED, [2], []), [0, 1])


@pytest.mark.parametrize("backend", ["nccl", "nccl2"])
def test_the_culprit_stands_through_the_watchdogs_timeout_and_the_abort(lab, stand_in, backend):
    report = lab.folder / "report.json"
    dumps = {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": 1500, "TORCH_FR_DUMP_TEMP_FILE": lab.folder / "trace_"}
    command = [*stand_in, "ccld", "run", "--report", report, "--ring-dir", lab.rings, "--", *launcher(TRAINING, "ddp")]
    job = lab.start(command, BACKEND=backend, TIMEOUT_S=12, **dumps)
    job.until("step 30")
    (lab.folder / "stall-1").touch()
    job.finish(1)
    (diagnosis,) = json.loads(report.read_text())["diagnoses"]
    assert (verdict(diagnosis), diagnosis["resolution"]) == ((STALLED, [1], []), "job_ended")
    if backend == "nccl":  # nccl2 aborts at once
        assert diagnosis["severity"] == "critical" and re.search("watchdog has timed out", str(diagnosis["evidence"]))
        assert (lab.folder / "trace_1").exists()


CAPTURES_BESIDE_CALLS = """
import ctypes, threading, torch, torch.distributed as dist
dist.init_process_group("nccl")
values, other = torch.ones(8, device="cuda"), torch.ones(8, device="cuda")
cuda, side, own = ctypes.CDLL("libcuda.so.1"), torch.cuda.Stream(), torch.cuda.Stream()
began, called = threading.Event(), threading.Event()

def call(times=30):
    with torch.cuda.stream(own):
        for _ in range(times):
            dist.all_reduce(values, dist.ReduceOp.MAX)
            threading.Event().wait(0.005)

def by_pytorch():
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        other.add_(1)
        began.set(); called.wait()
    graph.replay()

def by_cuda():
    stream = ctypes.c_void_p(side.cuda_stream)
    assert not cuda.cudaStreamBeginCapture(stream, 0)
    began.set(); called.wait()
    assert not cuda.cudaStreamEndCapture(stream, ctypes.byref(ctypes.c_void_p()))

def capture(how):
    how()
    print("captured", how.__name__)

for how in (by_pytorch, by_cuda):
    call()
    (thread := threading.Thread(target=capture, args=[how])).start()
    began.wait(); call(); called.set(); thread.join()
    began.clear(); called.clear()
call()
dist.destroy_process_group()
"""


def test_a_capture_on_one_thread_survives_calls_on_another(lab, stand_in):
    for rank in run_alone(lab, stand_in, CAPTURES_BESIDE_CALLS):
        assert rank.out.split() == ["captured", "by_pytorch", "captured", "by_cuda"] and not rank.said
    for rank in lab.read_rings().values():
        (world,) = rank.communicators
        # No event is recorded while PyTorch captures. Only the last few are left unread.
        assert (world["calls"], world["untimed"]) == (150, 30) and 100 < world["timed"] <= 120
        assert not rank.header["notes"] & layout.NOTE_BYPASS


def test_the_hook_keeps_no_work_past_its_group_which_would_crash_nccl2(lab, stand_in):
    script = """
        import gc, torch, torch.distributed as dist, weakref
        dist.init_process_group("nccl2")
        work = dist.all_reduce(torch.ones(8, device="cuda"), async_op=True)
        work.get_future().wait()
        torch.cuda.synchronize()
        references = weakref.ref(work), weakref.ref(dist.group.WORLD)
        del work
        dist.destroy_process_group()
        gc.collect()
        print([reference() for reference in references])
    """
    assert [rank.out for rank in run_alone(lab, stand_in, script)] == ["[None, None]\n"] * 2


def test_a_work_that_another_thread_launched_is_let_go_at_its_wait(lab, stand_in):
    script = """
        import concurrent.futures, torch, torch.distributed as dist, weakref
        dist.init_process_group("nccl")
        works, values = [], torch.ones(8, device="cuda")
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            pool.submit(lambda: works.append(dist.all_reduce(values, async_op=True))).result()
        reference = weakref.ref(works[0])
        works.pop().wait()
        print(reference())
        dist.destroy_process_group()
    """
    assert [rank.out for rank in run_alone(lab, stand_in, script)] == ["None\n"] * 2


def test_each_replay_of_a_graph_with_the_optimizer_in_it_is_a_step(lab, stand_in):
    script = """
        import time, torch, torch.distributed as dist
        dist.init_process_group("nccl")
        dist.barrier()
        weights, side, graph = torch.ones(8, device="cuda"), torch.cuda.Stream(), torch.cuda.CUDAGraph()
        weights.grad, optimizer = torch.zeros_like(weights), torch.optim.SGD([weights])
        torch.cuda.synchronize()
        for place in (torch.cuda.stream(side), torch.cuda.graph(graph)):
            with place:
                dist.all_reduce(weights.grad)
                optimizer.step()
        for _ in range(10):
            time.sleep(0.03)
            graph.replay()
            torch.cuda.synchronize()
        graph.reset()
        dist.destroy_process_group()
    """
    run_alone(lab, stand_in, script)
    for rank in lab.read_rings().values():
        (world,) = rank.communicators
        # The barrier came before any tensor had shown which GPU is the rank's.
        assert (rank.header["steps"], world["calls"], world["untimed"]) == (11, 12, 1)


def test_kernel_events_that_were_asked_for_end_before_a_graph_with_a_broadcast(lab, stand_in):
    script = """
        import torch, torch.distributed as dist
        dist.init_process_group("nccl")
        values, graphs = torch.ones(8, device="cuda"), [torch.cuda.CUDAGraph() for _ in range(2)]
        dist.all_reduce(values)
        for graph in graphs:
            with torch.cuda.graph(graph):
                dist.all_reduce(values)
                dist.broadcast(values, 0)
            graph.replay()
            dist.broadcast(values, 1)
        for graph in graphs:
            graph.replay()
        print(values[0].item())
        for graph in graphs:
            graph.reset()
        dist.destroy_process_group()
    """
    assert [rank.out for rank in run_alone(lab, stand_in, script, CCLD_DETAIL="links")] == ["32.0\n"] * 2
    for rank in lab.read_rings().values():
        (world,) = rank.communicators
        assert world["timed"] == 1 and world["flags"] & Condition.CALLS_ONLY
