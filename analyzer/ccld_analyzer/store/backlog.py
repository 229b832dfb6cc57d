"""Ended attempts that the analyzer no longer tracks, and that wait for the database to come back."""

import logging
from collections.abc import Iterator

from .save_state import SaveState

_log = logging.getLogger("ccld.analyzer")

MAX_BYTES = 128 << 20
# Rough sizes of the Python objects.
_ATTEMPT_BYTES, _DIAGNOSIS_BYTES, _PROCESS_BYTES, _WAITING_BYTES, _TIME_ROW_BYTES = 4096, 8192, 100, 40, 1024


class Backlog:
    def __init__(self) -> None:
        self._sizes: dict[SaveState, int] = {}
        self._bytes = 0
        self._overflowed = False

    def __iter__(self) -> Iterator[SaveState]:
        return iter(self._sizes)

    def add(self, state: SaveState) -> None:
        """Keep an attempt until it is saved. If the backlog is full, drop the oldest, those with no diagnosis first."""
        if not state.is_due:
            return
        state.snapshot = state.snapshot._replace(roster=None)  # it is large, and is not saved
        self._sizes[state] = size = _size(state)
        self._bytes += size
        while self._bytes > MAX_BYTES:
            self._bytes -= self._sizes.pop(next((one for one in self if not one.unsaved), None) or next(iter(self)))
            if not self._overflowed:
                self._overflowed = True
                _log.warning("The database has been down for so long that the oldest ended jobs are lost.")

    def drop_saved(self) -> None:
        for state in [one for one in self if not one.is_due]:
            self._bytes -= self._sizes.pop(state)
        self._overflowed &= bool(self._sizes)


def _size(state: SaveState) -> int:
    held = sum(_DIAGNOSIS_BYTES + _WAITING_BYTES * len(one.waiting) for one in state.diagnoses())
    if time := state.snapshot.summary.time:
        held += _TIME_ROW_BYTES * (2 + len(time.fixes) + len(time.bandwidths))
    return _ATTEMPT_BYTES + _PROCESS_BYTES * len(state.attempt.processes) + held
