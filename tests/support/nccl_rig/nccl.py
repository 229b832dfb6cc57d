"""NCCL for a rank's script: float32 values in, a list of floats out.

    comm = nccl.init()
    total = comm.all_reduce([1.0, 2.0])
    with nccl.group():
        comm.send(total, (comm.rank + 1) % comm.size)
        received = comm.recv(2, (comm.rank - 1) % comm.size)
    print(received.wait())
    comm.destroy()

An operation blocks and returns its result. With `wait=False`, and always inside a group, it only enqueues and returns a
`Pending`. Each communicator has a stream of its own. As with NCCL on a GPU, a missing peer means waiting for ever.

    with comm.capture() as graph:
        total = comm.all_reduce([1.0])
    total.set_input([5.0])
    graph.replay()
    print(total.wait())

A captured operation returns a `Pending` too, which stands for its latest replay.

Call `destroy` before exiting. An operation finishes when its data is with the proxy thread, so a rank that just exits
can take its last message with it and hang its peers.
"""

import contextlib
import ctypes
import itertools
import math
import threading
import time
from array import array
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from support.nccl_rig import version
from support.nccl_rig.libraries import FIRST_WITH_ALL_TO_ALL, NcclError, UniqueId, libnccl, setting, standin

__all__ = ["Communicator", "Graph", "NcclError", "Pending", "group", "init"]

_FLOAT32 = 7
_SUM = 0
_NO_COLOR = -1

# Long enough for rank 0 to start on a loaded machine.
_RENDEZVOUS_TIMEOUT_S = 60
_RENDEZVOUS_POLL_S = 0.005
# Python runs signal handlers only between calls into C, so a wait returns to it this often.
_SIGNAL_POLL_S = 0.1

_world_numbers = itertools.count()


class _ThreadState(threading.local):
    # The operations of this thread's open group. NCCL's groups belong to a thread too.
    group: "list[Pending] | None" = None


_thread = _ThreadState()


class Pending:
    """An enqueued operation."""

    def __init__(self, stream: int, source: "array[float]", result: "array[float]") -> None:
        self._stream = stream
        self._source = source
        self._result = result
        self._position: int | None = None
        self._failure: str | None = None

    def done(self) -> bool:
        return self._finishes_within(0)

    def wait(self, timeout_s: float = math.inf) -> list[float]:
        """The result. After a TimeoutError the operation is still running and can be waited for again."""
        if self._position is None:
            raise NcclError("the operation has not started: wait after its group has ended, or its graph is replayed")
        deadline = time.monotonic() + timeout_s
        while not self._finishes_within(min(_SIGNAL_POLL_S, max(deadline - time.monotonic(), 0))):
            if time.monotonic() >= deadline:
                raise TimeoutError(f"the operation did not finish in {timeout_s} s")
        if self._failure:
            raise NcclError(self._failure)
        return self._result.tolist()

    def set_input(self, values: Iterable[float]) -> None:
        """Overwrites a captured operation's input, for the replays that follow."""
        memoryview(self._source)[:] = _floats(values)

    def _finishes_within(self, seconds: float) -> bool:
        return self._position is not None and standin().stream_reaches(self._stream, self._position, seconds)

    def _mark_launched(self) -> None:
        self._position = standin().stream_end(self._stream)


class Graph:
    """Captured operations and compute kernels. They replay on the stream of the communicator that captured them."""

    def __init__(self, owner: "Communicator") -> None:
        self._owner = owner
        self._handle: int | None = standin().capture_begin(owner._stream)
        self._operations: list[Pending] = []

    def replay(self, *, wait: bool = True) -> Any:
        if self._handle is None or self._owner._capturing:
            raise NcclError("a graph is replayed after its capture has ended and before it is destroyed")
        standin().graph_launch(self._handle, self._owner._stream)
        for pending in self._operations:
            pending._mark_launched()
        self._owner._in_flight.extend(self._operations)
        return self._owner._track(_zeros(0), _zeros(0), wait)

    def destroy(self) -> None:
        """Replays that are enqueued still run."""
        handle, self._handle = self._handle, None
        if handle is not None:
            standin().graph_destroy(handle)


