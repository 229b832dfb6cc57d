"""What an analyzer heard in one run, as a file, and its replay through today's rules.

A file is xz: a line of JSON, and then the batches. To keep it small, the times in their Timings are cut to whole
microseconds, and each running total is stored as its growth since the member's previous row.
"""

import collections
import copy
import json
import lzma
import struct
from dataclasses import asdict, dataclass
from pathlib import Path

from ccld_analyzer.ingest.attempts import Attempts
from ccld_analyzer.ingest.inbox import apply_batch
from ccld_analyzer.monitor.ledger import Ledger
from ccld_proto.v1 import telemetry_pb2 as wire

from .truth import Truth

HEARD = "heard"
REVIEW_EVERY_S = 0.5

_FRAME = struct.Struct("<dI")
_TOTALS = ("sequence", "clock_ns", "busy_ns", "idle_ns", "bytes", "step")
_UNITS = dict.fromkeys(("clock_ns", "busy_ns", "idle_ns", "duration_ns"), 1000)
_WRAP = 2**64


@dataclass(frozen=True)
class Recording:
    truth: Truth
    batches: list[tuple[float, wire.Batch]]
    live: list[tuple[float, list[dict]]]  # each change in what REST said at the time
    unix_offset_s: float  # added to any time here, gives the time of day that diagnoses use


def frame(at, batch):
    body = batch.SerializeToString()
    return _FRAME.pack(at, len(body)) + body


def frames(data):
    """The last may be only half written."""
    start = 0
    while (body := start + _FRAME.size) <= len(data):
        at, size = _FRAME.unpack_from(data, start)
        if (start := body + size) <= len(data):
            yield at, wire.Batch.FromString(data[body:start])


def save(recording, path):
    head = {"truth": asdict(recording.truth), "live": recording.live, "unix_offset_s": recording.unix_offset_s}
    batches = copy.deepcopy(recording.batches)
    for column, row, name, before, member in _cells(batches):
        value = column[row] // _UNITS.get(name, 1)
        column[row] = (value - before[member]) % _WRAP
        before[member] = value * (name in _TOTALS)
    data = b"".join([json.dumps(head).encode(), b"\n", *(frame(at, batch) for at, batch in batches)])
    draft = path.with_suffix(".draft")
    draft.write_bytes(lzma.compress(data, filters=[{"id": lzma.FILTER_LZMA2, "lc": 2, "pb": 0, "nice_len": 273}]))
    draft.replace(path)


def load(path):
    line, _, data = lzma.decompress(Path(path).read_bytes()).partition(b"\n")
    head, batches = json.loads(line), list(frames(data))
    for column, row, name, before, member in _cells(batches):
        value = (column[row] + before[member]) % _WRAP
        column[row] = value * _UNITS.get(name, 1)
        before[member] = value * (name in _TOTALS)
    truth = Truth(**head["truth"] | {side: tuple(head["truth"][side]) for side in ("culprits", "suspects")})
    return Recording(truth, batches, [tuple(change) for change in head["live"]], head["unix_offset_s"])


def _cells(batches):
    """Each number of the Timings that is stored in another form, with a place to keep its column's previous ones."""
    previous = collections.defaultdict(collections.Counter)
    for _, batch in batches:
        timings = batch.timings
        members = [(batch.ranks[i].process, n) for i, n in zip(timings.rank, timings.communicator, strict=True)]
        for name in (*_TOTALS, "duration_ns"):
            column = getattr(timings, name)
            for row in range(len(column)):
                yield column, row, name, previous[name], members[row]


def replay(recording):
    """At each review, yields the time, the job's state and its diagnoses: once for each attempt, if it has several."""
    attempts, ledgers = Attempts(), {}
    waiting = collections.deque(recording.batches)
    now = waiting[0][0] if waiting else 0
    while waiting:
        now += REVIEW_EVERY_S
        while waiting and waiting[0][0] <= now:
            at, batch = waiting.popleft()
            apply_batch(attempts, batch, at)
        for attempt in attempts:
            if attempt not in ledgers:
                ledgers[attempt] = Ledger(attempt.job, attempt.launch)
            ledgers[attempt].review(now, now + recording.unix_offset_s, ended=attempt.over)
            yield now, attempt.job, [one.model_dump(mode="json") for one in reversed(ledgers[attempt].diagnoses)]
