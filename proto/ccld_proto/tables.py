"""The layouts of the tables in a batch. Rows are little-endian, have a fixed width, and have no gaps.

In every table, `rank` is an index into the batch's table of ranks, and the rows of one rank are adjacent.
`communicator` is the rank's own number for a communicator, as in Membership. A released layout never changes. To send
a new value, declare a new `Table` at the end of this file.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[Any]

# The flags of a rank.
JOINING, CALLING = 1, 2  # it is creating a group; it is inside a call to a device's library
INCOMPLETE = 4  # it has communicators that its ring does not show
FINISHED = 8  # it destroyed its world group with no exception in flight
TRANSPORT_FAILED = 16  # its latest creation of a group raised, or it is exiting with an error of gloo's transport
STANDSTILL = 32  # it has gone quiet or died, and this batch has its unfinished operations and last calls
UNCONFIRMED = 64  # it may still be in its latest operation, whose end could not be seen or trusted
HAS_EXIT_CODE, HAS_RUN_QUEUE = 128, 256  # `exit_code` is known; `run_queue_ns` is known
BYPASSES = 512  # its GPU may wait for other ranks in kernels that are not NCCL's
TIMED_OUT = 1024  # PyTorch's watchdog has given up on one of its operations
OWN_AGENT = 2048  # its agent is part of the job, and is paused with it
RESUMED = 4096  # it has resumed after a pause: `liveness_ns` ago, if it is alive
CONNECTS_UNSEEN = 1 << 20  # nothing shows when it waits inside NCCL for a peer to connect
# The flags of a period: the rank steps an optimizer; it may have computed during operations without that being seen.
STEPPING, OVERLAP_UNSEEN = 1, 2


def _layout(wide: str, narrow: str) -> np.dtype[Any]:
    """Return a row type with the 8-byte columns first. Pad `narrow` to a multiple of 8 bytes to keep values aligned."""
    fields = [(name, "u8") for name in wide.split()] + [tuple(field.split(":")) for field in narrow.split()]
    return np.dtype([(name, "<" + kind) for name, kind in fields])


RANK = _layout(
    # `progress` grows whenever the rank calls, starts, waits for or finishes anything. The two times say for how long
    # the agent has seen no change in `progress` and in `liveness`.
    "process progress quiet_ns liveness_ns "
    # `joins` counts creations of groups, and `collections` garbage collections. `run_queue_ns` is the time for which
    # the main thread was ready to run but had no core.
    "operations steps joins collections collection_ns run_queue_ns "
    # The range of the ring's records that this agent has read, and how many of them were overwritten first.
    "first end dropped",
    # `pinned_cores` is how many cores the rank may run on, or 0 for all. `signal` is the one that killed it, or 0.
    "pinned_cores:u4 exit_code:u4 flags:u4 signal:u2 liveness:u1 ending:u1",
)
# A member's progress in a communicator. In program order: the collectives called, and the highest known to be complete.
# In execution order: the highest to reach each stage. Then the operations, with sends and receives, that finished with
# trusted timing and without. codes.py has the flags.
POSITION = _layout("calls settled_call submitted started completed timed untimed", "communicator:u4 rank:u2 flags:u2")
# A member's running totals when a collective completed. `busy_ns` is time inside this communicator's operations, and
# `idle_ns` is the rank's time with no operation running. `function`, `size` and `duration_ns` describe this collective
# alone, without its time in the queue. Past a budget, only multiples of a power of two are sent as `sequence`, so that
# any two members still share sample points.
TIMING = _layout(
    "sequence clock_ns busy_ns idle_ns bytes size duration_ns", "communicator:u4 step:u4 function:u4 rank:u2 spare:u2"
)
# The rolling hash, after one call, of everything that members must agree on. Calls are sampled as timings are.
MARK = _layout("call hash", "communicator:u4 rank:u2 spare:u2")
# Totals over the whole optimizer steps that one agent has seen, by the GPU's clock if the rank has operations on one.
# `reader` changes when the totals restart. The two `longest` columns sum each step's longest operation and longest time
# without one. `overlapping` counts the operations during which the rank may have computed: on a GPU, all of them.
PACE = _layout(
    "reader steps clock_ns idle_ns longest_operation_ns longest_gap_ns operations overlapping",
    "rank:u2 spare:u2 unused:u4",
)
# Counts of transfers with one peer. A communicator with many peers sends these only at a standstill.
PEER = _layout("sends receives sends_started receives_started", "communicator:u4 peer:u4 rank:u2 spare:u2 unused:u4")
# Totals of NCCL's network sends to one peer, summed over `channels`. The other columns are as in the message Flow.
FLOW = _layout("clock_ns bytes busy_ns held_ns", "communicator:u4 peer:u4 channels:u4 rank:u2 spare:u2")
# As the message Operation. `pending` holds the oldest unfinished operations, and failed ones with no success after
# them. `calls` holds the last calls and the first unsettled ones of each communicator that has moved.
OPERATION = _layout(
    "bytes call sequence hash", "communicator:u4 peer:i4 rank:u2 flags:u2 function:u1 dtype:u1 started:u1 spare:u1"
)
# One rank's part in one step of a trainer, sent when it is planned and again when it is measured. `sequence` counts the
# rank's plans. `planned_s` and `measured_s` are its own compute time. `elapsed_s` is the whole step's time, or 0 until
# measured. `opening_s` is the step's setup time: the rank's time outside operations before the step's first all-reduce,
# or NaN.
PLAN = _layout(
    "sequence step tokens",
    "planned_s:f4 measured_s:f4 elapsed_s:f4 opening_s:f4 optimizer_steps:u4 parallel_size:u2 passes:u2 "
    "recomputed_layers:u2 layers:u2 rank:u2 spare:u2",
)
# How a rank spent the time between the ends of two operations, by their clock. A batch has at most one period for a
# rank. In `idle_s` no operation was running, and in `hidden_s` one ran while the rank computed.
PERIOD = _layout("start_ns end_ns", "idle_s:f4 hidden_s:f4 steps:u4 rank:u2 flags:u2")
# A period's operations of one `kind`: the function's code times 256, plus the size in quarters of an octave. The rank
# waited for `exposed_s` of their `duration_s`. `chained` of them followed another call with no computation between.
# Those took `launch_s` to launch, and account for `chained_s` of the waiting.
TOTAL = _layout(
    "",
    "operations:f4 bytes:f4 duration_s:f4 exposed_s:f4 chained:f4 chained_s:f4 launch_s:f4 communicator:u4 kind:u2 "
    "rank:u2 unused:u4",
)
# One of a period's collectives, chosen so that the other members send it too. `duration_s` is 0 if only the wait for
# its end was timed.
SAMPLE = _layout("sequence", "duration_s:f4 exposed_s:f4 communicator:u4 kind:u2 rank:u2")

# The tables that have a field of their own in the message Tables, by that field's name.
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
# The tables that travel in Tables.declared, by name. Each Table adds itself.
DECLARED: dict[str, "Table"] = {}


class Table:
    """A declared table, with one row of numbers for each rank. Each column has a numpy type code, such as "u8".

    A collector supplies the values, and a rule reads them with `Rank.latest`. No code between the two names a column.
    """

    def __init__(self, name: str, /, **columns: str) -> None:
        if name in LAYOUTS or name in DECLARED:
            raise ValueError(f"there is already a table called {name!r}")
        self.name, self.columns = name, tuple(columns)
        self.layout = np.dtype([*((column, "<" + kind) for column, kind in columns.items()), ("rank", "<u2")])
        limits = [np.finfo(kind) if kind[0] == "f" else np.iinfo(kind) for kind in columns.values()]
        self._bounds: list[tuple[Any, Any]] = [(limit.min, limit.max) for limit in limits]
        DECLARED[name] = self

    def rows(self, by_rank: Mapping[int, Sequence[float]]) -> Rows:
        """Pack each rank's values, keyed by its index in the batch. A value is clipped to the range of its column."""
        cut = [
            (*(min(max(value, low), high) for value, (low, high) in zip(values, self._bounds, strict=True)), rank)
            for rank, values in sorted(by_rank.items())
        ]
        return np.array(cut, self.layout)


