"""Keeps a job's state as its agents and the analyzer's ingest would."""

from collections import Counter
from collections.abc import Iterator
from itertools import compress

import numpy as np

from ccld.simulation.telemetry.samples import CLOCKS_APART_NS, GPU_EPOCH_NS
from ccld.simulation.timing.layout import RANKS_PER_HOST
from ccld_analyzer.state.hardware import Gpu, Hardware
from ccld_analyzer.state.job import Job
from ccld_analyzer.state.members import peer_keys
from ccld_analyzer.state.vitals import Pace, Usage

from .hardware import Gpus, Links, readings
from .sampling import Sampler, strides, totals
from .timeline import Timeline

_GROUPS = ("data", "tensor", "model", "pipeline")  # a rank's number for a communicator is its place here
_REPORT_EVERY_S = 1.0
_LONG_STEP_S = 4.0


def run(scenario, seconds: float) -> Iterator[tuple[float, Job]]:
    """Yield the job after each report: at the end of a step about once a second, and inside steps if it asks so."""
    feed = _Feed(scenario)
    for steps, count in Timeline(scenario).runs():
        for now in feed.take(steps, count):
            yield now, feed.job
            if now >= seconds:
                return


def _job(scenario):
    job = Job("simulated", world_size=scenario.ranks, local_world_size=min(scenario.ranks, RANKS_PER_HOST))
    for number in range(scenario.ranks):
        host, index = divmod(number, RANKS_PER_HOST)
        gpu = Gpu(f"GPU-{number:08x}", index, f"0000:{0x10 + index:x}:00.0") if scenario.gpu_clock else None
        rank = job.add_rank(number, f"node{host}", 1000 + number, gpu)
        rank.hardware, rank.progress = job.ranks[number - 1].hardware if index else Hardware(eventful=False), 0
    return job


def _communicators(job, scenario, group):
    made = []
    for place, ranks in enumerate(scenario.layout.members(group).tolist()):
        name = f"{group}_{place}"
        made.append(job.add_communicator(len(job.communicators) + 1, len(ranks), name, scenario.gpu_clock))
        for local_rank, rank in enumerate(ranks):
            job.join(job.ranks[rank], _GROUPS.index(group), made[-1], local_rank)
    return made


def _member_rows(communicators):
    return slice(communicators[0].members[0].row, communicators[-1].members[0].row + communicators[-1].size)


