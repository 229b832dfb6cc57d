"""The jobs, and how a user launches each."""

import base64
import functools
import importlib.util
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from support.lab import free_port

_SCRIPTS = Path(__file__).with_name("jobs")
_OFFLINE = {"HF_HUB_OFFLINE": 1, "HF_HUB_DISABLE_TELEMETRY": 1}
# Ray asks cloud metadata addresses even with usage statistics off, unless its home has a cluster's description. So it
# gets such a home, and a network namespace that has only loopback.
_ONLY_LOOPBACK = "unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"


def _torchrun(ranks):
    place = "--master-addr", "127.0.0.1", "--master-port", free_port()
    return "-m", "torch.distributed.run", "--nproc-per-node", ranks, *place


def _accelerate(ranks):
    # --multi_gpu is its way to start several processes on one node, with or without GPUs.
    place = "--num_machines", 1, "--num_processes", ranks, "--main_process_port", free_port()
    return "-m", "accelerate.commands.launch", "--multi_gpu", *place, "--mixed_precision=no", "--dynamo_backend=no"


def _deepspeed(ranks):
    # What the `deepspeed` command starts on each node. That command would count CPU sockets as devices.
    world = base64.urlsafe_b64encode(json.dumps({"localhost": list(range(ranks))}).encode()).decode()
    place = "--world_info", world, "--master_addr", "127.0.0.1", "--master_port", free_port()
    return "-m", "deepspeed.launcher.launch", *place


def _itself(ranks):
    return ()


@dataclass(frozen=True)
class Job:
    script: str
    launcher: Callable[[int], tuple] = _torchrun
    ranks: int = 3
    steps: int = 150  # for a test: enough for every phase, and for the rules on slowdowns to judge
    step_s: float = 0.1
    stretch: float = 1.0  # the job's duration over its steps' time, which pauses lengthen
    arguments: tuple = ()
    package: str = "torch"

    def unavailable(self):
        """Say why the job cannot run here, or give None if it can."""
        if importlib.util.find_spec(self.package) is None:
            return f"{self.package} is not installed: run `make test-frameworks`"
        return _cannot_confine() if self.package == "ray" else None

    def start(self, lab, folder, *, before=(), python=sys.executable, **settings):
        """Start the job behind the command `before`. It writes to `folder`, and `script` lists the settings."""
        folder.mkdir()
        command = [*before, python, *self.launcher(self.ranks), _SCRIPTS / self.script, *self.arguments]
        variables = {"FOLDER": folder, "RANKS": self.ranks, "STEPS": self.steps, "STEP_S": self.step_s}
        variables |= _OFFLINE | {"MASTER_PORT": free_port(), "TORCHINDUCTOR_CACHE_DIR": lab.folder.parent / "inductor"}
        variables |= settings
        if self.package == "ray":  # last, so that no setting undoes it
            command, variables = [*_ONLY_LOOPBACK, *command], variables | _ray_variables(lab)
        return lab.start(command, **variables)


JOBS = {
    "trainer": Job("hf_trainer.py", _accelerate, steps=75, step_s=0.2, stretch=1.1, package="accelerate"),
    "lightning": Job("lightning_ddp.py", _itself, stretch=1.15, package="lightning"),
    "zero3": Job("zero3.py", _deepspeed, steps=100, step_s=0.15, package="deepspeed"),
    "compiled": Job("compiled.py"),
    "fsdp_tp": Job("fsdp_tp.py", ranks=4, steps=75, step_s=0.2),
    "pipeline": Job("pipeline.py", steps=75, step_s=0.2),
    "save_on_thread": Job("background_save.py", arguments=("thread",)),
    "save_in_process": Job("background_save.py", steps=200, arguments=("process",)),
    "experts": Job("experts.py", ranks=4),
    "ray": Job("ray_train.py", _itself, ranks=2, package="ray"),
    "rollouts": Job("rollouts.py", steps=40, stretch=5.75),
}


@functools.cache
def _cannot_confine():
    tried = subprocess.run(["env", *_ONLY_LOOPBACK, "true"], capture_output=True, text=True)
    return f"Ray runs only in a network namespace: {tried.stderr.strip()}" if tried.returncode else None


def _ray_variables(lab):
    # Not in the lab's folder, whose path is too long for Ray's sockets.
    home = Path(lab.closing(tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True)))
    (home / "ray_bootstrap_config.yaml").write_text("provider:\n  type: local\n")
    return {"HOME": home, "RAY_USAGE_STATS_ENABLED": 0, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": 0}
