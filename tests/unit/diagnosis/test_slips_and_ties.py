"""Replicas' slips, and the patterns that tell the sides of a tie apart."""

import numpy as np
import pytest

from ccld_analyzer.diagnosis.hang.ties import expected_after
from ccld_analyzer.monitor.ledger import Ledger
from ccld_proto.tables import DROPPED_PASS, LONE_STEP, ODD_PASS, SKIPPED_STEP, SLIPS, SLIPS_KEPT
from support.scenes import NOW, Scene, diagnose

SKIP, DROP = (50, SKIPPED_STEP), (50, DROPPED_PASS)
STEP = "inconsistent/step_mismatch"


def report(scene, rank, *slips, reached=60, after=3):
    words = [word for call, kind in slips for word in (call, call << 3 | kind)] + [0] * 2 * (SLIPS_KEPT - len(slips))
    row = SLIPS.rows({0: (7, len(scene.ranks), reached, after, after, *words)})
    scene.job.rank_table.set_latest(SLIPS, np.array([scene.ranks[rank].row]), row, NOW)


def replicas(*slips):
    scene = Scene(len(slips), quiet_s=0)
    for rank, own in enumerate(slips):
        report(scene, rank, *own)
    return scene


@pytest.mark.parametrize(
    ("slips", "expected"),
    [
        (([SKIP], [], []), [(STEP, [0], [])]),
        (([SKIP], [], [SKIP]), [(STEP, [1], [])]),
        (([], [SKIP]), [(STEP, [], [0, 1])]),
        (([SKIP], [SKIP], [SKIP]), []),
        (([], [DROP]), [("inconsistent/op_mismatch", [1], [])]),
        (([(50, ODD_PASS)], [DROP]), []),
        (([(50, ODD_PASS)], []), []),
    ],
)
def test_only_a_slip_that_other_replicas_did_not_make_is_a_fault(slips, expected):
    assert replicas(*slips).verdicts() == expected


@pytest.mark.parametrize("unknown", [{"reached": 49}, {"after": 50}, {"after": 2**32 - 1}])
def test_a_replica_that_lags_or_does_not_list_that_call_is_not_taken_to_have_stepped(unknown):
    scene = replicas([SKIP], [SKIP], [])
    report(scene, 2, **unknown)
    assert scene.verdicts() == []


def test_a_step_with_no_reduction_is_found_though_the_rank_never_reduces_again():
    scene = replicas([], [])
    report(scene, 1, (58, LONE_STEP), reached=57)
    assert scene.verdicts() == [(STEP, [1], [])]
    report(scene, 0, reached=57)
    assert scene.verdicts() == []


def test_a_replica_that_reports_no_slips_leaves_the_others_unjudged():
    scene = Scene(3, quiet_s=0)
    report(scene, 0, SKIP)
    report(scene, 1)
    assert scene.verdicts() == []


def test_a_skipped_step_is_critical_but_stops_no_job_and_outlasts_its_record():
    scene = replicas([SKIP], [], [])
    ledger = Ledger(scene.job, "")
    (first,) = ledger.review(NOW, 1e9, ended=False)
    report(scene, 0, (58, SKIPPED_STEP), after=55)
    ledger.review(NOW + 1, 1e9 + 1, ended=False)
    assert (first.severity, first.waiting, ledger.should_stop) == ("critical", [], False)
    assert ledger.diagnoses == [first] and "step 50" in first.summary


def tied(*last_calls, earlier=6):
    scene = Scene(len(last_calls))
    for _ in range(earlier):
        scene.enter(scene.world, scene.ranks)
        scene.finish(scene.world, scene.ranks)
    for rank, function in enumerate(last_calls):
        scene.enter(scene.world, [rank], function)
    return scene


@pytest.mark.parametrize(
    ("scene", "suspects", "words"),
    [
        (lambda: tied("barrier", "all_reduce"), (0, 1), "rank 0 left the pattern"),
        (lambda: tied("all_reduce", "barrier"), (0, 1), "rank 1 left the pattern"),
        (lambda: tied("all_gather", "barrier"), (0, 1), "both sides left"),
        (lambda: tied("all_reduce", "barrier", earlier=0), (0, 1), "no pattern"),
    ],
)
def test_a_tie_names_both_sides_and_says_which_left_its_pattern(scene, suspects, words):
    (finding,) = diagnose(scene().job, NOW)
    assert (finding.culprits, finding.suspects) == ((), suspects) and words in finding.summary
    assert "rank 0" in finding.action and "rank 1" in finding.action


def test_an_old_skipped_batch_is_not_blamed_for_the_call_of_another_rank():
    scene = tied("barrier", "all_reduce")
    report(scene, 0)
    report(scene, 1, DROP)
    assert scene.verdicts() == [("inconsistent/op_mismatch", [], [0, 1]), ("inconsistent/op_mismatch", [1], [])]


@pytest.mark.parametrize(
    ("earlier", "expected"),
    [("abcabcab", "c"), ("xaaaagaaaa", "g"), ("gaaaagaaa", "a"), ("abcdefg", ""), ("", "")],
)
def test_the_expected_call_follows_the_longest_repeat(earlier, expected):
    assert expected_after(earlier) == set(expected)
