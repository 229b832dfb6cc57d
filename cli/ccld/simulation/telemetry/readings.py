"""Simulates what agents read from their ranks' rings, vectorized over many hosts."""

import functools
import itertools
import signal
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ccld_analyzer.schema.verdicts import Verdict
from ccld_probe.agent.ranks.node import Details, Node, Standstill
from ccld_probe.agent.ranks.rank import QUIET_AFTER_S
from ccld_probe.agent.service.agent import CHECK_EVERY_S
from ccld_proto import tables
from ccld_proto.tables import Rows
from ccld_proto.v1 import telemetry_pb2 as wire

from ..cluster.faults import can_blame_a_nic
from ..cluster.groups import GROUPS, PIPELINE, TENSOR, USED
from ..cluster.links import GROUP_OF, LINK_SPREAD
from ..cluster.programs import COUNTERS, FROM_NEXT, FROM_PREVIOUS, TO_NEXT, TO_PREVIOUS
from ..cluster.state import Cluster, Places
from ..timing.layout import RANKS_PER_HOST, Array
from ..timing.timeline import LATENCY_S, NETWORK_BYTES_PER_SECOND
from . import standstills
from .identities import Launch
from .periods import Periods
from .samples import Samples

_SENDS, _RECEIVES = np.array([TO_PREVIOUS, TO_NEXT]), np.array([FROM_PREVIOUS, FROM_NEXT])


class Reading(NamedTuple):
    node: Node
    links: Callable[[], Rows]  # the link counters of the host's quiet ranks


