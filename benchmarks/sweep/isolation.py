"""Runs one model type in processes of its own, so that no crash or hang reaches the sweep."""

import contextlib
import multiprocessing
import os
import signal
import tempfile
import traceback
from pathlib import Path

from . import reference, training

SECONDS = 90  # to build, and again to train; a type takes about two


def outcome_of(family, model_type, options, *, ddp, build_only, verbose):
    """Return the type's outcome and its detail."""
    forks = multiprocessing.get_context("fork")
    reports, sender = forks.Pipe(duplex=False)

    def attempt(failure, work):
        try:
            sender.send(work())
        except Exception as error:
            traceback.print_exc()
            place = traceback.extract_tb(error.__traceback__)[-1]
            text = " ".join(str(error).split())[:300]
            sender.send((failure, f"{type(error).__name__}: {text} ({Path(place.filename).name}:{place.lineno})"))

    def first_rank():
        os.setpgid(0, 0)
        signal.alarm(3 * SECONDS)  # in case the sweep is killed first
        if not verbose:
            for stream in (1, 2):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        built = []
        attempt("not built", lambda: built.append(reference.build(family, model_type, options)) or ("built", ""))
        if built and not build_only:
            rank = 0 if os.fork() else 1
            signal.alarm(3 * SECONDS)  # a fork does not inherit it
            attempt("crashed", lambda: training.train(built[0], family, rank, folder, ddp))
            signal.pause()  # leaving would break the other rank's last collective

    def report(failure):
        try:
            return reports.recv() if reports.poll(SECONDS) else (failure, f"A process hung or died, {SECONDS} s ago.")
        except EOFError:
            return failure, "A process died."

    with tempfile.TemporaryDirectory() as folder, reports:
        process = forks.Process(target=first_rank)
        process.start()
        sender.close()
        try:
            if (built := report("not built"))[0] != "built" or build_only:
                return built
            if (first := report("crashed"))[0] != "exact":
                return first  # an error on one rank ends a job
            return report("crashed")
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.join()
