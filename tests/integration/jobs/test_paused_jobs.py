"""A job that is paused as a whole is no fault. Ranks that are frozen while others wait are one."""

import contextlib
import json
import signal
import sys
import time

import psutil
import pytest

from ccld_analyzer.monitor.ledger import Ledger
from ccld_analyzer.state.operations import Operation, Trait
from ccld_analyzer.state.ranks import Liveness
from ccld_analyzer.state.settling import settle
from ccld_probe.agent.ranks.rings import Rings
from ccld_proto.v1 import telemetry_pb2 as wire
from support.lab import free_port, verdict, wait_for
from support.ring_files import write
from support.scenes import NOW, Scene, diagnose, waiting_for
from support.system import freezer

# Ranks take turns to be late, so a pause finds some inside an operation and some outside.
TRAINING = """
import datetime, os, time, torch, torch.distributed as dist

def train(timeout_s=600, late_s=0.2):
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=600))
    group = dist.new_group(timeout=datetime.timedelta(seconds=timeout_s))
    rank, size = dist.get_rank(), dist.get_world_size()
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], 0.1)
    for step in range(10**6):
        time.sleep(late_s if step % size == rank else 0.02)
        done = torch.tensor([float(os.path.exists("done"))])
        dist.all_reduce(done, group=group)
        optimizer.step()
        if rank == 0:
            print("step", step, flush=True)
        if done:
            return dist.destroy_process_group()
"""
LAUNCHER = """
torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], 0.1).step()
os.environ.update(WORLD_SIZE="3", MASTER_ADDR="127.0.0.1")
for rank in range(3):
    if not os.fork():
        os.environ["RANK"] = str(rank)
        raise SystemExit(train())
raise SystemExit(any(os.wait()[1] for _ in range(3)))
"""
HANG_AFTER_S = 8


def steps(process):
    return process.out.count("step")


def run_on(processes, more):
    goals = {process: steps(process) + more for process in processes}
    wait_for(lambda: all(steps(one) >= goal for one, goal in goals.items()), lambda: [one.err for one in goals])


def complaints(diagnoses):
    return [(one["job"], one["summary"]) for one in diagnoses if one["severity"] != "info" or any(verdict(one)[1:])]


class Signals:
    """Pauses processes as a freezer does."""

    def add(self, pids):
        self._processes = [psutil.Process(pid) for pid in pids]

    def freeze(self):
        for process in self._processes:
            process.send_signal(signal.SIGSTOP)

    def thaw(self):
        for process in self._processes:
            process.send_signal(signal.SIGCONT)


@pytest.fixture
def pauser():
    """Makes a cgroup of that version for these processes, or with version 0 signals them. All are thawed at the end."""
    with contextlib.ExitStack() as made:

        def make(version, processes):
            one = made.enter_context(freezer.Freezer(version)) if version else Signals()
            one.add([process.pid for process in processes])
            return one

        yield make


@pytest.mark.parametrize(("version", "hidden"), [(1, None), (2, "mounts"), (2, "wchan")])
def test_a_rank_in_a_frozen_cgroup_is_stopped_at_the_first_look(lab, pauser, monkeypatch, version, hidden):
    if hidden == "mounts":  # as from a pod
        monkeypatch.setattr("ccld_probe.agent.cgroups._mounts", lambda _: [])
    elif hidden == "wchan":  # as from an agent that may not trace it
        monkeypatch.setattr("ccld_probe.agent.freezer._V2_TRAPS", ())
    if version not in freezer.versions():
        pytest.skip(f"it needs root and cgroup v{version}")
    job = write(lab, "print('in', flush=True); time.sleep(600)")
    job.until("in")
    cgroup = pauser(version, [job])
    for change, liveness in ((cgroup.freeze, wire.LIVENESS_STOPPED), (cgroup.thaw, wire.LIVENESS_ALIVE)):
        change()
        wait_for(lambda: Rings(lab.rings).read(time.monotonic())[0].liveness == liveness)  # noqa: B023


def test_paused_jobs_have_no_fault_and_frozen_ranks_are_named(lab, pauser):
    analyzer, other_rings = lab.analyzer(), lab.folder / "other-rings"
    lab.agent(analyzer)
    lab.agent(analyzer, other_rings, "node-b")

    def start(name, arguments=""):
        def place(rank):
            return {"CCLD_RING_DIR": other_rings if rank else lab.rings}

        script = lab.script(TRAINING, f"train({arguments})")
        return lab.ranks(3, script, each=place, CCLD_JOB=name, CCLD_HANG_AFTER=HANG_AFTER_S)

    ways = [0, *freezer.versions()]
    whole = {way: start(f"whole-{way}") for way in ways}
    in_turn, one_node = start("in-turn"), start("one-node")
    impatient = start("impatient", f"timeout_s={HANG_AFTER_S}, late_s=1")
    leaders = [ranks[0] for ranks in (*whole.values(), in_turn, one_node)]
    run_on(leaders, 40)
    first = [pauser(way, ranks) for way, ranks in whole.items()]
    first += pauser(ways[-1], in_turn[:1]), pauser(ways[-1], one_node[1:]), pauser(ways[-1], impatient)
    second = pauser(ways[-1], in_turn[1:])

    for one in first:
        one.freeze()
    time.sleep(2)
    second.freeze()
    analyzer.until_diagnosed("job=one-node&severity=critical")
    time.sleep(3)  # the others have now been paused past every limit too
    second.thaw()
    time.sleep(2)
    for one in first:
        one.thaw()
    run_on(leaders, 70)

    found = analyzer.diagnoses("limit=1000")
    assert not complaints(one for one in found if one["job"] != "one-node")
    frozen = [verdict(one) for one in found if one["job"] == "one-node" and one["cause"] == "frozen"]
    assert frozen == [("not_entered/frozen", [1, 2], [])]


