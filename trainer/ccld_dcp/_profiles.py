"""Keeps a model's measured costs, on disk and in checkpoints, and knows when they still hold."""

import dataclasses
import json
import logging
import os
import platform
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch

from ccld_dcp._costs import Costs, Exchange, Mask, Rates
from ccld_dcp._model import Model
from ccld_dcp._randomness import digest

_log = logging.getLogger("ccld_dcp")
# Free memory differs a little from run to run. A profile holds for slightly less, and is worth keeping for some more.
_LEAST_BUDGET, _MOST_BUDGET = 0.99, 1.1


@dataclass(frozen=True)
class Profile:
    key: str
    budget: int  # the bytes that a pass was allowed
    costs: Costs

    def holds(self, key: str, budget: int) -> bool:
        return key == self.key and _LEAST_BUDGET * self.budget <= budget <= _MOST_BUDGET * self.budget

    def text(self) -> str:
        return json.dumps(dataclasses.asdict(self))


def parse(text: str) -> Profile | None:
    """None for one that is damaged, or of another release: it can always be measured again."""
    try:
        saved = json.loads(text)
        costs = saved["costs"]
        plain, again = (
            Rates(float(rates["pass_seconds"]), float(rates["token_seconds"]), tuple(map(float, rates["pair_seconds"])))
            for rates in (costs["plain"], costs["recomputing"])
        )
        masks = tuple(Mask(**mask) for mask in costs["masks"])
        exchanges = {int(size): Exchange(**exchange) for size, exchange in costs["exchanges"].items()}
        capacity = {size: tuple(map(int, costs["capacity"][str(size)])) for size in exchanges}
        whole = Costs(int(costs["layers"]), int(costs["heads"]), masks, plain, again, exchanges, capacity)
        return Profile(str(saved["key"]), int(saved["budget"]), whole)
    except (ValueError, TypeError, KeyError, AttributeError):
        return None


def key_of(model: Model, *settings: object) -> str:
    """Changes with whatever the costs depend on."""
    device = model.world.device
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
    else:
        hardware = f"{platform.node()}, {torch.get_num_threads()} threads"
    modules = [(name, type(each).__qualname__, each.training) for name, each in model.module.named_modules()]
    weights = [(tuple(each.shape), each.dtype, each.requires_grad) for each in model.module.parameters()]
    ranks = model.world.size, type(model.replicas).__name__, model.replicas.lockstep, len(model.blocks)
    return f"{digest(torch.__version__, hardware, modules, weights, ranks, settings):016x}"


def default_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "ccld", "profiles")


def load(folder: Path, key: str) -> Profile | None:
    try:
        return parse((folder / f"{key}.json").read_text())
    except (OSError, UnicodeError):
        return None


def save(folder: Path, profile: Profile) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=folder, suffix=".draft", delete=False) as draft:
            draft.write(profile.text())
        os.replace(draft.name, folder / f"{profile.key}.json")
    except OSError as error:
        _log.warning("The model's profile is not kept for the next run: %s. Pass prepare() another cache_dir.", error)
