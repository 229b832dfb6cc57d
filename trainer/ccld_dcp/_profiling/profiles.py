"""Gets a model's profile, its measured costs: from a checkpoint, from the cache on disk, or by measuring."""

import dataclasses
import json
import logging
import os
import platform
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import torch

from .._data.examples import Examples
from .._errors import TrainerError
from .._planning.costs import Costs, Exchange, Mask, Rates
from .._randomness import digest
from .._runtime.model import Model
from . import memory
from .dry_run import DryRun, dry_running
from .inspection import Anatomy, inspect
from .profiler import Demands, Profiler

_log = logging.getLogger("ccld_dcp")
# Free memory varies between runs, so a profile is reused if the memory budget is within these factors of its own.
_MIN_BUDGET, _MAX_BUDGET = 0.99, 1.1


@dataclass(frozen=True)
class Limits:
    memory: int | None  # in bytes
    max_tokens: int
    parallel_sizes: list[int]


@dataclass(frozen=True)
class Profile:
    key: str
    budget: int  # the bytes of memory that a pass was allowed to use
    costs: Costs

    def holds(self, key: str, budget: int) -> bool:
        return key == self.key and _MIN_BUDGET * self.budget <= budget <= _MAX_BUDGET * self.budget

    def text(self) -> str:
        return json.dumps(dataclasses.asdict(self))


def profile_of(
    model: Model, limits: Limits, examples: Examples, demands: Demands, cache: Path, current: Profile | None
) -> Profile:
    """Give all ranks the same profile: `current` if it still applies, else the cached one, else a newly measured one.

    Each run checks the model anew, because its code may have changed since the profile was measured.
    """
    world, budget = model.world, _budget(model, limits.memory)

    def check_again() -> None:
        if any(world.gather(_subject(model, examples) not in model.checked)):
            with dry_running(model, examples, limits.max_tokens) as dry_run:
                _checked(dry_run, demands)

    with dry_running(model, examples, limits.max_tokens) as dry_run:
        anatomy = _checked(dry_run, demands)
        model.audits.check_again = check_again
        whole = [(name, tuple(field.shape)) for name, field in examples.template.whole.items()]
        key = _key_of(model, anatomy, demands, whole, limits.max_tokens, limits.parallel_sizes)
        known = [current, _load(cache, key)] if world.rank == 0 else []
        if profile := world.broadcast(next((each for each in known if each and each.holds(key, budget)), None)):
            return profile
        started = time.monotonic()
        costs = Profiler(dry_run, anatomy, demands, budget).measure(limits.parallel_sizes)
    profile = world.broadcast(Profile(key, budget, costs))
    if world.rank == 0:
        fitting = ", ".join(f"{row[0]:,} to {row[-1]:,} at size {size}" for size, row in costs.capacity.items())
        _log.info(
            "Profiled %d layers in %.1f s. Tokens that fit on a rank, from no layer recomputed to all: %s.",
            *(costs.layers, time.monotonic() - started, fitting),
        )
        _save(cache, profile)
    return profile


def _checked(dry_run: DryRun, demands: Demands) -> Anatomy:
    known, subject = dry_run.model.checked, _subject(dry_run.model, dry_run.examples)
    if len(set(dry_run.model.world.gather(subject))) > 1:  # they could not run the check together
        if not known:
            raise TrainerError("The ranks' models differ in their layers, frozen weights or training mode.")
        subject = next(reversed(known))  # as when one rank has generated text, and was left in eval mode
    anatomy: Anatomy = known.get(subject) or known.setdefault(subject, inspect(dry_run, demands.longest))
    return anatomy


def _subject(model: Model, examples: Examples) -> int:
    kinds = sorted({(len(sample.grid), sample.kind) for sample in examples.checked})
    return digest(_structure(model), kinds, torch.is_autocast_enabled(model.world.device.type))


def _budget(model: Model, limit: int | None) -> int:
    """Return the bytes of memory that one pass may use, on the rank that has the least to spare."""
    world = model.world
    limit = limit or memory.default_limit(world.device)
    standing = max(model.replicas.standing_bytes(), memory.in_use(world.device))
    budget, limit, standing = min(world.gather((limit - standing, limit, standing)))
    if budget <= 0:
        raise TrainerError(
            f"Weights, gradients and Adam's state take {standing:,} bytes on a rank, of a limit of {limit:,}. "
            "Raise memory_limit, or shard the model over more ranks with FSDP2."
        )
    return budget


def parse(text: str) -> Profile | None:
    """Parse a profile's JSON. Return None if it is damaged or in another format, since it can be measured again."""
    try:
        saved = json.loads(text)
        costs = saved["costs"]
        plain, again = _rates(**costs["plain"]), _rates(**costs["recomputing"])
        masks = tuple(Mask(**mask) for mask in costs["masks"])
        exchanges = {int(size): Exchange(**exchange) for size, exchange in costs["exchanges"].items()}
        capacity = {size: tuple(map(int, costs["capacity"][str(size)])) for size in exchanges}
        layers, heads, sample_tokens = (int(costs[name]) for name in ("layers", "heads", "sample_tokens"))
        whole = Costs(layers, heads, masks, plain, again, exchanges, capacity, sample_tokens)
        return Profile(str(saved["key"]), int(saved["budget"]), whole)
    except (ValueError, TypeError, KeyError, AttributeError):
        return None


def _rates(pair_seconds: list[float], **seconds: float) -> Rates:
    return Rates(pair_seconds=tuple(map(float, pair_seconds)), **{name: float(each) for name, each in seconds.items()})


def _key_of(model: Model, *settings: object) -> str:
    """Hash all that the costs depend on. It covers class and field names, so renaming one invalidates profiles."""
    device = model.world.device
    if device.type == "cuda":
        hardware = f"{torch.cuda.get_device_name(device)}, flash attention {torch.backends.cuda.flash_sdp_enabled()}"
    else:
        hardware = f"{platform.node()}, {torch.get_num_threads()} threads"
    ranks = model.world.size, type(model.replicas).__name__, model.replicas.lockstep, len(model.blocks)
    return f"{digest(torch.__version__, hardware, _structure(model), ranks, settings):016x}"


def _structure(model: Model) -> object:
    modules = [(name, type(each).__qualname__, each.training) for name, each in model.module.named_modules()]
    return modules, [(tuple(each.shape), each.dtype, each.requires_grad) for each in model.module.parameters()]


def default_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "ccld", "profiles")


def _load(folder: Path, key: str) -> Profile | None:
    try:
        return parse((folder / f"{key}.json").read_text())
    except (OSError, UnicodeError):
        return None


def _save(folder: Path, profile: Profile) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=folder, suffix=".draft", delete=False) as draft:
            draft.write(profile.text())
        os.replace(draft.name, folder / f"{profile.key}.json")
    except OSError as error:
        _log.warning("Could not cache the model's profile: %s. Pass prepare() another cache_dir.", error)
