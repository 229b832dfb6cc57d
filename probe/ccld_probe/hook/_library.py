"""The C writer, as native/hook_calls.c and followed_*.c export it. NCCL opens the same file, so both share one ring."""

import ctypes
import os
from ctypes import c_char_p, c_double, c_int, c_int64, c_size_t, c_uint32, c_uint64, py_object
from typing import Any

CAPTURED, UNOBSERVABLE, FAILED, UNEVEN, DEFERRED, ASYNC, OVERLAPPING = 1, 2, 8, 16, 32, 64, 128
OTHER, BARRIER, SEND, RECV = 0, 9, 10, 11
NO_PEER = -1
CALLS_ONLY = 16
BYPASS, TIMED_OUT, IN_WORLD = 1, 2, 8
DETAIL_CALLS, DETAIL_AUTO = 1, 4
ORDERLY, LET_DOWN = 1, 2

# PyDLL keeps the GIL: no call on the write path blocks, and giving the GIL up can cost 5 ms to get it back.
_library = ctypes.PyDLL(os.path.join(os.path.dirname(__file__), "libccld.so"))


def _declare(name: str, result: Any, *arguments: Any) -> Any:
    function = getattr(_library, "ccld_" + name)
    function.restype, function.argtypes = result, arguments
    return function


open_ring = _declare("open", c_int, c_int, c_int, c_char_p)
plugin_loaded = _declare("plugin_loaded", c_int)
warn = _declare("warn", None, c_char_p)
group_open = _declare("group_open", c_uint32, c_uint64, c_int, c_int, c_char_p)
group_close = _declare("group_close", None, c_uint32)
group_lost = _declare("group_lost", None)
joining = _declare("joining", None, c_int)
joining_with = _declare("joining_with", None, c_char_p)
calling = _declare("calling", None, c_char_p)
captured = _declare("captured", None, c_char_p)
capture_coming = _declare("capture_coming", None)
enter = _declare("enter", c_uint64, c_uint32, c_int, c_int, c_int, c_int, c_uint64)
leave = _declare("leave", None, c_uint32, c_int, c_int, c_int, c_int, c_uint64, c_uint64, c_int)
discount = _declare("discount", None, c_uint64)
begin = _declare("begin", c_uint64, c_uint32, c_int, c_int, c_int, c_int, c_uint64)
wait = _declare("wait", None, c_uint64)
overlapped = _declare("overlapped", None, c_uint64)
received_from = _declare("received_from", None, c_uint64, c_int)
end = _declare("end", None, c_uint64, c_int)
retract = _declare("retract", None, c_uint64)
step = _declare("step", None)
training_thread = _declare("training_thread", None, c_uint32, c_uint64)
slips = _declare("slips", None, c_char_p)
dispatched = _declare("dispatched", None, c_uint64)
background = _declare("background", None, c_uint32, c_int)
calling_in_background = _declare("calling_in_background", None, c_int)
compare_worlds = _declare("compare_worlds", None, c_char_p, c_int, c_int, c_int, c_char_p)
left_world = _declare("left_world", None)
ray_run = _declare("ray_run", None, c_char_p)
detail = _declare("detail", c_int)
note = _declare("note", None, c_uint32)
following = _declare("following", None)
calling_on = _declare("calling_on", None, c_uint32, c_int)
followed_open = _declare("followed_open", c_uint32, c_uint64, c_int, c_int, c_char_p)
followed_flag = _declare("followed_flag", None, c_uint32, c_uint32)
_CALL = c_uint32, c_int, c_int, c_int, c_int, c_uint64
launch = _declare("launch", c_uint64, *_CALL)
unlaunch = _declare("unlaunch", None, *_CALL, c_uint64)
replay = _declare("replay", None, c_char_p, c_size_t)
submitted = _declare("submitted", c_uint64, c_uint32)
settle = _declare("settle", None, c_uint32, c_uint64)
show = _declare("show", c_uint64, *_CALL, c_uint64, c_int)
hide = _declare("hide", None, c_uint64)
confirm = _declare("confirm", None, c_int)
timed = _declare("timed", None, *_CALL, c_uint64, c_uint32, c_uint64, c_uint64)
untimed = _declare("untimed", None, c_uint32)
skipped = _declare("skipped", None, c_uint64, c_uint64, c_uint32)
# Other releases' `_plans` call these two, so their names and arguments never change.
planned = _declare("planned", None, c_int64, c_double, c_int64, c_int64, c_int64, c_int64, c_int64)
measured = _declare("measured", None, c_int64, c_double)
collection = _declare("collection", None, py_object, py_object)
exiting = _declare("exiting", None)
departure = _declare("departure", None, c_int)
worker_lost = _declare("worker_lost", None, c_uint32, c_int)
raising = _declare("raising", None, c_char_p)
exception = _declare("exception", None, c_char_p, c_int)


def lose_sight(error: BaseException) -> None:
    """The hook itself went wrong. The job goes on, and this rank's ring is marked as incomplete."""
    group_lost()
    warn(f"the PyTorch hook failed, so this job is only partly watched: {error!r}".encode(errors="replace"))
