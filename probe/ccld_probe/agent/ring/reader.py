"""Reads one ring file and validates everything in it, because any user can forge one.

The reader uses pread and never maps the file: the owner can truncate a ring, and a mapping would then raise SIGBUS.
"""

import fcntl
import os
import stat
import struct
from pathlib import Path
from typing import Any

import numpy as np

from . import layout
from .layout import Rows

LARGEST_COMMUNICATOR = 1 << 20
_MAX_RECORDS = 1 << 62
_FLOCK = struct.Struct("hhqqi4x")


class UnfinishedRing(Exception):
    """The probe has created the ring file but has not yet written its header."""


class BadRing(Exception):
    """The file is not a valid ring. The message says why."""


def open_regular(path: Path, directory: int | None = None) -> int:
    # Check first: opening a device or a FIFO has side effects. The flags guard against one swapped in since.
    if stat.S_ISREG(os.stat(path, dir_fd=directory, follow_symlinks=False).st_mode):
        file = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY, dir_fd=directory)
        if stat.S_ISREG(os.fstat(file).st_mode):
            return file
        os.close(file)
    raise BadRing("it is not a regular file")


def lock_holder(file: int) -> int | None:
    """Return the pid that holds the file's write lock, 0 if it is in a hidden pid namespace, or None if unlocked."""
    # Query for a read lock, which conflicts only with write locks. Any reader could take a read lock.
    query = _FLOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, 0, 0, 0)
    kind, _, _, _, pid = _FLOCK.unpack(fcntl.fcntl(file, fcntl.F_GETLK, query))
    return None if kind == fcntl.F_UNLCK else max(int(pid), 0)


def _log_length(header: Any) -> int:
    length = int(header["log_records"]) if header["version"] == layout.SHORT_VERSION else layout.RECORD_COUNT
    if length not in layout.LOG_LENGTHS:
        raise BadRing("its header gives an invalid log length")
    return length


class Ring:
    def __init__(self, path: Path, directory: int | None = None) -> None:
        self._file = open_regular(path, directory)
        try:
            status = os.fstat(self._file)
            # Another user could forge data in the owner's name. Group write access is allowed only on the agent's own
            # files, which it may have copied in under any umask.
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
            raise BadRing("it does not start with a ring header")
        if (version := header["version"]) not in (layout.VERSION, layout.SHORT_VERSION):
            raise BadRing(f"it has version {version}, and this agent reads up to {layout.SHORT_VERSION}: upgrade ccld")
        if header["records"] > _MAX_RECORDS:
            raise BadRing("its header gives an invalid record count")
        return header

    def communicators(self, header: Any) -> Rows:
        count = min(int(header["communicators"]) + 1, layout.COMMUNICATOR_COUNT)
        # Read twice: a slot that is reused during the first read has another number in the second.
        table, again = (self._read(layout.COMMUNICATOR, layout.COMMUNICATORS_AT, count) for _ in range(2))
        in_place = (table["number"] != 0) & (table["number"] % layout.COMMUNICATOR_COUNT == np.arange(count))
        plausible = (table["rank"] < table["size"]) & (table["size"] <= LARGEST_COMMUNICATOR)
        return np.asarray(table.compress(in_place & plausible & (table["number"] == again["number"])))

    def unfinished(self) -> Rows:
        """Return the operations that are submitted or running, oldest first."""
        table = self._read(layout.OPERATION, layout.OPERATIONS_AT, layout.OPERATION_COUNT)
        table = table.compress(table["state"] & np.uint64(0xFF) >= layout.PHASE_SUBMITTED)
        if not len(table):
            return table
        table = table.compress(layout.valid_operations(table))
        return np.asarray(table.take(np.argsort(table["state"])))

    def peers(self) -> Rows:
        table = self._read(layout.PEER, layout.PEERS_AT, layout.PEER_COUNT)
        return np.asarray(table.compress(table["communicator"] != 0))

    def links(self) -> Rows:
        table = self._read(layout.LINK, layout.LINKS_AT, layout.LINK_COUNT)
        return np.asarray(table.compress(table["communicator"] != 0))

    def new_records(self, header: Any, *, last_time: bool = False) -> Rows:
        """Return the records written since the previous call. Each is either returned once or counted in `dropped`."""
        head = int(header["records"])
        if head < self.next_record:
            raise BadRing("its record count went backwards")
        first = max(self.next_record, head - self._log_length)
        records = self._read_log(first, head - first)
        valid = layout.valid_records(records, first)
        if not last_time and not valid.all():
            # A record with a bad checksum is overwritten or still being written. The latter is retried once.
            overwritten_below = int(self.header()["records"]) - self._log_length
            fresh = first + np.arange(len(records)) >= max(self._earlier_head, overwritten_below)
            unwritten = np.flatnonzero(fresh & ~valid)
            if len(unwritten):
                records, valid = records[: unwritten[0]], valid[: unwritten[0]]
        broken = len(valid) - int(np.count_nonzero(valid))
        self.dropped += first - self.next_record + broken
        self.next_record, self._earlier_head = first + len(records), head
        return records.compress(valid) if broken else records

    def _read_log(self, first: int, count: int) -> Rows:
        slot = first % self._log_length
        records = np.empty(count, layout.RECORD)
        data, before_wrap = records.view(np.uint8).data, (self._log_length - slot) * records.itemsize
        for part, offset in ((data[:before_wrap], slot * records.itemsize), (data[before_wrap:], 0)):
            if part and os.preadv(self._file, [part], layout.RECORDS_AT + offset) < len(part):
                raise BadRing("it is truncated")
        return records

    def _read(self, dtype: np.dtype[Any], offset: int, count: int) -> Rows:
        data = os.pread(self._file, count * dtype.itemsize, offset)
        if len(data) < count * dtype.itemsize:
            raise BadRing("it is truncated")
        return np.frombuffer(data, dtype)