class Communicator:
    """Use it from one thread at a time, except that any thread may call `abort` while another waits."""

    def __init__(self, handle: ctypes.c_void_p) -> None:
        rank, size = ctypes.c_int(), ctypes.c_int()
        libnccl().ncclCommUserRank(handle, rank)
        libnccl().ncclCommCount(handle, size)
        self.rank = rank.value
        self.size = size.value
        self._handle: ctypes.c_void_p | None = handle
        self._stream: int = standin().stream_create()
        self._capturing: Graph | None = None
        self._graphs: list[Graph] = []
        # Keeps buffers alive while the kernel may use them. The extra reference makes that hold through interpreter
        # shutdown, when a rank exits in the middle of an operation.
        self._in_flight: deque[Pending] = deque()
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._in_flight))

    def all_reduce(self, values: Iterable[float], *, wait: bool = True) -> Any:
        source = _floats(values)
        return self._collective("ncclAllReduce", source, len(source), len(source), _SUM, wait=wait)

    def all_gather(self, values: Iterable[float], *, wait: bool = True) -> Any:
        source = _floats(values)
        return self._collective("ncclAllGather", source, len(source) * self.size, len(source), wait=wait)

    def reduce_scatter(self, values: Iterable[float], *, wait: bool = True) -> Any:
        """`values` is one equal block a rank. Each rank gets the sum of its block."""
        source = _floats(values)
        count = self._block_length(source)
        return self._collective("ncclReduceScatter", source, count, count, _SUM, wait=wait)

    def broadcast(self, values: Iterable[float], root: int, *, wait: bool = True) -> Any:
        """On ranks other than the root only the length of `values` matters."""
        source = _floats(values)
        return self._collective("ncclBroadcast", source, len(source), len(source), root, wait=wait)

    def reduce(self, values: Iterable[float], root: int, *, wait: bool = True) -> Any:
        """Ranks other than the root get an empty list."""
        source = _floats(values)
        result_length = len(source) if self.rank == root else 0
        return self._collective("ncclReduce", source, result_length, len(source), _SUM, root, wait=wait)

    def all_to_all(self, values: Iterable[float], *, wait: bool = True) -> Any:
        """`values` is one equal block a rank. Each rank gets its block from every rank."""
        source = _floats(values)
        count = self._block_length(source)
        if version() >= FIRST_WITH_ALL_TO_ALL:
            return self._collective("ncclAlltoAll", source, len(source), count, wait=wait)
        # As PyTorch does on these releases.
        result, where = _zeros(len(source)), (self._live_handle(), self._stream)
        with group():
            for peer in range(self.size):
                offset = peer * count * source.itemsize
                libnccl().ncclSend(_address(source) + offset, count, _FLOAT32, peer, *where)
                libnccl().ncclRecv(_address(result) + offset, count, _FLOAT32, peer, *where)
        return self._track(source, result, wait)

    def send(self, values: Iterable[float], peer: int, *, wait: bool = True) -> Any:
        source = _floats(values)
        libnccl().ncclSend(_address(source), len(source), _FLOAT32, peer, self._live_handle(), self._stream)
        return self._track(source, _zeros(0), wait)

    def recv(self, count: int, peer: int, *, wait: bool = True) -> Any:
        result = _zeros(count)
        libnccl().ncclRecv(_address(result), count, _FLOAT32, peer, self._live_handle(), self._stream)
        return self._track(_zeros(0), result, wait)

    def occupy_stream(self, seconds: float) -> None:
        """Enqueues a compute kernel and returns. Aborting does not cut it short, just as on a GPU."""
        self._live_handle()
        standin().stream_occupy(self._stream, seconds)

    @contextlib.contextmanager
    def capture(self, *others: "Communicator") -> Iterator[Graph]:
        """Captures a CUDA graph of this communicator's work, and that of `others`, which borrow its stream."""
        self._live_handle()
        graph = Graph(self)
        own_streams = {comm: comm._stream for comm in (self, *others)}
        for comm in own_streams:
            comm._stream, comm._capturing = self._stream, graph
            comm._graphs.append(graph)
        try:
            yield graph
        finally:
            standin().capture_end(graph._handle)
            for comm, stream in own_streams.items():
                comm._stream, comm._capturing = stream, None

    def split(self, color: int | None, key: int) -> "Communicator | None":
        """Ranks of one color form a communicator, ordered by key. A rank whose color is None joins none."""
        if _thread.group is not None:
            raise NcclError("split is not supported inside a group")
        child = ctypes.c_void_p()
        libnccl().ncclCommSplit(self._live_handle(), _NO_COLOR if color is None else color, key, child, None)
        return Communicator(child) if child else None

    def destroy(self) -> None:
        """Waits for enqueued operations, then frees the communicator."""
        self._close(libnccl().ncclCommDestroy)

    def abort(self) -> None:
        """Frees the communicator. Waiting for an operation that had not finished raises NcclError."""
        for pending in self._in_flight.copy():
            if not pending.done():
                pending._failure = "the communicator was aborted"
        self._close(libnccl().ncclCommAbort)

    def _close(self, function: Any) -> None:
        handle, self._handle = self._live_handle(), None
        # NCCL waits, even in an abort, until every graph that uses the communicator is gone.
        for graph in self._graphs:
            graph.destroy()
        function(handle)
        standin().stream_destroy(self._stream)
        self._release_finished()

    def _live_handle(self) -> ctypes.c_void_p:
        if self._handle is None:
            raise NcclError("the communicator was destroyed or aborted")
        return self._handle

    def _block_length(self, source: "array[float]") -> int:
        if len(source) % self.size:
            raise ValueError(f"{len(source)} values do not divide among {self.size} ranks")
        return len(source) // self.size

    def _collective(
        self, name: str, source: "array[float]", result_length: int, count: int, *options: int, wait: bool
    ) -> Any:
        result = _zeros(result_length)
        function = getattr(libnccl(), name)
        function(_address(source), _address(result), count, _FLOAT32, *options, self._live_handle(), self._stream)
        return self._track(source, result, wait)

    def _track(self, source: "array[float]", result: "array[float]", wait: bool) -> Any:
        pending = Pending(self._stream, source, result)
        if self._capturing:
            self._capturing._operations.append(pending)
            return pending
        self._release_finished()
        self._in_flight.append(pending)
        if _thread.group is not None:
            _thread.group.append(pending)
            return pending
        pending._mark_launched()
        return pending.wait() if wait else pending

    def _release_finished(self) -> None:
        while self._in_flight and self._in_flight[0].done():
            self._in_flight.popleft()


