"""Reads what Ray Train knows of its worker: the run that it belongs to, and the exception that Ray caught in it."""

from __future__ import annotations

import functools
import sys
from typing import Any

_CONTEXT = "ray.train.v2._internal.execution.context"


def run_id() -> bytes:
    """Return an id that is the same in each retry of one `fit()`, or nothing outside Ray Train."""
    found = _of_context("train_run_context.run_id")
    return found.encode(errors="replace") if isinstance(found, str) else b""


def caught_error() -> BaseException | None:
    """Return the exception that ended the training function. Ray only reports it to its controller."""
    error = _of_context("execution_context.training_thread_runner._exc._base_exc")
    return error if isinstance(error, BaseException) else None


def is_training() -> bool:
    thread = _of_context("execution_context.training_thread_runner._thread")
    return thread is not None and thread.is_alive()


def _of_context(path: str) -> Any:
    """Follow attributes, which takes none of Ray's locks. Return None where a release of Ray lacks one."""
    names = "_train_context", *path.split(".")
    return functools.reduce(lambda found, name: getattr(found, name, None), names, sys.modules.get(_CONTEXT))
