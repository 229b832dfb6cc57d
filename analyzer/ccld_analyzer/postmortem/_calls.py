"""The many spellings of a collective, and what of it the members of a group must agree on."""

import functools
import re
from collections import defaultdict
from collections.abc import Mapping

from ..state import agreement
from ._evidence import Call, Position

UNKNOWN = "operation"
# By a part of the name, the most particular first.
_FUNCTIONS = (
    *("barrier", "reduce_scatter", "all_reduce", "all_gather", "all_to_all"),
    *("broadcast", "gather", "scatter", "reduce", "send", "recv"),
)
ROOTED = ("broadcast", "reduce", "gather", "scatter")
# In the rest, the members' sizes may rightly differ.
_EVEN = ("all_reduce", "all_gather", "reduce_scatter", "broadcast", "reduce")
_DTYPES = {
    **{"Float": "float32", "Double": "float64", "Half": "float16", "Byte": "uint8"},
    **{"Char": "int8", "Short": "int16", "Int": "int32", "Long": "int64"},
}


@functools.lru_cache(1024)
def function_of(spelling: str) -> str:
    letters = re.sub("[^a-z]", "", spelling[:100].lower())
    return next((name for name in _FUNCTIONS if name.replace("_", "") in letters), UNKNOWN)


def comparable(call: Call) -> Call:
    """Without what may rightly differ."""
    function = function_of(call.function)
    # Sources count the parts of a batch, and of a sparse tensor, in different ways.
    even = function in _EVEN and not re.search("coalesced|sparse", call.function, re.IGNORECASE)
    dtype = _DTYPES.get(call.dtype, call.dtype.lower()) if function in (*_EVEN, "all_to_all") else ""
    return Call(function, call.elements_in if even else None, None, dtype)


def sides(calls: Mapping[int, Call]) -> dict[agreement.Call, list[int]]:
    """The members by how they made one call, as far as all of them tell."""
    made = {member: one for member, call in calls.items() if (one := comparable(call)).function != UNKNOWN}
    if any(call.function == "all_reduce" and call.elements_in == 1 and not call.dtype for call in made.values()):
        # That is how NCCL's barrier looks in a log.
        made = {member: Call("all_reduce", 1) if one.function == "barrier" else one for member, one in made.items()}
    unsized = {call.function for call in made.values() if call.elements_in is None}
    untyped = {call.function for call in made.values() if not call.dtype}
    found: dict[agreement.Call, list[int]] = {}
    for member, (function, elements, _, dtype) in made.items():
        agreed = function, "" if function in untyped else dtype, None if function in unsized else elements
        found.setdefault(agreement.Call(*agreed, -1), []).append(member)
    return found


def first_difference(positions: dict[int, Position]) -> tuple[int, dict[agreement.Call, list[int]]] | None:
    """The first collective that members are known to have made differently, and its `sides`."""
    by_number: dict[int, dict[int, Call]] = defaultdict(dict)
    for rank, at in positions.items():
        for number, call in at.calls.items() if at.enqueued or at.failed else ():
            by_number[number][rank] = call
    # Of ranks that make the same calls, the one that has made fewest has no more of any function than the others.
    if counts := {rank: at.launches for rank, at in positions.items() if at.launches}:
        shared = {name: min(own.get(name, 0) for own in counts.values()) for name in set().union(*counts.values())}
        extra = {rank: [name for name in own if own[name] > shared[name]] for rank, own in counts.items()}
        if all(extra.values()):
            by_number[sum(shared.values()) + 1] = {rank: Call(" ".join(names)) for rank, names in extra.items()}
    made = ((number, sides(calls)) for number, calls in sorted(by_number.items()))
    return next((one for one in made if len(one[1]) > 1), None)
