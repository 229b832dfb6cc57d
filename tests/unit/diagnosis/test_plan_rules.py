"""The rules for a job whose trainer plans its work, on states built by hand."""

import numpy as np
import pytest

from ccld_analyzer.ingest.plans import apply_plans
from ccld_analyzer.monitor.views.plan_sheet import plan_sheet
from ccld_analyzer.state.answers import Examination
from ccld_analyzer.state.hardware import Gpu, GpuHealth, Hardware
from ccld_analyzer.state.ranks import Liveness
from ccld_analyzer.state.vitals import Usage
from support.planned import PlannedJob, level, lone, lopsided, mixed, plan_rows
from support.postmortem.dumps import summed_up
from support.scenes import NOW, Scene, diagnose, waiting_for

SLOW = "computation_slow/straggler"


@pytest.mark.parametrize(("size", "work"), [(2, level), (2, mixed), (3, lopsided), (4, lone), (8, mixed), (512, level)])
def test_planned_unevenness_gets_no_diagnosis_at_all(size, work):
    assert PlannedJob(size, work).train(300) == []


def test_the_same_unevenness_with_no_plans_is_diagnosed(monkeypatch):
    monkeypatch.setattr(PlannedJob, "tell", lambda *_: None)
    assert PlannedJob(3, lopsided).train(150)


@pytest.mark.parametrize(
    ("size", "work", "step_s", "healthy_steps", "steps", "slow"),
    [
        (2, level, 0.25, 0, 120, 0),
        (2, mixed, 0.25, 60, 200, 1),
        (4, mixed, 0.02, 300, 800, 3),
        (4, level, 90, 10, 48, 2),
        (1024, level, 1, 20, 64, 1000),
    ],
)
def test_a_rank_that_is_a_fifth_slower_is_named_once(size, work, step_s, healthy_steps, steps, slow):
    job = PlannedJob(size, work, step_s=step_s)
    job.train(healthy_steps)
    onset = job.scene.now
    (found,) = job.train(steps, slower={slow: 1.2})
    assert (summed_up([found]), found.state, len(found.waiting)) == ([(SLOW, [slow], [])], "open", size - 1)
    assert 0.03 < found.slowdown < 0.22
    assert found.started_at.timestamp() == pytest.approx(onset, abs=(job.scene.now - onset) / 4)
    assert "for the work planned" in found.summary and "its planned work takes" in found.evidence[0]


def test_a_slow_rank_is_found_among_ranks_that_only_work_in_turn():
    assert summed_up(PlannedJob(3, lone, step_s=0.6, noise=0.03).train(120, slower={1: 1.5})) == [(SLOW, [1], [])]


def test_a_rank_that_was_named_before_the_first_plan_keeps_its_diagnosis(monkeypatch):
    job = PlannedJob(4, lambda size, *_: np.ones(size), noise=0.05)
    with monkeypatch.context() as profiling:
        profiling.setattr(PlannedJob, "tell", lambda *_: None)
        (before,) = job.train(60, slower={2: 1.2})
    (after,) = job.train(80, slower={2: 1.2})
    assert (after.id, after.state, summed_up([after])) == (before.id, "open", [(SLOW, [2], [])])
    assert "planned" in after.summary and "planned" not in before.summary


def test_a_slow_rank_recovers():
    job = PlannedJob(4)
    job.train(100, slower={2: 1.3})
    assert [one.resolution for one in job.train(100)] == ["recovered"]


@pytest.mark.parametrize(
    ("work", "steps", "slower"), [(level, 300, {1: 1.04}), (lopsided, 300, {2: 1.5}), (level, 3, {1: 4})]
)
def test_an_overrun_that_is_slight_costs_nothing_or_passes_is_no_fault(work, steps, slower):
    job = PlannedJob(4, work, noise=0.02)
    job.train(40)
    job.train(steps, slower)
    assert job.train(40) == []


def test_where_half_of_the_ranks_are_slow_they_are_suspects():
    diagnoses = PlannedJob(4, noise=0.03).train(100, slower={2: 1.3, 3: 1.3})
    assert summed_up(diagnoses) == [(SLOW, [], [2, 3])]


@pytest.mark.parametrize("size", [2, 8])
def test_a_slow_loader_is_found_outside_the_stopwatch(size):
    (found,) = PlannedJob(size).train(100, loading_s={1: 0.1})
    assert summed_up([found]) == [(SLOW, [1], [])] and "late for each step" in found.summary
    assert "input pipeline" in found.action


def test_a_rank_may_take_longer_to_load_more_tokens():
    assert PlannedJob(3, lambda *_: np.array([1, 0.1, 0.1])).train(200, loading_s={0: 0.05}) == []


