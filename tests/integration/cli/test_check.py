"""`ccld check`. It runs in this process, and the children that it starts take their stand-ins from the environment."""

import json
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from ccld.check import pytorch, survey
from ccld.check.detail import check_detail
from ccld.check.gpus import check_gpus, free_gpus
from ccld.check.nccl import check_nccl, check_plugin
from ccld.check.ports import check_ports
from ccld.check.rings import check_rings
from ccld.environment import PROBE
from ccld_probe.agent.ring.location import take_directory
from support.gpus import Gpus
from support.infiniband import Ports
from support.lab import CCLD, free_port, wait_for
from support.ring_files import lock

NAMES = "pytorch nccl plugin detail ring_directory shared_memory agent stacks analyzer gpus nics launch"
IDLE, POWER_CAP, HARDWARE_SLOWDOWN, THERMAL, POWER_BRAKE = 0x1, 0x4, 0x8, 0x40, 0x80
DRIVER_NOT_LOADED, VERSION_MISMATCH = 9, 18

NO_TORCH = "raise ModuleNotFoundError(name='torch')"
# As much of a CUDA build as the check touches, with two GPUs. It notes each tensor that it makes.
CUDA_TORCH = """
import os
from types import SimpleNamespace as Has
__version__, version, distributed = "2.13.0", Has(cuda="13.0"), Has(is_available=lambda: False)
set_num_threads = lambda count: None
cpu = Has(synchronize=lambda: None)
cuda = Has(is_available=lambda: True, device_count=lambda: 2, set_device=lambda index: None, synchronize=lambda: None,
           get_device_properties=lambda index: Has(uuid=f"gpus-{index}"), get_device_name=lambda index: "H100")
def zeros(size, device):
    print(device, file=open(os.environ["TENSORS"], "a"), flush=True)
    return Has(add_=lambda other: None)
"""


@pytest.fixture(autouse=True)
def node(monkeypatch, tmp_path):
    """Sets variables, over a node that has no PyTorch and no devices."""
    for name in [name for name in os.environ if name.startswith(("CCLD_", "NCCL_", "CUDA_"))]:
        monkeypatch.delenv(name)

    def configure(torch=None, **variables):
        if torch is not None:
            (tmp_path / "torch.py").write_text(torch)
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    configure(NO_TORCH, PYTHONPATH=tmp_path, PYTHONDONTWRITEBYTECODE=1)
    configure(CCLD_SYSFS=tmp_path / "sys", CCLD_RING_DIR=tmp_path / "rings")
    return configure


@pytest.fixture
def gpus(node, tmp_path, library_dir):
    gpus = Gpus(tmp_path, library_dir, 4)
    node(**gpus.variables)
    return gpus


@pytest.fixture
def tmpfs(tmp_path):
    """With a share for three of the smallest rings."""
    (place := tmp_path / "tmpfs").mkdir()
    options = "size=19m,mode=1777"
    if subprocess.run(["mount", "-t", "tmpfs", "-o", options, "tmpfs", place], capture_output=True).returncode:
        pytest.skip("this user may not mount a tmpfs")
    yield place
    subprocess.run(["umount", "--lazy", place], check=True)


def checks_of(status, out):
    report = json.loads(out)
    checks = {check["name"]: check for check in report["checks"]}
    assert list(checks) == NAMES.split()
    assert all(bool(check["cure"]) == (check["status"] in ("failed", "warning")) for check in checks.values())
    failures = [name for name, check in checks.items() if check["status"] == "failed"]
    assert (status, report["ok"]) == (int(bool(failures)), not failures)
    return checks, failures, report["launch"]


@pytest.fixture
def check(ccld):
    return lambda *options: checks_of(*ccld("check", "--json", *options)[:2])


def said(result):
    return f"{result.status}: {' '.join(result.seen)}"


def compiled(path, source):
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", path], input=source, text=True, check=True)
    return path


def test_a_node_with_no_gpu_passes_and_is_left_as_it_was(lab):
    command = lab.ccld("check", "--json", CCLD_RING_DIR=lab.rings, CCLD_SYSFS=lab.folder).finish()
    checks, _, launch = checks_of(0, command.out)
    assert [checks[name]["status"] for name in ("pytorch", "plugin", "launch")] == ["ok"] * 3
    assert [checks[name]["status"] for name in ("nics", "analyzer", "agent")] == ["skipped"] * 3
    assert launch["sequential_us"] > 0 and launch["synchronized_us"] > 0
    assert not command.err and not lab.rings.exists()