def test_a_run_that_is_paused_with_its_own_agent_or_analyzer_goes_on(lab, pauser):
    analyzer, script = lab.analyzer(), lab.script(TRAINING, LAUNCHER)

    def start(name, *flags):
        flags += "--job", name, "--on-hang", "stop", "--hang-after", HANG_AFTER_S, "--report", f"{name}.json"
        return lab.ccld("run", *flags, "--", sys.executable, script, MASTER_PORT=free_port(), CCLD_RING_DIR=lab.rings)

    runs = [start("reporting", "--analyzer", analyzer.grpc), start("alone")]
    run_on(runs, 30)
    families = [one for run in runs for one in (run, *psutil.Process(run.pid).children(recursive=True))]
    everything = pauser([0, *freezer.versions()][-1], families)
    everything.freeze()
    analyzer.until_diagnosed("cause=telemetry_missing")
    time.sleep(4)  # past --hang-after
    assert "\nccld_silent_agents 0" in analyzer.text("/metrics")
    everything.thaw()
    run_on(runs, 50)
    (lab.folder / "done").touch()

    for run in runs:
        run.finish()
    assert not complaints(analyzer.diagnoses())
    assert not complaints(json.loads((lab.folder / "alone.json").read_text())["diagnoses"])


def stop(scene, numbers, ago_s):
    for number in numbers:
        scene.ranks[number].liveness, scene.ranks[number].liveness_at = Liveness.STOPPED, NOW - ago_s


def test_the_first_node_to_stop_is_not_named_until_the_others_have_had_time_to():
    scene = waiting_for([2, 3], quiet_s=60)
    stop(scene, [2, 3], ago_s=1)
    assert not scene.verdicts()
    stop(scene, [2, 3], ago_s=5)
    assert scene.verdicts() == [("not_entered/frozen", [2, 3], [])]


@pytest.mark.parametrize(("own_agent", "left_behind"), [(False, "frozen"), (True, "host")])
def test_the_last_node_to_go_on_is_named_only_once_it_is_left_behind(own_agent, left_behind):
    scene = waiting_for([2, 3])
    table = scene.job.rank_table
    if own_agent:
        table.own_agent[:], table.received_at[2:] = True, NOW - 60
    else:
        stop(scene, [2, 3], ago_s=60)
    table.resumed_at[:2] = NOW - 3
    assert not scene.verdicts()
    table.resumed_at[:2] = NOW - 8
    assert [one.cause for one in diagnose(scene.job, NOW)] == [left_behind]


@pytest.mark.parametrize(("own_agent", "severity"), [(False, "warning"), (True, "info")])
def test_the_silence_of_a_whole_job_may_be_a_pause_only_if_its_agents_are_its_own(own_agent, severity):
    scene = Scene(4)
    scene.job.rank_table.own_agent[:] = own_agent
    assert [(one.cause, one.severity) for one in diagnose(scene.job, NOW + 20)] == [("telemetry_missing", severity)]


def test_a_rank_that_crashes_as_the_job_goes_on_is_still_named():
    scene = Scene(4)
    scene.job.rank_table.resumed_at[:] = NOW - 3
    scene.enter(scene.world, [0, 1, 3], traits=Trait.FAILED)
    assert scene.verdicts() == [("undetermined/insufficient_evidence", [], [])]
    scene.kill([2], signal=signal.SIGSEGV)
    assert scene.verdicts() == [("not_entered/exited", [2], [])]


@pytest.mark.parametrize(
    ("frozen", "fail_s", "die_s"), [(False, 1, 2), (False, 4, 4), (False, 60, 60), (True, 60, 60), (True, 60, 61)]
)
def test_ranks_that_fail_while_they_wait_for_a_lost_or_frozen_node_were_not_paused(frozen, fail_s, die_s):
    scene = Scene(4, quiet_s=0)
    table, heard, ledger = scene.job.rank_table, 4 if frozen else 2, Ledger(scene.job, "")
    table.own_agent[:] = not frozen
    scene.enter(scene.world, [0, 1])
    stop(scene, [2, 3] if frozen else [], ago_s=0)
    for second in range(1, die_s + 20):
        now = scene.now = NOW + second
        table.received_at[:heard], table.quiet_s[:heard] = now, second
        if second == fail_s:
            failed = Operation("all_reduce", call=1, sequence=1, started=True, traits=Trait.FAILED)
            for rank in (0, 1):
                scene.hold(scene.world[rank], [failed])
        if second == die_s:
            scene.kill([0, 1], ago_s=-second, exception="RuntimeError")
            table.transport_failed[:2] = True
        settle(scene.job, now)
        ledger.review(now, 1e9 + second, ended=False)
    standing = [one for one in ledger.diagnoses if one.state == "open"]
    named = [(one.cause, [rank.rank for rank in (one.culprits if frozen else one.suspects)]) for one in standing]
    assert named == [("frozen" if frozen else "host", [2, 3])]
