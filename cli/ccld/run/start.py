"""The entry point of `ccld run`. Only a bad flag, or a command that cannot be run, keeps the job from starting."""

import contextlib
import logging
import os
import shutil
import signal
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from ccld_probe.agent.ring.location import DEFAULT_DIRECTORY

from ..environment import with_probes
from . import limits, process, ring_directory, watcher
from .options import RunOptions, read
from .parent import Parent

_log = logging.getLogger("ccld")


def run(arguments: Sequence[str]) -> NoReturn:
    """Run the job, and end this process as the job ended: with its status, or by its signal."""
    options, problem = read(arguments)
    if options.ring_dir and ring_directory.is_private(options.ring_dir):  # inherited from an outer `ccld run`
        options = replace(options, ring_dir=None)
    job = process.Job(options.command)
    if limit := limits.too_low():
        _log.warning("%s leaves no room for ccld, so this job runs unwatched. Raise it to have the job watched.", limit)
        job.run_unwatched()
    private = options.ring_dir is None and options.analyzer is None
    shared = options.ring_dir or DEFAULT_DIRECTORY
    try:
        directory = ring_directory.make_private() if private else ring_directory.make_shared(shared)
    except OSError as error:
        _log.warning(
            "cannot write rings in %s (%s), so this job runs unwatched. Set CCLD_RING_DIR to a writable directory in "
            "memory.",
            shared,
            error.strerror,
        )
        job.run_unwatched()
    if problem:
        _log.warning("%s", problem)
    token = os.urandom(16).hex()
    try:
        parent = Parent(job.start(with_probes(job.environment) | _settings(options, token, directory)), options.command)
        # Otherwise `pkill python` would match this process and the job, but not the witness.
        process.rename("ccld", "\0".join(["ccld", "run", *arguments]))
        if private:
            ring_directory.hold(directory)
        parent.start_watcher(lambda line: watcher.main(options, token, directory, parent.job, line, private=private))
        status = parent.wait()
    finally:
        if private:
            shutil.rmtree(directory, ignore_errors=True)
    if status < 0:
        process.forbid_core_dump()  # it would overwrite the job's core dump
        with contextlib.suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-status, signal.SIG_DFL)
        process.take_signal(-status)
    # PID 1 of a container survives its own signal. Avoid `sys.exit`, which gives 120 if a warning was not written.
    os._exit(status if status >= 0 else 128 - status)


def _settings(options: RunOptions, token: str, directory: Path) -> dict[str, str]:
    settings = {
        "CCLD_RUN": token,
        "CCLD_RING_DIR": directory,
        "CCLD_JOB": options.job,
        "CCLD_HANG_AFTER": options.hang_after,
    }
    return {name: str(value) for name, value in settings.items() if value is not None}