def test_a_slow_rank_whose_gpu_is_held_back_is_throttled():
    job = PlannedJob(3)
    for number, rank in job.job.ranks.items():
        rank.gpu = Gpu(f"GPU-{number}", number, None)
        clocks = {"sm_mhz": 1200, "throttle_reasons": 0x40} if number == 1 else {"sm_mhz": 1980}
        rank.hardware = Hardware(gpus=[GpuHealth(rank.gpu, **clocks)])
    (found,) = job.train(100, slower={1: 1.3})
    assert (summed_up([found]), found.remedy) == ([("computation_slow/throttled", [1], [])], "drain_host")


@pytest.mark.parametrize(
    ("total", "verdict"), [("collection_s", ("gc", [])), ("run_queue_s", ("cpu_contention", [0, 1]))]
)
def test_an_overrun_that_the_host_explains_is_no_stragglers(total, verdict):
    job = PlannedJob(4, noise=0.03)
    for _ in range(30):
        for number, rank in job.job.ranks.items():
            lost_s = (job.scene.now - NOW) * 0.25 * (number == 1)
            rank.usage.append(Usage(job.scene.now, 0, 0)._replace(**{total: lost_s}))
        diagnoses = job.train(3, slower={1: 1.4})
    assert summed_up(diagnoses) == [(f"computation_slow/{verdict[0]}", [], verdict[1])]


def in_its_passes(scene, planned_s):
    apply_plans(scene.job, np.arange(len(planned_s)), plan_rows(len(planned_s), 7, planned_s), NOW)
    return scene


@pytest.mark.parametrize(("work", "cause"), [("", "stalled"), ("it computes", "busy")])
def test_a_long_pass_is_no_hang_until_its_plan_is_clearly_overrun(work, cause):
    for quiet_s, expected in ((50, []), (70, [(f"not_entered/{cause}", [2], [])])):
        scene = in_its_passes(waiting_for([2], quiet_s=quiet_s), [1, 1, 30, 0])
        scene.ranks[2].examination = Examination(NOW, quiet_s, work=work)
        assert scene.verdicts() == expected


def test_a_long_plan_excuses_no_other_rank_no_frozen_rank_and_nothing_after_its_passes():
    assert in_its_passes(waiting_for([1, 2]), [1, 1, 30, 0]).verdicts() == [("not_entered/stalled", [1], [])]
    scene = in_its_passes(waiting_for([2]), [1, 1, 30, 0])
    scene.ranks[2].liveness = Liveness.STOPPED
    assert scene.verdicts() == [("not_entered/frozen", [2], [])]
    scene.ranks[2].liveness, scene.ranks[2].steps = Liveness.ALIVE, 1
    assert scene.verdicts() == [("not_entered/stalled", [2], [])]


def test_ranks_that_are_all_in_long_passes_have_not_all_stalled():
    for planned_s, expected in ((350, []), (100, [("not_entered/all_stalled", [], [])])):
        scene = in_its_passes(Scene(2, quiet_s=400), [planned_s] * 2)
        for rank in scene.ranks.values():
            rank.steps, rank.examination = 9, Examination(NOW, 398)
        scene.job.plans.optimizer_steps[:] = 9
        assert scene.verdicts() == expected


def test_a_trainer_that_goes_back_to_a_checkpoint_is_judged_on():
    job = PlannedJob(3)
    job.train(20)
    sequences = iter(range(1000, 2000))
    for step in (5000, 5001, *range(200, 330)):
        told = {"measured_s": [1, 1.5, 1], "elapsed_s": 1.5, "sequence": next(sequences)}
        job.tell(plan_rows(3, step, 1, **told))
    assert [finding.culprits for finding in diagnose(job.job, job.scene.now)] == [(1,)]
    assert plan_sheet(job.job.plans, np.arange(3)).plans["step"].max() == 329


@pytest.mark.filterwarnings("error")
def test_figures_that_cannot_be_true_are_left_out():
    job, chance = PlannedJob(4), np.random.default_rng(0)
    odd = [np.nan, np.inf, -np.inf, -1, 0, 1e-40, 3e38, 1e-6, 86_400, 0.5]
    for step in range(300):
        times = {name: chance.choice(odd, 4) for name in ("measured_s", "elapsed_s", "opening_s")}
        times = times if step % 2 else {name: chance.choice(odd[-3:], 4) for name in times}
        rows = plan_rows(4, step, chance.choice(odd[-3 * (1 - step % 2) :], 4), tokens=2**64 - 1, **times)
        rows["step"][0] = 2**64 - 1 if step % 7 == 0 else step
        job.tell(rows)
        assert not any(finding.culprits for finding in diagnose(job.job, NOW))
    plans = plan_sheet(job.job.plans, np.arange(4)).plans
    plans = plans[plans["step"] >= 0]
    assert len(job.job.plans.overruns.windows) == 96 and plans["step"].max() < 300
    assert plans["planned_s"].min() >= 0 and np.nanmax(plans["measured_s"]) <= 86_400


def test_a_large_job_shows_fewer_steps():
    job = PlannedJob(4096)
    job.train(3)
    assert plan_sheet(job.job.plans, np.arange(4096)).plans.shape == (4096, 32)
