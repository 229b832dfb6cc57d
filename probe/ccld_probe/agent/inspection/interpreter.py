"""Reads from a running CPython which instruction each thread is at, and whether it holds the GIL.

py-spy gives only lines, and `while not done(): pass` stays on one line as a long call into C does. Only the instruction
tells them apart. This reads the process's memory as py-spy does, with the same rights, and never pauses it.
"""

import bisect
import contextlib
import itertools
import os
import platform
import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

_MAX_MAPPINGS, _MAX_THREADS, _MAX_CANDIDATES = 65_536, 1024, 64
_MAX_DATA_BYTES = 8 << 20
# A frame's variables and its value stack, which holds the iterators of its `for` loops.
_FRAME_BYTES = 1024
# 7f0e3c400000-7f0e3c533000 rw-p 00442000 fe:00 1234   /usr/lib/libpython3.11.so.1.0
_MAPPING = re.compile(r"(\w+)-(\w+) (\S+) \S+ \S+ \S+ *(.*)")
_PYTHON_FILE, _VERSION = re.compile(r"/(lib)?python[\d.]*(\.so[\d.]*)?( \(deleted\))?$"), re.compile(r"python3\.(\d+)")
_ITERATOR = re.compile(rb"(\w+iterator|enumerate)\0")
# The same in every version: of an object, a type, a thread's state, and up to 3.10 a frame, its code and its bytes.
_OB_TYPE, _TP_NAME, _NEXT, _INTERP, _F_CODE, _CO_CODE, _OB_SVAL = 8, 24, 8, 16, 32, 48, 32
_STATUS_ACTIVE = 1 << 4
# From 3.13 the runtime starts with this word and a table of offsets. One of them changes within a release series.
_COOKIE, _THREADS_OFFSET_AT = b"xdebugpy", 72
# Of the kernel's id in glibc's struct pthread. Up to 3.10, Python knows a thread only by that struct.
_PTHREAD_TID = {"x86_64": 720, "aarch64": 208}.get(platform.machine(), 0)


class _Layout(NamedTuple):
    """Offsets in a 64-bit CPython's structs, from its headers."""

    threads: int  # in the interpreter; 0 if the runtime gives it
    tid: tuple[int, ...]  # a path of pointers from a thread's state
    frame: tuple[int, ...]  # the same
    instruction: int  # in a frame
    index_bytes: int  # up to 3.10 the instruction is an index, in this unit; 0 where it is a pointer
    jumps: tuple[int, ...]  # the opcodes of a jump back
    gil_holder: int = 0  # from the runtime's pointer to its interpreter, up to 3.11
    status: int = 0  # in a thread's state, from 3.12


_LAYOUTS = {
    9: _Layout(8, (176, _PTHREAD_TID), (24,), 104, 1, (113,), gil_holder=328),
    10: _Layout(8, (176, _PTHREAD_TID), (24,), 96, 2, (113,), gil_holder=328),
    11: _Layout(16, (160,), (56, 8), 56, 0, (38, 140), gil_holder=328),
    12: _Layout(72, (144,), (56, 0), 56, 0, (140,), status=24),
    13: _Layout(0, (160,), (72,), 56, 0, (77,), status=32),
    14: _Layout(0, (160,), (72,), 56, 0, (75, 175, 176), status=32),
}


class Position(NamedTuple):
    frame: int
    instruction: int  # its address
    has_gil: bool