def _neighbour_keys(job, members, stages):
    rows = np.arange(members.start, members.stop).repeat(2)
    peers = job.member_table.local_rank[rows] + np.tile([-1, 1], len(rows) // 2)
    return peer_keys(rows, peers)[(peers >= 0) & (peers < stages)]


def _origins_ns(scenario):
    origins_ns = np.random.default_rng([scenario.seed, 6]).integers(CLOCKS_APART_NS, size=scenario.ranks)
    by_host = origins_ns[np.arange(scenario.ranks) // RANKS_PER_HOST]
    return (GPU_EPOCH_NS + origins_ns if scenario.gpu_clock else by_host).astype(np.int64)


class _Feed:
    def __init__(self, scenario):
        self._scenario, self.job = scenario, _job(scenario)
        layout, origins_ns = scenario.layout, _origins_ns(scenario)
        used = (layout.data > 1, layout.tensor > 1, scenario.norm, layout.stages > 1)
        groups = {group: _communicators(self.job, scenario, group) for group in compress(_GROUPS, used)}
        self._members = {g: _member_rows(groups[g]) for g in groups}
        self._samplers = {g: Sampler(groups[g], layout.members(g), origins_ns) for g in groups if g != "pipeline"}
        self._gpus, self._links = Gpus(scenario, self.job), Links(scenario, self.job, _GROUPS.index("data"))
        stages = np.arange(scenario.ranks) // (layout.data * layout.tensor)
        self._neighbours = (stages > 0).astype(int) + (stages < layout.stages - 1)
        if "pipeline" in groups:
            self.job.member_table.peers.insert(_neighbour_keys(self.job, self._members["pipeline"], layout.stages))
        self._now = self._due_at = 0.0
        self._steps, self._counts = 0, Counter()
        self._totals = np.zeros((5, scenario.ranks))
        self._rng = np.random.default_rng([scenario.seed, 7])

    def take(self, steps, count):
        """Yields the times of the reports within this run."""
        stepping = self._scenario.optimizer and steps.phase.training
        clock_s = totals(np.array([self._now]), steps.seconds[:count]).ravel()
        # An evaluation is part of the next step, whose longest operation and gap are seldom in it.
        longest = steps.longest_operation * stepping, steps.longest_gap * stepping
        series = np.broadcast_arrays(steps.idle, *longest, steps.work.collection, steps.work.run_queue)
        by_step = np.stack([totals(*pair) for pair in zip(self._totals, (one[:count] for one in series), strict=True)])
        numbers = self._steps + np.arange(count) * stepping
        for group, stride in strides(steps, count).items():
            self._samplers[group].load(steps.groups[group], stride, clock_s[:-1], by_step[0], numbers)
        told = 0
        for ended, now in enumerate(clock_s[1:].tolist(), start=1):
            if self._scenario.seen_inside_steps and told == ended - 1 and now - self._now > _LONG_STEP_S:
                yield self._report_inside(steps.phase, now, by_step[:, ended])
            if (due := now >= self._due_at) or ended == count:
                self._now, self._totals = now, by_step[:, ended]
                self._advance(steps, ended, ended - told, stepping)
                told = ended
            if due:
                self._due_at = max(self._due_at + _REPORT_EVERY_S, now + _REPORT_EVERY_S / 2)
                self._report(steps.phase, stepping)
                yield now

    def _report_inside(self, phase, ends_s, totals_at_end):
        """Report at a random moment of the step that ends at `ends_s`, and return that moment."""
        share, counts = self._rng.uniform(0.1, 0.9), self._counts
        self._now += share * (ends_s - self._now)
        self._totals = self._totals + share * (totals_at_end - self._totals)
        ended = {g: one.send_ended(self.job, self._now, self._scenario.optimizer) for g, one in self._samplers.items()}
        self._counts = counts | Counter(ended)
        self._report(phase, stepping=False)
        self._counts = counts
        return self._now

    def _advance(self, steps, ended, count, stepping):
        self._steps += count * stepping
        self._counts["pipeline"] += count * steps.exchanges
        for group, operations in steps.groups.items():
            self._counts[group] += count * len(operations.sizes)
            self._samplers[group].send(self.job, ended - 1, self._now, self._scenario.optimizer)
        if "data" in steps.groups:
            self._links.carry(count * int(steps.groups["data"].sizes.sum()), steps.phase.faulty)

    def _report(self, phase, stepping):
        now, steps, scenario = self._now, self._steps, self._scenario
        collectives = self._counts.total() - self._counts["pipeline"]
        ranks, rows = self.job.rank_table, np.arange(scenario.ranks)
        operations = collectives + 2 * self._counts["pipeline"] * self._neighbours
        ranks.received_at[:], ranks.operations[:], ranks.progress[:] = now, operations, operations
        idle_s, operation_s, gap_s, collection_s, run_queue_s = self._totals
        ranks.usage.append(rows, readings(len(rows), Usage(now, collection_s, run_queue_s)))
        if stepping:
            ranks.steps[:], ranks.stepped_at[:] = steps, now
            overlapping = operations if scenario.gpu_clock else self._counts["data"] * (scenario.stages == 1)
            pace = Pace(now, steps, now, idle_s, operation_s, gap_s, operations, overlapping)
            ranks.paces.append(rows, readings(len(rows), pace))
        self._report_members()
        self._gpus.report(now, phase.faulty)
        self._links.report(now)

    def _report_members(self):
        table = self.job.member_table
        for group in self._samplers:
            for counts in (
                table.timed,
                table.calls,
                table.settled_call,
                table.submitted,
                table.started,
                table.completed,
            ):
                counts[self._members[group]] = self._counts[group]
        if members := self._members.get("pipeline"):
            table.peers.counts[:], table.exchanged_at[members] = self._counts["pipeline"], self._now
            table.timed[members] = 2 * self._counts["pipeline"] * self._neighbours[table.rank[members]]
