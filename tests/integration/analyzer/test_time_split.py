"""Where a job's time goes, in made-up jobs whose parts are known exactly."""

import datetime

import numpy as np
import pytest

from ccld.simulation.cluster.faults import Injection
from ccld.simulation.cluster.state import Cluster
from ccld_analyzer.monitor.views.time_sheet import TimeSheet, time_sheet
from ccld_analyzer.schema.report import JobSummary, NamedRank, moment
from ccld_analyzer.schema.verdicts import Verdict
from support.paces.streaming import Streaming
from support.scenes import a_diagnosis
from support.timed import Call, TimedJob

MB = 10**6
TINY = Call(20e-6, 200e-6)


@pytest.fixture
def analyzer(start):
    return start("sqlite://")


def watch(analyzer, job, seconds=12, copies=1, **options):
    for _ in range(seconds):
        analyzer.hear(*[job.second(**options)] * copies, save=False)
    (followed,) = analyzer.analyzer.followed
    sheet = time_sheet(followed.attempt.job, followed.ledger.diagnoses, {}, analyzer.clock.now, 0)
    return sheet.report(followed.summary)


def milliseconds(report):
    return [1000 * seconds for seconds in dict(report.step_parts).values()]


def gains(report):
    return [(fix.fix, pytest.approx(fix.gain, abs=0.01)) for fix in report.fixes]


def found(analyzer):
    return [one for followed in analyzer.analyzer.followed for one in followed.ledger.diagnoses]


def mixed(step):
    """Ranks take turns to be 40 ms late. An operation costs 0.2 ms, and 1 ms for each MB."""
    return [Call(0.1 + 0.04 * (np.arange(4) == step % 4), 0.0202, 20 * MB), *[TINY] * 50]


@pytest.mark.parametrize("copies", [1, 2])
def test_each_part_of_a_step_is_found_however_often_a_batch_comes(analyzer, copies):
    report = watch(analyzer, TimedJob(mixed), copies=copies)
    assert milliseconds(report) == pytest.approx([110, 30, 20, 11.2], rel=0.01)
    assert report.step_seconds == pytest.approx(0.1712) and report.steps * 0.1712 == pytest.approx(11, abs=1.2)
    assert gains(report) == [("balance_work", 0.175), ("overlap_transfers", 0.117), ("fuse_collectives", 0.063)]
    assert (report.hidden_share, report.notes, {fix.proven for fix in report.fixes}) == (0, [], {True})
    large, small = report.bandwidths
    assert (large.communicator, large.ranks, large.first_rank, large.per_step, small.per_step) == ("world", 4, 0, 1, 50)
    assert [large.fixed_seconds, small.fixed_seconds] == pytest.approx([200e-6] * 2, rel=0.01)


