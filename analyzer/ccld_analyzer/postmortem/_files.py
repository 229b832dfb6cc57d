"""Finds the files under the paths that are given, and opens compressed ones and archives. Nothing is written."""

import bz2
import gzip
import io
import lzma
import os
import stat
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple, cast

from ._evidence import Unreadable
from ._source import Source

MOST_FILES = 200_000
LARGEST_INPUT = 16 << 30  # of one file or stream, unpacked
# Dumps and logs shrink 10 to 100 times. Past the first size, only an archive within the ratio is read on.
FREE_EXPANSION, MOST_EXPANSION = 256 << 20, 250
DEEPEST_NESTING = 4
_HEAD_BYTES = 1 << 18
_DECOMPRESSORS: dict[bytes, Callable[[BinaryIO], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\0": lzma.open,
}
_DAMAGE = (EOFError, OSError, zlib.error, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile, RecursionError)


class Refused(Exception):
    """Ends the reading of all files. Its message names the cause and the cure."""


class File(NamedTuple):
    name: str
    head: bytes
    stream: BinaryIO  # from its start, head included
    written_at: float | None  # no earlier than it was first written, since a copy is later


@dataclass
class Visitor:
    read: Callable[[File], None]  # may raise Unreadable
    skip: Callable[[str, str], None]  # a name and a reason
    advance: Callable[[int], None]  # by so many bytes of the input
    files: int = 0


def find(paths: Sequence[str], skip: Callable[[str, str], None]) -> dict[str, int]:
    """Their sizes, or 0 for a stream."""
    found: dict[object, tuple[str, int]] = {}
    for path in paths:
        if path == "-" and sys.stdin is None:
            raise Refused("standard input is closed. Pipe a log into -, or give files or folders.")
        try:
            given = os.fstat(sys.stdin.fileno()) if path == "-" else os.stat(path)
        except io.UnsupportedOperation:
            found[path] = path, 0
            continue
        except OSError as error:
            raise Refused(f"cannot read {path}: {error.strerror}. Give files, folders, or - for a pipe.") from None
        for name, status in _under(path, skip) if stat.S_ISDIR(given.st_mode) else [(path, given)]:
            found.setdefault((status.st_dev, status.st_ino), (name, status.st_size))
            if len(found) > MOST_FILES:
                raise Refused(f"{path} has over {MOST_FILES:,} files. Give the folder that holds one job's.")
    return dict(found.values())


def _under(path: str, skip: Callable[[str, str], None]) -> Iterator[tuple[str, os.stat_result]]:
    for folder, folders, names in os.walk(path, onerror=lambda error: skip(error.filename, _denied(error))):
        folders[:] = sorted(set(folders) - {".git"})
        for link in filter(os.path.islink, (os.path.join(folder, name) for name in folders)):
            skip(link, "it is a link to a folder, which is followed only if it is given")
        for name in (os.path.join(folder, name) for name in sorted(names)):
            try:
                if stat.S_ISREG((status := os.stat(name)).st_mode):
                    yield name, status
                else:
                    skip(name, "it is not a regular file")
            except OSError as error:
                skip(name, _denied(error))


def _denied(error: OSError) -> str:
    return f"it cannot be read ({error.strerror})"


def _damaged(error: Exception) -> str:
    return f"it is cut off or damaged ({str(error)[:100]})"


def visit(path: str, size: int, visitor: Visitor) -> None:
    opening = _Opening("standard input" if path == "-" else path, visitor)
    try:
        if size > LARGEST_INPUT:
            visitor.skip(path, f"it is over {LARGEST_INPUT >> 30} GiB; give its last part, with `tail -c 1G`")
        elif path == "-":
            opening.open(opening.name, Source(sys.stdin.buffer.read, opening.take), None)
        elif path.lower().endswith(".zip") and zipfile.is_zipfile(path):
            opening.take(size)
            opening.unzip(path)
        else:
            with open(path, "rb", buffering=0) as file:
                written_at = os.fstat(file.fileno()).st_mtime if size else None
                opening.open(path, Source(file.read, opening.take), written_at)
    except OSError as error:
        visitor.skip(path, _denied(error))
    visitor.advance(max(size - opening.taken, 0))


class _Opening:
    """Of one file that was found, and all that is inside it."""

    def __init__(self, name: str, visitor: Visitor) -> None:
        self.name, self._visitor, self.taken, self._unpacked = name, visitor, 0, [0] * DEEPEST_NESTING

    def take(self, count: int) -> None:
        self.taken += count
        self._visitor.advance(count)
        if self.taken > LARGEST_INPUT:
            raise Refused(f"{self.name} is over {LARGEST_INPUT >> 30} GiB. Give its last part, with `tail -c 1G`.")

    def open(self, name: str, source: Source, written_at: float | None, depth: int = 0) -> None:
        try:
            head, stream = source.peek(_HEAD_BYTES), cast(BinaryIO, io.BufferedReader(source))
            if unpack := next((opener for magic, opener in _DECOMPRESSORS.items() if head.startswith(magic)), None):
                self.open(name, self._inside(name, unpack(stream), depth), written_at, depth + 1)
            elif head[257:262] == b"ustar":
                self._untar(name, stream, depth)
            else:
                self._visitor.read(File(name, head, stream, written_at))
        except Unreadable as reason:
            self._visitor.skip(name, str(reason))
        except _DAMAGE as error:
            self._visitor.skip(name, _damaged(error))

    def unzip(self, path: str) -> None:
        try:
            with zipfile.ZipFile(path) as archive:
                for member in filter(lambda member: not member.is_dir(), archive.infolist()):
                    self._count_file()
                    with archive.open(member) as stream:
                        self.open(name := f"{path}/{member.filename}", self._inside(name, stream, 0), None, 1)
        except (*_DAMAGE, RuntimeError, ValueError) as error:
            self._visitor.skip(path, f"it is damaged or encrypted ({str(error)[:100]})")

    def _untar(self, name: str, stream: BinaryIO, depth: int) -> None:
        with tarfile.open(fileobj=stream, mode="r|", bufsize=1 << 16) as archive:
            while member := archive.next():
                self._count_file()
                if member.isfile() and (inner := archive.extractfile(member)):
                    # Most formats keep whole seconds.
                    own, written_at = f"{name}/{member.name[-300:]}", member.mtime + 1
                    self.open(own, self._inside(own, inner, depth), written_at, depth + 1)
                archive.members.clear()  # type: ignore[attr-defined]

    def _count_file(self) -> None:
        self._visitor.files += 1
        if self._visitor.files > MOST_FILES:
            raise Refused(f"{self.name} has over {MOST_FILES:,} files. Unpack it, and give one job's.")

    def _inside(self, name: str, stream: Any, depth: int) -> Source:
        if depth >= DEEPEST_NESTING:
            raise Refused(f"{self.name} has archives within archives, over {DEEPEST_NESTING} deep. Unpack it first.")

        def count(more: int) -> None:
            self._unpacked[depth] += more
            if self._unpacked[depth] > min(max(FREE_EXPANSION, MOST_EXPANSION * self.taken), LARGEST_INPUT):
                raise Refused(
                    f"{self.name} expands to over {MOST_EXPANSION} times its size, or over {LARGEST_INPUT >> 30} GiB. "
                    "If you trust it, unpack it and give its files."
                )

        def read(size: int) -> bytes:
            """What comes before the damage is of use."""
            try:
                return bytes(stream.read1(size))
            except _DAMAGE as error:
                self._visitor.skip(name, _damaged(error))
                return b""

        return Source(read, count)
