"""Operations, in the ring's codes."""

from dataclasses import dataclass
from enum import IntFlag

_FUNCTIONS = (
    *("operation", "all_reduce", "all_gather", "reduce_scatter", "broadcast", "reduce", "all_to_all"),
    *("gather", "scatter", "barrier", "send", "recv"),
)
_DTYPES = (
    *("other", "int8", "uint8", "int32", "uint32", "int64", "uint64", "float16", "float32", "float64", "bfloat16"),
    *("float8_e4m3", "float8_e5m2", "bool", "int16", "complex64", "complex128"),
)


def function_name(code: int) -> str:
    return _FUNCTIONS[code] if code < len(_FUNCTIONS) else f"function{code}"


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
    def failed(self) -> bool:
        return Trait.FAILED in self.traits
