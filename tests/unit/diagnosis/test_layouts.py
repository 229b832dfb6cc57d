"""Random layouts with random faults, from the wire protocol to the diagnosis.

CCLD_TEST_SEEDS=1000 runs a longer campaign. A seed means the same job however many are run.
"""

import os
import random

import pytest

from support import pins
from support.model.cluster import Cluster
from support.model.faults import random_faults
from support.model.layout import random_layout
from support.model.oracle import complaints, expectations
from support.model.programs import STEP, STEPS, Job
from support.model.watch import Watch

SEEDS = int(os.environ.get("CCLD_TEST_SEEDS", "56"))
# Faults that get in each other's way, which few seeds have.
TANGLED_SEEDS = (65, 134, 278, 359, 439, 655, 811, 834, 1208)
SMALL_SIZES = (4, 4, 6, 8, 8, 12, 16, 16, 24, 32, 48, 64)
LARGE_SIZES = (512, 128, 256)
LARGE_EVERY = 19
WAIT_S = 9


def random_job(seed):
    rng = random.Random(seed)
    size = rng.choice(SMALL_SIZES) if seed % LARGE_EVERY else LARGE_SIZES[seed // LARGE_EVERY % len(LARGE_SIZES)]
    return rng, Job(random_layout(rng, size))


def instructions_per_step(job):
    return sum(map(len, job.programs)) / STEPS


def story(seed, cluster, diagnoses, *more):
    told = [
        f"{each.state} {each.kind}/{each.cause}, culprits {[named.rank for named in each.culprits]}, "
        f"suspects {[named.rank for named in each.suspects]}: {each.summary}"
        for each in diagnoses
    ]
    return "\n".join(
        map(str, [f"seed {seed}", cluster.job.layout, *cluster.faults, *more, *(told or ["no diagnosis"])])
    )


@pytest.mark.parametrize("seed", sorted({*range(SEEDS), *TANGLED_SEEDS}))
def test_exactly_the_injected_culprits_are_found(seed):
    rng, job = random_job(seed)
    cluster = Cluster(rng, job, random_faults(rng, job))
    watch, injected = Watch(rng, cluster), {fault.rank for fault in cluster.faults}

    def watch_for(seconds, steps_per_second):
        for _ in range(seconds):
            for diagnoses in watch.second(steps_per_second * instructions_per_step(job)):
                innocent = {named.rank for each in diagnoses for named in each.culprits} - injected
                assert not innocent, story(seed, cluster, diagnoses, f"at {watch.now:.2f} s")
        return diagnoses

    watch_for(3, rng.uniform(0.2, 1))
    cluster.run()
    diagnoses = watch_for(1 + WAIT_S, 0)

    pins.note(diagnoses)
    expected = expectations(cluster)
    wrong = list(complaints(expected, diagnoses))
    assert not wrong, story(seed, cluster, diagnoses, *expected, *wrong)


def test_most_faults_must_be_found():
    """Or the test above would ask for little."""
    required, kinds = [], set()
    for seed in (seed for seed in range(60) if seed % LARGE_EVERY):
        rng, job = random_job(seed)
        cluster = Cluster(rng, job, random_faults(rng, job))
        cluster.run()
        for fault, expectation in zip(cluster.faults, expectations(cluster), strict=True):
            required.append(expectation.must_be in ("culprit", "suspects"))
            kinds |= {fault.kind} if required[-1] else set()
    assert sum(required) > 0.75 * len(required)
    assert len(kinds) == 11


@pytest.mark.parametrize("seed", range(1, SEEDS // 6))
def test_a_healthy_job_has_no_diagnosis(seed):
    rng, job = random_job(seed)
    cluster = Cluster(rng, job)
    watch = Watch(rng, cluster)
    for _ in range(16):
        for diagnoses in watch.second(rng.uniform(0.1, 0.5) * instructions_per_step(job)):
            assert not diagnoses, story(seed, cluster, diagnoses)
    cluster.run()
    assert cluster.finished, story(seed, cluster, [])


@pytest.mark.parametrize("pause", ["between steps", "by a signal"])
@pytest.mark.parametrize("seed", range(1, SEEDS // 12))
def test_a_job_that_pauses_as_a_whole_has_no_diagnosis(seed, pause):
    rng, job = random_job(seed)
    cluster = Cluster(rng, job)
    watch = Watch(rng, cluster)
    if pause == "between steps":
        for rank in cluster.ranks:
            rank.host_limit = 2 * (rank.program.index(STEP) + 1)
    for second in range(4 + WAIT_S):
        for rank in cluster.ranks:
            rank.suspended = pause == "by a signal" and second >= 3
        for diagnoses in watch.second(rng.uniform(0.6, 1) * instructions_per_step(job)):
            assert not diagnoses, story(seed, cluster, diagnoses)
