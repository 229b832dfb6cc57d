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


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Compare the verdicts that a passing test noted with its pin, if it has one."""
    pins.noted.clear()
    yield
    test, verdicts = f"{item.path.name}::{item.name}", list(dict.fromkeys(pins.noted))
    if not item.config.getoption("repin"):
        assert verdicts == pins.load().get(test, verdicts), "A pinned verdict changed. See tests/support/pins.py."
    elif verdicts and not is_hypothesis_test(item.function):
        pins.load()[test] = verdicts
        pins.save()
