"""Tells the training thread, which makes the steps and their collectives, from the threads around it."""

from __future__ import annotations

import threading

import torch

from . import _library

_NO_PASS = -1
_current_pass = torch._C._current_graph_task_id
_stepped = False
training = 0  # as threading.get_ident() gives it


def note_world() -> None:
    """Take this thread for the training thread until another shows that it is."""
    _appoint()


def note_step() -> None:
    global _stepped
    _stepped = True
    if threading.get_ident() != training and _current_pass() == _NO_PASS:
        _appoint()


def note_call() -> None:
    """Note a call from a thread that is not the training thread."""
    if not _stepped and _current_pass() == _NO_PASS:
        _appoint()


def _appoint() -> None:
    global training
    training = threading.get_ident()
    _library.training_thread(threading.get_native_id(), training)