def init() -> Communicator:
    """A communicator of all ranks. Every rank must call this the same number of times."""
    rank, world_size = int(setting("RANK")), int(setting("WORLD_SIZE"))
    id_file = Path(setting("RIG_RENDEZVOUS_DIR"), f"nccl-id-{next(_world_numbers)}")
    unique_id = _publish_id(id_file) if rank == 0 else _await_id(id_file)
    handle = ctypes.c_void_p()
    libnccl().ncclCommInitRank(handle, world_size, unique_id, rank)
    if rank == 0:
        # Every rank has read it by now, and a restarted job must not.
        id_file.unlink()
    return Communicator(handle)


@contextlib.contextmanager
def group() -> Iterator[None]:
    """ncclGroupStart and ncclGroupEnd. Groups may nest; the outermost one launches."""
    enclosing = _thread.group
    members = [] if enclosing is None else enclosing
    libnccl().ncclGroupStart()
    _thread.group = members
    try:
        yield
    finally:
        _thread.group = enclosing
        try:
            libnccl().ncclGroupEnd()
        except NcclError as error:
            for pending in members:
                pending._failure = str(error)
            raise
        finally:
            if enclosing is None:
                for pending in members:
                    pending._mark_launched()


def _publish_id(id_file: Path) -> UniqueId:
    unique_id = UniqueId()
    libnccl().ncclGetUniqueId(unique_id)
    id_file.parent.mkdir(parents=True, exist_ok=True)
    draft = id_file.with_suffix(".draft")
    draft.write_bytes(bytes(unique_id))
    draft.replace(id_file)
    return unique_id


def _await_id(id_file: Path) -> UniqueId:
    deadline = time.monotonic() + _RENDEZVOUS_TIMEOUT_S
    while not id_file.exists():
        if time.monotonic() > deadline:
            raise NcclError(f"rank 0 did not write {id_file} within {_RENDEZVOUS_TIMEOUT_S} s")
        time.sleep(_RENDEZVOUS_POLL_S)
    return UniqueId.from_buffer_copy(id_file.read_bytes())


def _floats(values: Iterable[float]) -> "array[float]":
    return array("f", values)


def _zeros(count: int) -> "array[float]":
    return array("f", [0.0]) * count


def _address(buffer: "array[float]") -> int:
    return buffer.buffer_info()[0]
