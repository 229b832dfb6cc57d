"""Attempts that the analyzer has forgotten, and that wait for the database to come back."""

import logging
from collections.abc import Iterator

from ..monitor.job_monitor import Followed

_log = logging.getLogger("ccld.analyzer")

MOST_BYTES = 128 << 20
# Roughly, of Python's objects.
_ATTEMPT_BYTES, _DIAGNOSIS_BYTES, _PROCESS_BYTES, _WAITING_BYTES, _TIME_ROW_BYTES = 4096, 8192, 100, 40, 1024


class Backlog:
    def __init__(self) -> None:
        self._sizes: dict[Followed, int] = {}
        self._bytes = 0
        self._overflowed = False

    def __iter__(self) -> Iterator[Followed]:
        return iter(self._sizes)

    def add(self, followed: Followed) -> None:
        """When it is full the oldest attempt goes, one with no diagnosis first."""
        if not followed.is_due:
            return
        self._sizes[followed] = size = _size(followed)
        self._bytes += size
        while self._bytes > MOST_BYTES:
            self.discard(next((one for one in self if not one.unsaved), None) or next(iter(self)))
            if not self._overflowed:
                self._overflowed = True
                _log.warning("The database has been away for so long that the oldest ended jobs are lost.")

    def discard(self, followed: Followed) -> None:
        self._bytes -= self._sizes.pop(followed, 0)

    def prune(self) -> None:
        """Lets go of those that have been saved."""
        for followed in [one for one in self if not one.is_due]:
            self.discard(followed)
        self._overflowed &= bool(self._sizes)


def _size(followed: Followed) -> int:
    diagnoses = {one.id: one for one in followed.ledger.diagnoses} | followed.unsaved
    held = sum(_DIAGNOSIS_BYTES + _WAITING_BYTES * len(one.waiting) for one in diagnoses.values())
    if time := followed.summary.time:
        held += _TIME_ROW_BYTES * (2 + len(time.fixes) + len(time.bandwidths))
    return _ATTEMPT_BYTES + _PROCESS_BYTES * len(followed.attempt.processes) + held
