"""A difference between ranks is not a fault, and no slowdown stands unless the steps bear it out."""

import random

import numpy as np
import pytest

from ccld_analyzer.diagnosis.slow.measures.rise import find_rise
from ccld_analyzer.monitor.ledger import Ledger
from support.scenes import NOW, Scene

SPREAD = 0.975, 0.995, 1.0, 1.035


class Training:
    """A job of four ranks, reviewed after each few steps. `work` gives a rank's seconds in a step."""

    def __init__(self, work, optimizer=True, jitter=0.01):
        self.scene, self.step, chance = Scene(4, quiet_s=0), 0, random.Random(1)
        self.scene.job.rank_table.is_quiet[:] = False
        self.ledger, self.optimizer = Ledger(self.scene.job, "launch"), optimizer
        self._work = lambda rank, step: work(rank, step) * chance.gauss(1, jitter)

    def train(self, steps, each=20):
        """Return the culprits of all diagnoses so far."""
        scene = self.scene
        for _ in range(steps // each):
            scene.now += sum(self._work(0, self.step + step) for step in range(each))
            scene.train([scene.world], self._work, each, self.step, stepping=self.optimizer)
            self.step += each
            scene.job.rank_table.operations[:], scene.job.rank_table.received_at[:] = self.step, scene.now
            self.ledger.review(scene.now, 1e9 + scene.now, ended=False)
        return [[one.rank for one in diagnosis.culprits] for diagnosis in self.ledger.diagnoses if diagnosis.culprits]


HEALTHY = {
    "logging in each step": lambda rank, step: 0.2 + 0.008 * (rank == 0),
    "logging in every tenth": lambda rank, step: 0.2 + 0.1 * (rank == 0 and step % 10 == 0),
    "a natural spread": lambda rank, step: 0.2 * SPREAD[rank],
    "always 7% slower": lambda rank, step: 0.2 * (1 + 0.07 * (rank == 2)),
    "a smaller batch beside logging": lambda rank, step: (0.4 if step < 60 else 0.12) + 0.008 * (rank == 0),
    "a larger batch": lambda rank, step: (0.1 if step < 100 else 0.3) * (1 + 0.06 * (rank == 2)),
    "the others warm up": lambda rank, step: 0.2 * (1.06 if rank == 2 or step < 60 else 1),
    "a phase with a chore": lambda rank, step: 0.2 if step < 80 else 0.3 + 0.018 * (rank == 0),
    "short checkpoints": lambda rank, step: 0.1 + 2 * (rank == 0 and step % 30 == 0),
    "rollouts after a while": lambda rank, step: 0.1 + 7 * (rank == 1 and step > 80 and step % 10 == 0),
    "a rollout in each step": lambda rank, step: 0.5 + 7 * (rank == 1),
}
FAULTY = {
    "5% from some step on": lambda rank, step: 0.2 * (1 + 0.05 * (rank == 2 and step > 60)),
    "5% within a spread": lambda rank, step: 0.2 * SPREAD[rank] * (1 + 0.05 * (rank == 2 and step > 60)),
    "5% on top of 3.5%": lambda rank, step: 0.2 * (1 + (0.035 + 0.05 * (step > 60)) * (rank == 2)),
    "5% beside logging": lambda rank, step: 0.2 * (1 + 0.05 * (rank == 2 and step > 60)) + 0.007 * (rank == 0),
    "10% from the start": lambda rank, step: 0.2 * (1 + 0.1 * (rank == 2)),
    "every tenth step": lambda rank, step: 0.2 + 0.15 * (rank == 2 and step > 60 and step % 10 == 0),
    "20% of a long step": lambda rank, step: 60 * (1 + 0.2 * (rank == 2)),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_difference_has_no_culprit(name):
    job = Training(HEALTHY[name])
    assert job.train(200) == [] and all(one.severity == "info" for one in job.ledger.diagnoses)


@pytest.mark.parametrize("name", FAULTY)
def test_a_fault_is_named(name):
    assert Training(FAULTY[name]).train(160) == [[2]]


def test_the_cost_is_no_more_than_the_steps_have_grown():
    job = Training(FAULTY["5% within a spread"], jitter=0.002)
    job.train(160)
    assert job.ledger.diagnoses[0].slowdown == pytest.approx(1 - 1.035 / 1.05, abs=0.004)


@pytest.mark.parametrize("name", ["5% on top of 3.5%", "every tenth step"])
def test_a_fault_stays_open_after_its_onset_is_forgotten_and_ends_when_it_recovers(name):
    job = Training(lambda rank, step: FAULTY[name](rank, step if step <= 2080 else 1))
    job.train(160)
    assert job.train(1920, each=640) == [[2]] and [one.state for one in job.ledger.diagnoses] == ["open"]
    assert job.train(160) == [[2]] and [one.resolution for one in job.ledger.diagnoses] == ["recovered"]


@pytest.mark.parametrize("stored", [False, True])
def test_a_restarted_analyzer_sees_no_onset_but_keeps_a_stored_straggler(stored):
    first, second = Training(FAULTY["5% from some step on"]), Training(lambda rank, _: 0.2 + 0.01 * (rank == 2))
    first.train(160)
    second.ledger.restore(first.ledger.diagnoses * stored, (), NOW, None)
    assert second.train(300) == [[2]] * stored and all(one.state == "open" for one in second.ledger.diagnoses)


STEPLESS = {
    "each rank in turn": (lambda rank, step: 0.15 if step // 80 % 4 == rank else 0.1, []),
    "one heavier phase": (lambda rank, step: 0.1 + 0.006 * (rank == 2) + 0.04 * (rank == 0 and 60 < step < 140), []),
    "a straggler": (lambda rank, step: 0.1 + 0.02 * (rank == 2), [[2]]),
}


@pytest.mark.parametrize("name", STEPLESS)
def test_with_no_optimizer_lateness_must_outlast_a_phase(name):
    work, expected = STEPLESS[name]
    job = Training(work, optimizer=False)
    assert job.train(340) == expected
    assert not expected or "takes its repeating collectives for steps" in " ".join(job.ledger.diagnoses[0].evidence)


def test_a_rank_that_never_steps_is_no_peer_of_the_learners():
    scene = Scene(3)
    scene.train([scene.world], lambda rank, _: 1.0 if rank == 2 else 0.6, 40, joined=[2])
    scene.job.rank_table.steps[:2] = 40
    assert scene.verdicts() == []


def test_peers_that_wait_on_a_background_thread_make_no_straggler():
    scene = Scene(3)
    scene.train([scene.world], lambda *_: 0.1, 200)
    cohort = scene.world[0].communicator.history.cohort
    cohort.idle[0, 10:, [0, 2]] = 0  # a saver's collective keeps running on these ranks
    assert scene.verdicts() == []


def test_a_few_entries_that_agree_by_luck_are_no_past_for_a_noisy_series():
    noisy = np.random.default_rng(0).normal(0.08, 0.06, 60)
    assert find_rise(np.append([-0.02, -0.02, -0.05], noisy), 62, 0.03, 1e6) is None
    assert find_rise(np.append([-0.02, -0.02, -0.05], noisy + 0.5), 62, 0.03, 1e6).entries == 60
