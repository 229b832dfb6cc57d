"""Reads signals through signalfd(2), which gives the sender of each and loses none that the kernel has queued."""

import contextlib
import ctypes
import os
import struct
from typing import NamedTuple

_libc = ctypes.CDLL(None, use_errno=True)
_SIGSET_BYTES = 128
_SI_QUEUE = -1
# The fields of struct signalfd_siginfo that we need: ssi_signo, ssi_code, ssi_pid and ssi_ptr.
_RECORD = struct.Struct("=I4xiI32xQ72x")
RECORD_BYTES = _RECORD.size
READ_BYTES = 256 * RECORD_BYTES


class Signal(NamedTuple):
    number: int
    code: int  # positive if the kernel itself sent it
    sender: int
    value: int  # from sigqueue

    def send_to(self, pid: int) -> None:
        """Send this signal to a process, or to a process group if `pid` is negative."""
        if self.code == _SI_QUEUE and pid > 0:
            _libc.sigqueue(pid, self.number, ctypes.c_void_p(self.value))
        else:
            with contextlib.suppress(OSError):  # the job may now run as another user, as under sudo
                os.kill(pid, self.number)


def open_all() -> int:
    """Return a signalfd for all signals. Any process that reads it, such as a fork, gets its own blocked signals."""
    every = ctypes.create_string_buffer(_SIGSET_BYTES)
    _libc.sigfillset(every)
    descriptor: int = _libc.signalfd(-1, every, os.O_NONBLOCK | os.O_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def read_records(descriptor: int) -> bytes:
    records = b""
    with contextlib.suppress(BlockingIOError):
        while len(records) < READ_BYTES:
            records += os.read(descriptor, READ_BYTES - len(records))
    return records


def unpack(records: bytes) -> list[Signal]:
    return [Signal(*fields) for fields in _RECORD.iter_unpack(records)]
