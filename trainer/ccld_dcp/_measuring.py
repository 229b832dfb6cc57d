"""Gets all ranks one profile: the one at hand, the one on disk, or a new one."""

import logging
import time
from dataclasses import dataclass
from pathlib import Path

from ccld_dcp import _meters, _profiles
from ccld_dcp._errors import TrainerError
from ccld_dcp._inspection import inspect
from ccld_dcp._model import Model
from ccld_dcp._profiler import Demands, Profiler
from ccld_dcp._profiles import Profile
from ccld_dcp._rehearsal import rehearsing
from ccld_dcp._samples import Sample

_log = logging.getLogger("ccld_dcp")


@dataclass(frozen=True)
class Limits:
    memory: int | None  # in bytes
    most_tokens: int
    parallel_sizes: list[int]


def profile_of(
    model: Model, limits: Limits, template: Sample, demands: Demands, cache: Path, at_hand: Profile | None
) -> Profile:
    """The model is checked each time, since its code may have changed under an old profile."""
    world, budget = model.world, _budget(model, limits.memory)
    with rehearsing(model, template, limits.most_tokens) as rehearsal:
        anatomy = inspect(rehearsal, demands.longest)
        key = _profiles.key_of(model, anatomy, demands, limits.most_tokens, limits.parallel_sizes)
        known = [at_hand, _profiles.load(cache, key)] if world.rank == 0 else []
        if profile := world.first(next((each for each in known if each and each.holds(key, budget)), None)):
            return profile
        started = time.monotonic()
        costs = Profiler(rehearsal, anatomy, demands, budget).measure(limits.parallel_sizes)
    profile = world.first(Profile(key, budget, costs))
    if world.rank == 0:
        fitting = ", ".join(f"{row[0]:,} to {row[-1]:,} at size {size}" for size, row in costs.capacity.items())
        _log.info(
            "Profiled %d layers in %.1f s. Tokens that fit on a rank, from no layer recomputed to all: %s.",
            *(costs.layers, time.monotonic() - started, fitting),
        )
        _profiles.save(cache, profile)
    return profile


def _budget(model: Model, limit: int | None) -> int:
    """The bytes that a pass may take, on the rank that has the fewest."""
    world = model.world
    limit = limit or _meters.default_limit(world.device)
    standing = max(model.replicas.standing_bytes(), _meters.in_use(world.device))
    budget, limit, standing = min(world.gather((limit - standing, limit, standing)))
    if budget <= 0:
        raise TrainerError(
            f"Weights, gradients and Adam's state take {standing:,} bytes on a rank, of a limit of {limit:,}. "
            "Raise memory_limit, or shard the model over more ranks with FSDP2."
        )
    return budget
