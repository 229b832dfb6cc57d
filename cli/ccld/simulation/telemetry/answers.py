"""A simulated agent's answers to the analyzer's requests for stacks, link counters and past calls."""

import numpy as np

from ccld_analyzer.schema.verdicts import Verdict
from ccld_probe.agent.ranks.call_history import CALLS_KEPT
from ccld_proto import tables
from ccld_proto.rows import messages
from ccld_proto.v1 import telemetry_pb2 as wire

from ..cluster.groups import USED
from ..cluster.state import Cluster
from .readings import Reading

_CALLERS = ["train_step (training.py:1243)", "train (training.py:2091)", "<module> (pretrain_gpt.py:312)"]
_WAITING = ["synchronize (cuda/__init__.py:1040)", *_CALLERS]
_LOADING = ["_try_get_data (dataloader.py:1251)", "get_batch (pretrain_gpt.py:118)", *_CALLERS]
_SAVING = ["_save (serialization.py:1212)", "dump_activations (pretrain_gpt.py:164)", *_CALLERS]
_WORK = "it reads or writes 240 MB/s"


class Answers:
    """The requests in progress on one stream. As in a real agent, watching a rank restarts whenever the rank moves."""

    def __init__(self, cluster: Cluster, ranks: range) -> None:
        self._cluster, self._ranks = cluster, ranks
        # When watching each rank began, by (process, progress).
        self._examined: dict[tuple[int, int], float] = {}
        self._surveyed: dict[tuple[int, int], float] = {}
        self._stacks_sent: set[tuple[int, int]] = set()
        self._answered: set[tuple[int, int, int, int]] = set()

    def add(self, batch: wire.Batch, request: wire.Request, reading: Reading, now: float) -> None:
        if not (request.examine or request.survey or request.calls or self._examined or self._surveyed):
            self._answered.clear()
            return
        columns = (reading.node.ranks[name].tolist() for name in ("process", "progress", "flags", "liveness"))
        states = list(zip(self._ranks, *columns, strict=True))
        quiet = {
            (process, progress): rank
            for rank, process, progress, flags, liveness in states
            if flags & tables.STANDSTILL and liveness != wire.LIVENESS_DEAD
        }
        examine, survey, earlier = set(request.examine), set(request.survey), self._surveyed
        self._examined = {key: self._examined.get(key, now) for key in quiet if key[0] in examine}
        self._surveyed = {key: earlier.get(key, now) for key in quiet if key[0] in survey}
        self._stacks_sent &= self._examined.keys()
        for key in self._examined:
            self._examine(batch, key, quiet[key], now)
        fresh = {}
        for key, began in self._surveyed.items():
            watched_ns = int((now - began) * 1e9)
            link_survey = batch.surveys.add(process=key[0], watched_ns=watched_ns, still_ns=watched_ns)
            if key not in earlier:
                fresh[quiet[key] - self._ranks.start] = link_survey
        for place, number, peer, sending, posted, moved, done in reading.links().tolist() if fresh else ():
            if place in fresh:
                fresh[place].links.add(
                    communicator=number, peer=peer, sending=sending, posted=posted, moved=moved, done=done
                )
        self._add_calls(batch, request, {process: rank for rank, process, *_ in states}, now)

    def _examine(self, batch: wire.Batch, key: tuple[int, int], rank: int, now: float) -> None:
        """Add a quiet rank's stack and activity to a batch. As in a real agent, they are known only after a second."""
        watched_s = int(now - self._examined[key])
        examination = batch.examinations.add(process=key[0], watched_ns=watched_s * 10**9)
        injection = self._cluster.active_fault(now, Verdict.STALLED, Verdict.FROZEN, Verdict.BUSY, Verdict.ALL_STALLED)
        late = injection is not None and rank in injection.ranks(self._cluster.layout)
        busy = late and self._cluster.active_fault(now, Verdict.BUSY)
        if watched_s and busy:
            examination.work = _WORK
        if watched_s and key not in self._stacks_sent:
            self._stacks_sent.add(key)
            examination.stack.extend(_SAVING if busy else _LOADING if late else _WAITING)

    def _add_calls(self, batch: wire.Batch, request: wire.Request, ranks: dict[int, int], now: float) -> None:
        cluster = self._cluster
        wanted = {(asked.process, asked.communicator, asked.after, asked.last) for asked in request.calls}
        self._answered &= wanted
        for asked in sorted(wanted - self._answered):
            process, number, after, last = asked
            if process not in ranks:
                continue
            rank = np.array([ranks[process]])
            made = cluster.totals(rank, cluster.places(rank, now).submitted)[0]
            count = int(made[number - 1]) if 0 < number <= USED else 0
            numbers = np.arange(min(max(after, count - CALLS_KEPT), count), min(last, count)) + 1
            rows = cluster.calls.rows(rank.repeat(len(numbers)), np.full(len(numbers), number - 1), numbers)
            operations = messages(wire.Operation, rows)
            batch.calls.add(process=process, communicator=number, after=after, last=last, operations=operations)
            self._answered.add(asked)
