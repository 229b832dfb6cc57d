"""Loads libnccl and the CUDA stand-in into a rank's process, and declares their functions for ctypes."""

import ctypes
import functools
import os
from ctypes import POINTER, c_bool, c_char_p, c_double, c_int, c_int64, c_size_t, c_uint64, c_void_p
from typing import Any

from support.nccl_rig import version

FIRST_WITH_ALL_TO_ALL = (2, 28)


class NcclError(RuntimeError):
    pass


class UniqueId(ctypes.Structure):
    _fields_ = (("opaque", ctypes.c_ubyte * 128),)


_BUFFERS = (c_void_p, c_void_p, c_size_t, c_int)  # input, output, count, datatype
_MESSAGE = (c_void_p, c_size_t, c_int, c_int)  # buffer, count, datatype, peer
_WHERE = (c_void_p, c_void_p)  # communicator, stream

_NCCL_ARGUMENTS: dict[str, tuple[Any, ...]] = {
    "ncclGetUniqueId": (POINTER(UniqueId),),
    "ncclCommInitRank": (POINTER(c_void_p), c_int, UniqueId, c_int),
    "ncclCommSplit": (c_void_p, c_int, c_int, POINTER(c_void_p), c_void_p),
    "ncclCommUserRank": (c_void_p, POINTER(c_int)),
    "ncclCommCount": (c_void_p, POINTER(c_int)),
    "ncclCommDestroy": (c_void_p,),
    "ncclCommAbort": (c_void_p,),
    "ncclGroupStart": (),
    "ncclGroupEnd": (),
    "ncclAllReduce": (*_BUFFERS, c_int, *_WHERE),
    "ncclAllGather": (*_BUFFERS, *_WHERE),
    "ncclReduceScatter": (*_BUFFERS, c_int, *_WHERE),
    "ncclBroadcast": (*_BUFFERS, c_int, *_WHERE),
    "ncclReduce": (*_BUFFERS, c_int, c_int, *_WHERE),
    "ncclAlltoAll": (*_BUFFERS, *_WHERE),
    "ncclSend": (*_MESSAGE, *_WHERE),
    "ncclRecv": (*_MESSAGE, *_WHERE),
}

_STANDIN_SIGNATURES: dict[str, tuple[Any, tuple[Any, ...]]] = {
    "standin_install": (None, (c_void_p, c_int64)),
    "capture_begin": (c_void_p, (c_void_p,)),
    "capture_end": (None, (c_void_p,)),
    "graph_launch": (None, (c_void_p, c_void_p)),
    "graph_destroy": (None, (c_void_p,)),
    "stream_create": (c_void_p, ()),
    "stream_destroy": (None, (c_void_p,)),
    "stream_occupy": (None, (c_void_p, c_double)),
    "stream_end": (c_uint64, (c_void_p,)),
    "stream_reaches": (c_bool, (c_void_p, c_uint64, c_double)),
}


def setting(name: str) -> str:
    if name not in os.environ:
        raise NcclError(f"{name} is not set: start this process with Rig.env() in its environment")
    return os.environ[name]


@functools.cache
def standin() -> ctypes.CDLL:
    library = ctypes.CDLL(setting("RIG_CUDA_STANDIN"))
    for name, (result, arguments) in _STANDIN_SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


@functools.cache
def libnccl() -> ctypes.CDLL:
    """The patched library. A call that fails raises NcclError."""
    library = ctypes.CDLL(setting("RIG_LIBNCCL"))
    library.ncclGetErrorString.restype = c_char_p

    def check(status: Any, function: Any, _arguments: Any) -> Any:
        if status != 0:
            raise NcclError(f"{function.__name__}: {library.ncclGetErrorString(status).decode()}")

    for name, arguments in _NCCL_ARGUMENTS.items():
        if name == "ncclAlltoAll" and version() < FIRST_WITH_ALL_TO_ALL:
            continue
        function = getattr(library, name)
        function.argtypes, function.errcheck = arguments, check

    standin().standin_install(library._handle, int(setting("RIG_GPU_CLOCK_OFFSET_NS")))
    return library