def test_dropped_records_change_no_part(analyzer):
    job = TimedJob(lambda step: [Call(0.004, 0.001, MB)] * 10)
    report = watch(analyzer, job, 40, kept=lambda records: records[len(records) // 2 :])
    assert milliseconds(report) == pytest.approx([40, 0, 10, 0], abs=0.3)
    assert report.bandwidths[0].per_step == pytest.approx(10, rel=0.01)


@pytest.mark.parametrize(
    ("function", "recorded", "whole", "factor"),
    [
        ("all_reduce", 8, 8, 1.5),
        *((function, 8, 8, 0.75) for function in ("all_gather", "reduce_scatter", "all_to_all")),
        *((function, 2, 8, 0.75) for function in ("gather", "scatter")),
        *((function, 8, 8, 1) for function in ("broadcast", "reduce")),
    ],
)
def test_bandwidths_are_those_of_nccl_tests_however_long_ranks_wait(analyzer, function, recorded, whole, factor):
    job = TimedJob(lambda step: [Call([0.1, 0.1, 0.3, 0.1], 0.004, recorded * MB, function)])
    (row,) = watch(analyzer, job, 4).bandwidths
    assert (row.operation, row.bytes, row.seconds) == (function, whole * MB, 0.004)
    assert (row.algorithm_bytes_per_second, row.bus_bytes_per_second) == (2e9, 2e9 * factor)


def late(seconds, rank=0):
    return [Call(0.1 + seconds * (np.arange(4) == rank), 0.001)]


@pytest.mark.parametrize(
    ("calls", "seconds"),
    [
        pytest.param(lambda step: late(0.1, 2), 12, id="always late, with no diagnosis"),
        pytest.param(lambda step: [Call([0.195, 0.199, 0.2, 0.207], 0.001)], 12, id="a spread of 3%"),
        pytest.param(lambda step: late(3 * (step == 20)), 8, id="one checkpoint in a short job"),
        pytest.param(lambda step: late(2 * (step % 6 == 5), 1), 20, id="rollouts"),
        pytest.param(lambda step: late(0.1 * (step % 10 == 9)), 12, id="logging"),
        pytest.param(lambda step: late(2 * (step in (60, 61)), step % 4), 25, id="two ranks pause once"),
        pytest.param(lambda step: late(0.004, step % 4), 12, id="jitter"),
    ],
)
def test_waiting_is_no_rank_to_fix_and_no_uneven_work_unless_the_work_differs_by_step(analyzer, calls, seconds):
    report = watch(analyzer, TimedJob(calls), seconds)
    assert report.shares.waiting > 0.02 and report.fixes == []


def test_uneven_steps_are_sent_to_data_centric_parallel_by_its_full_name(analyzer):
    fix = watch(analyzer, TimedJob(mixed)).fixes[0]
    assert "Data-Centric Parallel" in fix.summary and "DCP" not in fix.summary + fix.action


def test_a_gain_is_an_estimate_only_if_the_fix_removes_a_fault(analyzer):
    watch(analyzer, TimedJob(mixed))
    (followed,) = analyzer.analyzer.followed
    faults = [
        a_diagnosis(kind=verdict.split("/")[0], cause=verdict.split("/")[1], slowdown=0.025)
        for verdict in (Verdict.STRAGGLER, Verdict.SLOW_LINK, Verdict.CPU_CONTENTION, Verdict.GC)
    ]
    fixes = time_sheet(followed.attempt.job, faults, {}, analyzer.clock.now, 0).report(followed.summary).fixes
    assert {fix.fix: fix.upper_bound for fix in fixes} == {
        **dict.fromkeys(["replace_straggler", "mend_link", "add_cores"], False),
        **dict.fromkeys(["balance_work", "overlap_transfers", "fuse_collectives", "schedule_gc"], True),
    }


@pytest.mark.parametrize(
    ("fields", "fixes"),
    [
        ({"cause": "straggler", "remedy": "none", "slowdown": 0.04}, []),
        ({"cause": "workload_imbalance", "remedy": "investigate", "slowdown": 0.04}, []),
        ({"cause": "workload_imbalance", "remedy": "fix_code", "slowdown": 0.3}, ["balance_work"]),
    ],
)
def test_advice_about_certain_ranks_costs_nothing_and_replaces_nobody(analyzer, fields, fixes):
    watch(analyzer, TimedJob(lambda step: late(0.1, 2)), 8)
    (followed,) = analyzer.analyzer.followed
    advice = a_diagnosis(kind="computation_slow", severity="info", culprits=[], suspects=[NamedRank(rank=2)], **fields)
    report = time_sheet(followed.attempt.job, [advice], {}, analyzer.clock.now, 0).report(followed.summary)
    assert ([fix.fix for fix in report.fixes], report.lost_gpu_hours) == (fixes, 0)
    assert "Data-Centric" not in report.model_dump_json()


@pytest.mark.parametrize(
    ("fields", "halted"),
    [
        ({}, True),
        ({"cause": "exited", "resolution": "job_ended"}, True),
        ({"cause": "busy", "severity": "info"}, False),
        ({"kind": "undetermined", "cause": "telemetry_missing"}, False),
    ],
)
def test_a_job_that_crashed_or_hangs_gets_its_verdict_and_no_fixes(analyzer, fields, halted):
    watch(analyzer, TimedJob(mixed))
    (followed,) = analyzer.analyzer.followed
    diagnosis = a_diagnosis(**fields)
    report = time_sheet(followed.attempt.job, [diagnosis], {}, analyzer.clock.now, 0).report(followed.summary)
    assert (report.halted_by, not report.fixes) == ([diagnosis.id] * halted, halted)


def test_one_pause_is_neither_a_late_rank_nor_uneven_work(analyzer):
    report = watch(analyzer, TimedJob(lambda step: [Call([0.1 + 4 * (step == 150), 0.1, 0.1, 0.1], 0.001)]), 28)
    assert report.shares.waiting > 0.1 and report.fixes == [] and "a pause" in report.notes[0]


@pytest.mark.parametrize(("ended_ago_s", "fixes"), [(2, []), (60, ["balance_work"])])
def test_waiting_for_a_straggler_that_has_just_recovered_needs_no_fix(analyzer, ended_ago_s, fixes):
    watch(analyzer, TimedJob(lambda step: late(0.1, step % 4)), 8)
    (followed,) = analyzer.analyzer.followed
    over = a_diagnosis(
        kind="computation_slow", slowdown=0.5, resolution="recovered", resolved_at=moment(1000 - ended_ago_s)
    )
    sheet = time_sheet(followed.attempt.job, [over], {}, analyzer.clock.now, 1000)
    assert [fix.fix for fix in sheet.report(followed.summary).fixes] == fixes


def test_the_fixes_of_two_faults_lay_neither_to_the_other_ones_rank(analyzer):
    watch(analyzer, TimedJob(lambda step: [Call([0.1, 0.1, 0.2, 0.1], 0.05, 10 * MB)]), 4)
    (followed,) = analyzer.analyzer.followed
    both = a_diagnosis(
        kind="mixed_slow", cause="straggler", culprits=[NamedRank(rank=0), NamedRank(rank=2)], slowdown=0.55
    )
    late, link = time_sheet(followed.attempt.job, [both], {}, analyzer.clock.now, 0).report(followed.summary).fixes[:2]
    assert [(fix.fix, fix.gain, fix.ranks) for fix in (late, link)] == [
        ("replace_straggler", 0.4, []),
        ("mend_link", 0.15, []),
    ]
    assert "rank" not in late.summary + link.summary and late.action.startswith(both.summary)


def test_small_operations_on_a_slow_network_are_transfer_if_a_smaller_one_is_fast(analyzer):
    calls = [Call(0.001, 30e-6, 4), *[Call(0.001, 530e-6, MB)] * 64]
    report = watch(analyzer, TimedJob(lambda step: calls, on_gpu=True), 22)
    assert milliseconds(report)[2:] == pytest.approx([32, 1.95], rel=0.01) and found(analyzer) == []


def test_steps_of_minutes_are_whole(analyzer):
    report = watch(analyzer, TimedJob(lambda step: [Call(130, 0.1, 100 * MB)], 2), 530)
    assert (report.step_seconds, report.bandwidths[0].per_step) == (130.1, 1)


def test_a_straggler_gains_what_the_split_sees_if_its_diagnosis_can_prove_less(analyzer):
    watch(analyzer, TimedJob(lambda step: [Call([0.1, 0.12, 0.199, 0.1], 0.001)]), 4)
    (followed,) = analyzer.analyzer.followed
    slow = {"kind": "computation_slow", "cause": "straggler", "culprits": [NamedRank(rank=2)]}
    for proved, gain in ((0.2, 0.395), (0.6, 0.6)):
        sheet = time_sheet(followed.attempt.job, [a_diagnosis(**slow, slowdown=proved)], {}, analyzer.clock.now, 0)
        first = sheet.report(followed.summary).fixes[0]
        assert (first.fix, first.ranks, first.gain) == ("replace_straggler", [2], gain)


def test_a_slow_operation_at_start_up_is_not_taken_for_the_fixed_cost_of_all(analyzer):
    job = TimedJob(lambda step: [*mixed(step), *[Call(0, 0.015, 4, "broadcast")] * (step == 2)])
    assert watch(analyzer, job).step_parts.transfer == pytest.approx(0.02, rel=0.01)


@pytest.mark.parametrize(("cost_s", "computation_ms"), [(0.0002, 130), (0.004, 100)])
def test_a_gap_between_calls_is_computation_unless_it_is_small_beside_a_small_operation(
    analyzer, cost_s, computation_ms
):
    report = watch(analyzer, TimedJob(lambda step: [Call(0.1, cost_s), *[Call(0.0003, cost_s)] * 100]), 6)
    assert milliseconds(report)[0] == pytest.approx(computation_ms, rel=0.01)


def test_on_a_gpu_nothing_is_said_of_overlap_and_no_gain_is_proven(analyzer):
    report = watch(analyzer, TimedJob(mixed, on_gpu=True))
    assert report.hidden_share is None and "lower bound" in report.notes[0]
    assert {fix.proven for fix in report.fixes} == {False}


def test_a_job_with_no_optimizer_has_shares_and_no_steps(analyzer):
    report = watch(analyzer, TimedJob(mixed, optimizer=False))
    assert (report.steps, report.step_parts, report.bandwidths[0].per_step) == (None, None, None)
    assert list(dict(report.shares).values()) == pytest.approx([0.643, 0.175, 0.117, 0.065], abs=0.005)


def test_start_up_is_left_out(analyzer):
    report = watch(analyzer, TimedJob(lambda step: [Call(0.1, 0.001)] if step else [Call(0.001, 0.1)] * 50))
    assert milliseconds(report) == pytest.approx([100, 0, 0, 1], abs=0.01) and report.fixes == []


@pytest.mark.parametrize("on_gpu", [False, True])
def test_launch_overhead_is_told_within_30_s_and_ends_once_it_is_fused(analyzer, on_gpu):
    job = TimedJob(lambda step: [Call(0.1, 0.0012, MB), *[TINY] * 300], on_gpu=on_gpu)
    report = watch(analyzer, job, 20)
    (diagnosis,) = found(analyzer)
    assert (diagnosis.kind, diagnosis.cause, diagnosis.severity) == ("communication_slow", "launch_overhead", "info")
    assert (diagnosis.culprits, diagnosis.suspects, diagnosis.remedy) == ([], [], "fix_code")
    assert diagnosis.summary.startswith(f"{299 + on_gpu} small collectives per step could be fused")
    assert diagnosis.slowdown == pytest.approx(299 * 0.22 / 167.2, abs=0.01) == report.fixes[0].gain
    assert (report.fixes[0].fix, report.fixes[0].diagnosis) == ("fuse_collectives", diagnosis.id)
    assert report.fixes[0].proven != on_gpu == ("hides them already" in diagnosis.evidence[-1])
    job.calls = lambda step: [Call(0.1, 0.0012, MB), TINY]
    watch(analyzer, job, 50)
    assert [one.resolution for one in found(analyzer)] == ["recovered"]


def test_two_spells_of_launch_overhead_are_two_diagnoses_and_nothing_is_lost_to_them(analyzer):
    analyzer.clock.time = lambda: 1.7e9 + analyzer.clock.now
    job = TimedJob(None, 2)
    for tiny, seconds in ((300, 30), (0, 90), (300, 30)):
        job.calls = lambda step, tiny=tiny: [Call(0.1, 0.0012, MB), *[TINY] * tiny]
        watch(analyzer, job, seconds)
    assert [one.state for one in found(analyzer)] == ["resolved", "open"]
    (followed,) = analyzer.analyzer.followed
    assert followed.time_sheet.report(followed.summary).lost_gpu_hours == 0


@pytest.mark.parametrize(
    "calls",
    [
        pytest.param(lambda step: [Call(0.002, 0.0002), *[TINY] * 5], id="a few in a short step"),
        pytest.param(lambda step: [Call(1.0, 0.0002), *[TINY] * 300], id="many in a long step"),
        pytest.param(lambda step: [Call(20e-6, 0.0042, 4 * MB)] * 300, id="many large ones"),
        pytest.param(lambda step: [Call(0.1, 0.0002), *[TINY] * 20_000 * (step == 50)], id="one burst"),
    ],
)
def test_other_operations_are_no_launch_overhead(analyzer, calls):
    assert watch(analyzer, TimedJob(calls, 2), 25).shares and found(analyzer) == []


def simulated(fault, seconds=25):
    watched = Streaming(Cluster(48, 1, fault and Injection(Verdict(fault), 21, after_s=1)))
    *_, diagnoses = watched.run(seconds)
    return time_sheet(watched.attempt.job, diagnoses, {}, watched.clock, 0).report(JobSummary())


def test_a_simulated_fault_is_the_first_fix_and_is_not_counted_again_as_uneven_work():
    healthy = simulated(None, 10)
    assert not any(fix.proven or fix.ranks for fix in healthy.fixes)
    uneven = next((fix.gain for fix in healthy.fixes if fix.fix == "balance_work"), 0)
    for fault, name in (("computation_slow/straggler", "replace_straggler"), ("communication_slow/link", "mend_link")):
        first, *others = simulated(fault, 15).fixes
        assert (first.fix, first.ranks, first.proven) == (name, [21], True)
        assert all(fix.gain < uneven + 0.05 and not fix.ranks for fix in others if fix.fix == "balance_work")


def test_lost_hours_count_a_hang_in_full_and_each_moment_once():
    def during(first_hour, last_hour, **fields):
        ended = last_hour and moment(3600 * last_hour)
        return a_diagnosis(started_at=moment(3600 * first_hour), resolved_at=ended, **fields)

    slow = {"kind": "computation_slow", "cause": "straggler", "culprits": [NamedRank(rank=1)]}
    diagnoses = [
        during(1, 5, **slow, slowdown=0.25, resolution="recovered"),
        during(2, 3, resolution="recovered"),
        during(6, 7, kind="undetermined", cause="telemetry_missing"),
        during(9, None),
    ]
    job = JobSummary(world_size=8, started_at=datetime.datetime.fromtimestamp(0, datetime.UTC))
    report = TimeSheet(36_000, diagnoses, not_computing_s=3600 * 20).report(job)
    assert (report.gpu_hours, report.lost_gpu_hours, report.not_computing_gpu_hours) == (80, 8 * 2.75, 20 + 8)
    assert (report.fixes, report.shares) == ([], None)
