"""Reads one ring where it lies, and trusts nothing in it.

It uses pread and never maps the file: any user can truncate a ring, and a mapping would then raise SIGBUS.
"""

import fcntl
import os
import stat
import struct
from pathlib import Path
from typing import Any

import numpy as np

from . import _ring_format as layout
from ._ring_format import Rows

LARGEST_COMMUNICATOR = 1 << 20
_MOST_RECORDS = 1 << 62
_FLOCK = struct.Struct("hhqqi4x")


class UnfinishedRing(Exception):
    """The writer has not yet published the file."""


class BadRing(Exception):
    pass


def open_regular(path: Path, directory: int | None = None) -> int:
    # Asked first, since opening a device or a FIFO has effects. The flags are for one that is put there in between.
    if stat.S_ISREG(os.stat(path, dir_fd=directory, follow_symlinks=False).st_mode):
        file = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY, dir_fd=directory)
        if stat.S_ISREG(os.fstat(file).st_mode):
            return file
        os.close(file)
    raise BadRing("it is not a regular file")


def lock_holder(file: int) -> int | None:
    """The pid, as this process sees it, that has a write lock; 0 if it is out of sight, or None if there is none."""
    # Only a write lock stands in the way of a read lock. Anybody may take the latter on a ring.
    query = _FLOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, 0, 0, 0)
    kind, _, _, _, pid = _FLOCK.unpack(fcntl.fcntl(file, fcntl.F_GETLK, query))
    return None if kind == fcntl.F_UNLCK else max(int(pid), 0)


def _log_length(header: Any) -> int:
    length = int(header["log_records"]) if header["version"] == layout.SHORT_VERSION else layout.RECORD_COUNT
    if length not in layout.LOG_LENGTHS:
        raise BadRing("the length of its log is impossible")
    return length


class Ring:
    def __init__(self, path: Path, directory: int | None = None) -> None:
        self._file = open_regular(path, directory)
        try:
            status = os.fstat(self._file)
            # It would speak in its owner's name. The agent's own user may have copied one in, under any umask.
            if status.st_mode & (stat.S_IWOTH if status.st_uid == os.geteuid() else stat.S_IWOTH | stat.S_IWGRP):
                raise BadRing("users other than its owner can write to it")
            if not any(os.pread(self._file, 8, 0)):
                raise UnfinishedRing
            self.owner, self.file = status.st_uid, (status.st_dev, status.st_ino)
            self.first_header = self.header()
            self._log_length = _log_length(self.first_header)
            self.first_record = max(0, int(self.first_header["records"]) - self._log_length)
        except BaseException:
            os.close(self._file)
            raise
        self.next_record = self._earlier_head = self.first_record
        self.dropped = 0
        self.closed = False

    def close(self) -> None:
        if not self.closed:
            os.close(self._file)
            self._file, self.closed = -1, True

    def is_unlinked(self) -> bool:
        return not os.fstat(self._file).st_nlink

    def writer(self) -> int | None:
        return lock_holder(self._file)

    def header(self) -> Any:
        header = self._read(layout.HEADER, 0, 1)[0]
        if header["magic"] != layout.MAGIC:
            raise BadRing("it does not begin like a ring")
        if (version := header["version"]) not in (layout.VERSION, layout.SHORT_VERSION):
            raise BadRing(f"it has version {version}, and this agent reads up to {layout.SHORT_VERSION}: upgrade ccld")
        if header["records"] > _MOST_RECORDS:
            raise BadRing("its count of records is impossible")
        return header

    def communicators(self, header: Any) -> Rows:
        count = min(int(header["communicators"]) + 1, layout.COMMUNICATOR_COUNT)
        # A slot that changes hands during the first read has another number in the second.
        table, again = (self._read(layout.COMMUNICATOR, layout.COMMUNICATORS_AT, count) for _ in range(2))
        in_place = (table["number"] != 0) & (table["number"] % layout.COMMUNICATOR_COUNT == np.arange(count))
        sane = (table["rank"] < table["size"]) & (table["size"] <= LARGEST_COMMUNICATOR)
        return np.asarray(table.compress(in_place & sane & (table["number"] == again["number"])))

    def unfinished(self) -> Rows:
        """The operations that are submitted or running, oldest first."""
        table = self._read(layout.OPERATION, layout.OPERATIONS_AT, layout.OPERATION_COUNT)
        table = table.compress(table["state"] & np.uint64(0xFF) >= layout.PHASE_SUBMITTED)
        if not len(table):
            return table
        table = table.compress(layout.whole_operations(table))
        return np.asarray(table.take(np.argsort(table["state"])))

    def peers(self) -> Rows:
        table = self._read(layout.PEER, layout.PEERS_AT, layout.PEER_COUNT)
        return np.asarray(table.compress(table["communicator"] != 0))

    def links(self) -> Rows:
        table = self._read(layout.LINK, layout.LINKS_AT, layout.LINK_COUNT)
        return np.asarray(table.compress(table["communicator"] != 0))

    def new_records(self, header: Any, *, last_time: bool = False) -> Rows:
        """The records since the previous call. Each one is either returned, once, or counted in `dropped`."""
        head = int(header["records"])
        if head < self.next_record:
            raise BadRing("its count of records went backwards")
        first = max(self.next_record, head - self._log_length)
        records = self._read_log(first, head - first)
        whole = layout.whole_records(records, first)
        if not last_time and not whole.all():
            # A record that is not whole is either overwritten or still being written. The latter gets one more call.
            overwritten_below = int(self.header()["records"]) - self._log_length
            fresh = first + np.arange(len(records)) >= max(self._earlier_head, overwritten_below)
            unwritten = np.flatnonzero(fresh & ~whole)
            if len(unwritten):
                records, whole = records[: unwritten[0]], whole[: unwritten[0]]
        broken = len(whole) - int(np.count_nonzero(whole))
        self.dropped += first - self.next_record + broken
        self.next_record, self._earlier_head = first + len(records), head
        return records.compress(whole) if broken else records

    def _read_log(self, first: int, count: int) -> Rows:
        place = first % self._log_length
        records = np.empty(count, layout.RECORD)
        data, before_wrap = records.view(np.uint8).data, (self._log_length - place) * records.itemsize
        for part, offset in ((data[:before_wrap], place * records.itemsize), (data[before_wrap:], 0)):
            if part and os.preadv(self._file, [part], layout.RECORDS_AT + offset) < len(part):
                raise BadRing("it is cut short")
        return records

    def _read(self, dtype: np.dtype[Any], offset: int, count: int) -> Rows:
        data = os.pread(self._file, count * dtype.itemsize, offset)
        if len(data) < count * dtype.itemsize:
            raise BadRing("it is cut short")
        return np.frombuffer(data, dtype)
