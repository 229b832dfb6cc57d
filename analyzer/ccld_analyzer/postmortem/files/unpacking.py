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
from functools import partial
from typing import Any, BinaryIO, NamedTuple, cast

from ..evidence import Unreadable

MAX_FILES = 200_000
MAX_INPUT_BYTES = 16 << 30  # of one file or stream, unpacked
# Dumps and logs compress 10 to 100 times. An archive is refused when it expands beyond both this size and this ratio.
FREE_EXPANSION_BYTES, MAX_EXPANSION = 256 << 20, 250
MAX_NESTING = 4
_HEAD_BYTES, _MAX_READ_BYTES = 1 << 18, 1 << 20
_DECOMPRESSORS: dict[bytes, Callable[[BinaryIO], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\0": lzma.open,
}
_DAMAGE = (EOFError, OSError, zlib.error, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile, RecursionError)
_Read = Callable[[int], bytes]  # returns up to that many bytes, and none at the end
_Skip = Callable[[str, str], None]  # takes a file's name, and the reason for skipping it


class Refused(Exception):
    """Raised when the input as a whole cannot be diagnosed. The message gives the cause and the fix."""


class File(NamedTuple):
    name: str
    head: bytes
    stream: BinaryIO  # from the start of the file, including `head`
    written_at: float | None  # an upper bound, because a copy of a file has a later time


class _RawStream(io.RawIOBase):
    def __init__(self, read: _Read) -> None:
        self._read = read

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._read(min(len(buffer), _MAX_READ_BYTES))
        buffer[: len(data)] = data
        return len(data)


def rewound(head: bytes, read: _Read) -> BinaryIO:
    """Return a stream of `head`, which was already read, and then the rest. Pipes and archives cannot seek."""
    start = io.BytesIO(head)
    return cast(BinaryIO, io.BufferedReader(_RawStream(lambda size: start.read(size) or read(size))))


def read_up_to(size: int, read: _Read) -> bytes:
    """Read `size` bytes, or to the end. A single `read` may return fewer, and would reserve all the memory first."""
    data = io.BytesIO()
    while data.tell() < size and (more := read(min(size - data.tell(), _MAX_READ_BYTES))):
        data.write(more)
    return data.getvalue()


def _find(paths: Sequence[str], skip: _Skip) -> dict[str, int]:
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


def _under(path: str, skip: _Skip) -> Iterator[tuple[str, os.stat_result]]:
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


class Unpacker:
    """Opens the input files and everything inside them, within the limits on size and nesting."""

    def __init__(self, read: Callable[[File], None], skip: _Skip, progress: Callable[[int, int], None]) -> None:
        self._read, self._skip, self._progress = read, skip, progress
        self._members = self._done = self._total = 0  # files found in archives; bytes of input read, and expected

    def unpack(self, paths: Sequence[str]) -> None:
        """Pass each file under the paths to `read`, which may raise Unreadable, or else to `skip`."""
        sizes = _find(paths, self._skip)
        self._total = sum(sizes.values())
        for path, size in sizes.items():
            # The input that is being read, the bytes read from it, and the bytes unpacked from those at each depth.
            self._name, self._taken, self._unpacked = "standard input" if path == "-" else path, 0, [0] * MAX_NESTING
            try:
                self._visit(path, size)
            except OSError as error:
                self._skip(path, _denied(error))
            self._advance(max(size - self._taken, 0))

    def _visit(self, path: str, size: int) -> None:
        if size > MAX_INPUT_BYTES:
            self._skip(path, f"it is over {MAX_INPUT_BYTES >> 30} GiB; give its last part, with `tail -c 1G`")
        elif path == "-":
            self._open(self._name, partial(self._take, sys.stdin.buffer), None)
        elif path.lower().endswith(".zip") and zipfile.is_zipfile(path):
            self._advance(size)
            self._unzip(path)
        else:
            with open(path, "rb", buffering=0) as file:
                self._open(path, partial(self._take, file), os.fstat(file.fileno()).st_mtime if size else None)

    def _advance(self, count: int) -> None:
        self._taken, self._done = self._taken + count, self._done + count
        self._progress(self._done, self._total)

    def _take(self, file: BinaryIO, size: int) -> bytes:
        self._advance(len(data := file.read(size)))
        if self._taken > MAX_INPUT_BYTES:
            raise Refused(f"{self._name} is over {MAX_INPUT_BYTES >> 30} GiB. Give its last part, with `tail -c 1G`.")
        return data

    def _open(self, name: str, read: _Read, written_at: float | None, depth: int = 0) -> None:
        try:
            stream = rewound(head := read_up_to(_HEAD_BYTES, read), read)
            if unpack := next((opener for magic, opener in _DECOMPRESSORS.items() if head.startswith(magic)), None):
                self._open_inner(name, unpack(stream), written_at, depth)
            elif head[257:262] == b"ustar":
                self._untar(name, stream, depth)
            else:
                self._read(File(name, head, stream, written_at))
        except Unreadable as reason:
            self._skip(name, str(reason))
        except _DAMAGE as error:
            self._skip(name, _damaged(error))

    def _unzip(self, path: str) -> None:
        try:
            with zipfile.ZipFile(path) as archive:
                for member in filter(lambda member: not member.is_dir(), archive.infolist()):
                    self._count_member()
                    with archive.open(member) as stream:
                        self._open_inner(f"{path}/{member.filename}", stream, None, 0)
        except (*_DAMAGE, RuntimeError, ValueError) as error:
            self._skip(path, f"it is damaged or encrypted ({str(error)[:100]})")

    def _untar(self, name: str, stream: BinaryIO, depth: int) -> None:
        with tarfile.open(fileobj=stream, mode="r|", bufsize=1 << 16) as archive:
            while member := archive.next():
                self._count_member()
                if member.isfile() and (inner := archive.extractfile(member)):
                    # Most tar formats round the time down to whole seconds.
                    self._open_inner(f"{name}/{member.name[-300:]}", inner, member.mtime + 1, depth)
                archive.members.clear()  # type: ignore[attr-defined]

    def _count_member(self) -> None:
        self._members += 1
        if self._members > MAX_FILES:
            raise Refused(f"{self._name} has over {MAX_FILES:,} files. Unpack it, and give the files of one job.")

    def _open_inner(self, name: str, stream: Any, written_at: float | None, depth: int) -> None:
        """Open a stream that was unpacked from a file at this depth, and refuse it if it expands too much."""
        if depth >= MAX_NESTING:
            raise Refused(f"{self._name} has archives within archives, over {MAX_NESTING} deep. Unpack it first.")

        def read(size: int) -> bytes:
            try:
                data: bytes = stream.read1(size)
            except _DAMAGE as error:  # end the stream here, because the data before the damage is still useful
                self._skip(name, _damaged(error))
                return b""
            self._unpacked[depth] += len(data)
            if self._unpacked[depth] > min(max(FREE_EXPANSION_BYTES, MAX_EXPANSION * self._taken), MAX_INPUT_BYTES):
                raise Refused(
                    f"{self._name} expands to over {MAX_EXPANSION} times its size, or over {MAX_INPUT_BYTES >> 30} GiB."
                    " If you trust it, unpack it and give its files."
                )
            return data

        self._open(name, read, written_at, depth + 1)
