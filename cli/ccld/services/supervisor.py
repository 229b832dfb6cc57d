"""Handles a service's stop signals, and reports its state to systemd."""

import contextlib
import os
import signal
import socket
import threading


class Supervisor:
    """Sets `stopping` on SIGTERM or SIGINT, and tells systemd the service's state if NOTIFY_SOCKET is set."""

    def __init__(self) -> None:
        self.stopping = threading.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            # Set from a new thread, because the handler may interrupt this thread while it holds the event's lock.
            signal.signal(number, lambda *_: threading.Thread(target=self.stopping.set).start())
        address = os.environ.pop("NOTIFY_SOCKET", "")  # child processes must not inherit it
        self._address = "\0" + address[1:] if address.startswith("@") else address

    def notify(self, state: str) -> None:
        """Send a state of sd_notify(3). systemd restarts a service that sends no WATCHDOG=1 within WatchdogSec."""
        if self._address:
            with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as line:
                line.sendto(state.encode(), socket.MSG_DONTWAIT, self._address)
