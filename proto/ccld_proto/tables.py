"""The rows of Batch.tables: little-endian, with no gaps. A column means what its namesake in telemetry.proto does.

`rank` is a row's place in the batch's table of ranks, and the rows of one rank lie together.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[Any]

# A rank's flags. The last two say that `exit_code` and `run_queue_ns` are known.
JOINING, CALLING, INCOMPLETE, FINISHED, LET_DOWN = 1, 2, 4, 8, 16
STANDSTILL, UNCONFIRMED = 32, 64
HAS_EXIT_CODE, HAS_RUN_QUEUE = 128, 256
# Its GPU may wait for other ranks in kernels that are not NCCL's; and PyTorch's watchdog has given up on an operation.
BYPASSES, TIMED_OUT = 512, 1024
# Its agent is part of the job, and is paused with it; and it has gone on after a pause, `liveness_ns` ago if it lives.
OWN_AGENT, RESUMED = 2048, 4096
# A period's flags: the rank steps an optimizer, and it may have computed during operations without that being seen.
STEPPING, OVERLAP_UNSEEN = 1, 2


def _layout(wide: str, narrow: str) -> np.dtype[Any]:
    """Columns of 8 bytes come first, and each row fills a multiple of 8, so that every value is aligned."""
    fields = [(name, "u8") for name in wide.split()] + [tuple(field.split(":")) for field in narrow.split()]
    return np.dtype([(name, "<" + kind) for name, kind in fields])


RANK = _layout(
    "process progress quiet_ns liveness_ns operations steps joins collections collection_ns run_queue_ns "
    "first end dropped",  # a Reading
    "pinned_cores:u4 exit_code:u4 flags:u4 signal:u2 liveness:u1 ending:u1",
)
POSITION = _layout("calls settled_call submitted started completed timed untimed", "communicator:u4 rank:u2 flags:u2")
TIMING = _layout(
    "sequence clock_ns busy_ns idle_ns bytes size duration_ns", "communicator:u4 step:u4 function:u4 rank:u2 spare:u2"
)
MARK = _layout("call hash", "communicator:u4 rank:u2 spare:u2")
PACE = _layout(
    "reader steps clock_ns idle_ns longest_operation_ns longest_gap_ns operations overlapping",
    "rank:u2 spare:u2 unused:u4",
)
PEER = _layout("sends receives sends_started receives_started", "communicator:u4 peer:u4 rank:u2 spare:u2 unused:u4")
# NCCL's. TCP's have addresses, and travel in a RankUpdate.
FLOW = _layout("clock_ns bytes busy_ns held_ns", "communicator:u4 peer:u4 channels:u4 rank:u2 spare:u2")
OPERATION = _layout(
    "bytes call sequence hash", "communicator:u4 peer:i4 rank:u2 flags:u2 function:u1 dtype:u1 started:u1 spare:u1"
)
# One rank's part in one step of a trainer. `sequence` counts the rank's plans. `planned_s` and `measured_s` are its own
# computing time, and `elapsed_s` is the whole step's, or 0 until it is measured. `opening_s` is the rank's time outside
# operations from the end of the step before to the small all-reduce that opens this one, or NaN.
PLAN = _layout(
    "sequence step tokens",
    "planned_s:f4 measured_s:f4 elapsed_s:f4 opening_s:f4 optimizer_steps:u4 parallel_size:u2 passes:u2 "
    "recomputed_layers:u2 layers:u2 rank:u2 spare:u2",
)
# Where a rank's time went, between the ends of two operations and by their clock. A batch has at most one period of a
# rank. `idle_s` had no operation running, and in `hidden_s` one ran while the rank computed.
PERIOD = _layout("start_ns end_ns", "idle_s:f4 hidden_s:f4 steps:u4 rank:u2 flags:u2")
# That period's operations of one `kind`: the function's code times 256, plus the size in quarters of an octave. For
# `exposed_s` of their `duration_s` the rank waited. `chained` of them came with no computation since the call before,
# after `launch_s` in all, and had `chained_s` of that wait.
TOTAL = _layout(
    "",
    "operations:f4 bytes:f4 duration_s:f4 exposed_s:f4 chained:f4 chained_s:f4 launch_s:f4 communicator:u4 kind:u2 "
    "rank:u2 unused:u4",
)
# One of that period's collectives, chosen so that the other members send it too. `duration_s` is 0 where only the
# wait for its end was timed.
SAMPLE = _layout("sequence", "duration_s:f4 exposed_s:f4 communicator:u4 kind:u2 rank:u2")

# By the field of Tables.
LAYOUTS = {
    "ranks": RANK,
    "positions": POSITION,
    "timings": TIMING,
    "marks": MARK,
    "paces": PACE,
    "peers": PEER,
    "flows": FLOW,
    "pending": OPERATION,
    "calls": OPERATION,
    "plans": PLAN,
    "periods": PERIOD,
    "totals": TOTAL,
    "samples": SAMPLE,
}
