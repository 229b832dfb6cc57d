"""Simulates the periodic totals that agents send for the time report. All ranks are computed when a period ends."""

from typing import NamedTuple

import numpy as np

from ccld_probe.agent.ranks.kinds import kind_codes, samples_of_a_kind
from ccld_probe.agent.ranks.periods import period_s
from ccld_proto import tables
from ccld_proto.codes import RECV
from ccld_proto.tables import Rows

from ..cluster.groups import PIPELINE, USED
from ..cluster.state import Cluster
from ..cluster.steps import Step
from ..timing.layout import Array
from ..timing.timeline import LATENCY_S

# Each sample costs a pass over all ranks, and simulated operations of the same kind differ little.
_MAX_SAMPLES = 4


class _Kind(NamedTuple):
    group: int
    code: int
    places: Array  # positions among the group's calls in a step
    bytes: int  # their total


class Periods:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster, size = cluster, cluster.layout.size
        self._steps = max(round(period_s(size) / cluster.scenario.step_s), 1)
        self._kinds: list[_Kind] = []
        for group in range(USED):
            calls = cluster.calls.in_a_step(group)
            codes = kind_codes(calls["function"], calls["bytes"])
            for code in np.unique(codes).tolist():
                places = np.flatnonzero(codes == code)
                self._kinds.append(_Kind(group, code, places, int(calls["bytes"][places].sum())))
        self._begun = cluster.steps[0]
        self._unsent = np.zeros(size, bool)
        # Each table is indexed by rank, then row. Until a row is sent, its `rank` column says whether to send it.
        self._tables = [np.zeros((size, 0), kind) for kind in (tables.PERIOD, tables.TOTAL, tables.SAMPLE)]

    def take(self, ranks: Array) -> list[tuple[Rows, Array]]:
        """Return the unsent rows of PERIOD, TOTAL and SAMPLE for these ranks, each with its rank's index in `ranks`."""
        steps = self._cluster.steps
        if steps[-1].number >= self._begun.number + self._steps:
            self._tables = [self._rows(steps[-1]), self._totals(steps[-1]), self._samples(steps[-2])]
            self._begun, self._unsent[:] = steps[-1], True
        due = np.flatnonzero(self._unsent[ranks])
        self._unsent[ranks] = False
        taken = []
        for table in self._tables:
            lines = table.take(ranks[due], axis=0)
            chosen = np.flatnonzero(lines["rank"])
            taken.append((lines.ravel().take(chosen), due[chosen // max(table.shape[1], 1)]))
        return taken

    def _rows(self, end: Step) -> Rows:
        rows = np.zeros((self._cluster.layout.size, 1), tables.PERIOD)
        rows["start_ns"], rows["end_ns"] = self._begun.began_s * 1e9, end.began_s * 1e9
        rows["idle_s"][:, 0], rows["steps"] = end.before.idle - self._begun.before.idle, end.number - self._begun.number
        rows["flags"], rows["rank"] = tables.STEPPING | tables.OVERLAP_UNSEEN, True
        return rows

    def _totals(self, end: Step) -> Rows:
        cluster, begun, steps = self._cluster, self._begun, end.number - self._begun.number
        rows = np.zeros((cluster.layout.size, len(self._kinds) + 1), tables.TOTAL)
        for column, kind in zip(rows.T, self._kinds, strict=False):
            column["communicator"], column["kind"] = kind.group + 1, kind.code
            column["operations"], column["bytes"] = steps * len(kind.places), steps * kind.bytes
            column["rank"] = cluster.groups.communicator[:, kind.group] >= 0
            if kind.group in end.busy_before:
                share = kind.bytes / cluster.calls.bytes_per_step[kind.group]
                column["duration_s"] = (end.busy_before[kind.group] - begun.busy_before[kind.group]) * share
            else:
                column["duration_s"] = steps * len(kind.places) * LATENCY_S
        # The rest of a pipeline stage's time in operations is spent in sends and receives.
        busy_s = end.began_s - begun.began_s - (end.before.idle - begun.before.idle)
        staged = rows[:, -1]
        staged["duration_s"] = np.maximum(busy_s - rows["duration_s"].sum(axis=1), 0)
        staged["communicator"], staged["kind"] = PIPELINE + 1, RECV << 8
        staged["operations"], staged["rank"] = steps * end.run.exchanges, cluster.layout.stages > 1
        rows["exposed_s"] = rows["duration_s"]
        return rows

    def _samples(self, step: Step) -> Rows:
        cluster = self._cluster
        wanted = min(samples_of_a_kind(cluster.layout.size, len(self._kinds)), _MAX_SAMPLES)
        chosen = [(kind, place) for kind in self._kinds for place in kind.places[-wanted:].tolist()]
        rows = np.zeros((cluster.layout.size, len(chosen)), tables.SAMPLE)
        for column, (kind, place) in zip(rows.T, chosen, strict=True):
            column["communicator"], column["kind"] = kind.group + 1, kind.code
            column["sequence"] = step.number * cluster.calls.each_step[kind.group] + place + 1
            column["duration_s"] = column["exposed_s"] = step.point(kind.group, place)[:, -1] / 1e9
            column["rank"] = cluster.groups.communicator[:, kind.group] >= 0
        return rows