def test_a_throttled_gpu_is_named_and_an_idle_or_capped_one_is_not(check, gpus):
    gpus.set(0, sm_mhz=345, throttle_reasons=IDLE)
    gpus.set(1, sm_mhz=1400, throttle_reasons=POWER_CAP)
    gpus.set(2, sm_mhz=495, throttle_reasons=HARDWARE_SLOWDOWN | THERMAL)
    checks, failures, launch = check()
    assert (failures, launch, checks["pytorch"]["status"]) == (["gpus"], None, "skipped")
    assert checks["gpus"]["seen"] == (
        f"GPU 2 ({gpus.uuid(2)}, PCI {gpus.pci(2)}) is throttled to 495 of 1980 MHz by a hardware slowdown and a "
        "hardware thermal slowdown. 3 GPUs with no fault."
    )


def test_a_passing_slowdown_and_an_applications_xid_fail_nothing(gpus):
    gpus.set(0, sm_mhz=345, throttle_reasons=HARDWARE_SLOWDOWN)
    gpus.set(1, throttle_reasons=POWER_BRAKE)
    gpus.set(2, pcie_width=8)

    def change():
        wait_for(lambda: gpus.calls(0, "nvmlDeviceGetMaxPcieLinkWidth"))
        gpus.wait_until_watched()
        gpus.set(0, throttle_reasons=IDLE)
        gpus.xid(3, 13)

    threading.Thread(target=change, daemon=True).start()
    result = check_gpus(survey.survey())
    assert result.status == "warning" and len(result.seen) == 4, result
    assert all(
        words in said(result) for words in ("but runs at 1980", "x8 instead of x16", "Xid 13", "1 GPU with no fault")
    )


@pytest.mark.parametrize(
    ("setting", "status", "words"),
    [
        ({"recovery": 1}, "failed", "the driver asks for a reset of the GPU"),
        ({"recovery": 2}, "failed", "the driver asks for a reboot of the node"),
        ({"recovery": 4}, "warning", "the driver asks for a reset once its work is done"),
        ({"nvmlDeviceGetClockInfo": 16}, "failed", "NVML says that it needs a reset"),
    ],
)
def test_a_gpu_that_needs_recovery_takes_no_launch(gpus, setting, status, words):
    gpus.set(0, **setting)
    found = survey.survey()
    gpu = f"GPU 0 ({gpus.uuid(0)}, PCI {gpus.pci(0)})"
    assert said(check_gpus(found)) == f"{status}: {gpu}: {words}. 3 GPUs with no fault."
    assert free_gpus(found) == [gpus.uuid(number) for number in (1, 2, 3)]


def test_lost_sick_and_silent_gpus_fail_and_take_no_launch(gpus, monkeypatch):
    monkeypatch.setattr(survey, "READ_TIMEOUT_S", 3.0)
    gpus.lose(0)
    gpus.set(1, ecc=2)
    gpus.block(2, "nvmlDeviceGetClockInfo")
    found = survey.survey()
    lost, sick, silent, _ = check_gpus(found).seen
    assert "GPU 0" in lost and "lost" in lost and "2 uncorrectable ECC" in sick
    assert gpus.uuid(2) in silent and "did not answer" in silent
    assert (check_gpus(found).status, free_gpus(found)) == ("failed", [gpus.uuid(3)])


@pytest.mark.parametrize(
    ("driver", "has_gpu", "status"),
    [
        ({"nvmlInit_v2": DRIVER_NOT_LOADED}, False, "skipped"),
        ({"nvmlInit_v2": DRIVER_NOT_LOADED}, True, "failed"),
        ({"nvmlInit_v2": VERSION_MISMATCH}, False, "failed"),
        ({"block": "nvmlInit_v2"}, False, "failed"),
    ],
)
def test_nvml_that_does_not_start(gpus, tmp_path, monkeypatch, driver, has_gpu, status):
    monkeypatch.setattr(survey, "READ_TIMEOUT_S", 3.0)
    gpus.set_driver(**driver)
    (device := tmp_path / "sys/bus/pci/devices/0000:3a:00.0").mkdir(parents=True)
    (device / "vendor").write_text("0x10de\n" if has_gpu else "0x8086\n")
    (device / "class").write_text("0x030200\n")
    assert check_gpus(survey.survey()).status == status


def test_nvml_that_crashes(node, tmp_path):
    compiled(tmp_path / "libnvidia-ml.so.1", "void abort(void); int nvmlInitWithFlags(void) { abort(); }")
    node(LD_LIBRARY_PATH=tmp_path)
    assert said(check_gpus(survey.survey())) == "failed: The process that reads the GPUs crashed (Aborted)."


