"""Extends the simulator's timeline with what only tests need: FSDP, and the occasional events of a healthy job."""

import math

import numpy as np

from ccld.simulation.timing import timeline
from ccld.simulation.timing.layout import REPLICAS, Array
from ccld.simulation.timing.schedules import Collectives
from ccld.simulation.timing.work import FORWARD_SHARE

from .phases import Phases


class Timeline(timeline.Timeline):
    def runs(self):
        return super().runs(Phases(self._scenario, np.random.default_rng([self._scenario.seed, 1])).phase)

    def _data_operations(self, phase):
        scenario = self._scenario
        if not scenario.layers:
            return super()._data_operations(phase)
        step_bytes = scenario.step_s * scenario.data_share * timeline.NETWORK_BYTES_PER_SECOND
        functions = _layer_functions(scenario.layers, phase.training)
        return functions, np.full(len(functions), round(step_bytes / 3 / scenario.layers))

    def _collectives(self, phase, shards, passes, transfers):
        scenario = self._scenario
        if scenario.stages > 1 or not scenario.layers:
            return super()._collectives(phase, shards, passes, transfers)
        weights = np.repeat([FORWARD_SHARE, 1 - FORWARD_SHARE][: 1 + phase.training], scenario.layers)
        shape = len(transfers), len(weights), *shards.compute.shape[1:]
        reach = math.sqrt(3) * scenario.noise.jitter  # a uniform draw with the same sigma is faster than a normal one
        shares = weights.reshape(-1, 1, 1, 1) * self._rng.uniform(1 - reach, 1 + reach, shape)
        shares *= shards.compute[:, None] / shares.sum(axis=1, keepdims=True)
        return _layers(shards.lead, shares, transfers, scenario.layers)


def _layer_functions(layers: int, training: bool) -> list[str]:
    backward = ["all_gather", *["all_gather", "reduce_scatter"] * (layers - 1), "reduce_scatter"]
    return ["all_gather"] * layers + backward * training


def _layers(lead: Array, passes: Array, transfers: Array, forward: int) -> Collectives:
    """Schedule FSDP: starting a layer gathers the next one, and finishing its backward pass scatters its gradients."""
    ready, end = np.empty(np.broadcast_shapes(transfers.shape, lead[:, None].shape)), np.zeros_like(transfers)
    places = iter(range(transfers.shape[1]))

    def collective(at: Array) -> Array:
        place = next(places)
        ready[:, place] = at
        end[:, place] = np.maximum(at.max(REPLICAS, keepdims=True), end[:, place - 1]) + transfers[:, place]
        return end[:, place]

    done, gathered = lead, collective(lead)
    for place in range(passes.shape[1]):
        began = np.maximum(done, gathered)
        if place + 1 < passes.shape[1]:
            gathered = collective(began)
        done = began + passes[:, place]
        if place >= forward:
            collective(done)
    return Collectives(ready, end, done)
