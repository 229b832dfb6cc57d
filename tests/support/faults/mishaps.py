"""What goes wrong inside a rank, and when. The trial and its ranks speak through files in their working directory."""

import ctypes
import os
import random
import subprocess
import sys
import threading
import time

FAULT_STEP = 20
ONSET, HOLDING, GO, RELEASED = "onset", "holding", "go", "released"

_COMPRESSOR = f"""
import os, time, zlib
with open("checkpoint.z", "wb", buffering=0) as file:
    while not os.path.exists({RELEASED!r}):
        file.write(zlib.compress(os.urandom(1 << 18)))
        time.sleep(0.05)
os.remove("checkpoint.z")
"""


def onset(folder="."):
    with open(os.path.join(folder, ONSET), "a") as file:
        file.write(f"{time.monotonic()}\n")


def striking(faulty):
    """Makes `strikes(step)`, which is true once on each faulty rank, and then records the onset."""

    def strikes(step=FAULT_STEP):
        if now := faulty and step == FAULT_STEP:
            onset()
        return now

    return strikes


def hold(step):
    """Keeps the rank between two steps for the moment that the trial needs to break something outside it."""
    if step == FAULT_STEP:
        with open(HOLDING, "a") as file:
            file.write(".")
        while not os.path.exists(GO):
            time.sleep(0.01)


def load_batch():
    threading.Event().wait()


def clean_up():
    threading.Event().wait()


def hold_gil():
    ctypes.PyDLL(None).pause()


def spin_until(done):
    os.nice(19)  # it takes all the CPU that there is, but none from other tests
    while not done():
        pass


def save_by_writing():
    """On one line, so that the stack stands still."""
    chunk = bytes(1 << 19)
    with open("checkpoint", "wb", buffering=0) as file:
        while not os.access(RELEASED, os.F_OK): file.write(chunk); time.sleep(0.05)  # noqa: E701, E702  # fmt: skip
    os.remove("checkpoint")


def save_in_child():
    subprocess.run([sys.executable, "-c", _COMPRESSOR], check=True)


def save_in_memory():
    """No I/O, and next to no CPU: only the stack moves."""
    while not os.access(RELEASED, os.F_OK):
        _save_module(random.randrange(6))


def _save_module(depth):
    if depth:
        return _save_module(depth - 1)
    return random.choice((_copy, _cast, _pack))()


def _copy():
    time.sleep(0.11)


def _cast():
    time.sleep(0.13)


def _pack():
    time.sleep(0.17)
