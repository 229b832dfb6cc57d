"""A rank with no NCCL and no GPU, which calls the plugin as NCCL would. For faults that only hardware can cause."""

import ctypes
import itertools
import os
import struct
import time
from ctypes import CFUNCTYPE, byref, c_char_p, c_int, c_uint64, c_void_p

# native/nccl_interface.h
_COLLECTIVE, _PROXY_OPERATION, _PROXY_STEP, _KERNEL_CHANNEL, _COLLECTIVE_CALL = (1 << bit for bit in (1, 3, 4, 6, 9))
_KERNEL_CHANNEL_STOP = 22
# The states of one network step in order, each the beginning of a wait.
SEND = {"gpu": 8, "peer": 20, "wire": 9}
RECEIVE = {"wire": 10, "flush": 11, "gpu": 12}
_FUNCTION, _DTYPE = (ctypes.create_string_buffer(text) for text in (b"AllReduce", b"ncclFloat32"))
_INIT_V4 = CFUNCTYPE(c_int, c_void_p, c_void_p, c_char_p, c_uint64, c_int, c_int, c_int, c_void_p)


class _Profiler(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("init", CFUNCTYPE(c_int, c_void_p, c_uint64, c_void_p, c_char_p, c_int, c_int, c_int, c_void_p)),
        ("start", CFUNCTYPE(c_int, c_void_p, c_void_p, c_char_p)),
        ("stop", CFUNCTYPE(c_int, c_void_p)),
        ("state", CFUNCTYPE(c_int, c_void_p, c_int, c_void_p)),
        ("finalize", CFUNCTYPE(c_int, c_void_p)),
    )


# As an NCCL whose kernel events the default asks for.
os.environ.setdefault("NCCL_ALLGATHERV_ENABLE", "0")
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
library = ctypes.CDLL(os.environ["NCCL_PROFILER_PLUGIN"])
_look_up = CFUNCTYPE(c_void_p, c_void_p, c_char_p)(("dlsym", ctypes.CDLL(None)))


def _find(newest):
    for number in range(newest, 0, -1):
        if address := _look_up(library._handle, b"ncclProfiler_v%d" % number):
            return number, _Profiler.from_address(address)
    raise SystemExit("no interface")


# Only init is fed on v4.
version, _plugin = _find(int(os.environ.get("FED_INTERFACE", 6)))
name = _plugin.name.decode()
context, mask, _numbers = c_void_p(), c_int(), itertools.count()


def init(shared_id=0xC0FFEE, ranks=size, own=rank, nodes=None):
    """Later calls are for this communicator."""
    place = nodes or ranks, ranks, own, None
    if version > 4:
        _plugin.init(byref(context), shared_id, byref(mask), b"world", *place)
    else:
        _INIT_V4(ctypes.cast(_plugin.init, c_void_p).value)(byref(context), byref(mask), b"world", shared_id, *place)
    return context.value


def finalize():
    _plugin.finalize(context)


init()


def _start(kind, parent, layout, *fields):
    handle = c_void_p()
    _plugin.start(context, byref(handle), struct.pack("QQi4x" + layout, kind, parent or 0, rank, *fields))
    return handle.value


def submit(count=1024, channels=1):
    function, dtype = ctypes.addressof(_FUNCTION), ctypes.addressof(_DTYPE)
    call = _start(_COLLECTIVE_CALL, 0, "QQQiQ?", function, count, dtype, 0, 0, False)
    return _start(_COLLECTIVE, call, "QQQQQiQB", next(_numbers), function, 0, 0, count, 0, dtype, channels)


def start(operation, gpu_ns=None, channel=0):
    return _start(_KERNEL_CHANNEL, operation, "BQ", channel, time.monotonic_ns() if gpu_ns is None else gpu_ns)


def complete(kernel, gpu_ns=None):
    _plugin.state(kernel, _KERNEL_CHANNEL_STOP, byref(c_uint64(time.monotonic_ns() if gpu_ns is None else gpu_ns)))


def train(compute_s, transfer_s):
    """For ever, with each rank's computation and the transfer as given, by GPU clocks that are far apart."""
    gpu_ns = (rank + 1) * 10**17
    while True:
        step_s = max(compute_s) + transfer_s
        time.sleep(step_s)
        complete(start(submit(), gpu_ns + int(compute_s[rank] * 1e9)), gpu_ns := gpu_ns + int(step_s * 1e9))


def send_around(operation, size_bytes, seconds, pid=None, peer=(rank + 1) % size):
    """One whole step to the next rank of a ring, which the network takes so long to deliver."""
    link = _start(_PROXY_OPERATION, operation, "iBiiii", pid or os.getpid(), 0, peer, 1, size_bytes, True)
    step = _start(_PROXY_STEP, link, "i", 0)
    for state in SEND.values():
        _plugin.state(step, state, byref(c_uint64(size_bytes)))
    time.sleep(seconds)
    _plugin.stop(step)


def ring_steps(operation, sent, send_waits_for, received, receive_waits_for):
    """In a ring: so many whole steps to the next rank and from the previous, then one of each that stays open."""
    for states, peer, whole, stuck in (
        (SEND, (rank + 1) % size, sent, send_waits_for),
        (RECEIVE, (rank - 1) % size, received, receive_waits_for),
    ):
        link = _start(_PROXY_OPERATION, operation, "iBiiii", os.getpid(), 0, peer, 8, 4096, states is SEND)
        for number in range(whole + 1):
            step = _start(_PROXY_STEP, link, "i", number)
            for name, state in states.items():
                _plugin.state(step, state, byref(c_uint64(4096)))
                if number == whole and name == stuck:
                    break
            else:
                _plugin.stop(step)


def until(name):
    while not os.path.exists(name):
        time.sleep(0.01)
