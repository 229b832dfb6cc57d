"""Records a hash of each file that `ccld deploy` writes.

The next run can then tell an older release's file, which it updates, from a file that the operator edited, which it
keeps.
"""

import hashlib
import json
import os
from pathlib import Path

from ..files import install_file


class Ledger:
    def __init__(self, root: Path, name: str) -> None:
        self._root, self._path = root, root / name
        try:
            self._digests = dict(json.loads(self._path.read_bytes()))
        except (FileNotFoundError, TypeError, ValueError):  # without hashes, every file that differs counts as edited
            self._digests = {}

    def write(self, place: str, content: bytes) -> str:
        """Write one file unless the operator has edited it, and return a line that tells the user what happened."""
        target, earlier, executable = self._root / place, self._digests.get(place), content.startswith(b"#!")
        present = target.read_bytes() if target.is_file() else None
        if present == content:
            outcome = f"unchanged  {target}"
        # A symbolic link counts as an edit. For example, a masked systemd unit is a link.
        elif not os.path.lexists(target) or (not target.is_symlink() and present and _digest(present) == earlier):
            install_file(target, content, executable=executable)
            outcome = f"{'wrote' if present is None else 'updated':<11}{target}"
        elif _digest(content) == earlier:
            outcome = f"kept       {target}, which was edited"
        else:
            install_file(target.with_name(f"{target.name}.new"), content, executable=executable)
            outcome = f"kept       {target}, which was edited. Merge {target.name}.new into it."
        if _digest(content) != earlier:
            self._digests[place] = _digest(content)
            install_file(self._path, json.dumps(self._digests, indent=1).encode())
        return outcome


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
