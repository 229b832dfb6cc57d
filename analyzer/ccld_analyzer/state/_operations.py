"""Operations, in the ring's codes."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntFlag

import numpy as np

from ._columns import Column

_FUNCTIONS = (
    *("operation", "all_reduce", "all_gather", "reduce_scatter", "broadcast", "reduce", "all_to_all"),
    *("gather", "scatter", "barrier", "send", "recv"),
)
_DTYPES = (
    *("other", "int8", "uint8", "int32", "uint32", "int64", "uint64", "float16", "float32", "float64", "bfloat16"),
    *("float8_e4m3", "float8_e5m2", "bool", "int16", "complex64", "complex128"),
)
_ROOTED_NAMES = ("broadcast", "reduce", "gather", "scatter")
_ROOTED = np.isin(np.arange(256), [_FUNCTIONS.index(name) for name in _ROOTED_NAMES])
SEND, RECEIVE = _FUNCTIONS.index("send"), _FUNCTIONS.index("recv")

_SHARED = [("bytes", "i8"), ("call", "i8"), ("communicator", "u4"), ("peer", "i4")]
_CODES = [("flags", "u1"), ("function", "u1"), ("dtype", "u1")]
# A stopped job has hundreds of these for each rank, so they stay packed until a rule asks for a rank's.
CALL = np.dtype([*_SHARED, *_CODES])
PENDING = np.dtype([*_SHARED, *_CODES, ("started", "?"), ("sequence", "i8")])


def function_name(code: int) -> str:
    return _FUNCTIONS[code] if code < len(_FUNCTIONS) else f"function{code}"


def function_code(name: str) -> int:
    return _FUNCTIONS.index(name)


def dtype_name(code: int) -> str:
    return _DTYPES[code] if code < len(_DTYPES) else f"dtype{code}"


class Trait(IntFlag):
    NONE = 0
    CAPTURED = 1
    UNOBSERVABLE = 2
    UNTRUSTED = 4
    FAILED = 8
    UNEVEN = 16  # its size may rightly differ between ranks
    DEFERRED = 32  # the rank has not waited for it yet, so it is not what holds the rank
    ASYNC = 64  # it runs by itself, and the rank has not been seen to wait for it
    OVERLAPPING = 128  # the rank may compute while it runs


@dataclass(frozen=True, slots=True)
class Operation:
    function: str
    dtype: str = "float32"
    bytes: int = 0
    peer: int = -1  # a collective's root or the other end, as a local rank; -1 for none or any
    call: int = 0  # a collective's place in program order
    sequence: int = 0  # its place in execution order, or the count for this peer and direction
    started: bool = False
    traits: Trait = Trait.NONE

    @property
    def collective(self) -> bool:
        return self.function not in ("send", "recv")

    @property
    def rooted(self) -> bool:
        return self.function in _ROOTED_NAMES

    @property
    def failed(self) -> bool:
        return Trait.FAILED in self.traits


def is_transfer(functions: Column) -> Column:
    return np.asarray((functions == SEND) | (functions == RECEIVE))


def is_rooted(functions: Column) -> Column:
    return np.asarray(_ROOTED[functions])


def operations(rows: Column) -> Iterator[Operation]:
    """From rows of CALL or PENDING."""
    for size, call, _, peer, flags, function, dtype, *more in rows.tolist():
        started, sequence = more or (False, 0)
        yield Operation(function_name(function), dtype_name(dtype), size, peer, call, sequence, started, Trait(flags))
