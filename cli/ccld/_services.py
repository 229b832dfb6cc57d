"""What the services share: each runs until SIGTERM or SIGINT, and tells systemd how it is."""

import contextlib
import os
import signal
import socket
import threading


class Supervisor:
    """Whoever started this process. Without systemd's NOTIFY_SOCKET it is told nothing."""

    def __init__(self) -> None:
        self.stopping = threading.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            # From a thread, since the handler may interrupt this one while it holds the event's lock.
            signal.signal(number, lambda *_: threading.Thread(target=self.stopping.set).start())
        address = os.environ.pop("NOTIFY_SOCKET", "")  # it is not for our children
        self._address = "\0" + address[1:] if address.startswith("@") else address

    def ready(self) -> None:
        self._notify("READY=1")

    def alive(self) -> None:
        """Without this for WatchdogSec, systemd restarts the service."""
        self._notify("WATCHDOG=1")

    def leaving(self) -> None:
        self._notify("STOPPING=1")

    def _notify(self, state: str) -> None:
        if self._address:
            with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as line:
                line.sendto(state.encode(), socket.MSG_DONTWAIT, self._address)


def keep_numpy_on_one_core() -> None:
    """As it loads, it would start a thread for each core, and they spin after each small product."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
