"""What every job's script needs: its length and pace, its fault, and a way to leave its result.

The settings are variables, because each launcher passes arguments in its own way.
"""

import hashlib
import os
import random
import threading
import time
from pathlib import Path

import torch
from torch.distributed.tensor import DTensor

FOLDER = Path(os.environ["FOLDER"])
RANKS = int(os.environ["RANKS"])
STEPS = int(os.environ["STEPS"])
STEP_S = float(os.environ["STEP_S"])
FAULT = os.environ.get("FAULT")
CULPRIT = int(os.environ.get("CULPRIT", -1))
ONSET = int(os.environ.get("ONSET", 0))

WIDTH = 32
# A job waits on this to get stuck in a function of its own.
NEVER = threading.Event()
_JITTER = 0.03
_SLOWED = 1.4
_random = random.Random()  # not the global one, which frameworks seed alike on all ranks


def compute(steps=1.0):
    """Sleep for about so many steps' time, as a host does that waits for its GPU. Ranks outnumber the cores."""
    time.sleep(steps * STEP_S * _random.gauss(1, _JITTER))


def strikes(fault, rank, step):
    """Return whether this is the job's fault, and it strikes this rank at this step."""
    return (fault, rank, step) == (FAULT, CULPRIT, ONSET)


def has_struck(fault, rank, step):
    return strikes(fault, rank, min(step, ONSET))


def slowness(rank, step):
    return _SLOWED if has_struck("slow", rank, step) else 1.0


def batch(replica, step, rows=8):
    return torch.randn(rows, WIDTH, generator=torch.Generator().manual_seed(step * RANKS + replica))


def network():
    """Return the same small model on every rank."""
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(WIDTH, 2 * WIDTH), torch.nn.GELU(), torch.nn.Linear(2 * WIDTH, WIDTH))


def began():
    """Note that the imports are over, and training begins."""
    (FOLDER / "began").touch()


def leave_digest(rank, weights):
    digest = hashlib.sha256()
    for weight in weights:
        shard = weight.to_local() if isinstance(weight, DTensor) else weight
        assert shard.isfinite().all()
        digest.update(shard.detach().cpu().numpy().tobytes())
    (FOLDER / f"digest-{rank}").write_text(digest.hexdigest())
