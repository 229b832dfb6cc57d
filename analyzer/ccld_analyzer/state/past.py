"""A member's calls before a disagreement, which show the pattern of its earlier steps."""

from typing import NamedTuple

from .agreement import Call

# Enough for a few steps of a large model, or for a few rounds of a small one's logging.
CALLS_RECALLED = 1024


class PastCall(NamedTuple):
    order: float  # among the rank's calls on all of its communicators; 0 if unknown
    number: int  # 0 for a send or receive
    made: Call


class Past(NamedTuple):
    after: int
    calls_made: int  # by the member, when these were reported
    calls: list[PastCall]  # those that are on record, of the CALLS_RECALLED after `after`


def recalled_after(call: int) -> int:
    """Return where the past begins that ends with this call."""
    return max(call - CALLS_RECALLED, 0)
