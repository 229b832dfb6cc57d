"""Each kind of slowdown, on real processes, through a real agent and analyzer."""

import re

import pytest

from support.slowdowns.catalogue import (
    capped_link,
    collections_in_turn,
    heavy_stage,
    mixed,
    straggler,
    too_few_cores,
    uneven_lengths,
)
from support.slowdowns.jobs import ddp, flat, grid
from support.slowdowns.trial import Case, Trial
from support.system import network

CASES = [
    Case(straggler(2, 0), ddp(4)),
    Case(straggler(2, 2), flat(3), late=False),
    Case(straggler(2, 1), ddp(3, buckets=4)),
    Case(straggler(2.5, 5), grid(2, 2, 2)),
    Case(mixed(straggler(2, 1), capped_link(1, 80)), flat(3, 1)),
    Case(collections_in_turn(100, 4), flat(3)),
    Case(too_few_cores(2, 3, on_cpu=0.6), flat(4)),
    Case(uneven_lengths("lognormal"), ddp(4), late=False),
    Case(heavy_stage(grid(1, 2, 2), 1, 2), grid(1, 2, 2), late=False),
]
NOTHING_BROKEN = ("gc", "workload_imbalance")


@pytest.fixture
def diagnose(lab, cluster):
    """Runs a case, checks its verdict, and returns the diagnoses that make it up."""

    def run(case):
        if case.fault.network and (reason := network.unavailable()):
            pytest.skip(reason)
        trial, truth = Trial(case, lab, cluster).run(), case.truth()
        assert truth.is_right(trial.watch.latest) and not truth.innocent(trial.watch.ever), f"{trial}\n{lab.logs()}"
        diagnoses = truth.matching(trial.watch.latest)
        for diagnosis in diagnoses:
            assert 0 < diagnosis["slowdown"] < 1 and diagnosis["path"], diagnosis
            assert diagnosis["severity"] == ("info" if truth.cause in NOTHING_BROKEN else "warning"), diagnosis
        return diagnoses

    return run


@pytest.mark.parametrize("case", [pytest.param(c, marks=[pytest.mark.alone] * c.fault.network) for c in CASES], ids=str)
def test_the_verdict_is_right_for(diagnose, case):
    diagnose(case)


@pytest.mark.alone
def test_a_capped_link_is_laid_to_its_rank_with_its_rate(diagnose):
    cap = 80
    (diagnosis,) = diagnose(Case(capped_link(2, cap), flat(4, 1)))
    rates = re.findall(r"([\d.]+) Mbit/s", " ".join([diagnosis["summary"], *diagnosis["evidence"]]))
    assert any(cap / 2 < float(rate) < cap * 1.25 for rate in rates), diagnosis