class Readings:
    def __init__(self, cluster: Cluster, launch: Launch) -> None:
        self._cluster, self._launch, self._samples = cluster, launch, Samples(cluster)
        self._periods = Periods(cluster)
        size, programs = cluster.layout.size, cluster.programs
        self._rng = np.random.default_rng([cluster.scenario.seed, 5])
        # By rank, as of its latest read.
        self._completed, self._submitted = np.zeros((2, size, COUNTERS), np.int64)
        self._progress, self._moved_s = np.zeros(size, np.int64), np.zeros(size)
        self._wire_s = np.zeros((size, COUNTERS))
        self._rates = NETWORK_BYTES_PER_SECOND * self._rng.lognormal(0, LINK_SPREAD, (size, COUNTERS))
        sizes = np.bincount(programs.counters, programs.operations["bytes"].astype(float), COUNTERS)
        self._mean_sizes = sizes / np.maximum(programs.each_step.sum(axis=0), 1)
        self._mean_sizes[TENSOR] /= RANKS_PER_HOST  # a group that spans hosts divides its bytes among their NICs
        self._slowness = np.ones((size, COUNTERS))
        if cluster.injection and can_blame_a_nic(cluster.layout):
            self._slowness[cluster.links.touching(cluster.injection.culprit)] = cluster.scenario.fault.link_factor

    def read(self, hosts: Array, details: Sequence[Sequence[Details]], now: float) -> Iterator[Reading]:
        """Yield a reading for each host in `hosts`. The readings are lazy, so use them before the cluster advances."""
        cluster = self._cluster
        ranks = (hosts[:, None] * RANKS_PER_HOST + np.arange(RANKS_PER_HOST)).ravel()
        ranks = ranks[ranks < cluster.layout.size]
        places = cluster.places(ranks, now)
        completed, started, submitted = (cluster.totals(ranks, place) for place in places[:3])
        states = self._states(ranks, places, (completed, started, submitted), now)
        split = functools.partial(_by_host, ranks)
        parts = zip(
            split(self._positions(ranks, completed, started, submitted)),
            split(self._peers(ranks, started, submitted)),
            split(self._paces(ranks, places)),
            split(self._samples.timings(ranks, self._completed[ranks], completed)),
            split(self._samples.marks(ranks, self._submitted[ranks], submitted)),
            split(self._flows(ranks, completed, now)),
            *map(split, self._periods.take(ranks)),
            strict=True,
        )
        self._completed[ranks], self._submitted[ranks] = completed, submitted

        @functools.cache
        def of_quiet(table: Callable[[Cluster, Array, Places], tuple[Rows, Array]]) -> list[Rows]:
            quiet = np.flatnonzero(states["flags"] & tables.STANDSTILL)
            rows, owners = table(cluster, ranks[quiet], Places(*(place[quiet] for place in places)))
            return split((rows, quiet[owners]))

        def standstill(index: int, due: Sequence[int], moved: Rows) -> Standstill:
            return _wanted(of_quiet(standstills.pending)[index], of_quiet(standstills.last_calls)[index], due, moved)

        def links(index: int) -> Rows:
            return of_quiet(standstills.links)[index]

        for index, host in enumerate(hosts.tolist()):
            positions, peers, paces, timings, marks, flows, *period = next(parts)
            own = states[index * RANKS_PER_HOST : (index + 1) * RANKS_PER_HOST]
            rest = functools.partial(standstill, index)
            node = Node(int(now * 1e9), own, details[host], positions, peers, paces, timings, marks, flows, rest)
            node.periods, node.totals, node.samples = period
            yield Reading(node, functools.partial(links, index))

    def _states(self, ranks: Array, places: Places, totals: tuple[Array, ...], now: float) -> Rows:
        step, rows = self._cluster.steps[-1], np.zeros(len(ranks), tables.RANK)
        completed, started, submitted = (total.sum(axis=1) for total in totals)
        progress = completed + started + submitted
        moved = progress != self._progress[ranks]
        moved_s = np.where(moved, np.maximum(places.since_s, self._moved_s[ranks]), self._moved_s[ranks])
        self._progress[ranks], self._moved_s[ranks] = progress, moved_s
        quiet_s = np.maximum(now - moved_s, 0) // CHECK_EVERY_S * CHECK_EVERY_S
        rows["process"], rows["progress"], rows["quiet_ns"] = self._launch.processes[ranks], progress, quiet_s * 1e9
        rows["operations"], rows["steps"], rows["joins"] = submitted, step.number, len(GROUPS)
        rows["end"] = completed + totals[2][:, :USED].sum(axis=1)
        rows["collections"] = step.collections[ranks]
        rows["collection_ns"] = step.after.collection[ranks] * 1e9
        share = min((now - step.began_s) / (step.ends_s - step.began_s), 1)
        rows["run_queue_ns"] = (step.before.run_queue[ranks] * (1 - share) + step.after.run_queue[ranks] * share) * 1e9
        rows["flags"] = tables.HAS_RUN_QUEUE | tables.STANDSTILL * (quiet_s >= QUIET_AFTER_S)
        rows["liveness"], rows["liveness_ns"] = wire.LIVENESS_ALIVE, int(now * 1e9)
        self._add_liveness(ranks, rows, now)
        return rows

    def _add_liveness(self, ranks: Array, rows: Rows, now: float) -> None:
        cluster = self._cluster

        def set_liveness(chosen: Array, since_s: float, **values: int) -> None:
            for name, value in (values | {"liveness_ns": int((now - since_s) * 1e9)}).items():
                rows[name][chosen] = value

        dead = {"liveness": wire.LIVENESS_DEAD, "flags": tables.STANDSTILL}
        if injection := cluster.active_fault(now, Verdict.FROZEN):
            set_liveness(ranks == injection.culprit, cluster.onset_s, liveness=wire.LIVENESS_STOPPED)
        if now >= cluster.ends_s and cluster.hang:
            set_liveness(slice(None), cluster.ends_s, **dead, signal=signal.SIGTERM)
        elif now >= cluster.ends_s:
            flags = tables.STANDSTILL | tables.FINISHED | tables.HAS_EXIT_CODE
            set_liveness(slice(None), cluster.ends_s, **dead | {"flags": flags}, ending=wire.ENDING_EXIT)
        if injection := cluster.active_fault(now, Verdict.EXITED):
            set_liveness(ranks == injection.culprit, cluster.onset_s, **dead, signal=signal.SIGKILL)

    def _positions(self, ranks: Array, completed: Array, started: Array, submitted: Array) -> tuple[Rows, Array]:
        rows = np.zeros((len(ranks), len(GROUPS)), tables.POSITION)
        rows["communicator"], used = np.arange(len(GROUPS)) + 1, rows[:, :USED]
        used["calls"] = used["submitted"] = submitted[:, :USED]
        used["settled_call"] = used["completed"] = used["timed"] = completed[:, :USED]
        used["started"] = started[:, :USED]
        used["timed"][:, PIPELINE] = completed[:, USED:].sum(axis=1)
        return _where(rows, self._cluster.groups.communicator[ranks] >= 0)

    def _peers(self, ranks: Array, started: Array, submitted: Array) -> tuple[Rows, Array]:
        rows = np.zeros((len(ranks), 2), tables.PEER)
        rows["communicator"] = PIPELINE + 1
        rows["peer"] = self._cluster.groups.local_rank[ranks, PIPELINE, None] + (-1, 1)
        rows["sends"], rows["receives"] = submitted[:, _SENDS], submitted[:, _RECEIVES]
        rows["sends_started"], rows["receives_started"] = started[:, _SENDS], started[:, _RECEIVES]
        return _where(rows, rows["sends"] + rows["receives"] > 0)

    def _paces(self, ranks: Array, places: Places) -> tuple[Rows, Array]:
        """Return each rank's step totals. A step counts only once an operation of the next step has completed."""
        steps, rows, whole = self._cluster.steps, np.zeros(len(ranks), tables.PACE), places.completed > 0
        now, before = steps[-1], steps[max(len(steps) - 2, 0)]
        rows["reader"], rows["steps"] = self._launch.readers[ranks], np.where(whole, now.number, before.number)
        rows["clock_ns"] = np.where(whole, now.began_s, before.began_s) * 1e9
        for name in ("idle", "longest_operation", "longest_gap"):
            rows[f"{name}_ns"] = np.where(whole, *(getattr(one.before, name)[ranks] for one in (now, before))) * 1e9
        each_step = self._cluster.programs.each_step.sum(axis=1).astype(np.uint64)
        rows["operations"] = rows["overlapping"] = rows["steps"] * each_step[self._cluster.roles[ranks]]
        return _where(rows[:, None], rows["steps"][:, None] > 0)

    def _flows(self, ranks: Array, completed: Array, now: float) -> tuple[Rows, Array]:
        """Return each link's bytes and busy time. A link is busy only as long as its own rate requires."""
        cluster, counts = self._cluster, completed - self._completed[ranks]
        owners, counters = np.nonzero((cluster.links.receivers[ranks] >= 0) & (counts > 0))
        links, sizes, groups = (ranks[owners], counters), self._mean_sizes[counters], GROUP_OF[counters]
        each_s = sizes / self._rates[links] * self._rng.lognormal(0, cluster.scenario.noise.transfer_jitter, len(sizes))
        each_s *= self._slowness[links] if now >= cluster.onset_s else 1
        self._wire_s[links] += counts[owners, counters] * np.maximum(each_s, LATENCY_S)
        rows = np.zeros(len(owners), tables.FLOW)
        rows["communicator"], rows["channels"], rows["clock_ns"] = groups + 1, 1, int(now * 1e9)
        rows["peer"] = cluster.groups.local_rank[cluster.links.receivers[links], groups]
        rows["bytes"], rows["busy_ns"] = completed[owners, counters] * sizes, self._wire_s[links] * 1e9
        return rows, owners


