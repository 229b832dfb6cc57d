"""Runs one job, under `ccld run` or bare, and keeps all that it leaves in a folder."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from installation import CCLD, FOLDER, SITE
from machine import Machine

Diagnosis = dict[str, Any]

# A job takes 10 to 30 s. The first also compiles torch's modules, and reads its libraries from a cold disk.
_JOB_S, _FIRST_JOB_S = 75, 150
_SHORTEST_JOB_S = 15
_GRACE_S = 10
# NCCL's proxy reports an operation's end after the rank has seen it.
_SETTLE_S = 0.5
_HERE = Path(__file__).resolve().parent
# GPU images set NCCL up for their own network.
_NOT_INHERITED = (
    "NCCL_",
    "TORCH_NCCL_",
    "CCLD_",
    "CUDA_LAUNCH_BLOCKING",
    "TORCH_DEVICE_BACKEND_AUTOLOAD",
    "PYTHONDONTWRITEBYTECODE",
)
_SETTINGS = {
    "NCCL_NET": "Socket",
    "NCCL_SOCKET_IFNAME": "=lo",
    "NCCL_SOCKET_FAMILY": "AF_INET",
    "NCCL_NET_PLUGIN": "none",
    "NCCL_TUNER_PLUGIN": "none",
    "NCCL_IB_DISABLE": "1",
    "NCCL_MNNVL_ENABLE": "0",  # or the two "hosts" would find that they share an NVLink fabric
    "NCCL_CUMEM_HOST_ENABLE": "0",  # needs NUMA calls, which sandboxes refuse
    "NCCL_RAS_ENABLE": "0",  # listens on a fixed port
    "NCCL_DEBUG": "INFO",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "PYTHONUNBUFFERED": "1",
    # An image may have no bytecode for torch, and compiling it in every rank would take most of the time.
    "PYTHONPYCACHEPREFIX": str(FOLDER / "bytecode"),
}


class OutOfTime(Exception):
    pass


@dataclass(frozen=True)
class Run:
    folder: Path
    status: int | None = None  # None if it had to be ended

    @property
    def report(self) -> dict[str, Any]:
        path = self.folder / "report.json"
        return json.loads(path.read_text()) if path.exists() else {"diagnoses": []}

    @property
    def results(self) -> list[Any]:
        return [json.loads(path.read_text()) for path in sorted(self.folder.glob("result-*.json"))]

    def ending(self) -> str:
        if self.status == 0:
            return "status 0"
        logs = sorted(self.folder.glob("*.log"))
        lines = [line for log in logs for line in log.read_text(errors="replace").splitlines()]
        errors = [line.strip()[:200] for line in lines if any(word in line for word in ("Error", "Fatal", "NCCL WARN"))]
        how = "it did not end" if self.status is None else f"status {self.status}"
        return "; ".join([how, *errors[:1], f"see logs/{self.folder.name}"])


@dataclass(frozen=True)
class Bench:
    machine: Machine
    logs: Path
    deadline: float
    settings: dict[str, str]

    def is_late(self) -> bool:
        return self.deadline - time.monotonic() < _SHORTEST_JOB_S

    def run(
        self,
        script: str,
        name: str,
        *,
        program: str = "job.py",
        ranks: int = 2,
        probed: bool = True,
        awaited: Callable[[Diagnosis], bool] = lambda _: False,
        endless: bool = False,
        **settings: str,
    ) -> Run:
        """At the awaited diagnosis, an endless job is ended and any other is told."""
        if self.is_late():
            raise OutOfTime
        deadline = min(self.deadline, time.monotonic() + (_JOB_S if any(self.logs.iterdir()) else _FIRST_JOB_S))
        folder = self.logs / name
        folder.mkdir()
        environment = {key: value for key, value in os.environ.items() if not key.startswith(_NOT_INHERITED)}
        environment |= _SETTINGS | self.settings | settings | {"WORLD_SIZE": str(ranks)}
        environment["PATH"] = os.pathsep.join([str(SITE / "bin"), *os.get_exec_path()])  # for py-spy
        device = "cuda" if self.machine.gpu else "cpu"
        command = [sys.executable, _HERE / "launch.py", sys.executable, _HERE / program, script, device]
        with (
            tempfile.TemporaryDirectory(prefix="gpu-check-", dir="/dev/shm") as rings,
            open(folder / "run.log", "wb") as log,
        ):
            if probed:
                command = [*CCLD, "run", "--report", folder / "report.json", "--ring-dir", rings, "--", *command]
            process = subprocess.Popen(
                command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log, process_group=0
            )
            try:
                while process.poll() is None and time.monotonic() < deadline:
                    if any(map(awaited, Run(folder).report["diagnoses"])):
                        if endless:
                            break
                        (folder / "diagnosed").touch()
                    if len(list(folder.glob("result-*.json"))) == ranks and not (folder / "leave").exists():
                        time.sleep(_SETTLE_S)
                        _copy_rings(Path(rings), folder)
                        (folder / "leave").touch()
                    time.sleep(0.1)
                if not (folder / "leave").exists():
                    _copy_rings(Path(rings), folder)
                return Run(folder, process.poll())
            finally:
                _end(process)


def _copy_rings(rings: Path, folder: Path) -> None:
    for ring in rings.glob("*.ring"):
        with contextlib.suppress(FileNotFoundError):
            shutil.copy(ring, folder)


def _end(process: subprocess.Popen[bytes]) -> None:
    for number in (signal.SIGTERM, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, number)
            process.wait(_GRACE_S)
