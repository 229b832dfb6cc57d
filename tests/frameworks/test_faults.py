"""Each job with a fault. The verdict, culprits and suspects are exact, and nothing else is ever above `info`."""

import pytest

from support.frameworks.trial import Trial, digests, functions
from support.lab import verdict

STALLED, EXITED, STRAGGLER = "not_entered/stalled", "not_entered/exited", "computation_slow/straggler"
# More than any test waits for: a faulty job is ended once its fault is named.
STEPS = 1000


def on(*jobs):
    return pytest.mark.parametrize("job", jobs, indirect=True)


def strike(lab, job, fault, rank, step, **options):
    return Trial(lab, job, FAULT=fault, CULPRIT=rank, ONSET=step, **{"STEPS": STEPS} | options)


def named(trial, *right):
    """Wait for the first diagnosis above `info`, require it to be the right one, and return it."""
    diagnosis = trial.until(lambda one: one["severity"] != "info")
    print(trial)
    assert (verdict(diagnosis), trial.alarms) == (right, [right])
    assert trial.jobs <= {diagnosis["job"]}
    return diagnosis


def words(diagnosis):
    return " ".join([diagnosis["summary"], *diagnosis["evidence"], diagnosis["action"]])


def assert_a_blocked_worker_is_named(trial, rank):
    diagnosis = named(trial, STALLED, [rank], [])
    assert functions(diagnosis)[:1] == ["read_shard"]
    assert "waiting for its DataLoader" in words(diagnosis)


@on("trainer")
def test_a_loader_worker_blocks(lab, job):
    assert_a_blocked_worker_is_named(strike(lab, job, "worker_blocks", 2, 15), 2)


@on("trainer")
def test_a_loader_worker_blocks_on_nccl(lab, job, stand_in):
    assert_a_blocked_worker_is_named(strike(lab, job, "worker_blocks", 0, 15, stand_in=stand_in), 0)


@on("trainer")
def test_a_loader_worker_is_killed(lab, job):
    diagnosis = named(strike(lab, job, "worker_killed", 0, 15), EXITED, [0], [])
    assert "worker" in words(diagnosis)


@on("lightning")
def test_a_replica_skips_its_optimizer_step(lab, job):
    diagnosis = named(strike(lab, job, "skips_step", 1, 25), "inconsistent/step_mismatch", [1], [])
    assert diagnosis["severity"] == "critical"


@on("lightning")
def test_the_rank_that_launched_the_others_logs_an_extra_metric(lab, job):
    # Lightning calls a barrier before it reduces a metric.
    named(strike(lab, job, "extra_metric", 0, 25), "inconsistent/op_mismatch", [0], [])


@on("zero3")
def test_a_rank_skips_a_sharded_layer(lab, job):
    named(strike(lab, job, "no_image", 2, 15), "inconsistent/op_mismatch", [2], [])


@on("zero3")
def test_all_ranks_wait_for_a_stale_lock_before_they_join(lab, job):
    trial = Trial(lab, job, options=["--hang-after", 10], FAULT="stale_lock")
    assert functions(named(trial, "not_entered/all_stalled", [], []))[:1] == ["build_extension"]


@on("compiled")
def test_a_rank_skips_a_batch_after_a_nan(lab, job):
    named(strike(lab, job, "nan", 1, 25), "inconsistent/op_mismatch", [1], [])


@on("fsdp_tp")
def test_a_rank_blocks_between_two_groups(lab, job):
    assert functions(named(strike(lab, job, "blocks", 3, 10), STALLED, [3], []))[:1] == ["attend"]


@pytest.mark.parametrize(("job", "rank"), [("compiled", 0), ("pipeline", 1)], indirect=["job"])
def test_a_rank_slows_down(lab, job, rank):
    named(strike(lab, job, "slow", rank, round(8 / job.step_s)), STRAGGLER, [rank], [])


@on("save_on_thread")
def test_a_rank_blocks_while_another_is_slow_to_save(lab, job):
    assert functions(named(strike(lab, job, "blocks", 2, 40), STALLED, [2], []))[:1] == ["load_batch"]


@on("save_in_process")
def test_a_rank_with_a_saver_process_blocks(lab, job):
    assert functions(named(strike(lab, job, "blocks", 0, 100), STALLED, [0], []))[:1] == ["load_batch"]


@on("experts")
def test_an_expert_is_hot(lab, job):
    trial = strike(lab, job, "hot_expert", 2, 40, STEPS=400)
    diagnosis = trial.until(lambda one: one["suspects"] or one["culprits"])
    print(trial)
    assert verdict(diagnosis) == ("computation_slow/workload_imbalance", [], [2])
    assert "expert" in words(diagnosis)
    assert trial.alarms == []


@on("ray")
def test_a_loop_on_a_thread_blocks(lab, job):
    assert functions(named(strike(lab, job, "blocks", 0, 20), STALLED, [0], []))[:1] == ["load_batch"]


@on("ray")
def test_a_worker_raises_and_its_retry_is_the_same_job(lab, job):
    trial = strike(lab, job, "raises", 1, 20, STEPS=50)
    assert trial.finish() == 0, str(trial)
    print(trial)
    assert len(digests(trial.folder)) == job.ranks
    assert trial.alarms == [(EXITED, [1], [])]
    assert (trial.jobs, trial.report["attempt"]) == ({trial.report["job"]}, 1)


@on("rollouts")
def test_an_environment_never_answers(lab, job):
    assert functions(named(strike(lab, job, "blocks", 2, 20), STALLED, [2], []))[:1] == ["reset_environment"]


@on("rollouts")
def test_a_pause_that_came_back_is_info_from_the_second_time(lab, job):
    trial = strike(lab, job, "slow_environment", 2, 10, STEPS=40)
    assert trial.finish() == 0, str(trial)
    print(trial)
    assert trial.alarms == [(STALLED, [2], [])]
    assert {one["id"] for one in trial.watch.ever if one["severity"] != "info"} == {trial.watch.ever[0]["id"]}
