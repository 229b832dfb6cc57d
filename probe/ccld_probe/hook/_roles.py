"""Tells the training thread, which makes the steps, from background threads, such as a checkpoint's or a heartbeat's.

A communicator is in the background while its latest call came from a background thread. The ring then keeps its
operations out of the rank's progress and times. Where a call may be part of the step, it is taken to be.
"""

from __future__ import annotations

import threading
from threading import get_ident
from typing import TYPE_CHECKING

import torch

from . import _library

if TYPE_CHECKING:
    from ._groups import Communicator

# A communicator is the step's own, whichever thread calls it, after this many of the step's calls. That is more than
# a barrier to warm it up, or than loading a checkpoint through it.
_MANY_CALLS = 16
# With no optimizer, a thread has the loop if its communicator has this many times the calls of the thread that made
# the world. A heartbeat does not get so far ahead of a loop.
_OUTNUMBERING = 32
_NO_PASS = -1
_current_pass = torch._C._current_graph_task_id
# Python's own threads by ident. `threading.current_thread()` would add an entry for a thread of C++.
_threads: dict[int, threading.Thread] = vars(threading)["_active"]


class _Own(threading.local):
    made_world = appointed = False
    trains = False  # it has stepped an optimizer, or made a call in a backward pass
    in_background = False  # as of its latest call


_own = _Own()
training = 0  # as get_ident() gives it
_appointed: threading.Thread | None = None
_outnumbered = False  # the training thread has its role only by the count of its calls
_steps = 0
_calls = 0  # of the step
_calls_at_step = 0


def note_world() -> None:
    """Take this thread for the training thread until another shows that it is."""
    global _steps, _calls, _calls_at_step
    _steps = _calls = _calls_at_step = 0
    _own.made_world = True
    _appoint()


def note_step() -> None:
    global _steps, _calls_at_step
    if _current_pass() == _NO_PASS:  # else autograd's thread steps an optimizer for each parameter
        _own.trains = True
        # A thread that only steps the optimizer, for a loop that goes on calling, does not have the loop.
        if not _steps or ((get_ident() != training or not _own.appointed) and _calls == _calls_at_step):
            _appoint()
    _steps, _calls_at_step = _steps + 1, _calls


def note_call(communicator: Communicator) -> bool:
    """Note a call from this thread, and return whether it is in the background."""
    global _calls
    # A new thread may get the ident of one that has ended.
    if get_ident() == training and _own.appointed and not _outnumbered:
        background = False
        _calls += 1
        communicator.step_calls += 1
    else:
        background = _own.in_background = _is_background(communicator)
    if background or communicator.background:
        communicator.background = background
        _library.background(communicator.number or 0, background)
    return background


def in_background() -> bool:
    return _own.in_background


def _is_background(communicator: Communicator) -> bool:
    global _outnumbered
    thread = _threads.get(get_ident())
    if _current_pass() != _NO_PASS:
        _own.trains = True
        communicator.step_calls += 1
        return False
    if thread is None or isinstance(thread, vars(threading)["_DummyThread"]):
        # A callback runs on a thread of gloo's or NCCL's, for whoever made the call before it.
        return communicator.background and not _own.trains
    vacant = _appointed is not None and _threads.get(training) is not _appointed  # the training thread has ended
    shared = communicator.step_calls >= max(_MANY_CALLS, _steps // 2) or _shares_stream(communicator)
    if _own.trains or (vacant and shared) or ((vacant or not _steps) and (_own.made_world or communicator.of_world)):
        _appoint()
    elif not shared:
        communicator.other_calls += 1
        if _steps or communicator.other_calls < _OUTNUMBERING * (1 + _calls):
            return True
        _appoint()
        _outnumbered = True
    return False


def _shares_stream(communicator: Communicator) -> bool:
    """Return whether a call goes to the GPU's default stream, where it holds up the step's kernels."""
    if communicator.backend != "nccl" or not torch.cuda.is_initialized():
        return False
    return not torch._C._cuda_getCurrentRawStream(torch.cuda.current_device())


def _appoint() -> None:
    global training, _appointed, _outnumbered
    training, _outnumbered, _own.appointed, _own.in_background = get_ident(), False, True, False
    _appointed = _threads.get(training)
    _library.training_thread(threading.get_native_id(), training)
