"""Collects agents' batches, so that many can be applied at once. A batch may be repeated or out of order."""

from collections import Counter
from dataclasses import dataclass, field

from ccld_proto import tables as layout
from ccld_proto.v1 import telemetry_pb2 as wire

from ..schema.text import plain
from ..state.settling import settle
from .answers import apply_answers
from .attempts import Attempt, Attempts
from .limits import MAX_RANKS_IN_BATCH, BadBatch, NoRoom
from .starts import Starts
from .updates import apply_update
from .waves import HeldBatch, apply_wave, layout_of, logging_errors

# Past these limits, the held batches are applied at once. More data of one job makes numpy no faster, and costs memory.
_BYTES_HELD_FOR_JOB, _MAX_HELD_BYTES, _MAX_WAVES = 8 << 20, 64 << 20, 4
# Answers are held as messages, which can take 50 times their size on the wire.
_MAX_HELD_ANSWER_BYTES = 1 << 20
# The tables that are dropped under overload. Only the slow rules and the time report need them.
_SHED = "timings", "paces", "flows", "periods", "totals", "samples"


@dataclass
class _Wave:
    """Batches that are applied together, with at most one from each host."""

    batches: list[HeldBatch] = field(default_factory=list)
    answers: list[tuple[wire.Batch, str, float]] = field(default_factory=list)


class Inbox:
    """Holds the batches that arrive between two reviews, and applies them together."""

    def __init__(self, attempts: Attempts) -> None:
        self.shedding = False
        self._attempts, self._starts = attempts, Starts(attempts)
        self._waves: list[_Wave] = []
        self._held = Counter[str]()  # batches, by host
        self._held_bytes, self._max_bytes = 0, _BYTES_HELD_FOR_JOB
        self._answer_bytes = 0
        self._unsettled: dict[Attempt, None] = {}

    def take(self, batch: wire.Batch, now: float, lag_s: float = 0.0) -> str:
        """Register a batch's new ranks now, and hold its tables for later. The batch was sent `lag_s` before `now`.

        Return why some new rank was refused for lack of room, or an empty string. Raise BadBatch if the batch is
        malformed.
        """
        host, tables, refusal = plain(batch.host), _tables(batch), ""
        if batch.ranks:
            if self._held[host]:
                self._apply()
            for update in batch.ranks:
                try:
                    apply_update(self._attempts, update, host, now, now - lag_s)
                except NoRoom as error:  # the host's other jobs are still applied
                    refusal = str(error)
        for starter in batch.starters:  # after the ranks: a starter ends when it becomes one
            self._starts.take(starter, host, now)
        if self.shedding:
            tables |= dict.fromkeys((*_SHED, *layout.DECLARED), b"")
        if self._held[host] == len(self._waves):
            self._waves.append(_Wave())
        wave = self._waves[self._held[host]]
        wave.batches.append(HeldBatch(tables, now, now - lag_s, batch.answers_requests))
        found = batch.latecomers or batch.unwatched
        if batch.surveys or batch.examinations or batch.calls or found or batch.HasField("hardware"):
            answers = _without_tables(batch)
            wave.answers.append((answers, host, now))
            self._answer_bytes += answers.ByteSize()
            self._held_bytes += batch.tables.ByteSize()  # the copy keeps their memory, even that of unknown tables
        self._held[host] += 1
        self._held_bytes += sum(map(len, tables.values()))
        full = self._held_bytes > self._max_bytes or self._answer_bytes > _MAX_HELD_ANSWER_BYTES
        if full or len(self._waves) >= _MAX_WAVES:
            self._apply()
        return refusal

    def settle(self, now: float) -> None:
        """Apply every held batch, so that the state of each job is up to date."""
        self._apply()
        self._starts.settle(now)
        unsettled, self._unsettled = self._unsettled, {}
        self._max_bytes = min(_BYTES_HELD_FOR_JOB * max(len(unsettled), 1), _MAX_HELD_BYTES)
        for attempt in unsettled:
            with logging_errors(f"job {attempt.job.key}"):
                settle(attempt.job, now)

    def _apply(self) -> None:
        waves, self._waves, self._held = self._waves, [], Counter()
        self._held_bytes = self._answer_bytes = 0
        for wave in waves:
            self._unsettled |= dict.fromkeys(apply_wave(self._attempts, wave.batches))
            with logging_errors("ranks that were inspected"):
                apply_answers(self._attempts, wave.answers)


def _without_tables(batch: wire.Batch) -> wire.Batch:
    """Return a copy of a batch without its tables. A parsed message keeps the memory of overwritten fields."""
    copy = wire.Batch()
    copy.CopyFrom(batch)
    copy.ClearField("tables")
    return copy


def _tables(batch: wire.Batch) -> dict[str, bytes]:
    """Return the bytes of every known table in a batch, by name. Raise BadBatch if they are malformed."""
    packed = batch.tables
    if max(len(batch.ranks), len(batch.starters), len(packed.ranks) // layout.RANK.itemsize) > MAX_RANKS_IN_BATCH:
        raise BadBatch(f"a batch may hold at most {MAX_RANKS_IN_BATCH} ranks")
    # A batch of answers or withdrawals alone needs no tables.
    if not batch.HasField("tables") and not all(update.withdrawn for update in batch.ranks):
        raise BadBatch("this agent sends ranks without tables, so it predates the first release; upgrade it")
    tables = {name: getattr(packed, name) for name in layout.LAYOUTS}
    tables |= {name: packed.declared.get(name, b"") for name in layout.DECLARED}
    for name, data in tables.items():
        if data and len(data) % (width := layout_of(name).itemsize):
            raise BadBatch(f"the table of {name} does not hold whole rows of {width} bytes")
    return tables
