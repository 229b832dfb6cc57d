"""A made-up job whose trainer plans uneven work, told to the analyzer's state as its agents would tell it."""

import numpy as np

from ccld_analyzer.ingest.plans import apply_plans
from ccld_analyzer.monitor.ledger import Ledger
from ccld_analyzer.state.settling import settle
from ccld_proto.tables import PLAN
from support.scenes import Scene


def plan_rows(count, step, planned_s, **columns):
    rows = np.zeros(count, PLAN)
    usual = {"parallel_size": 2, "passes": 3, "recomputed_layers": 1, "layers": 4, "tokens": 512, "sequence": step}
    for name, values in (usual | {"step": step, "planned_s": planned_s} | columns).items():
        rows[name] = values
    return rows


def level(size, step, chance):
    return chance.uniform(0.9, 1, size)


def lopsided(size, step, chance):
    """Rank 0 always has the most, and the last rank nothing."""
    return np.linspace(1, 0, size)


def lone(size, step, chance):
    """One long sample, on each rank in turn."""
    return np.where(np.arange(size) == step % size, 1, chance.choice([0, 0.05], size))


def mixed(size, step, chance):
    return (level, level, lone)[chance.integers(3)](size, step, chance)


class PlannedJob:
    """The cost model is off by a factor that drifts from 0.7 to 1.5, and by `noise` for each rank and step."""

    def __init__(self, size, work=level, *, step_s=0.25, noise=0.1, seed=0):
        self.scene, self.size, self.step = Scene(size, quiet_s=0), size, 0
        self.job, self._chance = self.scene.job, np.random.default_rng(seed)
        self.job.rank_table.is_quiet[:] = False
        self._work, self._step_s, self._noise = work, step_s, noise
        self._ledger, self._reviewed_at = Ledger(self.job, "launch"), 0

    def train(self, steps, slower=None, loading_s=None):
        """Returns every diagnosis so far. `slower` has factors by rank, and `loading_s` its time between steps."""
        scene, size = self.scene, self.size
        for step in range(self.step, self.step + steps):
            planned_s = self._step_s * self._work(size, step, self._chance)
            measured_s = planned_s * (1.1 + 0.4 * np.sin(step / 20)) * self._chance.lognormal(0, self._noise, size)
            opening_s = self._step_s * self._chance.uniform(0.02, 0.04, size)
            for rank, factor in (slower or {}).items():
                measured_s[rank] *= factor
            for rank, seconds in (loading_s or {}).items():
                opening_s[rank] += seconds
            elapsed_s = opening_s.max() + measured_s.max()
            scene.now += elapsed_s
            self.job.rank_table.received_at[:] = scene.now
            self.job.rank_table.operations += 1
            told = {"measured_s": measured_s, "opening_s": opening_s, "elapsed_s": elapsed_s}
            self.tell(plan_rows(size, step, planned_s, tokens=planned_s / self._step_s * 4096, **told))
            if size <= 8:  # the operations, in which the rules that know no plans would find a late rank
                scene.train([scene.world], lambda rank, _, spent_s=opening_s + measured_s: spent_s[rank], 1, step)
            if scene.now - self._reviewed_at >= 1:
                self._ledger.review(scene.now, scene.now, ended=False)
                self._reviewed_at = scene.now
        self.step += steps
        return self._ledger.diagnoses

    def tell(self, rows):
        apply_plans(self.job, np.arange(self.size), rows, self.scene.now)
        settle(self.job, self.scene.now)
