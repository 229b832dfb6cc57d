"""Starts WORLD_SIZE ranks of a command, and ends them all when one fails.

torchrun would give them all one environment, and its store looks up host names, which can take long with no network.
"""

import os
import signal
import subprocess
import sys


def start(rank: int) -> subprocess.Popen[bytes]:
    # NCCL refuses two ranks on one GPU, unless it takes them for different hosts.
    environment = os.environ | {"RANK": str(rank), "NCCL_HOSTID": f"gpu-check-{rank}"}
    with open(f"rank-{rank}.log", "wb") as log:
        return subprocess.Popen(sys.argv[1:], env=environment, stdout=log, stderr=log)


signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
ranks = [start(rank) for rank in range(int(os.environ["WORLD_SIZE"]))]
try:
    for _ in ranks:
        if code := os.waitstatus_to_exitcode(os.wait()[1]):
            sys.exit(code if code > 0 else 128 - code)
finally:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    for process in ranks:
        process.terminate()
    for process in ranks:
        process.wait()
