"""Ranks that lose a DataLoader's worker, or are killed for their memory."""

from signal import SIGKILL, SIGTERM

import pytest

from ccld_analyzer.state.ranks import Losses
from ccld_probe.agent import cgroups
from ccld_probe.agent.ranks import losses
from support.scenes import NOW, Scene, diagnose, waiting_for

EXITED = "not_entered/exited"
COUNT_ROSE = "the count of OOM kills in its cgroup rose"
COUNTERS = {
    1: ("job/memory.oom_control", "oom_kill_disable 0\nunder_oom 0\noom_kill {}\n"),
    2: ("memory.events", "low 0\nmax 9\noom 7\noom_kill {}\noom_group_kill 0\n"),  # `job` has no such controller
}


def summary(scene):
    (finding,) = diagnose(scene.job, NOW)
    return finding.summary


@pytest.mark.parametrize("oom_kill", [True, False])
def test_a_rank_that_waited_for_its_killed_worker_did_not_time_out_on_its_peers(oom_kill):
    scene = waiting_for([2], quiet_s=5)
    scene.kill([2], ago_s=3.1, exception="RuntimeError")
    scene.kill([0, 1, 3], signal=SIGTERM)
    scene.ranks[2].unconfirmed, scene.ranks[2].losses = True, Losses(77, -SIGKILL, oom_kill)
    assert scene.verdicts() == [(EXITED, [2], [])]
    assert "worker of rank 2 (pid 77) was killed by SIGKILL" in summary(scene)
    assert (COUNT_ROSE in summary(scene), "usually" in summary(scene)) == (oom_kill, not oom_kill)


def test_a_rank_is_innocent_if_the_launcher_ended_its_worker_just_before_it():
    scene = waiting_for([2], quiet_s=0.5)
    scene.kill([2], signal=SIGTERM, exception="RuntimeError")
    scene.kill([0, 1, 3], signal=SIGTERM)
    scene.ranks[2].losses = Losses(77, -SIGTERM)
    assert not scene.verdicts()


def test_an_oom_kill_is_told_only_of_the_rank_that_was_killed():
    scene = Scene(4)
    scene.kill([2], ago_s=3.1, signal=SIGKILL)
    scene.kill([0, 1, 3], signal=SIGTERM)
    assert COUNT_ROSE not in summary(scene)
    for rank in scene.ranks.values():
        rank.losses = Losses(oom_kill=True)
    assert scene.verdicts() == [(EXITED, [2], [])]
    assert summary(scene).endswith(f"Rank 2 ran out of host memory: {COUNT_ROSE}.")


def test_a_job_that_the_oom_killer_took_whole_was_not_cancelled_and_has_no_culprit():
    scene = Scene(2)
    scene.kill([0, 1], signal=SIGKILL)
    assert not scene.verdicts()
    for rank in scene.ranks.values():
        rank.host, rank.losses = "node-a", Losses(oom_kill=True)
    assert scene.verdicts() == [(EXITED, [], [0, 1])]
    assert summary(scene).endswith(f"The job on node-a ran out of host memory: {COUNT_ROSE}.")


@pytest.mark.parametrize("version", COUNTERS)
@pytest.mark.parametrize(("later_s", "told"), [(5, True), (60, False)])
@pytest.mark.parametrize("worker", [0, 77])
def test_the_agent_tells_of_an_oom_kill_just_before_a_death(tmp_path, monkeypatch, version, later_s, told, worker):
    (tmp_path / "job").mkdir()
    (tmp_path / "cgroup.procs").touch()
    monkeypatch.setattr(cgroups, "folders", lambda pid, controller: [(version, tmp_path / "job")])
    (name, text), seen = COUNTERS[version], losses.Losses()
    header = {"operations": 9, "lost_worker": 0, "lost_worker_status": -SIGKILL, "worker_lost_after": 9}
    for now, count in ((0, 3), (1, 4)):
        (tmp_path / name).write_text(text.format(count))
        seen.read(1, header, now, dead=False)
        assert seen.report is None
    seen.read(0, header | {"lost_worker": worker}, 1 + later_s, dead=not worker)
    assert bool(seen.report and seen.report.oom_kill) == told
    seen.read(1, header | {"lost_worker": worker, "operations": 99}, 100, dead=True)
    assert seen.report is None  # it went on, and died of something else
