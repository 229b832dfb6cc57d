"""One operation as the rules see it, and the packed rows in which the state keeps operations."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntFlag

import numpy as np

from ccld_proto import codes
from ccld_proto.codes import DTYPE_NAMES, FUNCTION_NAMES

from .columns import Column

_ROOTED_NAMES = ("broadcast", "reduce", "gather", "scatter")
_ROOTED = np.isin(np.arange(256), [FUNCTION_NAMES.index(name) for name in _ROOTED_NAMES])
SEND, RECEIVE = codes.SEND, codes.RECV

_SHARED = [("bytes", "i8"), ("call", "i8"), ("communicator", "u4"), ("peer", "i4")]
_CODES = [("flags", "u1"), ("function", "u1"), ("dtype", "u1")]
# A hung job has hundreds of these rows for each rank, so they stay packed until a rule asks for one rank's.
CALL = np.dtype([*_SHARED, *_CODES])
PENDING = np.dtype([*_SHARED, *_CODES, ("started", "?"), ("sequence", "i8")])


def function_name(code: int) -> str:
    return FUNCTION_NAMES[code] if code < len(FUNCTION_NAMES) else f"function{code}"


def function_code(name: str) -> int:
    return FUNCTION_NAMES.index(name)


def dtype_name(code: int) -> str:
    return DTYPE_NAMES[code] if code < len(DTYPE_NAMES) else f"dtype{code}"


class Trait(IntFlag):
    """The flags of an operation. ccld_proto.codes says what each one means."""

    NONE = 0
    CAPTURED = codes.CAPTURED
    UNOBSERVABLE = codes.UNOBSERVABLE
    UNTRUSTED = codes.UNTRUSTED
    FAILED = codes.FAILED
    UNEVEN = codes.UNEVEN
    DEFERRED = codes.DEFERRED
    ASYNC = codes.ASYNC
    OVERLAPPING = codes.OVERLAPPING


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


def is_transfer(functions: Column) -> Column:
    """Return a mask of the function codes that are a send or a receive."""
    return np.asarray((functions == SEND) | (functions == RECEIVE))


def is_rooted(functions: Column) -> Column:
    return np.asarray(_ROOTED[functions])


def operations(rows: Column) -> Iterator[Operation]:
    """Yield an Operation for each row of CALL or PENDING."""
    for size, call, _, peer, flags, function, dtype, *more in rows.tolist():
        started, sequence = more or (False, 0)
        yield Operation(function_name(function), dtype_name(dtype), size, peer, call, sequence, started, Trait(flags))
