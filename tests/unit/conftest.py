import os
import subprocess

import pytest


@pytest.fixture(autouse=True)
def no_processes(monkeypatch):
    """Keep this tier quick: a test that starts a process belongs in tests/integration."""

    def refuse(*arguments, **options):
        pytest.fail("A test in tests/unit started a process. Move it to tests/integration.")

    monkeypatch.setattr(subprocess.Popen, "__init__", refuse)
    monkeypatch.setattr(os, "fork", refuse)
