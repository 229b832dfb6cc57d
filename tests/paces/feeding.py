"""Keeps a job's state as its agents and the analyzer's ingest would."""

from collections import Counter
from collections.abc import Iterator
from itertools import compress

import numpy as np

from ccld_analyzer.state._hardware import Gpu, Hardware
from ccld_analyzer.state._job import Communicator, Exchanges, Job, Rank
from ccld_analyzer.state._vitals import Pace, Usage

from .hardware import Gpus, Links
from .layout import RANKS_PER_HOST
from .sampling import Sampler, strides, totals
from .timeline import runs

_GROUPS = ("data", "tensor", "model", "pipeline")  # a rank's number for a communicator is its place here
_REPORT_EVERY_S = 1.0
_GPU_EPOCH_NS, _CLOCKS_APART_NS = 1_800_000_000 * 10**9, 10**15


def run(scenario, seconds: float) -> Iterator[tuple[float, Job]]:
    """The same job again and again, at the end of a step about once a second. Its clock starts at 0."""
    feed = _Feed(scenario)
    for steps, count in runs(scenario):
        for now in feed.take(steps, count):
            yield now, feed.job
            if now >= seconds:
                return


def _job(scenario):
    job = Job("simulated", world_size=scenario.ranks, local_world_size=min(scenario.ranks, RANKS_PER_HOST))
    for number in range(scenario.ranks):
        host, index = divmod(number, RANKS_PER_HOST)
        gpu = Gpu(f"GPU-{number:08x}", index, f"0000:{0x10 + index:x}:00.0") if scenario.gpu_clock else None
        hardware = job.ranks[number - 1].hardware if index else Hardware()
        job.ranks[number] = Rank(number, f"node{host}", 1000 + number, gpu, hardware=hardware, progress=0)
    return job


def _communicators(job, scenario, group):
    made = []
    for place, ranks in enumerate(scenario.layout.members(group).tolist()):
        made.append(Communicator(len(job.communicators) + 1, len(ranks), f"{group}_{place}", scenario.gpu_clock))
        for local_rank, rank in enumerate(ranks):
            job.join(job.ranks[rank], _GROUPS.index(group), made[-1], local_rank)
    return made


def _origins_ns(scenario):
    origins_ns = np.random.default_rng([scenario.seed, 6]).integers(_CLOCKS_APART_NS, size=scenario.ranks)
    by_host = origins_ns[np.arange(scenario.ranks) // RANKS_PER_HOST]
    return (_GPU_EPOCH_NS + origins_ns if scenario.gpu_clock else by_host).astype(np.uint64)


class _Feed:
    def __init__(self, scenario):
        self._scenario, self.job = scenario, _job(scenario)
        layout, origins_ns = scenario.layout, _origins_ns(scenario)
        used = (layout.data > 1, layout.tensor > 1, scenario.norm, layout.stages > 1)
        groups = {group: _communicators(self.job, scenario, group) for group in compress(_GROUPS, used)}
        self._members = {g: [m for one in groups[g] for m in one.members.values()] for g in groups}
        self._samplers = {g: Sampler(groups[g], layout.members(g), origins_ns) for g in groups if g != "pipeline"}
        self._gpus, self._links = Gpus(scenario, self.job), Links(scenario, self.job, _GROUPS.index("data"))
        stages = np.arange(scenario.ranks) // (layout.data * layout.tensor)
        self._neighbours = (stages > 0).astype(int) + (stages < layout.stages - 1)
        self._now = self._due_at = 0.0
        self._steps, self._counts = 0, Counter()
        self._totals = np.zeros((5, scenario.ranks))

    def take(self, steps, count):
        """Yields the times of the reports within this run."""
        stepping = self._scenario.optimizer and steps.spell.training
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
            if (due := now >= self._due_at) or ended == count:
                self._now, self._totals = now, by_step[:, ended]
                self._advance(steps, ended, ended - told, stepping)
                told = ended
            if due:
                self._due_at = max(self._due_at + _REPORT_EVERY_S, now + _REPORT_EVERY_S / 2)
                self._report(steps.spell, stepping)
                yield now

    def _advance(self, steps, ended, count, stepping):
        self._steps += count * stepping
        self._counts["pipeline"] += count * steps.exchanges
        for group, operations in steps.groups.items():
            self._counts[group] += count * len(operations.sizes)
            self._samplers[group].send(ended - 1, self._now, self._scenario.optimizer)
        if "data" in steps.groups:
            self._links.carry(count * int(steps.groups["data"].sizes.sum()), steps.spell.faulty)

    def _report(self, spell, stepping):
        now, steps, scenario = self._now, self._steps, self._scenario
        collectives = self._counts.total() - self._counts["pipeline"]
        counts = (collectives + 2 * self._counts["pipeline"] * self._neighbours).tolist()
        beside = self._counts["data"] * (scenario.stages == 1)
        rows = zip(self.job.ranks.values(), counts, *self._totals.tolist(), strict=True)
        for rank, operations, idle_s, operation_s, gap_s, collection_s, run_queue_s in rows:
            rank.heard_at, rank.operations, rank.progress = now, operations, operations
            rank.vitals.usage.append(Usage(now, collection_s, run_queue_s))
            if stepping:
                rank.steps, rank.stepped_at = steps, now
                overlapping = operations if scenario.gpu_clock else beside
                rank.vitals.paces.append(Pace(now, steps, now, idle_s, operation_s, gap_s, operations, overlapping))
        self._report_members()
        self._gpus.report(now, spell.faulty)
        self._links.report(now)

    def _report_members(self):
        for group in self._samplers:
            count = self._counts[group]
            for member in self._members[group]:
                member.timed = member.calls = member.settled_call = count
                member.submitted = member.started = member.completed = count
        exchanges, stages = Exchanges(*[self._counts["pipeline"]] * 4), range(self._scenario.stages)
        peers = [{peer: exchanges for peer in (stage - 1, stage + 1) if peer in stages} for stage in stages]
        for member in self._members.get("pipeline", ()):
            member.peers, member.exchanged_at = peers[member.local_rank], self._now
            member.timed = 2 * exchanges.sends * len(member.peers)
