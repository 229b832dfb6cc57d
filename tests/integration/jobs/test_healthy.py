"""Real healthy jobs must be seen in full, and raise nothing above `info`."""

import subprocess
import sys

import pytest

from support.faults.healthy import JOBS, LAUNCHED_SCENES, SCENES, TIMES, TRAINING, alarms, check_quiet, follow, start
from support.faults.layouts import ddp, flat
from support.faults.trial import prelude
from support.faults.watch import ranks
from support.lab import Analyzer, free_port
from support.paths import SCRIPTS

fresh_ranks = pytest.mark.xdist_group("imports")


@pytest.mark.parametrize("name", JOBS)
def test_nothing_is_raised_by(lab, cluster, name):
    (layout, operations, body), variables = JOBS[name], cluster.admit()
    processes = start(lab, layout, body, **variables)
    check_quiet(lab, cluster.analyzer, variables["CCLD_JOB"], processes, [layout.size], operations)


@pytest.mark.parametrize("scene", [*SCENES, *(pytest.param(scene, marks=fresh_ranks) for scene in LAUNCHED_SCENES)])
def test_no_alarm_when(lab, cluster, scene):
    scene(lab, cluster)


def test_long_waits_in_every_step_raise_an_alarm_in_the_first_at_most(lab, cluster):
    body = """
        for step in range(3):
            if rank == step: time.sleep(PAUSE_S)
            job.train()
    """
    variables = cluster.admit()
    watch = follow(lab, cluster.analyzer, variables["CCLD_JOB"], start(lab, ddp(3), body, **variables), [3], 3)
    raised = alarms(watch)
    assert len({alarm["id"] for alarm in raised}) <= 1 and not ranks(raised, "suspects"), str(watch)
    assert ranks(raised, "culprits") in ([], [0]), str(watch)
    assert all(diagnosis["resolution"] == "recovered" for diagnosis in watch.latest if diagnosis in raised), str(watch)


@fresh_ranks
@pytest.mark.system
def test_the_clocks_of_hosts_may_differ_by_minutes_and_jump(lab):
    ahead = ["unshare", "--time", "--monotonic", "420", "--boottime", "420", "--fork"]
    if (tried := subprocess.run([*ahead, "true"], capture_output=True, text=True)).returncode:
        pytest.skip(f"this user may not make a time namespace: {tried.stderr.strip()}")
    jumping = [sys.executable, SCRIPTS / "jumping_clock.py"]
    analyzer = Analyzer(lab).start(jumping)
    lab.agent(analyzer)
    node_b = {"CCLD_RING_DIR": lab.folder / "b"}
    lab.start([*ahead, *jumping, "agent", "--analyzer", analyzer.grpc, "--host", "node-b"], **node_b).until("ready")
    script = lab.script(prelude(flat(3)), TIMES, f"{TRAINING}\nlag(0)\njob.train()\nlag(2)\njob.train()")
    world = {"CCLD_JOB": "skewed", "WORLD_SIZE": 3, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    processes = [lab.forked(script, RANK=rank, **world) for rank in (0, 1)]
    processes.append(lab.probed([*ahead, sys.executable, script], RANK=2, **world, **node_b))
    check_quiet(lab, analyzer, "skewed", processes, [3], 100)
