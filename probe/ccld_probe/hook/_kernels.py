"""A kernel in front of each c10d operator, which records the call and passes it on.

The dispatcher is the one place that sees DDP's, FSDP2's and DTensor's own calls as well as the script's.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import cuda
from torch.distributed import ProcessGroup, Work

from . import (
    _bypass,
    _devices,
    _dispatch,
    _followed,
    _futures,
    _graphs,
    _groups,
    _library,
    _overlap,
    _plugin,
    _replicas,
    _roles,
    _stream_waits,
    _tokens,
    _waits,
)
from ._groups import BATCH, COLLECTIVE
from ._library import ASYNC, BARRIER, CAPTURED, DEFERRED, FAILED, NO_PEER, OVERLAPPING, RECV, SEND, UNEVEN, UNOBSERVABLE
from ._signals import raised_by_handler

# enum function and enum dtype of native/ring_format.h
_ALL_REDUCE, _ALL_GATHER, _REDUCE_SCATTER, _BROADCAST, _REDUCE, _ALL_TO_ALL = range(1, 7)
_GATHER, _SCATTER = range(7, 9)
_DTYPE_NAMES = (
    *("int8", "uint8", "int32", "uint32", "int64", "uint64", "float16", "float32", "float64", "bfloat16"),
    *("float8_e4m3fn", "float8_e5m2", "bool", "int16", "complex64", "complex128"),
)
_DTYPES = {getattr(torch, name, None): code for code, name in enumerate(_DTYPE_NAMES, 1)}
_FLAGS_BY_CALLER: dict[str | None, int] = {
    "torch.distributed.distributed_c10d": ASYNC | OVERLAPPING,
    "torch.autograd": OVERLAPPING,
    "torch.autograd.graph": OVERLAPPING,
}
_META = torch._C.DispatchKey.Meta  # as fake tensors have, with which nothing is sent
_LAZY_GLOO = os.environ.get("TORCH_GLOO_LAZY_INIT", "").lower() in ("1", "y", "yes", "t", "true")


class _Operator(NamedTuple):
    function: int
    # The argument whose size all ranks agree on: the whole buffer, where a rank's own share may be uneven.
    payload: int
    flags: int = 0


_OPERATORS = {
    "allreduce_": _Operator(_ALL_REDUCE, 0),
    "allreduce_coalesced_": _Operator(_ALL_REDUCE, 0),
    "allgather_": _Operator(_ALL_GATHER, 0),
    "_allgather_base_": _Operator(_ALL_GATHER, 0),
    "allgather_coalesced_": _Operator(_ALL_GATHER, 0),
    "allgather_into_tensor_coalesced_": _Operator(_ALL_GATHER, 0),
    "reduce_scatter_": _Operator(_REDUCE_SCATTER, 1, DEFERRED),
    "_reduce_scatter_base_": _Operator(_REDUCE_SCATTER, 1, DEFERRED),
    "reduce_scatter_tensor_coalesced_": _Operator(_REDUCE_SCATTER, 1, DEFERRED),
    "broadcast_": _Operator(_BROADCAST, 0),
    "reduce_": _Operator(_REDUCE, 0),
    "alltoall_": _Operator(_ALL_TO_ALL, 1, UNEVEN),
    "alltoall_base_": _Operator(_ALL_TO_ALL, 1, UNEVEN),
    "gather_": _Operator(_GATHER, 1, UNEVEN),
    "gather_into_tensor_": _Operator(_GATHER, 1, UNEVEN),
    "scatter_": _Operator(_SCATTER, 0, UNEVEN),
    "barrier": _Operator(BARRIER, 0),
    "monitored_barrier_": _Operator(BARRIER, 0),
    "send": _Operator(SEND, 0, DEFERRED),
    "recv_": _Operator(RECV, 0, DEFERRED),
    "recv_any_source_": _Operator(RECV, 0, DEFERRED),
}


def register() -> None:
    for name, operator in _OPERATORS.items():
        if hasattr(torch.ops.c10d, name):
            overload = getattr(torch.ops.c10d, name).default
            _dispatch.put_in_front(overload, _kernel(overload, operator))
    _devices.watch_batches()
    _bypass.watch()
    _graphs.watch()
    _replicas.watch()
    if _plugin.hook_follows():
        _library.following()
        _stream_waits.watch_ddp()


def _measure(payload: Any) -> tuple[Any, int]:
    """A tensor that stands for a tensor or for nested lists of them, and the bytes of them all."""
    if not isinstance(payload, list):
        return payload, payload.numel() * payload.element_size()
    chosen, total = None, 0
    for part in payload:
        tensor, size = _measure(part)
        if chosen is None or (size and not total):  # an empty one is often a placeholder, of any dtype
            chosen = tensor
        total += size
    return chosen, total


def _caller_flags() -> int:
    """For an asynchronous call. DDP and the functional collectives call from C++, and wait there.

    DDP does so in the backward pass, which goes on meanwhile. For a device, that has a thread with no Python frames.
    """
    caller = sys._getframe(1).f_back
    module = "torch.autograd" if caller is None else caller.f_globals.get("__name__")
    return _FLAGS_BY_CALLER.get(module, 0)


def _wait_here(work: Any, ticket: int) -> None:
    """For a blocking collective. The caller's own wait() then returns at once."""
    try:
        Work.unbox(work).wait()
    except RuntimeError as error:
        _library.end(ticket, UNOBSERVABLE if raised_by_handler(error) else FAILED)
        raise
    _library.end(ticket, 0)


