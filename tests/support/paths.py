"""Folders of the checkout."""

from pathlib import Path

SUPPORT = Path(__file__).resolve().parent
SCRIPTS = SUPPORT / "scripts"
TESTS = SUPPORT.parent
RELEASED = TESTS / "released"
ROOT = TESTS.parent
