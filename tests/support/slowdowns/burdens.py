"""What slows a rank down, and when. The trial and its ranks speak through files in their working directory."""

import gc
import itertools
import os
import random
import time

from support.faults.mishaps import onset

from .jobs import STEP_S

STEPS = "steps"
JITTER = 0.1

# Each draws a step's length, as a multiple of the usual one.
LENGTHS = {
    "uniform": lambda chance: chance.uniform(0.5, 1.5),
    "lognormal": lambda chance: chance.lognormvariate(-0.1, 0.4),
    "long_tailed": lambda chance: min(0.6 * chance.paretovariate(2.5), 5),
    "two_sizes": lambda chance: 2 if chance.random() < 0.2 else 0.75,
}


class Work:
    """A rank's computation. Ranks outnumber cores, so all but `on_cpu` of it is a jittered sleep."""

    def __init__(self):
        self.stretch, self.on_cpu = 1, 0

    def compute(self, share):
        seconds = share * self.stretch * STEP_S * random.uniform(1 - JITTER, 1 + JITTER)
        done = time.thread_time() + seconds * self.on_cpu
        while time.thread_time() < done:
            sum(range(2000))
        time.sleep(seconds * (1 - self.on_cpu))


def timed_steps(rank, fault_step):
    """Rank 0 notes when each step begins, and the onset."""
    with open(STEPS if rank == 0 else os.devnull, "w", buffering=1) as file:
        for step in itertools.count():
            print(time.monotonic(), file=file)
            if (rank, step) == (0, fault_step):
                onset()
            yield step


def sequence_length(distribution, replica, step):
    """The ranks of one replica share a batch."""
    return LENGTHS[distribution](random.Random(f"{os.environ['MASTER_PORT']} {replica} {step}"))


def heap(collection_s):
    """Live objects, enough that a full collection takes about so long."""
    gc.disable()
    gc.collect()
    gc.freeze()  # torch's own objects would take longer than that
    objects = []
    while (took_s := _time_a_collection()) < 0.9 * collection_s:
        more = min(len(objects) * (collection_s / took_s - 1), 8 * len(objects)) if objects else 100_000
        objects += [[objects] for _ in range(int(more))]
    gc.enable()
    return objects


def _time_a_collection():
    began = time.thread_time()
    gc.collect()
    return time.thread_time() - began


def pin(core):
    """To one of the cores that the trial may use, counted round and round."""
    cores = sorted(os.sched_getaffinity(os.getppid()))
    os.sched_setaffinity(0, {cores[core % len(cores)]})
