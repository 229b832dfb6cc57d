"""Runs all ranks, in a random order."""

import math

from .operations import Meeting
from .ranks import Rank


class Cluster:
    def __init__(self, rng, job, faults=()):
        self.job, self.faults, self._rng = job, faults, rng
        by_rank = {fault.rank: fault for fault in faults}
        self.ranks = [Rank(number, job, by_rank.get(number), self._arrive) for number in range(job.layout.size)]
        self._tolerated = {fault.rank for fault in faults if fault.kind == "dtype_mismatch" and fault.passes}
        self._meetings = {}
        self._awake, self._asleep = list(range(job.layout.size)), set()

    @property
    def finished(self):
        return all(rank.device_at == len(rank.program) for rank in self.ranks)

    def run(self, instructions=math.inf):
        """Until the devices together have got about so much further, or nothing can move."""
        rng, awake = self._rng, self._awake
        while awake and instructions > 0:
            index = int(rng.random() * len(awake))
            rank = self.ranks[awake[index]]
            before = rank.device_at
            if rank.suspended or not rank.move(1 + int(rng.random() * 24), 1 + int(rng.random() * 8)):
                awake[index] = awake[-1]
                awake.pop()
                self._asleep.add(rank.number)
            instructions -= rank.device_at - before

    def _arrive(self, number, operation):
        key, ranks = operation.meeting_place()
        meeting = operation.meeting = self._meetings.get(key) or self._meetings.setdefault(key, Meeting(ranks))
        meeting.arrived[number] = operation.call
        if len(meeting.arrived) < len(ranks) or meeting.holders or not self._agree(meeting):
            return
        meeting.done = True
        del self._meetings[key]
        self._awake += [rank for rank in ranks if rank in self._asleep]
        self._asleep.difference_update(ranks)

    def _agree(self, meeting):
        calls = {call for rank, call in meeting.arrived.items() if call.collective and rank not in self._tolerated}
        return len(calls) <= 1
