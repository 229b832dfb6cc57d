"""tools/stand-in: a CUDA build of PyTorch on stock NCCL, with no GPU. The scripts are in nccl_rig/checks."""

import json
import os
import re
import signal
import sys

import pytest

from support.gpus import Gpus
from support.lab import wait_for
from support.paths import SUPPORT

CHECKS = SUPPORT / "nccl_rig" / "checks"

WATCH_GPUS = """
import json, pynvml, time
pynvml.nvmlInit()
while True:
    gpus = {}
    for handle in map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount())):
        gpus[pynvml.nvmlDeviceGetUUID(handle)] = [
            pynvml.nvmlDeviceGetPciInfo(handle).bus,
            [process.pid for process in pynvml.nvmlDeviceGetComputeRunningProcesses(handle)],
            pynvml.nvmlDeviceGetUtilizationRates(handle).gpu,
        ]
    print(json.dumps(gpus), flush=True)
    time.sleep(0.05)
"""


def assert_checks_pass(process, script, runs):
    results = [json.loads(line) for line in process.finish().out.splitlines()]
    failures = [f"{name}: {failure}" for name, failure in results if failure]
    assert not failures, "\n".join(failures)
    assert len(results) == runs * script.read_text().count("\ndef check_")


def test_one_gpu_follows_cudas_rules_and_computes_as_the_cpu_does(lab, stand_in):
    script = CHECKS / "device.py"
    assert_checks_pass(lab.start([*stand_in, "python", script]), script, 1)


@pytest.mark.parametrize(("ranks", "options"), [(3, []), (2, ["--local-rank"])], ids=["cuda:0", "cuda:LOCAL_RANK"])
def test_jobs_match_one_process_on_both_backends(lab, stand_in, ranks, options):
    script = CHECKS / "job.py"
    job = lab.start([*stand_in, "torchrun", "--nproc-per-node", ranks, script, "nccl", "nccl2", *options])
    assert_checks_pass(job, script, 2 * ranks)


def test_nvml_shows_each_ranks_gpu_and_whether_it_runs_a_kernel(lab, stand_in):
    machine = {"STAND_IN_MACHINE": lab.folder / "machine"}
    watcher = lab.start([*stand_in, sys.executable, "-c", WATCH_GPUS], **machine)
    stranger = lab.start([*stand_in, sys.executable, "-c", WATCH_GPUS])
    job = lab.start([*stand_in, "python", CHECKS / "utilisation.py"], **machine)
    ranks = [job.until(rf"rank {rank} has (\S+) (\d+) (\d+)\n") for rank in range(2)]

    def until_read(process, expected, readings=1):
        def seen():
            latest = process.out.split("\n")[earlier:-1][-readings:]
            return [json.loads(line) for line in latest] == [expected] * readings

        earlier = process.out.count("\n")
        wait_for(seen, lambda: f"{expected}\n{process.out[-500:]}{process.err}{job.err}")

    def until_busy(state, *percents):
        for rank in range(2):
            job.until(f"rank {rank} is {state}")
        gpus = {rank[1]: [int(rank[2]), [int(rank[3])], percent] for rank, percent in zip(ranks, percents, strict=True)}
        until_read(watcher, gpus, readings=12)  # over two sample periods
        os.kill(int(ranks[0][3]), signal.SIGSTOP)
        until_read(watcher, gpus, readings=12)
        os.kill(int(ranks[0][3]), signal.SIGCONT)
        (lab.folder / state).touch()

    until_busy("late", 100, 0)
    until_busy("queued", 100, 0)
    job.finish()
    until_read(watcher, {rank[1]: [int(rank[2]), [], 0] for rank in ranks})
    stranger.until("\n")
    assert not any(rank[1] in stranger.out for rank in ranks)


def test_the_state_file_gives_utilisation_only_where_it_is_set(lab, rig):
    gpus = Gpus(lab.folder, rig.library_dir, 2)
    gpus.set(0, utilization=97)
    script = """
import pynvml, pytest
pynvml.nvmlInit()
first, second = map(pynvml.nvmlDeviceGetHandleByIndex, (0, 1))
assert pynvml.nvmlDeviceGetUtilizationRates(first).gpu == 97
pytest.raises(pynvml.NVMLError_NotSupported, pynvml.nvmlDeviceGetUtilizationRates, second)
"""
    lab.start([sys.executable, "-c", script], **gpus.variables).finish()


def test_the_store_listens_on_loopback_and_the_users_settings_stand(lab, stand_in):
    script = """
import os, socket, torch.distributed as dist
store = dist.TCPStore("localhost", 0, 1, True)
for number in map(int, os.listdir("/proc/self/fd")):
    try:
        with socket.socket(fileno=os.dup(number)) as own:
            if own.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                print(own.getsockname()[0].removeprefix("::ffff:"))
    except OSError:
        pass
print(os.environ["NCCL_HOSTID"], os.environ["NCCL_PROTO"])
"""
    process = lab.start([*stand_in, "python3", "-c", script], NCCL_HOSTID="mine", NCCL_PROTO="LL", PYTHONPATH="/")
    assert process.finish().out.split() == ["127.0.0.1", "mine", "LL"]


def test_other_commands_run_as_they_are_and_bad_usage_is_explained(lab, stand_in):
    shell = lab.start([*stand_in, "sh", "-c", "command -v ccld && exit 3"]).finish(3)
    assert (shell.out.endswith("/ccld\n"), shell.err) == (True, "")
    assert "usage: tools/stand-in COMMAND" in lab.start(stand_in).finish(2).err
    assert "cannot run no-such-command" in lab.start([*stand_in, "no-such-command"]).finish(127).err
    unknown = lab.start([*stand_in, "true"], STAND_IN_NCCL="2.5").finish(2)
    assert re.fullmatch(r"stand-in: STAND_IN_NCCL is '2.5': choose from 2.27.7, .*\n", unknown.err)
