import os

import pytest

from support.frameworks.catalogue import JOBS


@pytest.fixture
def job(request):
    """The job that the test's parameter names."""
    job = JOBS[request.param]
    if reason := job.unavailable():
        (pytest.fail if os.environ.get("REQUIRE_TOOLS") else pytest.skip)(reason)
    return job
