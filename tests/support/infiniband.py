"""InfiniBand ports for an agent to find, in a folder that stands in for /sys.

ports = Ports(lab.folder / "sys")
ports.add("mlx5_0:1")
lab.agent(analyzer, **ports.variables)
ports.wait_until_watched("mlx5_0:1")
ports.set_state("mlx5_0:1", "DOWN")
"""

import contextlib
import os

from support.lab import wait_for

_STATES = {"DOWN": 1, "INIT": 2, "ARMED": 3, "ACTIVE": 4, "ACTIVE_DEFER": 5}
_COUNTERS = {
    "counters": ("link_downed", "link_error_recovery", "symbol_error", "port_rcv_errors", "port_xmit_data"),
    "hw_counters": ("local_ack_timeout_err", "rnr_nak_retry_err"),
}
_FOLDERS = {counter: folder for folder, counters in _COUNTERS.items() for counter in counters}


class Ports:
    def __init__(self, root):
        self._root = root
        (root / "class/infiniband").mkdir(parents=True)
        self.variables = {"CCLD_SYSFS": str(root)}

    def add(self, port, state="ACTIVE", **totals):
        self.set_counters(port, **dict.fromkeys(_FOLDERS, 0) | totals)
        self.set_state(port, state)

    def remove(self, port):
        self._path(port).rename(self._root / f"removed {port}")

    def set_state(self, port, state):
        self._write(self._path(port) / "state", f"{_STATES[state]}: {state}")

    def set_counters(self, port, **totals):
        for counter, total in totals.items():
            self._write(self._path(port) / _FOLDERS[counter] / counter, total)

    def block(self, port):
        """From now on, a read of its state never returns."""
        self._make_pipe(self._path(port) / "state")

    def wait_until_watched(self, port):
        """Until an agent has seen an active port and its counters as they are, and so can date what happens next."""
        # The agent reads this counter last, and a pipe opens for writing only once it has a reader.
        last = self._path(port) / "hw_counters/rx_icrc_encapsulated"
        self._make_pipe(last)

        def reached():
            with contextlib.suppress(OSError):
                return os.open(last, os.O_WRONLY | os.O_NONBLOCK)

        pipe = wait_for(reached)
        last.unlink()
        os.close(pipe)

    def _path(self, port):
        device, number = port.split(":")
        return self._root / "class/infiniband" / device / "ports" / number

    def _write(self, path, value):
        path.parent.mkdir(parents=True, exist_ok=True)
        (self._root / "draft").write_text(f"{value}\n")
        (self._root / "draft").replace(path)

    def _make_pipe(self, path):
        os.mkfifo(self._root / "draft")
        (self._root / "draft").replace(path)
