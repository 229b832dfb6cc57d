"""A thread for questions that may never be answered."""

import logging
import threading
import time
from collections.abc import Callable
from typing import ParamSpec, TypeVar

_log = logging.getLogger("ccld.agent")
_P = ParamSpec("_P")
_T = TypeVar("_T")

# A healthy driver answers in milliseconds. It can take longer than this while contexts are being created, so
# a reader should weigh the duration.
_UNUSUAL_NS = 1_000_000_000


class Poller:
    """Repeats one look on one daemon thread, so a call that blocks costs that thread and no other.

    A look publishes by replacing attributes whole. Readers then need no lock, which a blocked thread might hold.
    """

    def __init__(self, name: str, closed: threading.Event) -> None:
        self.name = name
        self.looks = 0  # that have ended, well or not
        self._closed = closed
        self._asked_at_ns: int | None = None
        self._failure = ""

    def start(self, look: Callable[[], float | None]) -> None:
        """`look` returns the seconds to rest before the next one, or None to end."""
        threading.Thread(target=self._repeat, args=(look,), name=f"ccld {self.name}", daemon=True).start()

    def ask(self, call: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        self._asked_at_ns = time.monotonic_ns()
        try:
            return call(*args, **kwargs)
        finally:
            self._asked_at_ns = None

    def unresponsive_ns(self) -> int:
        now_ns, asked_at_ns = time.monotonic_ns(), self._asked_at_ns
        return now_ns - asked_at_ns if asked_at_ns is not None and now_ns - asked_at_ns >= _UNUSUAL_NS else 0

    def trouble(self) -> str:
        """Why the latest look told nothing, or empty."""
        reason = "a call has not returned" if self.unresponsive_ns() else self._failure
        return reason and f"{self.name}: {reason}"

    def _repeat(self, look: Callable[[], float | None]) -> None:
        rest_s: float | None = 0.0
        failures = 0
        while rest_s is not None and not self._closed.wait(rest_s):
            try:
                rest_s = look()
                self._failure, failures = "", 0
            except Exception as error:  # whatever a driver comes up with, the next look may work
                if not failures:
                    _log.debug("%s: %s", self.name, error)
                self._failure, failures = str(error) or type(error).__name__, failures + 1
                rest_s = _rest_after_s(failures)
            self.looks += 1


def _rest_after_s(failures: int) -> float:
    """A passing failure is soon tried again. A lasting one, such as a missing library, costs next to nothing."""
    return 1.0 if failures < 10 else 10.0
