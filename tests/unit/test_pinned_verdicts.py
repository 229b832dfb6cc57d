"""A hook in conftest.py compares each test's verdicts with its pin. This file guards the pins themselves."""

import re

from support import pins
from support.paths import TESTS


def test_no_pin_has_lost_its_test():
    tests = {
        f"{path.name}::{name}"
        for path in (TESTS / "unit").rglob("test_*.py")
        for name in re.findall(r"^def (test_\w+)", path.read_text(), re.MULTILINE)
    }
    pinned = {test.partition("[")[0] for test in pins.load()}
    assert pinned and pinned <= tests, pinned - tests
