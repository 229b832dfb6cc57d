"""Reads the small text files that options name, and writes files atomically."""

import os
from pathlib import Path

from .errors import BadInput

_MAX_FILE_BYTES = 1 << 20


def read_text(path: Path) -> str:
    """Read a UTF-8 file of at most 1 MiB, with or without a byte order mark. Raise BadInput for any other file."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
        if len(data) > _MAX_FILE_BYTES:
            raise BadInput(f"{path} is larger than 1 MiB. Check that it is the right file.")
        return data.decode("utf-8-sig")
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}. Check the path and its permissions.") from error
    except UnicodeDecodeError as error:
        raise BadInput(f"{path} is not UTF-8 text (at byte {error.start}). Save it as UTF-8.") from error


def replace_file(path: Path, content: bytes, mode: int | None = None) -> None:
    """Write a file under a temporary name, then rename it over `path`.

    A running job may have the old library mapped or be reading the old script, so it must not change in place. The
    temporary name is random, because several nodes may write the same file on a shared disk.
    """
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        partial.write_bytes(content)
        if mode is not None:
            partial.chmod(mode)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def install_file(path: Path, content: bytes, *, executable: bool = False) -> None:
    """Write a file atomically, creating its folders. Every user can read them, whatever the caller's umask is."""
    mask = os.umask(0o022)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(path, content, mode=0o755 if executable else 0o644)
    finally:
        os.umask(mask)
