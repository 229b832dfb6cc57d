import importlib
import os
import subprocess
import sys

import pytest

from support.paths import TESTS


def test_with_no_gpu_the_check_says_so_and_passes_nothing(tmp_path):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OUT": str(tmp_path)}
    command = [sys.executable, TESTS / "gpu_check"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 2
    assert "--rehearse" in done.stderr
    assert not done.stdout
    assert not list(tmp_path.iterdir())


@pytest.fixture
def installation(tmp_path, monkeypatch):
    """The module, with its folders in the test's own."""
    monkeypatch.syspath_prepend(TESTS / "gpu_check")
    module = importlib.import_module("installation")
    monkeypatch.setattr(module, "ROOT", tmp_path)
    monkeypatch.setattr(module, "_sources", list)
    for name in ("WHEELS", "SITE", "BORROWED"):
        monkeypatch.setattr(module, name, tmp_path / name.lower())
    return module


def test_the_wheels_leave_out_numpy_and_may_not_exceed_40_mib(installation, monkeypatch):
    asked, sizes = [], [40 << 20, 41 << 20]

    def download(*arguments):
        asked.extend(arguments)
        installation.WHEELS.mkdir()
        with open(installation.WHEELS / "large.whl", "wb") as wheel:
            wheel.truncate(sizes.pop(0))

    monkeypatch.setattr(installation, "_pip", download)
    assert installation.prepare("3.12") == 0
    names = {argument.partition(">=")[0] for argument in asked}
    assert names & {"numpy", "grpcio", "protobuf"} == {"grpcio", "protobuf"}
    with pytest.raises(installation.CannotRun, match=r"41\.0 MiB, and at most 40"):
        installation.prepare("3.12")


@pytest.fixture
def offline(installation, monkeypatch):
    """With a pip that installs anything but numpy."""

    def install(*arguments):
        installation.SITE.mkdir(exist_ok=True)
        return "No matching distribution" if any(argument.startswith("numpy") for argument in arguments) else ""

    monkeypatch.setattr(installation, "_pip", install)
    return installation


def test_this_pythons_numpy_works_without_its_other_packages(offline):
    offline.install()
    assert sorted(link.name for link in offline.BORROWED.iterdir()) == ["numpy"]
    command = [sys.executable, "-S", "-c", "import numpy; print(numpy.linalg.det([[2.0]]))"]
    assert subprocess.check_output(command, env={"PYTHONPATH": str(offline.BORROWED)}, text=True) == "2.0\n"


@pytest.mark.parametrize(
    ("numpy", "reason"),
    [("raise ImportError('gone')", r"cannot import it \(ImportError: gone\)"), ("__version__ = '1.9.3'", "1.9.3")],
)
def test_with_no_usable_numpy_and_no_index_the_check_says_what_it_needs(offline, tmp_path, monkeypatch, numpy, reason):
    (tmp_path / "numpy").mkdir()
    (tmp_path / "numpy/__init__.py").write_text(numpy)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(offline.CannotRun, match=f"needs numpy>=.*{reason}, and no index has it"):
        offline.install()
