"""Real processes for the tests and benchmarks: jobs, agents and analyzers, all on loopback."""

import contextlib
import errno
import functools
import itertools
import json
import math
import os
import random
import re
import signal
import socket
import subprocess
import sys
import textwrap
import time
import urllib.request

import psutil

from ccld.environment import with_probes
from ccld_probe.agent.ranks.rings import Rings
from support.fork_server import ForkServer, settled_at_start
from support.paths import ROOT, TESTS

TRAIN = ROOT / "examples" / "train.py"
CCLD = [sys.executable, "-m", "ccld"]
# Reached only when something is wrong.
TIMEOUT_S = 90
# Below the range from which the kernel gives out ports, where a parallel test's socket could take one first.
PORTS = range(20_000, 32_000)
_NO_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))

GLOO = """
import os, signal, sys, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
"""
NCCL = """
import os, sys, time
from support.nccl_rig import nccl
comm = nccl.init()
rank, size = comm.rank, comm.size
"""


def wait_for(condition, describe=lambda: "", every_s=0.05):
    deadline = time.monotonic() + TIMEOUT_S
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting\n{describe()}"
        time.sleep(every_s)
    return result


_claims = []


def free_port():
    """No other test gets it while this process lives: a name in the abstract socket namespace is the claim."""
    while True:
        port, claim = random.SystemRandom().choice(PORTS), socket.socket(socket.AF_UNIX)
        try:
            claim.bind(f"\0ccld-test-port-{port}")
            socket.create_server(("127.0.0.1", port)).close()
        except OSError as error:
            claim.close()
            if error.errno != errno.EADDRINUSE:
                raise
        else:
            _claims.append(claim)
            return port


def helper_of(run, name):
    """The watcher or the witness of the `ccld run` with this pid."""

    def find():
        with contextlib.suppress(psutil.Error):
            children = psutil.Process(run).children()
            return next((one for one in children if one.name() == name and one.status() != "zombie"), None)

    return wait_for(find)


def torchrun(ranks, *script):
    place = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    return [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", ranks, *place, *script]


def verdict(diagnosis):
    named = ([rank["rank"] for rank in diagnosis[side]] for side in ("culprits", "suspects"))
    return f"{diagnosis['class']}/{diagnosis['cause']}", *named


def _plain_environment():
    inherited = ("CCLD_", "NCCL_", "SLURM", "MASTER_", "PYTHONPATH")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(inherited)}
    return environment | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "PYTHONPATH": str(TESTS)}


@functools.cache
def _fork_environment():
    return with_probes(_plain_environment())


@functools.cache
def _fork_server():
    return ForkServer(_fork_environment())


class _Logged:
    """What a test does with a process, however it was started."""

    @property
    def out(self):
        return self._out.read_text()

    @property
    def err(self):
        return self._err.read_text()

    @property
    def said(self):
        """The first line of each thing that ccld wrote, but for the address of its page and its closing summary."""
        return re.findall(r"ccld: (?!status page: |where the time went |the verdict on job ).*", self.err)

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


class Process(_Logged, subprocess.Popen):
    def __init__(self, command, environment, stem):
        self._out, self._err = stem.with_suffix(".out"), stem.with_suffix(".err")
        with self._out.open("w") as out, self._err.open("w") as err:
            arguments = [str(argument) for argument in command]
            super().__init__(
                arguments, env=environment, stdin=subprocess.DEVNULL, stdout=out, stderr=err, cwd=stem.parent
            )


class Fork(_Logged):
    """A child of the fork server, with as much of Popen as tests use."""

    def __init__(self, script, environment, stem, namespace):
        self._out, self._err, self._status = (stem.with_suffix(suffix) for suffix in (".out", ".err", ".status"))
        self._out.touch()
        self._err.touch()
        self.args = [str(script)]
        self.pid = _fork_server().fork(script, environment, stem, namespace)

    def poll(self):
        return int(self._status.read_text()) if self._status.exists() else None

    returncode = property(poll)

    def wait(self, timeout=math.inf):
        deadline = time.monotonic() + timeout
        while self.poll() is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired(self.args, timeout)
            time.sleep(0.01)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