def test_a_port_that_is_down_fails_only_if_it_is_needed(node, tmp_path):
    ports = Ports(tmp_path / "sys")
    ports.add("mlx5_0:1")
    ports.add("mlx5_1:1", "DOWN")
    found = survey.survey()
    assert said(check_ports(found)) == "warning: Port mlx5_1:1 is DOWN. 1 active port: mlx5_0:1."
    choices = {
        "mlx5": "warning",
        "mlx5_0,mlx5_1": "failed",
        "=mlx5_0:1": "ok",
        "^mlx5_1": "ok",
        "^=mlx5_0": "failed",
        "=mlx5": "warning",
    }
    for choice, status in choices.items():
        node(NCCL_IB_HCA=choice)
        assert check_ports(found).status == status, choice
    node(NCCL_IB_DISABLE=1)
    assert check_ports(found).status == "skipped"


def writer_makes_a_ring(directory):
    script = f"import ctypes; exit(not ctypes.CDLL({str(PROBE / 'libccld.so')!r}).ccld_open(1, 2, b''))"
    done = subprocess.run([sys.executable, "-c", script], env={"CCLD_RING_DIR": str(directory)}, capture_output=True)
    return done.returncode == 0


def test_a_ring_directory_is_full_just_when_the_writer_finds_it_so(lab, tmpfs, check):
    assert said(check_rings(tmpfs, 3)) == f"ok: {tmpfs} is writable, with room for 3 rings."
    assert said(check_rings(tmpfs, 8)).startswith(f"failed: {tmpfs} has room for only 3 of this node's 8 ranks")
    assert not list(tmpfs.iterdir())
    for _ in range(4):  # dead rings make room
        assert check_rings(tmpfs, 3).status == "ok" and writer_makes_a_ring(tmpfs)
    lock(lab, *tmpfs.iterdir())
    assert not writer_makes_a_ring(tmpfs)
    checks, failures, _ = check("--ring-dir", tmpfs)
    assert failures == ["ring_directory"] and "is full" in checks["ring_directory"]["seen"]


def test_a_read_only_ring_directory(tmpfs):
    subprocess.run(["mount", "-o", "remount,ro", tmpfs], check=True)
    for directory in (tmpfs, tmpfs / "rings"):
        assert said(check_rings(directory, 1)).startswith("failed: No ring can be written")
        assert not writer_makes_a_ring(directory)


def test_unwritable_ring_directories(tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "link").symlink_to("nowhere")
    (tmp_path / "closed").mkdir(0o555)
    for name in ("file", "file/rings", "link", "closed", "/proc/rings", "long" * 99):
        assert check_rings(tmp_path / name, 1).status == "failed", name
    assert "does not exist" in said(check_rings(tmp_path / "no/parent", 1))


def test_the_off_switch_and_a_mistaken_level(node, tmp_path):
    node(CCLD_DETAIL="kernel")
    assert said(check_detail(tmp_path)) == "warning: CCLD_DETAIL=kernel is ignored."
    (tmp_path / "off").touch()
    assert check_detail(tmp_path).cures == (f"Remove {tmp_path}/off.",)


@pytest.mark.system
def test_a_container_with_little_shared_memory(lab):
    inside = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"', "-"]
    if subprocess.run([*inside, "true"], capture_output=True).returncode:
        pytest.skip("this user may not mount a tmpfs")
    out = lab.start([*inside, *CCLD, "check", "--json"], PYTHONPATH=lab.folder).finish().out
    checks, _, _ = checks_of(0, out)
    assert "--shm-size" in checks["shared_memory"]["cure"] and "`auto`" in checks["detail"]["seen"]


def test_the_analyzer_is_tried_with_the_agents_token_and_learns_nothing(check, lab, tmp_path):
    (token := tmp_path / "token").write_text("a" * 64)
    lab.environment["CCLD_AGENT_TOKEN_FILE"] = str(token)
    analyzer = lab.analyzer()
    checks, failures, _ = check("--analyzer", analyzer.grpc)
    assert failures == ["analyzer"] and "--agent-token-file" in checks["analyzer"]["cure"]
    assert checks["agent"]["status"] == "warning"
    lock = take_directory(lab.rings)
    checks, failures, _ = check("--analyzer", analyzer.grpc, "--agent-token-file", token)
    os.close(lock)
    assert (failures, checks["analyzer"]["status"], checks["agent"]["status"]) == ([], "ok", "ok")
    assert analyzer.jobs() == analyzer.get("/v1/hosts")["hosts"] == []


def test_each_failure_has_a_cure_and_the_machines_text_stays_text(ccld, node):
    node(NCCL_PROFILER_PLUGIN="[red]\x1b[2Jother", torch="import os; os.abort()")
    status, out, err = ccld("check", "--analyzer", f"127.0.0.1:{free_port()}", "--host", "node-a")
    lines = out.splitlines()
    assert (status, err) == (1, "") and lines[-1].startswith("node-a failed 2 checks")
    assert "[red]?[2Jother" in out and "`import torch` crashed (Aborted)" in out and "is unreachable" in out
    assert all("Fix: " in lines[at + 1] for at, line in enumerate(lines) if line.startswith("failed"))


