import pytest
import torch


@pytest.fixture(autouse=True)
def alone(monkeypatch, tmp_path):
    """With its own cache, and on one thread, since other tests need the cores."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    torch.set_num_threads(1)