def _give_up(ticket: int, error: BaseException, *, blocking: bool) -> None:
    """For a call that raised. gloo numbers only those that it accepts, and its transport's errors name its files."""
    if not isinstance(error, Exception) or raised_by_handler(error):
        _library.end(ticket, UNOBSERVABLE)  # signals wait for the call to return, so it was very likely accepted
    elif blocking or "gloo/transport" in str(error):
        _library.wait(ticket)
        _library.end(ticket, FAILED)
    else:
        _library.retract(ticket)


def _kernel(overload: Any, operator: _Operator) -> Callable[..., Any]:
    function, payload_at, flags = operator
    places = {argument.name: place for place, argument in enumerate(overload._schema.arguments)}
    group_at, async_at = places["process_group"], places.get("async_op", len(places))
    peer_at = next((places[name] for name in ("root_rank", "dst", "src") if name in places), None)
    has_work, is_transfer = bool(overload._schema.returns), function in (SEND, RECV)
    # A barrier's tensor only chooses the backend. In an all-to-all of lists each pair of ranks has a dtype of its own.
    has_dtype = function != BARRIER and overload._schema.name != "c10d::alltoall_"
    redispatch, unbox, later_keys = overload._handle.redispatch_boxed, ProcessGroup.unbox, _dispatch.LATER_KEYS

    def by_device(group: _groups.Group, arguments: tuple[Any, ...]) -> _groups.Communicator | None:
        tensor = _measure(arguments[payload_at])[0]
        return None if tensor is None else group.by_device.get(tensor.device.type)

    def describe(arguments: tuple[Any, ...], call_flags: int) -> tuple[int, ...]:
        tensor, size = _measure(arguments[payload_at])
        dtype = _DTYPES.get(tensor.dtype, 0) if has_dtype and tensor is not None else 0
        peer = NO_PEER if peer_at is None else arguments[peer_at]
        return function, dtype, call_flags, peer, 0 if function == BARRIER else size

    def is_blocking(arguments: tuple[Any, ...]) -> bool:
        # The dispatcher leaves out trailing arguments that have their default value, and async_op's is True.
        return not has_work or (len(arguments) > async_at and not arguments[async_at])

    def follow(result: Any, ticket: int, communicator: int, arguments: tuple[Any, ...], posted: bool) -> None:
        work = result[1] if isinstance(result, tuple) else result
        if flags & DEFERRED:
            _waits.follow(work, ticket, arguments[0], any_source=function == RECV and peer_at is None)
        elif is_blocking(arguments):
            _wait_here(work, ticket)
        else:
            if posted:
                _waits.watch()
            on_host = _measure(arguments[payload_at])[0].is_cpu
            _futures.follow(work, ticket, communicator, by_script=posted, on_host=on_host)

    def on_gloo(keys: Any, arguments: tuple[Any, ...], keywords: Any, number: int, call: tuple[int, ...]) -> Any:
        _futures.collect()
        _waits.let_go()
        overlapping = bool(call[2] & OVERLAPPING)
        _overlap.end(overlapping=overlapping)
        # Recorded first, because gloo's thread aborts the process on a size mismatch before the call returns.
        ticket = _library.begin(number, *call)
        try:
            result = redispatch(keys, *arguments, **keywords)
        except BaseException as error:
            _give_up(ticket, error, blocking=not has_work)
            raise
        try:
            if result is None or not ticket:
                _library.end(ticket, 0)
            else:
                follow(result, ticket, number, arguments, bool(call[2] & ASYNC))
        except BaseException as error:
            _library.end(ticket, UNOBSERVABLE)
            # Only another torch's Work is the hook's own failure.
            if not isinstance(error, (AttributeError, TypeError)) or raised_by_handler(error):
                raise
            _library.lose_sight(error)
        _overlap.begin(overlapping=overlapping)
        return result

    def kernel(keys: Any, *arguments: Any, **keywords: Any) -> Any:
        keys = keys & later_keys
        try:
            process_group = unbox(arguments[group_at])
            group = None if keys.has(_META) else _groups.find(process_group)
            communicator = group and (group.only or by_device(group, arguments))
            background = bool(communicator and _roles.note_call(communicator))
            if communicator and communicator.backend == "gloo":
                manner = 0 if flags & DEFERRED or is_blocking(arguments) else _caller_flags()
                call, captured = describe(arguments, flags | manner), False
            elif communicator:
                captured = cuda.is_initialized() and cuda.is_current_stream_capturing()
                blocking = is_blocking(arguments) and not is_transfer
                manner = _caller_flags() if communicator.followed and not blocking else 0
                manner |= flags & UNEVEN | captured * CAPTURED
                call = () if communicator.by_plugin else describe(arguments, manner)
                if communicator.followed and not blocking:
                    _waits.watch()
            use = COLLECTIVE
            if is_transfer:
                use = BATCH if _groups.is_batching(process_group) else arguments[peer_at] if peer_at else NO_PEER
            elif communicator:
                _replicas.note_call(communicator, function, arguments[0], captured=captured)
                if function == _ALL_TO_ALL:
                    _tokens.note_all_to_all(arguments)
        except Exception as error:
            if raised_by_handler(error):
                raise
            _library.lose_sight(error)
            communicator = None
        if not communicator:
            return redispatch(keys, *arguments, **keywords)

        # NCCL, and gloo if it is told to, connects at the first use, and until then there may be no operation to see.
        gloo, first = communicator.backend == "gloo", use not in communicator.used
        if gloo and not (first and _LAZY_GLOO):
            return on_gloo(keys, arguments, keywords, communicator.open(), call)
        try:
            _library.calling(communicator.label)
            if background:
                _library.calling_in_background(1)
            if first and (is_transfer or not gloo):
                _library.joining_with(communicator.needs(use))
            if not call:
                result = redispatch(keys, *arguments, **keywords)
            elif gloo:
                result = on_gloo(keys, arguments, keywords, communicator.open(), call)
            elif communicator.followed:
                proceed = functools.partial(redispatch, keys, *arguments, **keywords)
                tensor = _measure(arguments[0])[0]
                result = _followed.record(communicator, call, tensor, blocking, proceed)
            else:
                proceed = functools.partial(redispatch, keys, *arguments, **keywords)
                result = _devices.record(communicator, call, proceed, _groups.is_batching(process_group))
        finally:
            _library.calling(None)
            if background:
                _library.calling_in_background(0)
            if first:
                _library.joining_with(b"")
        if first:
            communicator.used.add(use)
            if communicator.followed and use != BATCH:
                _plugin.check_presence()
        if captured and communicator.by_plugin and process_group.size() > 1:
            _library.captured(communicator.label)
        return result

    return kernel