def test_bad_usage_exits_with_2(ccld):
    status, out, err = ccld("check", "--analyzer", "nowhere")
    assert (status, out, err.count("\n")) == (2, "", 1)


def test_without_py_spy_there_is_a_warning(monkeypatch, check):
    monkeypatch.setattr("ccld_probe.agent.inspection.py_spy._program", lambda: "/nowhere/py-spy")
    checks, failures, _ = check()
    assert not failures and "pip install" in checks["stacks"]["cure"]


@pytest.mark.parametrize(
    ("code", "nccl", "plugin"),
    [(2708, "warning: NCCL 2.7.8", "refuse"), (22602, "warning: NCCL 2.26.2", "refuse"),
     (22705, "ok: NCCL 2.27.5", "_v4 that"), (22809, "ok: NCCL 2.28.9", "_v5 that"), (23102, "ok: ", "_v7 that")],
)  # fmt: skip
def test_nccl_is_found_without_torch(node, tmp_path, code, nccl, plugin):
    compiled(tmp_path / "libnccl.so.2", f"int ncclGetVersion(int *code) {{ *code = {code}; return 0; }}")
    node(LD_LIBRARY_PATH=tmp_path)
    result, version = check_nccl(pytorch.ask_pytorch(None, launching=False))
    assert said(result).startswith(nccl) and plugin in said(check_plugin(version))


def test_the_plugin_that_nccl_would_get_is_the_one_that_is_loaded(node, tmp_path):
    node(NCCL_PROFILER_PLUGIN=(plugin := tmp_path / "libccld.so"))
    assert "No such file" in said(check_plugin((2, 30, 7)))
    compiled(plugin, "int nothing;")
    assert said(check_plugin((2, 30, 7))) == f"failed: {plugin} does not export ccld's ncclProfiler_v6."
    shutil.copy(PROBE / "libccld.so", plugin)
    assert check_plugin((2, 30, 7)).status == "ok"
    node(CCLD_NEXT_PROFILER="inspector")
    assert "inspector gets NCCL's events" in said(check_plugin((2, 30, 7)))
    node(NCCL_ALLGATHERV_ENABLE=0)
    assert [check_plugin(version).status for version in ((2, 28, 9), (2, 30, 7))] == ["ok", "warning"]


def test_a_launch_keeps_off_gpus_that_are_in_use(check, gpus, node, tmp_path):
    node(CUDA_TORCH, TENSORS=(tensors := tmp_path / "tensors"))
    assert check("--passive")[2] is None and not tensors.exists()
    gpus.place(4711, 0)
    assert check()[2]["device"] == "cuda:1"
    gpus.place(4711, 1, used_bytes=1)
    assert check()[2]["device"] == "cpu"
    assert tensors.read_text().split() == ["cuda:1", "cpu"]


def test_a_launch_that_hangs_is_ended(node, monkeypatch, tmp_path):
    monkeypatch.setattr(pytorch, "LIMIT_S", 3.0)
    hang = "import time; cuda.synchronize = lambda: (print(os.getpid(), file=open('pid', 'w')), time.sleep(99))"
    monkeypatch.chdir(tmp_path)
    node(CUDA_TORCH + hang, TENSORS=os.devnull)
    torch = pytorch.ask_pytorch(None, launching=True)
    assert said(pytorch.check_launch(torch, 2, None, passive=False)).endswith("cuda:0 did not finish within 3 s.")
    assert torch.facts["version"] == "2.13.0" and not Path("/proc", Path("pid").read_text().strip()).exists()


def test_if_ccld_has_no_pytorch_the_jobs_python_on_the_path_is_checked(node, tmp_path, monkeypatch):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "job"], check=True)
    (next(tmp_path.glob("job/lib/*/site-packages")) / "torch.py").write_text(CUDA_TORCH)
    node(PYTHONPATH="", PATH=tmp_path / "job/bin")
    monkeypatch.setitem(sys.modules, "torch", None)
    assert pytorch.ask_pytorch(None, launching=False).facts["cuda"] == "13.0"


def test_only_pytorch_is_imported_from_the_jobs_path(check, node, tmp_path):
    node(CUDA_TORCH)
    for module in ("json", "ctypes", "statistics", "pynvml"):
        (tmp_path / f"{module}.py").write_text("raise SystemExit('the job has a module of this name')")
    checks, failures, _ = check("--passive")
    assert not failures and "for CUDA 13.0" in checks["pytorch"]["seen"]
