"""Real processes for the tests and benchmarks: jobs, agents and analyzers, all on loopback."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import textwrap
import time
import urllib.request
from pathlib import Path

import psutil

from ccld._environment import with_probes
from ccld_probe.agent._rings import Rings

TESTS = Path(__file__).parent
TRAIN = TESTS.parent / "examples" / "train.py"
CCLD = [sys.executable, "-m", "ccld"]
# Reached only when something is wrong.
TIMEOUT_S = 90

GLOO = """
import os, signal, sys, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
"""
NCCL = """
import os, sys, time
from nccl_rig import nccl
comm = nccl.init()
rank, size = comm.rank, comm.size
"""


def wait_for(condition, describe=lambda: ""):
    deadline = time.monotonic() + TIMEOUT_S
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting\n{describe()}"
        time.sleep(0.05)
    return result


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(ranks, *script):
    place = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    return [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", ranks, *place, *script]


def verdict(diagnosis):
    named = ([rank["rank"] for rank in diagnosis[side]] for side in ("culprits", "suspects"))
    return f"{diagnosis['class']}/{diagnosis['cause']}", *named


class Process(subprocess.Popen):
    def __init__(self, command, environment, stem):
        self._out, self._err = stem.with_suffix(".out"), stem.with_suffix(".err")
        with self._out.open("w") as out, self._err.open("w") as err:
            arguments = [str(argument) for argument in command]
            super().__init__(
                arguments, env=environment, stdin=subprocess.DEVNULL, stdout=out, stderr=err, cwd=stem.parent
            )

    @property
    def out(self):
        return self._out.read_text()

    @property
    def err(self):
        return self._err.read_text()

    @property
    def said(self):
        """The first line of each thing that ccld wrote."""
        return re.findall(r"ccld: .*", self.err)

    def finish(self, status=0):
        assert self.wait(TIMEOUT_S) == status, self.out + self.err
        return self

    def until(self, pattern):
        return wait_for(lambda: re.search(pattern, self.out + self.err), lambda: self.out + self.err)

    def end(self):
        if self.poll() is None:
            with contextlib.suppress(psutil.Error):
                for child in psutil.Process(self.pid).children(recursive=True):
                    with contextlib.suppress(psutil.Error):
                        child.send_signal(signal.SIGKILL)
            self.kill()
            self.wait()


class Analyzer:
    def __init__(self, lab):
        self._lab = lab
        self.grpc, self.url = f"127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}"

    def start(self):
        database = f"sqlite:///{self._lab.folder}/ccld.db"
        self.process = self._lab.ccld("analyzer", "--grpc", self.grpc, "--http", self.url[7:], "--db", database)
        self.process.until("Analyzer ready")
        return self

    def text(self, path):
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(self.url + path, timeout=30) as answer:
            return answer.read().decode()

    def get(self, path):
        return json.loads(self.text(path))

    def jobs(self, query=""):
        return self.get(f"/v1/jobs?{query}")["jobs"]

    def diagnoses(self, query=""):
        return self.get(f"/v1/diagnoses?{query}")["diagnoses"]

    def until_diagnosed(self, query=""):
        return wait_for(lambda: self.diagnoses(query), self._lab.logs)


class Lab:
    def __init__(self, folder):
        self.folder, self.rings = folder, folder / "rings"
        self._processes = []
        inherited = ("CCLD_", "NCCL_", "SLURM", "MASTER_", "PYTHONPATH")
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith(inherited)}
        self.environment |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "PYTHONPATH": str(TESTS)}

    def close(self):
        for process in self._processes:
            process.end()

    def logs(self):
        return "\n".join(f"--- {process.args[-1][-60:]}\n{process.out}{process.err}" for process in self._processes)

    def start(self, command, **variables):
        environment = self.environment | {name: str(value) for name, value in variables.items()}
        self._processes.append(Process(command, environment, self.folder / f"process-{len(self._processes)}"))
        return self._processes[-1]

    def ccld(self, *arguments, **variables):
        return self.start([*CCLD, *arguments], **variables)

    def probed(self, command, **variables):
        return self.start(command, **(with_probes(self.environment) | {"CCLD_RING_DIR": self.rings} | variables))

    def script(self, *parts):
        path = self.folder / f"script{len(list(self.folder.glob('script*.py')))}.py"
        path.write_text("\n".join(map(textwrap.dedent, parts)))
        return path

    def analyzer(self):
        return Analyzer(self).start()

    def agent(self, analyzer, rings=None, host="node-a", **variables):
        agent = self.ccld(
            "agent", "--analyzer", analyzer.grpc, "--host", host, "--ring-dir", rings or self.rings, **variables
        )
        agent.until("Agent ready")
        return agent

    def gloo_job(self, size, body, *, port=None, each=lambda rank: {}, **variables):
        """With no launcher, so that one rank's death does not end the others."""
        command = [sys.executable, self.script(GLOO, body)]
        world = {"WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port or free_port(), **variables}
        return [self.probed(command, RANK=rank, **world, **each(rank)) for rank in range(size)]

    def nccl_job(self, rig, size, body, **variables):
        script = self.script(NCCL, body)
        meeting = script.with_suffix("")
        meeting.mkdir()
        return [
            self.probed([sys.executable, script], **(rig.env(rank, size, meeting) | variables)) for rank in range(size)
        ]

    def read_rings(self):
        """The agent's view of each rank, by number."""
        ranks = Rings(self.rings).read(time.monotonic())
        return {rank.identity.rank: rank for rank in ranks}
