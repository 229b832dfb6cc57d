"""A recording holds every batch that an analyzer received in one run. This module stores and replays recordings.

A file is xz: a line of JSON, each table with the rows of all batches, and then the batches without their tables. To
keep it small, the times in `timings` are cut to whole microseconds, and tables are stored as `_packed` describes.
"""

import collections
import copy
import io
import json
import lzma
import struct
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from ccld_analyzer.ingest.attempts import Attempts
from ccld_analyzer.monitor.ledger import Ledger
from ccld_proto.tables import LAYOUTS
from ccld_proto.v1 import telemetry_pb2 as wire
from support.batches import apply_batch, rows

from .truth import Truth

HEARD = "heard"
REVIEW_EVERY_S = 0.5

_FRAME = struct.Struct("<dI")
_TIMES = ("clock_ns", "busy_ns", "idle_ns", "duration_ns")
_KEYS = ("rank", "communicator")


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
    batches, packed = copy.deepcopy(recording.batches), []
    head["rows"] = {name: [len(rows(batch, name)) for _, batch in batches] for name in LAYOUTS}
    for name, layout in LAYOUTS.items():
        table = np.frombuffer(bytearray().join(getattr(batch.tables, name) for _, batch in batches), layout)
        for column in _TIMES if name == "timings" else ():
            table[column] //= 1000
        packed.append(_packed(table))
        for _, batch in batches:
            batch.tables.ClearField(name)
    data = b"".join([json.dumps(head).encode(), b"\n", *packed, *(frame(at, batch) for at, batch in batches)])
    draft = path.with_suffix(".draft")
    draft.write_bytes(lzma.compress(data, filters=[{"id": lzma.FILTER_LZMA2, "lc": 2, "pb": 0, "nice_len": 273}]))
    draft.replace(path)


def load(path):
    file = io.BytesIO(lzma.decompress(Path(path).read_bytes()))
    head = json.loads(file.readline())
    tables = {
        name: _unpacked(file.read(sum(counts) * LAYOUTS[name].itemsize), LAYOUTS[name])
        for name, counts in head["rows"].items()
    }
    for column in _TIMES:
        tables["timings"][column] *= 1000
    batches = list(frames(file.read()))
    for name, table in tables.items():
        for (_, batch), own in zip(batches, np.split(table, np.cumsum(head["rows"][name])), strict=False):
            if len(own):
                setattr(batch.tables, name, own.tobytes())
    truth = Truth(**head["truth"] | {side: tuple(head["truth"][side]) for side in ("culprits", "suspects")})
    return Recording(truth, batches, [tuple(change) for change in head["live"]], head["unix_offset_s"])


def _packed(table):
    """Return a table in a form that compresses well.

    Counters are sorted by member, and each is stored as its difference from the one before. Then come the first bytes
    of all rows, their second bytes, and so on.
    """
    order = _by_member(table)
    for column in _counters(table.dtype):
        table[column] = np.diff(table[column][order], prepend=table.dtype[column].type(0))
    return table.view(np.uint8).reshape(-1, table.itemsize).T.tobytes()


def _unpacked(data, layout):
    table = np.frombuffer(data, np.uint8).reshape(layout.itemsize, -1).T.copy().view(layout).ravel()
    order = _by_member(table)
    for column in _counters(layout):
        table[column][order] = table[column].cumsum(dtype=layout[column])
    return table


def _by_member(table):
    keys = [table[key] for key in _KEYS if key in table.dtype.names]
    return np.lexsort(keys or [table["process"]])


def _counters(layout):
    return [
        name for name in layout.names if layout[name].kind == "u" and name not in (*_KEYS, "process", "duration_ns")
    ]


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