def _where(rows: Rows, mask: Array) -> tuple[Rows, Array]:
    """Select rows from a table indexed by rank and row. Return them, and the index of each row's rank."""
    chosen = np.flatnonzero(mask)
    return rows.ravel().take(chosen), chosen // mask.shape[1]


def _by_host(ranks: Array, table: tuple[Rows, Array]) -> list[Rows]:
    """Split rows that are sorted by rank into one table for each host. Only the last host may have fewer ranks."""
    rows, owners = table
    rows["rank"] = owners % RANKS_PER_HOST
    ends = np.searchsorted(owners, range(0, len(ranks) + RANKS_PER_HOST, RANKS_PER_HOST)).tolist()
    return [rows[first:end] for first, end in itertools.pairwise(ends)]


def _wanted(pending: Rows, calls: Rows, due: Sequence[int], moved: Rows) -> Standstill:
    """Select the pending operations of the ranks in `due`, and the last calls of the communicators in `moved`."""
    wanted = np.zeros((RANKS_PER_HOST, len(GROUPS) + 1), bool)
    wanted[due, 0] = wanted[moved["rank"], moved["communicator"]] = True
    return Standstill(
        pending.compress(wanted[pending["rank"], 0]), calls.compress(wanted[calls["rank"], calls["communicator"]])
    )
