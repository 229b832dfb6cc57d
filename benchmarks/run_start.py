"""How much later a command starts under `ccld run`, beside the time that Python takes to start in the same run."""

import statistics
import subprocess
import sys
import time
from pathlib import Path

RUNS, TARGET_S = 20, 0.3


def start_s(*prefix: str) -> float:
    """Return the time until the command prints its first line."""
    began = time.monotonic()
    with subprocess.Popen([*prefix, "echo"], stdout=subprocess.PIPE) as command:
        assert command.stdout and command.stdout.readline()
        return time.monotonic() - began


def main() -> int:
    ccld = str(Path(sys.executable).with_name("ccld")), "run", "--"
    python = sys.executable, "-c", "import os, sys; os.execvp(sys.argv[1], sys.argv[1:])"
    runs = [[start_s(*prefix) for prefix in ((), python, ccld)] for _ in range(RUNS)]
    bare_s, python_s, ccld_s = map(statistics.median, zip(*runs, strict=True))
    slowest_s = max(run[-1] for run in runs) - bare_s
    print(
        f"ccld run adds {ccld_s - bare_s:.3f} s (slowest {slowest_s:.3f} s): {ccld_s / python_s:.1f} starts of Python"
    )
    return int(slowest_s > TARGET_S)


if __name__ == "__main__":
    sys.exit(main())
