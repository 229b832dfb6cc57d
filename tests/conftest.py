import pytest

import nccl_rig
from lab import Lab


@pytest.fixture
def lab(tmp_path):
    lab = Lab(tmp_path)
    yield lab
    lab.close()


@pytest.fixture(scope="session")
def rig(tmp_path_factory):
    if reason := nccl_rig.unavailable():
        pytest.skip(reason)
    return nccl_rig.build(tmp_path_factory.mktemp("rig"))
