"""Divides a simulated job's life into phases of constant behaviour, such as training, evaluation or a pause."""

import numpy as np

from ccld.simulation.timing.layout import Array
from ccld.simulation.timing.scenario import Phase

_BURST_S, _BURST_SLOWDOWN = (1.0, 3.0), (1.5, 3.0)
_PAUSE_S, _CHECKPOINT_S, _COMPILATION_S = (1.0, 8.0), (2.0, 20.0), (1.0, 8.0)
_EVALUATION_STEPS, _MAX_EVALUATION_S = (5, 60), 60.0
# A job whose steps are longer than this is a larger model, whose checkpoints and evaluations are longer in proportion.
_LARGE_STEP_S = 10.0
_BATCHES = (0.5, 0.75, 1.0, 1.5, 2.0)
# Steps after the first are this much longer, until caches are warm.
_WARM_STEPS, _COLD = 5, 1.3
# The relative spread between ranks of a pause that they all make.
_UNEVEN_PAUSE, _UNEVEN_COMPILATION = 0.03, 0.2


class Phases:
    def __init__(self, scenario, rng: np.random.Generator) -> None:
        self._scenario, self._rng, noise = scenario, rng, scenario.noise
        self._scale = max(scenario.step_s / _LARGE_STEP_S, 1.0)
        self._periods_s = {
            self._burst: noise.burst_every_s,
            self._pause: noise.pause_every_s,
            self._evaluate: noise.evaluate_every_s,
            self._checkpoint: noise.checkpoint_every_s,
            self._rebatch: noise.rebatch_every_s,
        }
        self._due_s = {event: period_s * rng.uniform(0.1, 1) for event, period_s in self._periods_s.items()}
        self._batch, self._current = 1.0, self._warm_up() if noise.warm_up else Phase(0.0)

    def phase(self, now: float) -> Phase:
        event = min(self._due_s, key=self._due_s.__getitem__)
        if now >= self._current.until_s and now >= self._due_s[event]:
            self._current = event(now)
            self._due_s[event] = now + self._periods_s[event] * self._rng.uniform(0.5, 1.5)
        elif now >= self._current.until_s:
            self._current = Phase(self._due_s[event])
        phase, self._current = self._current, self._current._replace(stall_s=0.0)
        return phase._replace(batch=self._batch)

    def _everybody(self, seconds: float, sigma: float) -> Array:
        return seconds * self._rng.lognormal(0, sigma, self._scenario.layout)

    def _warm_up(self) -> Phase:
        stall_s = self._everybody(self._rng.uniform(*_COMPILATION_S), _UNEVEN_COMPILATION)
        return Phase(stall_s.max() + _WARM_STEPS * self._scenario.step_s, slowdown=_COLD, stall_s=stall_s)

    def _burst(self, now: float) -> Phase:
        rng, layout = self._rng, self._scenario.layout
        rank, seconds = int(rng.integers(layout.size)), rng.uniform(*_BURST_S)
        ranks = layout.host_of(rank) if rng.random() < 0.5 else [rank]
        if rng.random() < 0.5 or seconds < self._scenario.step_s * _BURST_SLOWDOWN[1]:
            return Phase(now, stall_s=layout.where(ranks, seconds, 0.0))
        return Phase(now + seconds, slowdown=layout.where(ranks, rng.uniform(*_BURST_SLOWDOWN)))

    def _pause(self, now: float) -> Phase:
        return Phase(now, stall_s=self._everybody(self._rng.uniform(*_PAUSE_S), _UNEVEN_PAUSE))

    def _evaluate(self, now: float) -> Phase:
        seconds = min(self._scenario.step_s * self._rng.uniform(*_EVALUATION_STEPS), _MAX_EVALUATION_S * self._scale)
        if self._rng.random() < 0.5:
            return Phase(now + seconds, training=False)
        return Phase(now, stall_s=self._everybody(seconds, _UNEVEN_PAUSE))  # with no collectives

    def _checkpoint(self, now: float) -> Phase:
        seconds = self._rng.uniform(*_CHECKPOINT_S) * self._scale
        return Phase(now, stall_s=self._scenario.layout.where([0], seconds, 0.0))

    def _rebatch(self, now: float) -> Phase:
        self._batch = float(self._rng.choice([batch for batch in _BATCHES if batch != self._batch]))
        return Phase(now)
