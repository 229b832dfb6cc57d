"""Follows PyTorch's calls to NCCL without NCCL's kernel events, which can hang or crash a job.

This module counts each call. `_completions` learns which have ended, and `_stopwatch` how long streams waited for them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed import Work

from . import _completions, _graphs, _library, _roles, _sampling, _stopwatch, _stream_waits
from ._groups import Communicator
from ._library import ASYNC, CAPTURED, NO_PEER
from ._operation import Operation
from ._refusals import was_refused
from ._signals import raised_by_handler


def record(
    communicator: Communicator,
    call: tuple[int, ...],
    tensor: torch.Tensor | None,
    blocking: bool,
    proceed: Callable[[], Any],
) -> Any:
    """Make a call and follow it. `call` is the function, dtype, flags, peer and bytes. `tensor` is one of its own."""
    call = (communicator.open(), *call)
    transfer = call[1] in (_library.SEND, _library.RECV)
    _library.calling_on(call[0], call[4] if transfer else NO_PEER)
    if call[3] & CAPTURED and _graphs.take(communicator, call):
        return proceed()
    if not communicator.background:
        _completions.set_off()
        _sampling.count_call()
    _stream_waits.let_go()
    device = -1 if call[3] & CAPTURED else _stopwatch.device_for(tensor, call[1])
    operation = Operation(communicator, call, _library.launch(*call), _sampling.steps, device)
    try:
        if communicator.batch is not None:
            result = proceed()
            communicator.batch.append(operation)
            return result
        if transfer:
            operation.lane = call[4] if communicator.has_pair_lanes else operation.lane
        elif blocking and not call[3] & CAPTURED:
            operation.torch_sequence = _completions.next_sequence(communicator)
        return _launch([operation], tensor, blocking, proceed)
    except BaseException as error:
        if was_refused(error):
            operation.ended = True
            _library.unlaunch(*call, operation.sequence)
        raise


def end_batch(communicator: Communicator, proceed: Callable[[], Any]) -> Any:
    """Launch the calls that PyTorch has put together since `_start_coalescing`."""
    operations, communicator.batch = communicator.batch, None
    _library.calling_on(communicator.open(), NO_PEER)
    if not operations:
        return proceed()
    return _launch(operations, None, not any(one.call[3] & ASYNC for one in operations), proceed)


def count_step() -> None:
    """An optimizer has stepped, or a graph has captured its step."""
    _stream_waits.let_all_go()
    _roles.note_step()
    if not _graphs.take_step():
        _library.step()
        _sampling.count_step()


def _launch(operations: list[Operation], tensor: Any, blocking: bool, proceed: Callable[[], Any]) -> Any:
    first = operations[0]
    _completions.follow(operations, posted=bool(first.call[3] & ASYNC))
    timed = _sampling.is_timed and first.communicator.size > 1 and not first.communicator.background
    began = _stopwatch.mark(first.device) if timed else None
    result = proceed()
    try:
        work = _work_in(result)
        if timed and (blocking or work is None):
            _stopwatch.add(operations, began, _stopwatch.mark(first.device))
        if work is not None:
            _completions.learn_from(work, operations)
            if not blocking:
                _stream_waits.expect(work, operations, tensor, began, timed=timed)
    except Exception as error:
        if raised_by_handler(error):
            raise
        _library.lose_sight(error)
    return result


def _work_in(result: Any) -> Any:
    """Return the Work of an operator or of a batch. ProcessGroupNCCL has none for a blocking call."""
    work = result[1] if isinstance(result, tuple) else result
    return work if work is None or isinstance(work, Work) else Work.unbox(work)
