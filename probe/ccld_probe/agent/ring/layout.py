"""The layout of the ring file, versions 1 and 2, as native/ring_format.h defines it, and functions on its rows.

Select rows with `take` or `compress`, and join them with `joined`. Indexing with brackets, `copy` and `concatenate`
copy a structured array field by field, which is about twenty times slower.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[Any]

MAGIC = int.from_bytes(b"CCLDRING", "little")
VERSION, SHORT_VERSION = 1, 2

IDENTITY_NCCL, IDENTITY_TORCH = 1, 2
ENDING_NONE, ENDING_EXIT, ENDING_EXIT_WITH_HANDLER = 0, 1, 4
DEPARTURE_ORDERLY, DEPARTURE_LET_DOWN = 1, 2
RECORD_CALL, RECORD_FINISH, RECORD_OVERLAP, RECORD_EXCERPT, RECORD_BACKGROUND = 1, 2, 3, 4, 5
NOTE_BYPASS, NOTE_TIMED_OUT, NOTE_UNCONFIRMED, NOTE_SIDE_WORLD = 1, 2, 4, 16
NOTE_CONNECTS_UNSEEN = 64
PHASE_SUBMITTED, PHASE_STARTED = 2, 3


def _layout(fields: str) -> np.dtype[Any]:
    return np.dtype([(name, "<" + kind) for name, kind in (field.split(":") for field in fields.split())])


_SIGNATURE = "communicator:u4 peer:i4 bytes:u8 function:u1 dtype:u1 flags:u1 kind:u1 step:u4"

HEADER = _layout(
    "magic:u8 version:u4 detail:u4 pid:u8 pid_namespace:u8 net_namespace:u8 start_ticks:u8 opened_ns:u8 "
    "identity_generation:u4 identity_source:u4 rank:i4 world_size:i4 rendezvous:S248 "
    "records:u8 tickets:u8 transitions:u8 operations:u8 steps:u8 collections:u8 collection_ns:u8 "
    "communicators:u4 communicators_lost:u4 joins:u4 joining:u4 calling:u4 ending:u4 "
    "occupancy:V48 exception:S64 joining_with:S256 departure:u4 notes:u4 plans:u8 plan_log:V3072 "
    "log_records:u4 training_tid:u4 training_ident:u8 "
    "lost_worker:u4 lost_worker_status:i4 worker_lost_after:u8 "
    "slips:V80 dispatches:u8 tokens:u8 spare:V112 environment:S4096"
)
PLAN = _layout(
    "check:u8 step:u8 tokens:u8 planned_s:f4 measured_s:f4 elapsed_s:f4 optimizer_steps:u4 parallel_size:u2 passes:u2 "
    "recomputed_layers:u2 layers:u2"
)
COMMUNICATOR = _layout(
    "number:u4 flags:u4 id:u8 rank:u4 size:u4 clock:u4 named:u4 calls:u8 call_hash:u8 settled_call:u8 submitted:u8 "
    "started:u8 completed:u8 timed:u8 untimed:u8 bytes:u8 occupancy:V24 name:S64 spare:V64"
)
OPERATION = _layout(
    f"state:u8 check:u8 {_SIGNATURE} call:u8 sequence:u8 submitted_ns:u8 start_ns:u8 end_ns:u8 "
    "channels:u4 channels_started:u4 channels_stopped:u4 occupying:u4"
)
PEER = _layout("peer:u4 communicator:u4 sends:u8 receives:u8 sends_started:u8 receives_started:u8")
LINK = _layout(
    "route:u4 communicator:u4 expected:u8 posted:u8 moved:u8 done:u8 bytes:u8 peer_wait:u8 wire_ns:u8 "
    "wire_since_ns:u8 flushed:u8"
)
RECORD = _layout(
    f"check:u8 {_SIGNATURE} call:u8 sequence:u8 submitted_ns:u8 start_ns:u8 end_ns:u8 busy_ns:u8 idle_ns:u8 "
    "total_bytes:u8"
)
# The part of a record that a call fills.
CALL = _layout(f"{_SIGNATURE} call:u8 sequence:u8")
_CALL_IN_RECORD = np.dtype(
    {"names": ["call"], "formats": [f"V{CALL.itemsize}"], "offsets": [8], "itemsize": RECORD.itemsize}
)

COMMUNICATOR_COUNT, OPERATION_COUNT, PEER_COUNT, LINK_COUNT, RECORD_COUNT = 512, 2048, 2048, 2048, 16384
PLAN_COUNT = 64
LOG_LENGTHS = 512, 1024, 2048, 4096, 8192, RECORD_COUNT
COMMUNICATORS_AT = HEADER.itemsize
OPERATIONS_AT = COMMUNICATORS_AT + COMMUNICATOR_COUNT * COMMUNICATOR.itemsize
PEERS_AT = OPERATIONS_AT + OPERATION_COUNT * OPERATION.itemsize
LINKS_AT = PEERS_AT + PEER_COUNT * PEER.itemsize
RECORDS_AT = LINKS_AT + LINK_COUNT * LINK.itemsize
SIZE = RECORDS_AT + RECORD_COUNT * RECORD.itemsize


def _checksum(index: Rows, words: Rows) -> Rows:
    check, shifted = np.full(len(index), MAGIC, np.uint64), np.empty(len(index), np.uint64)
    multiplier, half = np.uint64(0x9E3779B97F4A7C15), np.uint64(32)
    for word in (index, *words.T):
        check ^= word
        check *= multiplier
        check ^= np.right_shift(check, half, shifted)
    return check


def _words(rows: Rows) -> Rows:
    return rows.view("<u8").reshape(len(rows), rows.dtype.itemsize // 8)


def valid_records(records: Rows, first_index: int) -> Rows:
    """Return a mask of the records whose checksum shows that they are fully written and not overwritten."""
    index = np.arange(first_index, first_index + len(records), dtype=np.uint64)
    return np.asarray(_checksum(index, _words(records)[:, 1:]) == records["check"])


def valid_operations(operations: Rows) -> Rows:
    """Return a mask of the operation slots whose checksum matches, which fails while a slot is being reused."""
    return np.asarray(_checksum(operations["state"] >> np.uint64(8), _words(operations)[:, 2:8]) == operations["check"])


def valid_plans(header: Any) -> tuple[Rows, Rows]:
    """Return the sequence numbers and the rows of the fully written trainer plans in a header, oldest first."""
    end = int(header["plans"])
    index = np.array(range(max(end - PLAN_COUNT, 0), end), np.uint64)
    plans = np.frombuffer(header["plan_log"].tobytes(), PLAN).take((index % np.uint64(PLAN_COUNT)).astype(np.intp))
    valid = _checksum(index, _words(plans)[:, 1:]) == plans["check"]
    return index[valid], plans.compress(valid)


def valid_slips(header: Any) -> tuple[int, ...] | None:
    """Return a header's slips as a row of the table SLIPS, or None if it has none or they are half written."""
    words = np.frombuffer(header["slips"].tobytes(), "<u8")
    if not words[1] or _checksum(np.zeros(1, np.uint64), words[None, 1:])[0] != words[0]:
        return None
    return int(words[1]), *words[2:].view("<u4").tolist()


