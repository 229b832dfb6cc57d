"""The codes for functions, data types and flags, which are the same in a ring and on the wire.

The probe's native/ring_format.h defines them for the writer. This module states them for the agent and the analyzer.
They are plain integers, because numpy is slow with the members of an enum.
"""

# A code is the index of its name.
FUNCTION_NAMES = (
    *("operation", "all_reduce", "all_gather", "reduce_scatter", "broadcast", "reduce", "all_to_all"),
    *("gather", "scatter", "barrier", "send", "recv"),
)
DTYPE_NAMES = (
    *("other", "int8", "uint8", "int32", "uint32", "int64", "uint64", "float16", "float32", "float64", "bfloat16"),
    *("float8_e4m3", "float8_e5m2", "bool", "int16", "complex64", "complex128"),
)
FUNCTION_OTHER, ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, BROADCAST, REDUCE = range(6)
ALL_TO_ALL, GATHER, SCATTER, BARRIER, SEND, RECV = range(6, 12)

# Flags of an operation.
CAPTURED = 1  # recorded into a CUDA graph, or replayed from one
UNOBSERVABLE = 2  # the probe cannot see it start or end
UNTRUSTED = 4  # the reported start and end may belong to another operation
FAILED = 8
UNEVEN = 16  # ranks may pass different sizes to it
DEFERRED = 32  # the rank has not waited for it yet, so it does not block the rank
ASYNC = 64  # it runs by itself, and the rank has not been seen to wait for it
OVERLAPPING = 128  # the rank may compute while it runs (set for gloo only)
UNTIMED = CAPTURED | UNOBSERVABLE | UNTRUSTED | FAILED

# Flags of a communicator, as one member sees it.
COMMUNICATOR_CLOSED = 1
COMMUNICATOR_CAPTURED = 2  # a CUDA graph captured some call, so executions no longer match calls one to one
COMMUNICATOR_UNTRUSTED = 4  # the reported ends of operations are unreliable
COMMUNICATOR_PEERS_LOST = 8  # the counts of sends and receives are incomplete
COMMUNICATOR_CALLS_ONLY = 16  # the probe sees calls, but no start or end of an operation
# The hook tracks its operations. One counts as started once no other operation blocks it, though a kernel still may.
COMMUNICATOR_FOLLOWED = 32
COMMUNICATOR_REPLAYS_TIMED = 64  # the probe sees the start and end of operations in a CUDA graph too
COMMUNICATOR_BACKGROUND = 128  # its latest call came from a background thread, and is no part of the step
