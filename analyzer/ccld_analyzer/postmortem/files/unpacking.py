"""Finds the files under the given paths, and unpacks compressed files and archives in memory."""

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

from ..evidence import Unreadable
from .counted_stream import CountedStream

MAX_FILES = 200_000
MAX_INPUT_BYTES = 16 << 30  # of one file or stream, unpacked
# Dumps and logs compress 10 to 100 times. An archive is refused when it expands beyond both this size and this ratio.
FREE_EXPANSION_BYTES, MAX_EXPANSION = 256 << 20, 250
MAX_NESTING = 4
_HEAD_BYTES = 1 << 18
_DECOMPRESSORS: dict[bytes, Callable[[BinaryIO], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\0": lzma.open,
}
_DAMAGE = (EOFError, OSError, zlib.error, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile, RecursionError)


class Refused(Exception):
    """Raised when the input as a whole cannot be diagnosed. The message gives the cause and the fix."""


class File(NamedTuple):
    name: str
    head: bytes
    stream: BinaryIO  # from the start of the file, including `head`
    written_at: float | None  # an upper bound, because a copy of a file has a later time


@dataclass
class Visitor:
    """The callbacks that receive the unpacked files, and a count of the files found in archives."""

    read: Callable[[File], None]  # may raise Unreadable
    skip: Callable[[str, str], None]  # takes a name and a reason
    advance: Callable[[int], None]  # takes the number of input bytes just read
    files: int = 0


def find(paths: Sequence[str], skip: Callable[[str, str], None]) -> dict[str, int]:
    """Return the size of each file under the paths, by its name. The size of a pipe is 0."""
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
            if len(found) > MAX_FILES:
                raise Refused(f"{path} has over {MAX_FILES:,} files. Give the folder of one job.")
    return dict(found.values())


def _under(path: str, skip: Callable[[str, str], None]) -> Iterator[tuple[str, os.stat_result]]:
    for folder, folders, names in os.walk(path, onerror=lambda error: skip(error.filename, _denied(error))):
        folders[:] = sorted(set(folders) - {".git"})
        for link in filter(os.path.islink, (os.path.join(folder, name) for name in folders)):
            skip(link, "it is a link to a folder; to read that folder, give its path")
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
    unpacker = _Unpacker("standard input" if path == "-" else path, visitor)
    try:
        if size > MAX_INPUT_BYTES:
            visitor.skip(path, f"it is over {MAX_INPUT_BYTES >> 30} GiB; give its last part, with `tail -c 1G`")
        elif path == "-":
            unpacker.open(unpacker.name, CountedStream(sys.stdin.buffer.read, unpacker.take), None)
        elif path.lower().endswith(".zip") and zipfile.is_zipfile(path):
            unpacker.take(size)
            unpacker.unzip(path)
        else:
            with open(path, "rb", buffering=0) as file:
                written_at = os.fstat(file.fileno()).st_mtime if size else None
                unpacker.open(path, CountedStream(file.read, unpacker.take), written_at)
    except OSError as error:
        visitor.skip(path, _denied(error))
    visitor.advance(max(size - unpacker.taken, 0))


class _Unpacker:
    """Opens one input file and everything inside it, within the limits on size and nesting."""

    def __init__(self, name: str, visitor: Visitor) -> None:
        self.name, self._visitor, self.taken, self._unpacked = name, visitor, 0, [0] * MAX_NESTING

    def take(self, count: int) -> None:
        self.taken += count
        self._visitor.advance(count)
        if self.taken > MAX_INPUT_BYTES:
            raise Refused(f"{self.name} is over {MAX_INPUT_BYTES >> 30} GiB. Give its last part, with `tail -c 1G`.")

    def open(self, name: str, source: CountedStream, written_at: float | None, depth: int = 0) -> None:
        try:
            head, stream = source.peek(_HEAD_BYTES), cast(BinaryIO, io.BufferedReader(source))
            if unpack := next((opener for magic, opener in _DECOMPRESSORS.items() if head.startswith(magic)), None):
                self.open(name, self._limited(name, unpack(stream), depth), written_at, depth + 1)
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
                        self.open(name := f"{path}/{member.filename}", self._limited(name, stream, 0), None, 1)
        except (*_DAMAGE, RuntimeError, ValueError) as error:
            self._visitor.skip(path, f"it is damaged or encrypted ({str(error)[:100]})")

    def _untar(self, name: str, stream: BinaryIO, depth: int) -> None:
        with tarfile.open(fileobj=stream, mode="r|", bufsize=1 << 16) as archive:
            while member := archive.next():
                self._count_file()
                if member.isfile() and (inner := archive.extractfile(member)):
                    # Most tar formats round the time down to whole seconds.
                    own, written_at = f"{name}/{member.name[-300:]}", member.mtime + 1
                    self.open(own, self._limited(own, inner, depth), written_at, depth + 1)
                archive.members.clear()  # type: ignore[attr-defined]

    def _count_file(self) -> None:
        self._visitor.files += 1
        if self._visitor.files > MAX_FILES:
            raise Refused(f"{self.name} has over {MAX_FILES:,} files. Unpack it, and give the files of one job.")

    def _limited(self, name: str, stream: Any, depth: int) -> CountedStream:
        if depth >= MAX_NESTING:
            raise Refused(f"{self.name} has archives within archives, over {MAX_NESTING} deep. Unpack it first.")

        def count(more: int) -> None:
            self._unpacked[depth] += more
            if self._unpacked[depth] > min(max(FREE_EXPANSION_BYTES, MAX_EXPANSION * self.taken), MAX_INPUT_BYTES):
                raise Refused(
                    f"{self.name} expands to over {MAX_EXPANSION} times its size, or over {MAX_INPUT_BYTES >> 30} GiB. "
                    "If you trust it, unpack it and give its files."
                )

        def read(size: int) -> bytes:
            """Read more bytes. End the stream at any damage, because the data before it is still useful."""
            try:
                return bytes(stream.read1(size))
            except _DAMAGE as error:
                self._visitor.skip(name, _damaged(error))
                return b""

        return CountedStream(read, count)