class Interpreter:
    """One process's Python. Any read may raise OSError, or give nonsense, since the process goes on meanwhile."""

    def __init__(self, memory: int, layout: _Layout, pointer_at: int, shared: list[int]) -> None:
        self._memory, self._layout, self._pointer_at, self._shared = memory, layout, pointer_at, shared

    def threads(self) -> dict[int, int]:
        """Return the address of each Python thread's state, by its id in the process's own pid namespace."""
        found, address = {}, self._word(self._pointer_at)
        state = self._word(address + self._layout.threads)
        for _ in range(_MAX_THREADS):
            if not state or self._word(state + _INTERP) != address:
                break
            found[self._follow(state, self._layout.tid) % 2**32] = state
            state = self._word(state + _NEXT)
        return found

    def position(self, state: int) -> Position | None:
        """Return where a thread is, or None if it runs no Python code."""
        layout = self._layout
        if not (frame := self._follow(state, layout.frame)):
            return None
        instruction = self._word(frame + layout.instruction)
        if layout.index_bytes:
            instruction = self._follow(frame, (_F_CODE, _CO_CODE)) + _OB_SVAL + instruction % 2**32 * layout.index_bytes
        if layout.status:
            return Position(frame, instruction, bool(self._word(state + layout.status) & _STATUS_ACTIVE))
        holder, locked = self.words(self._pointer_at + layout.gil_holder, 2)
        return Position(frame, instruction, holder == state and locked % 2**32 == 1)

    def is_jump(self, instruction: int) -> bool:
        return self._word(instruction) % 256 in self._layout.jumps

    def iterators(self, frame: int) -> list[int]:
        """Return the addresses of the iterators that a frame seems to hold."""
        found, data = [], self._read(frame, _FRAME_BYTES)
        for address in set(np.frombuffer(data, np.uint64, len(data) // 8).tolist()):
            with contextlib.suppress(OSError):
                if _ITERATOR.match(self._read(self._follow(address, (_OB_TYPE, _TP_NAME)), 32)):
                    found.append(address)
        return found

    def words(self, address: int, count: int) -> tuple[int, ...]:
        return struct.unpack(f"={count}Q", self._read(address, 8 * count).ljust(8 * count, b"\0"))

    def _read(self, address: int, size: int) -> bytes:
        # A stale word may point into a device's memory, or a mapped dataset, where a read has effects.
        if address >= 1 << 62 or bisect.bisect(self._shared, address) % 2:
            raise OSError("not an address of Python's")
        return os.pread(self._memory, size, address)

    def _word(self, address: int) -> int:
        return int.from_bytes(self._read(address, 8), "little")

    def _follow(self, address: int, offsets: tuple[int, ...]) -> int:
        for offset in offsets:
            address = self._word(address + offset)
        return address


@contextlib.contextmanager
def interpreter_of(pid: int) -> Iterator[Interpreter]:
    """Open a process's Python. Raise OSError if it may not be read, or has none of a known version."""
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as file:
        yield _find(pid, file.fileno())


def _find(pid: int, memory: int) -> Interpreter:
    """Search Python's static data for the runtime's list of interpreters: its head, the main one, and the next id."""
    version, regions, shared = _read_mappings(pid)
    for start, end in regions if version in _LAYOUTS else ():
        layout, data = _LAYOUTS[version], os.pread(memory, min(end - start, _MAX_DATA_BYTES), start)
        if not layout.threads:
            at = data.find(_COOKIE) + _THREADS_OFFSET_AT
            layout = layout._replace(threads=int.from_bytes(data[at : at + 4], "little"))
        words = np.frombuffer(data, np.uint64, len(data) // 8)
        likely = (words[:-2] == words[1:-1]) & (words[:-2] > 1 << 16) & (words[2:] == 1)
        for index in np.flatnonzero(likely)[:_MAX_CANDIDATES].tolist():
            with contextlib.suppress(OSError):
                if (found := Interpreter(memory, layout, start + 8 * index, shared)).threads():
                    return found
    raise OSError("no Python of a known version")


def _read_mappings(pid: int) -> tuple[int, list[tuple[int, int]], list[int]]:
    """Return the minor version of a process's Python, its writable data, and the bounds of shared mappings."""
    version, regions, shared, follows = 0, [], [], False
    with open(f"/proc/{pid}/maps", errors="replace") as file:
        for line in itertools.islice(file, _MAX_MAPPINGS):
            if not (mapping := _MAPPING.match(line)):
                continue
            start, end, rights, path = mapping.groups()
            if rights.endswith("s") or path.startswith("/dev/"):
                shared += [int(start, 16), int(end, 16)]
            is_python = bool(_PYTHON_FILE.search(path))
            if (is_python or not version) and (named := _VERSION.findall(path)):
                version = int(named[-1][:3])
            # Data that starts as zeros is in the nameless mapping that follows.
            if "w" in rights and (is_python or (follows and not path)):
                regions.append((int(start, 16), int(end, 16)))
            follows = is_python
    return version, regions[:4], shared
