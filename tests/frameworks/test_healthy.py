"""Each job, with nothing wrong: ccld changes no result, sees one job, and says nothing above `info`."""

import re

import pytest

from support.frameworks.catalogue import JOBS
from support.frameworks.trial import Trial, digests, result_without_ccld


def assert_unharmed_and_unblamed(lab, job, stand_in=()):
    trial = Trial(lab, job, stand_in=stand_in)
    assert trial.finish() == 0, str(trial)
    print(trial)

    assert trial.alarms == []
    assert not re.search(r"ccld: (WARNING|CRITICAL)", trial.process.err)
    report = trial.report
    assert trial.jobs == {report["job"]}
    assert (report["attempt"], report["world_size"], report["ranks_seen"]) == (0, job.ranks, job.ranks)
    assert report["operations"] >= job.steps

    result = digests(trial.folder)
    assert len(result) == job.ranks
    assert result == result_without_ccld(lab, job, stand_in)


@pytest.mark.parametrize("job", JOBS, indirect=True)
def test_on_gloo(lab, job):
    assert_unharmed_and_unblamed(lab, job)


@pytest.mark.parametrize("job", ["trainer"], indirect=True)
def test_on_nccl(lab, job, stand_in):
    assert_unharmed_and_unblamed(lab, job, stand_in)
