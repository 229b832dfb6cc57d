"""A thread that polls a source which may block for ever, such as the driver of a failed device."""

import logging
import threading
import time
from collections.abc import Callable
from typing import ParamSpec, TypeVar

_log = logging.getLogger("ccld.agent")
_P = ParamSpec("_P")
_T = TypeVar("_T")

# A healthy driver answers in milliseconds. It can take longer than this while CUDA contexts are being created, so the
# analyzer gets the duration and judges it.
_UNRESPONSIVE_AFTER_NS = 1_000_000_000


class Poller:
    """Repeats `poll` on a daemon thread of its own, so that a call which blocks stalls only that thread.

    `poll` returns the seconds until the next poll, or None to end the thread. It must publish results by replacing
    attributes whole, so that readers need no lock, which a blocked thread might hold.
    """

    def __init__(self, name: str, poll: Callable[[], float | None], closed: threading.Event) -> None:
        self.name, self._poll, self._closed = name, poll, closed
        self.polls = 0  # how many have ended, failures included
        self._thread: threading.Thread | None = None
        self._woken = threading.Event()
        self._called_at_ns: int | None = None
        self._failure = ""

    def start(self, *, poll_now: bool = False) -> None:
        """Start the thread if it is not running. With `poll_now`, a running thread stops waiting and polls."""
        if not (self._thread and self._thread.is_alive()):
            self._thread = threading.Thread(target=self._run, name=f"ccld {self.name}", daemon=True)
            self._thread.start()
        elif poll_now:
            self._woken.set()

    def call(self, function: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        """Call a function that may block, and let `unresponsive_ns` report it if it does."""
        self._called_at_ns = time.monotonic_ns()
        try:
            return function(*args, **kwargs)
        finally:
            self._called_at_ns = None

    def unresponsive_ns(self) -> int:
        """Return how long the current call has been blocked, or 0 if that is less than a second."""
        now_ns, since_ns = time.monotonic_ns(), self._called_at_ns
        return now_ns - since_ns if since_ns is not None and now_ns - since_ns >= _UNRESPONSIVE_AFTER_NS else 0

    def error(self) -> str:
        """Return why the latest poll failed, or "" if it did not."""
        reason = "a call has not returned" if self.unresponsive_ns() else self._failure
        return reason and f"{self.name}: {reason}"

    def _run(self) -> None:
        failures = 0
        while not self._closed.is_set():
            self._woken.clear()
            try:
                wait_s = self._poll()
                self._failure, failures = "", 0
            except Exception as error:  # a driver may raise anything, and the next poll may work
                if not failures:
                    _log.debug("%s: %s", self.name, error)
                self._failure, failures = str(error) or type(error).__name__, failures + 1
                wait_s = 1.0 if failures < 10 else 10.0  # so that a missing library costs almost nothing
            self.polls += 1
            if wait_s is None:
                return
            self._woken.wait(wait_s)
