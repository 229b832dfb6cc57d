"""The system's programs that some tests need."""

import os
import shutil

import pytest


def needs(program):
    """Its path. Without it the test is skipped, except in CI."""
    if (path := shutil.which(program)) is None:
        (pytest.fail if os.environ.get("REQUIRE_TOOLS") else pytest.skip)(f"{program} is not installed")
    return path
