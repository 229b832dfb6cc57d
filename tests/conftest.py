import contextlib

import pytest

import nccl_rig
import network
from lab import Cluster, Lab

# Most tests only wait, and can run side by side. These files keep both cores busy, so `make test` gives each lane to
# one worker: with more at once, ranks and agents would starve, and ccld would rightly report it.
LANES = {
    "test_run.py": "launchers",
    "test_hook.py": "imports",
    "test_hook_harm.py": "imports",
    "test_command_line.py": "imports",
}


@pytest.hookimpl(tryfirst=True)  # before xdist reads the marks
def pytest_collection_modifyitems(items):
    for item in items:
        # NCCL's ranks spin while they wait.
        if lane := "nccl" if "rig" in item.fixturenames else LANES.get(item.path.name):
            item.add_marker(pytest.mark.xdist_group(lane))


@pytest.fixture
def lab(tmp_path):
    with contextlib.closing(Lab(tmp_path)) as lab:
        yield lab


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