# A rank's CPU use over the last few seconds. It shows whether a rank that waits for a core fills its cores itself.
CPU = Table("cpu", used_millicores="u4", threads="u4", allowed_cores="u4")
# The tokens that uneven all-to-alls have brought a rank, as running totals. Calls that send tokens back do not count.
TOKENS = Table("tokens", dispatches="u8", tokens="u8")
# A replica's latest slips: where it left its own routine of forward passes, gradient reductions and optimizer steps.
# `communicator` is the id of the replicas' communicator, and `reached` the call that was its latest gradient reduction.
# The slips of steps and of passes are all listed from the calls `steps_after` and `passes_after` to there.
# A slip has a call, or 0 for none, and `what`: the optimizer step times 8, plus one of the kinds below.
SLIPS_KEPT = 6
SLIPS = Table(
    "slips",
    communicator="u8",
    **dict.fromkeys(("size", "reached", "steps_after", "passes_after"), "u4"),
    **{f"{name}{place}": "u4" for place in range(SLIPS_KEPT) for name in ("call", "what")},
)
SKIPPED_STEP = 1  # gradients were reduced, and the usual step did not follow
EXTRA_STEP = 2  # a step came early, or used one gradient again
LONE_STEP = 3  # a step used gradients that no reduction had shared
EMPTY_STEP = 4  # a step followed a batch, but there were no gradients
DROPPED_PASS = 6  # no backward pass followed a forward pass
ODD_STEP, ODD_PASS = 5, 7  # there was one more than usual, which may have been harmless
