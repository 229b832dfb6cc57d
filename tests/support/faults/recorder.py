"""Has each rank of a trial write its Flight Recorder dump: when the trial asks, or as the rank exits."""

import atexit
import contextlib
import os
import threading
from pathlib import Path

FOLDER = "dumps"


def dump(name="trace_{}", stacks=False):
    from torch._C._distributed_c10d import _dump_fr_trace

    path = Path(FOLDER, name.format(os.environ["RANK"]))
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = Path(f"draft-{os.getpid()}-{threading.get_ident()}")
    draft.write_bytes(_dump_fr_trace(True, stacks, False))
    draft.replace(path)


def stand_by():
    """The thread sleeps in `open`, so that it shows the agent no sign of work."""

    def serve():
        open(bell).close()
        dump()

    os.mkfifo(bell := f"bell-{os.environ['RANK']}")
    threading.Thread(target=serve, daemon=True).start()
    atexit.register(dump)


def collect(folder, ranks):
    """From these ranks, which have either exited or can still run a thread."""
    from support.lab import wait_for  # which a rank has no need of

    for rank in ranks:
        with contextlib.suppress(OSError):
            os.close(os.open(folder / f"bell-{rank}", os.O_WRONLY | os.O_NONBLOCK))
    wait_for(lambda: all((folder / FOLDER / f"trace_{rank}").exists() for rank in ranks), lambda: folder)
    return folder / FOLDER
