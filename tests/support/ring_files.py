"""Copies of a released ring to tamper with, processes of any user that lock them, and a script that writes one."""

import functools
import lzma
import os
import sys

import numpy as np

from ccld_probe.agent.ring import layout
from support.paths import RELEASED

ALICE, MALLORY = 60001, 60002
WRITER = """
import os, sys, time
from ccld_probe.hook import _library as ring
assert ring.open_ring(0, 1, b"test") == (os.environ.get("EXPECT") != "no ring")
world = ring.group_open(7, 0, 1, b"world")
def all_reduce(times=1, group=world):
    for _ in range(times):
        ring.end(ring.begin(group, 1, 8, 0, -1, 64), 0)
"""
# It opens the files as root, so no folder need be open to others.
_LOCKER = """
import fcntl, os, signal, sys
kind, real, effective, *paths = sys.argv[1:]
files = [os.open(path, os.O_RDWR if kind == "write" else os.O_RDONLY) for path in paths]
os.setresuid(int(real), int(effective), int(effective))
for file in files:
    if kind == "directory": fcntl.flock(file, fcntl.LOCK_EX)
    else: fcntl.lockf(file, fcntl.LOCK_EX if kind == "write" else fcntl.LOCK_SH)
print("locked", flush=True)
signal.pause()
"""
_PAGE = 4096


@functools.cache
def _released_pages():
    data = lzma.decompress((RELEASED / "ring-v1.ring.xz").read_bytes())
    return {at: page for at in range(0, len(data), _PAGE) if (page := data[at : at + _PAGE]).strip(b"\0")}


def copy_ring(path, owner=None, variables=None, **header):
    """Rank 0 of 2 in the job `released`, with 3 communicators, 23 records and 3 unfinished operations."""
    with open(path, "wb") as file:
        file.truncate(layout.SIZE)
        for at, page in _released_pages().items():
            os.pwrite(file.fileno(), page, at)
    if variables:
        header["environment"] = "".join(f"{name}={value}\0" for name, value in variables.items()).encode()
    change(path, layout.HEADER, 0, **header)
    path.chmod(0o644)
    if owner is not None:
        os.chown(path, owner, owner)
    return path


def change(path, dtype, at, /, **fields):
    """A record or an operation gets the checksum that makes it whole again."""
    with open(path, "r+b") as file:
        row = np.frombuffer(bytearray(os.pread(file.fileno(), dtype.itemsize, at).ljust(dtype.itemsize, b"\0")), dtype)
        for name, value in fields.items():
            row[name] = value
        words = row.view("<u8")[None]
        if dtype == layout.RECORD:
            index = np.array([(at - layout.RECORDS_AT) // dtype.itemsize], np.uint64)
            row["check"] = layout._checksum(index, words[:, 1:])
        elif dtype == layout.OPERATION:
            row["check"] = layout._checksum(row["state"] >> np.uint64(8), words[:, 2:8])
        os.pwrite(file.fileno(), row.tobytes(), at)


def lock(lab, *paths, user=None, effective=None, kind="write", **variables):
    user = os.geteuid() if user is None else user
    users = user, user if effective is None else effective
    process = lab.start([sys.executable, "-I", "-S", "-c", _LOCKER, kind, *users, *paths], **variables)
    process.until("locked")
    return process


def write(lab, body, **variables):
    return lab.probed([sys.executable, lab.script(WRITER, body)], **variables)
