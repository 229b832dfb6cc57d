import os
import subprocess

import pytest
from hypothesis import is_hypothesis_test

from support import pins


@pytest.fixture(autouse=True)
def no_processes(monkeypatch):
    """Keep this tier quick: a test that starts a process belongs in tests/integration."""

    def refuse(*arguments, **options):
        pytest.fail("A test in tests/unit started a process. Move it to tests/integration.")

    monkeypatch.setattr(subprocess.Popen, "__init__", refuse)
    monkeypatch.setattr(os, "fork", refuse)


@pytest.fixture(autouse=True)
def pinned_verdicts(request):
    """Compare the verdicts that the test noted with its pin, if it has one."""
    pins.noted.clear()
    yield
    test, verdicts = f"{request.path.name}::{request.node.name}", list(dict.fromkeys(pins.noted))
    if request.config.getoption("repin"):
        if verdicts and not is_hypothesis_test(request.function):
            pins.load()[test] = verdicts
            pins.save()
    elif verdicts:
        assert verdicts == pins.load().get(test, verdicts), "A pinned verdict changed. See tests/support/pins.py."
