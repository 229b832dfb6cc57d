"""The ranks that the agent inspects. Only watched time proves a stall, so the list outlasts an analyzer restart."""

from collections.abc import Hashable, Iterable
from typing import Generic, TypeVar

_Subject = TypeVar("_Subject", bound=Hashable)

# A new analyzer first waits up to 8 s for all of a job's agents, and only then asks.
_ASKS_AGAIN_WITHIN_S = 15.0
# After this long with no analyzer, the agent stops watching.
_KEPT_S = 600.0


class WatchList(Generic[_Subject]):
    """The ranks that the analyzer asks about now, and those that it asked about before its stream broke."""

    def __init__(self) -> None:
        self._asked: set[_Subject] = set()
        self._carried: dict[_Subject, float] = {}  # with the time at which its stream ended
        self._connected_at: float | None = None

    def change_stream(self, now: float, *, connected: bool) -> None:
        self._carried |= dict.fromkeys(self._asked, now)
        self._asked, self._connected_at = set(), now if connected else None

    def update(self, asked: Iterable[_Subject], now: float) -> set[_Subject]:
        """Record the current request, and return everything that must be watched."""
        self._asked = set(asked)
        if self._connected_at is not None and now - self._connected_at > _ASKS_AGAIN_WITHIN_S:
            self._carried = {}
        self._carried = {one: at for one, at in self._carried.items() if one not in self._asked and now - at < _KEPT_S}
        return self._asked | self._carried.keys()
