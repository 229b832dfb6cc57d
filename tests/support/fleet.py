"""Made-up job snapshots, for tests of the analyzer's metrics."""

import time
from types import SimpleNamespace

import numpy as np

from ccld_analyzer.monitor.snapshot import JobSnapshot
from ccld_analyzer.monitor.views.roster import Place, RankState
from ccld_analyzer.schema.report import Diagnosis, JobSummary, NamedRank, moment
from ccld_analyzer.web.metrics.collector import Metrics

# docs/reference/metrics.md states these.
FIXED, OF_A_JOB, OF_PLANS, MOST = 53, 22, 18, 18_037
OF_OTHER_COLLECTORS = 33  # the process's and the service's own, which a real server's test counts


def labels_of(found, name):
    return [one.labels for one in found if one.name == name]


def diagnosis(key, id, culprits=(), suspects=(), **fields):
    named = {"culprits": culprits, "suspects": suspects}
    named = {side: [NamedRank(rank=rank, host=f"{key}-{rank // 8}") for rank in named[side]] for side in named}
    times = dict.fromkeys(("started_at", "detected_at", "updated_at"), moment(0))
    verdict = {"kind": "computation_slow", "cause": "straggler", "severity": "warning", "remedy": "investigate"}
    life = {"state": "open", "resolution": None, "resolved_at": None, "waiting": [], "slowdown": 0.1}
    return Diagnosis.model_construct(id=f"{key}-{id}", job=key, attempt=0, **named, **times | verdict | life | fields)


class Fleet:
    """An analyzer's snapshots, made up, since so many ranks would take it seconds to hear."""

    def __init__(self):
        self.snapshots, self._random = [], np.random.default_rng(0)
        self._metrics = Metrics(lambda: self.snapshots)

    def add(self, key, size, diagnoses=(), rank_state=RankState.RUNNING, sheet=None, **fields):
        job = JobSummary(**{"job": key, "attempt": 0, "world_size": size, "state": "running"} | fields)
        job = job.model_copy(update={"started_at": job.started_at or moment(time.time())})
        roster = SimpleNamespace(
            number=np.arange(size),
            places=[Place(f"{key}-{rank // 8}", 1, None) for rank in range(size)],
            state=np.full(size, rank_state, np.uint8),
            steps=np.ones(size),
            step_s=np.ones(size),
            compute_ratio=self._random.random(size),
            sheet=sheet,
        )
        self.snapshots.append(JobSnapshot(job, list(diagnoses), roster))

    def scrape(self):
        found = [sample for family in self._metrics.collect() for sample in family.samples]
        assert len(identities(found)) == len(found), "Prometheus refuses a repeated series"
        return found


def identities(found):
    return {(one.name, *one.labels.items()) for one in found}
