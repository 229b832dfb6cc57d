"""A member's running totals over time, in bounded memory."""

from typing import NamedTuple

MOST_TIMINGS = 256


class Timing(NamedTuple):
    """Totals as they stood when a collective completed. Only differences on one member mean anything."""

    sequence: int
    clock_ns: int
    busy_ns: int  # inside this communicator's operations
    idle_ns: int  # the rank had no operation running
    bytes: int
    step: int
    heard_at: float


def add_timing(timings: dict[int, Timing], timing: Timing) -> None:
    timings.setdefault(timing.sequence, timing)
    if len(timings) > MOST_TIMINGS:
        # Of the older half, those stay whose numbers have the most factors of two, as they do on the other members.
        older = sorted(timings)[: MOST_TIMINGS // 2]
        for sequence in sorted(older, key=lambda sequence: sequence & -sequence)[: MOST_TIMINGS // 4]:
            del timings[sequence]