class Analyzer:
    def __init__(self, lab, database=None):
        self._lab, self._database = lab, database or f"sqlite:///{lab.folder}/ccld.db"
        self.grpc, self.url = f"127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}"

    def start(self, ccld=CCLD):
        self.process = self._lab.start(
            [*ccld, "analyzer", "--grpc", self.grpc, "--http", self.url[7:], "--db", self._database]
        )
        self.process.until("Analyzer ready")
        return self

    def text(self, path):
        with _NO_PROXY.open(self.url + path, timeout=30) as answer:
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
        self._owned = contextlib.ExitStack()
        self.environment = _plain_environment()

    def close(self):
        for process in self._processes:
            process.end()
        self._owned.close()

    def closing(self, thing):
        """Has it closed after the lab's processes have ended."""
        return self._owned.enter_context(thing)

    def logs(self):
        return "\n".join(f"--- {process.args[-1][-60:]}\n{process.out}{process.err}" for process in self._processes)

    def start(self, command, **variables):
        self._processes.append(Process(command, self._with(variables), self._next_stem()))
        return self._processes[-1]

    def ccld(self, *arguments, **variables):
        return self.start([*CCLD, *arguments], **variables)

    def probed(self, command, **variables):
        return self.start(command, **(self._probes() | variables))

    def forked(self, script, *, namespace=None, **variables):
        """As `probed`, with torch already imported, unless the variables need a new interpreter."""
        environment = self._with(self._probes() | variables)
        if settled_at_start(environment) != settled_at_start(_fork_environment()):
            entering = ["nsenter", f"--net={namespace}"] if namespace else []
            return self.probed([*entering, sys.executable, script], **variables)
        self._processes.append(Fork(script, environment, self._next_stem(), namespace))
        return self._processes[-1]

    def script(self, *parts):
        path = self.folder / f"script{len(list(self.folder.glob('script*.py')))}.py"
        path.write_text("\n".join(map(textwrap.dedent, parts)))
        return path

    def analyzer(self, database=None):
        return Analyzer(self, database).start()

    def agent(self, analyzer, rings=None, host="node-a", **variables):
        agent = self.ccld(
            "agent", "--analyzer", analyzer.grpc, "--host", host, "--ring-dir", rings or self.rings, **variables
        )
        agent.until("Agent ready")
        return agent

    def ranks(self, size, script, *, port=None, each=lambda rank: {}, fresh=False, network=None, **variables):
        """With no launcher, so that one rank's death does not end the others.

        They are forks, unless `fresh`. On a `network`, each is on the host of its own number.
        """
        world = {"WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port or free_port()}
        world |= (network.variables if network else {}) | variables

        def start(rank, **own):
            if not fresh:
                return self.forked(script, namespace=network and network.namespace(rank), **own)
            return self.probed(_python(script, network, rank), **own)

        return [start(rank, RANK=rank, **(world | each(rank))) for rank in range(size)]

    def gloo_job(self, size, body, **options):
        return self.ranks(size, self.script(GLOO, body), **options)

    def nccl_job(self, rig, size, body, *, before="", network=None, **variables):
        script = self.script(before, NCCL, body)
        meeting = script.with_suffix("")
        meeting.mkdir()
        if network:
            variables["NCCL_SOCKET_IFNAME"] = network.variables["NCCL_SOCKET_IFNAME"]
        return [
            self.probed(_python(script, network, rank), **(rig.env(rank, size, meeting) | variables))
            for rank in range(size)
        ]

    def read_rings(self):
        """The agent's view of each rank, by number."""
        ranks = Rings(self.rings).read(time.monotonic())
        return {rank.identity.rank: rank for rank in ranks}

    def _probes(self):
        return with_probes(self.environment) | {"CCLD_RING_DIR": self.rings}

    def _with(self, variables):
        return self.environment | {name: str(value) for name, value in variables.items()}

    def _next_stem(self):
        return self.folder / f"process-{len(self._processes)}"


def _python(script, network, host):
    command = [sys.executable, script]
    return network.inside(host, command) if network else command


class Cluster:
    """An analyzer and node-a's agent, to be shared by jobs that each have a name of their own."""

    def __init__(self, lab):
        self.lab = lab
        self.analyzer = lab.analyzer()
        lab.agent(self.analyzer)
        self._numbers = itertools.count()

    def admit(self):
        """The variables of one more job."""
        return {"CCLD_JOB": f"job-{next(self._numbers)}", "CCLD_RING_DIR": self.lab.rings}
