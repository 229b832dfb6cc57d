"""Remembers what `ccld deploy` wrote, to tell an earlier release's file from one that an operator has edited."""

import hashlib
import json
import os
from pathlib import Path

from ._environment import put


class Ledger:
    def __init__(self, root: Path, name: str) -> None:
        self._root, self._path = root, root / name
        try:
            self._digests = dict(json.loads(self._path.read_bytes()))
        except (FileNotFoundError, TypeError, ValueError):  # then every file that differs counts as edited
            self._digests = {}

    def write(self, place: str, content: bytes) -> str:
        """Returns a line that says what became of the file."""
        target, earlier, executable = self._root / place, self._digests.get(place), content.startswith(b"#!")
        present = target.read_bytes() if target.is_file() else None
        if present == content:
            outcome = f"unchanged  {target}"
        # A link is the operator's: a masked unit is one.
        elif not os.path.lexists(target) or (not target.is_symlink() and present and _digest(present) == earlier):
            put(target, content, executable=executable)
            outcome = f"{'wrote' if present is None else 'updated':<11}{target}"
        elif _digest(content) == earlier:
            outcome = f"kept       {target}, which was edited"
        else:
            put(target.with_name(f"{target.name}.new"), content, executable=executable)
            outcome = f"kept       {target}, which was edited. Merge {target.name}.new into it."
        if _digest(content) != earlier:
            self._digests[place] = _digest(content)
            put(self._path, json.dumps(self._digests, indent=1).encode(), executable=False)
        return outcome


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
