"""`ccld check --health`, whose status 1 drains a node."""

import os
import subprocess

import pytest

from support.gpus import Gpus
from support.infiniband import Ports
from support.lab import CCLD, free_port

HARDWARE_SLOWDOWN, VERSION_MISMATCH = 0x8, 18


@pytest.fixture
def gpus(tmp_path, library_dir):
    return Gpus(tmp_path, library_dir, 3)


@pytest.fixture
def ports(tmp_path):
    return Ports(tmp_path / "sys")


@pytest.fixture
def health(lab, ports):
    """Runs it, checks that the status goes with the one line, and returns the line."""

    def run(*options, **variables):
        command = lab.ccld("check", *options, "--health", **ports.variables | variables)
        command.wait()
        (line,) = command.out.splitlines()
        assert (command.returncode, command.err) == (int(line.startswith("FAULT: ")), "")
        return line

    return run


def test_no_setting_and_no_absent_part_of_ccld_is_a_fault(health, tmp_path):
    (tmp_path / "bad.toml").write_text("not TOML")
    os.mkfifo(tmp_path / "hangs.toml")
    away = "--analyzer", f"127.0.0.1:{free_port()}", "--agent-token-file", "/missing", "--ring-dir", "/proc/rings"
    assert health("--config", tmp_path / "bad.toml", *away) == "OK: 0 GPUs and 0 active ports."
    assert health(CCLD_CONFIG=tmp_path / "hangs.toml", CCLD_ANALYZER="nowhere").startswith("OK")


def test_an_output_that_cannot_be_written_is_no_fault():
    with open("/dev/full", "w") as full:
        assert subprocess.run([*CCLD, "check", "--health"], stdout=full).returncode == 0


def test_a_port_has_a_fault_only_if_it_is_needed_and_has_no_link(health, ports):
    ports.add("mlx5_0:1", "DOWN")
    ports.add("mlx5_1:1", "INIT")
    assert health() == health(NCCL_IB_HCA="mlx5_1") == "OK: 0 GPUs and 0 active ports."
    assert health(NCCL_IB_HCA="mlx5_0,mlx5_1") == "FAULT: Port mlx5_0:1 is DOWN."


def test_a_gpu_and_a_port_that_hang_do_not_hide_the_faults_of_others(health, gpus, ports):
    ports.add("mlx5_0:1")
    ports.block("mlx5_0:1")
    gpus.block(0, "nvmlDeviceGetClockInfo")
    gpus.lose(1)
    gpus.set(2, sm_mhz=495, throttle_reasons=HARDWARE_SLOWDOWN)
    line = health(**gpus.variables)
    assert line.startswith("FAULT: GPU 1") and "is throttled to 495" in line and "GPU 0" not in line


@pytest.mark.parametrize("driver", [{"nvmlInit_v2": VERSION_MISMATCH}, {"block": "nvmlInit_v2"}])
def test_a_driver_that_fails_or_hangs_is_no_fault(health, gpus, driver):
    gpus.set_driver(**driver)
    assert health(**gpus.variables).startswith("UNKNOWN: ")


def test_a_driver_that_crashes_is_no_fault(health, tmp_path):
    source = "void abort(void); int nvmlInitWithFlags(void) { abort(); }"
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libnvidia-ml.so.1"]
    subprocess.run(command, input=source, text=True, check=True)
    assert health(LD_LIBRARY_PATH=tmp_path) == "UNKNOWN: The process that reads the hardware crashed (Aborted)."