def in_communicators(rows: Rows, numbers: Rows) -> Rows:
    """Return a mask of the rows that belong to the communicators `numbers`, which must have distinct ring slots."""
    by_slot = np.full(COMMUNICATOR_COUNT, -1)
    by_slot[numbers % COMMUNICATOR_COUNT] = numbers
    theirs = rows["communicator"].astype(np.intp)
    return np.asarray(by_slot[theirs & (COMMUNICATOR_COUNT - 1)] == theirs)


def run_starts(column: Rows) -> Rows:
    """Return the index at which each run of equal values starts."""
    starts = np.ones(len(column), bool)
    np.not_equal(column[1:], column[:-1], starts[1:])
    return starts.nonzero()[0]


def as_calls(records: Rows, indices: Rows) -> Rows:
    return np.asarray(records.view(_CALL_IN_RECORD)["call"][indices].view(CALL))


def joined(*parts: Rows) -> Rows:
    """Concatenate tables of one layout into a read-only table."""
    return np.frombuffer(b"".join(part.view(np.uint8).data for part in parts), parts[0].dtype)


def converted(rows: Rows, dtype: np.dtype[Any], **sources: str) -> Rows:
    """Copy rows into another layout. A field comes from its entry in `sources`, else by its own name, else is 0."""
    if rows.dtype == dtype:
        return np.frombuffer(bytearray(rows.tobytes()), dtype)
    table, present = np.zeros(len(rows), dtype), rows.dtype.names or ()
    for name in dtype.names or ():
        if (source := sources.get(name, name)) in present:
            table[name] = rows[source]
    return table


def tuples(rows: Rows, *fields: str) -> list[tuple[Any, ...]]:
    return list(zip(*(rows[field].tolist() for field in fields), strict=True))


def text(field: bytes) -> str:
    return field.partition(b"\0")[0].decode(errors="replace")
