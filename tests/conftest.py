import contextlib
import gc
import os
import shutil
import subprocess
import sys

import pytest

from ccld.main import main
from support import nccl_rig
from support.lab import Cluster, Lab
from support.nccl_rig import stand_in as stand_in_tool
from support.paths import ROOT, TESTS
from support.system import network, postgres

# Its jobs take both cores, and some need packages that .venv lacks. It runs only when it is named.
collect_ignore = ["frameworks"]

# Most tests only wait, and can run side by side. These files keep both cores busy, so `make test` gives each lane to
# one worker: with more at once, ranks and agents would starve, and ccld would rightly report it.
LANES = {
    "test_run.py": "launchers",
    "test_demo.py": "launchers",
    "test_dcp_examples.py": "launchers",
    "test_dcp_hugging_face.py": "launchers",
    "test_dcp_hf_trainer.py": "launchers",
    "test_dcp_lightning.py": "launchers",
    "test_dcp_watched.py": "launchers",
    "test_hook.py": "imports",
    "test_hook_harm.py": "imports",
    "test_command_line.py": "imports",
    "test_dcp_gradients.py": "trainer",
    "test_dcp_streams.py": "trainer",
    "test_page.py": "page",  # or each worker would start a browser
    # These share a PostgreSQL server, which each worker would have to make for itself.
    "test_store.py": "postgres",
    "test_hosts.py": "postgres",
    "test_events.py": "postgres",
    "test_saving.py": "postgres",
    "test_outages.py": "postgres",
    "test_recovery.py": "postgres",
}

# These need namespaces, cgroups, PostgreSQL, or the stand-ins for CUDA and NVML.
SYSTEM_FIXTURES = {"hosts", "memory", "pauser", "postgres_server", "rig", "library_dir", "stand_in"}


def pytest_addoption(parser):
    parser.addoption("--repin", action="store_true", help="write the pinned verdicts of tests/unit again; not with -n")


@pytest.hookimpl(tryfirst=True)  # before xdist reads the marks
def pytest_collection_modifyitems(items):
    for item in items:
        # NCCL's ranks spin while they wait.
        if lane := "nccl" if {"rig", "stand_in"} & set(item.fixturenames) else LANES.get(item.path.name):
            item.add_marker(pytest.mark.xdist_group(lane))
        if "stand_in" in item.fixturenames:
            item.add_marker(pytest.mark.stand_in)
        uses_system = SYSTEM_FIXTURES & set(item.fixturenames) or item.get_closest_marker("alone")
        if uses_system or item.path.is_relative_to(TESTS / "system"):
            item.add_marker(pytest.mark.system)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    gc.disable()  # imports leave little garbage
    try:
        return (yield)
    finally:
        gc.freeze()  # or each full collection in a simulation would walk every module and test
        gc.enable()


@pytest.fixture
def lab(tmp_path):
    with contextlib.closing(Lab(tmp_path)) as lab:
        yield lab


@pytest.fixture
def ccld(monkeypatch, capsys, tmp_path):
    """The command, in this process. It returns the status, and what was printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setattr("ccld.output.messages.log_to_stderr", lambda level: None)

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["ccld", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, *capsys.readouterr()

    return call


@pytest.fixture(scope="session")
def shared_cluster(tmp_path_factory):
    with contextlib.closing(Lab(tmp_path_factory.mktemp("cluster"))) as lab:
        yield Cluster(lab)


@pytest.fixture
def cluster(shared_cluster):
    yield shared_cluster
    print(shared_cluster.lab.logs())  # shown if the test failed


@pytest.fixture
def hosts():
    """A private network of seven."""
    if reason := network.unavailable():
        pytest.skip(reason)
    with network.Network(7) as made:
        yield made


@pytest.fixture(scope="session")
def rig(tmp_path_factory):
    if reason := nccl_rig.unavailable():
        pytest.skip(reason)
    return nccl_rig.build(tmp_path_factory.mktemp("rig"))


@pytest.fixture(scope="session")
def library_dir(tmp_path_factory):
    """The folder of the stand-in for NVML."""
    if shutil.which("cc") is None:
        pytest.skip("the NVML stand-in needs a C compiler named cc")
    return nccl_rig.build(tmp_path_factory.mktemp("nvml")).library_dir


@pytest.fixture(scope="session")
def stand_in():
    """The words to put before a command, for its `python` and `torchrun` to be a CUDA build of PyTorch."""
    if reason := stand_in_tool.unavailable():
        (pytest.fail if os.environ.get("REQUIRE_TOOLS") else pytest.skip)(reason)
    prefix = [str(ROOT / "tools/stand-in")]
    built = subprocess.run([*prefix, "true"], capture_output=True, text=True)
    if built.returncode:
        pytest.fail(built.stderr)
    return prefix


@pytest.fixture(scope="session")
def postgres_server():
    """A test that stops it starts it again."""
    if reason := postgres.unavailable():
        (pytest.fail if os.environ.get("REQUIRE_POSTGRES") else pytest.skip)(reason)
    with contextlib.closing(postgres.Postgres()) as server:
        yield server.start()


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.system)])
def database(request, tmp_path):
    """The URL of an empty one."""
    if request.param == "sqlite":
        yield f"sqlite:///{tmp_path}/ccld.db"
    else:
        server = request.getfixturevalue("postgres_server")
        yield (url := server.new_database())
        server.drop(url)


@pytest.fixture
def sqlite(tmp_path):
    return f"sqlite:///{tmp_path}/ccld.db"


@pytest.fixture
def start():
    """Starts an analyzer in this process, on a database's URL."""
    from support import analyzers  # it takes a second, which xdist would spend before it starts any worker

    with analyzers.starting() as start:
        yield start
