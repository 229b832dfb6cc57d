"""A model that is being trained: its epochs, its profile and its state."""

import dataclasses
import functools
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from ccld_dcp import _profiles, _progress, _randomness, _shards
from ccld_dcp._costs import Costs, Grids
from ccld_dcp._errors import TrainerError, check_count
from ccld_dcp._loading import Loads
from ccld_dcp._measuring import Limits, profile_of
from ccld_dcp._model import Loss, Model
from ccld_dcp._order import draw_steps
from ccld_dcp._plan import Plan
from ccld_dcp._planner import check_fit, plan_step
from ccld_dcp._profiler import Demands
from ccld_dcp._profiles import Profile
from ccld_dcp._progress import Progress
from ccld_dcp._reporting import Reporter
from ccld_dcp._samples import Source
from ccld_dcp._step import Step


def prepare(
    model: nn.Module,
    *,
    memory_limit: int | None = None,
    max_tokens_per_rank: int | None = None,
    max_parallel_size: int = 32,
    loss: Loss | None = None,
    blocks: Sequence[nn.Module] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
) -> "Run":
    """Takes a plain model, or one under DDP or FSDP2, on its device. Every rank calls it alike.

    memory_limit: bytes on a rank for weights, gradients, Adam's state and a pass. By default, 90% of a GPU.
    max_tokens_per_rank: the most tokens in any forward pass on a rank.
    max_parallel_size: the most ranks that share a sample.
    loss: computes the loss from `batch.inputs` as the training loop does, where `model(**inputs)` alone does not:
        under autocast, say. The model is measured through it.
    blocks: the layers that may be recomputed. By default, the members of the model's outermost ModuleLists.
    cache_dir: where the profile is kept. By default, ~/.cache/ccld/profiles.
    """
    if not isinstance(model, nn.Module):
        raise TrainerError(f"prepare() takes a torch.nn.Module, and got a {type(model).__name__}.")
    limit = None if memory_limit is None else check_count("memory_limit", memory_limit)
    most = sys.maxsize if max_tokens_per_rank is None else check_count("max_tokens_per_rank", max_tokens_per_rank)
    widest = check_count("max_parallel_size", max_parallel_size)
    prepared = Model(model, blocks, loss)
    sizes = prepared.world.parallel_sizes(widest)
    prepared.world.make_groups(sizes)
    return Run(prepared, Limits(limit, most, sizes), Path(cache_dir or _profiles.default_folder()))


class Run:
    """What `prepare` returns."""

    def __init__(self, model: Model, limits: Limits, cache: Path) -> None:
        self._model, self._limits, self._cache = model, limits, cache
        self._reporter = Reporter(on_gpu=model.world.device.type == "cuda")
        self._progress, self._resuming = Progress(), False
        self._profile: Profile | None = None

    def steps(
        self,
        dataset: Any,
        *,
        tokens_per_step: int,
        seed: int = 0,
        epoch: int = 0,
        lengths: Any = None,
        num_workers: int = 0,
    ) -> "_Epoch":
        """The steps of one epoch, with a `len()`. Every rank calls it alike, with the whole data set.

        The order follows from `seed` and `epoch` alone. `lengths` gives each sample's tokens, or its grid, and saves
        reading them all first. `num_workers` processes plan and load the coming steps.
        """
        model = self._model
        tokens_per_step = check_count("tokens_per_step", tokens_per_step)
        seed, epoch = check_count("seed", seed, 0), check_count("epoch", epoch, 0)
        workers = check_count("num_workers", num_workers, 0)
        source = Source(dataset, model.hugging_face.causal_lm, seed, epoch)
        grids = source.survey(model.world, lengths)
        tokens = grids.prod(axis=1)
        steps = draw_steps(tokens, tokens_per_step, seed, epoch)

        training = torch.is_grad_enabled()
        data = f"{_randomness.digest(grids.tobytes()):016x}"
        fresh = Progress(self._progress.steps, seed, epoch, tokens_per_step, data, 0, len(steps))
        start = self._progress.resumed_in(fresh) if self._resuming and training else fresh
        if start is None:
            return _Epoch(0, iter(()))

        model.hugging_face.check_length(int(tokens.argmax()), int(tokens.max()))
        with _randomness.kept():
            template = source.read(int(tokens.argmax()))
        demands = Demands.of(grids, tokens_per_step)
        profile = profile_of(model, self._limits, template, demands, self._cache, self._profile)
        costs = profile.costs
        check_fit(grids, costs, model.world.size)
        planner = functools.partial(_plan, steps, grids, costs, model.world.size, model.replicas.lockstep, epoch)
        filler = _shards.filler(template, self._limits.most_tokens)
        loads = Loads(source, grids, costs, model.world.rank, filler, model.replicas.reduces_in_backward, planner)
        return _Epoch(start.total - start.done, self._steps(loads, workers, start, profile if training else None))

    def state_dict(self) -> dict[str, Any]:
        """Numbers and strings, the same on every rank. Take it after the optimizer's step."""
        profile = self._profile.text() if self._profile else ""
        return {"version": _progress.VERSION, **dataclasses.asdict(self._progress), "profile": profile}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """`steps` then skips what was done: earlier epochs yield nothing. The number of ranks may have changed."""
        self._progress, self._resuming = _progress.restore(state), True
        self._profile = _profiles.parse(state.get("profile", ""))

    def _steps(self, loads: Loads, workers: int, start: Progress, profile: Profile | None) -> Iterator[Step]:
        """A step is done once it has trained or been passed over. An evaluation, with no `profile`, leaves no mark."""
        evaluating, places = False, range(start.done, start.total)

        def reach(done: int, training: bool = True) -> None:
            nonlocal evaluating
            evaluating = not training
            if profile and training:
                self._progress, self._profile, self._resuming = start.at(done), profile, False

        for place, load in zip(places, loads.read(places, workers, self._model.copy_stream is not None), strict=True):
            yield Step(self._model, load, start.at(place).steps, self._reporter, functools.partial(reach, place + 1))
            reach(place + 1, not evaluating)
        self._reporter.flush()


class _Epoch:
    def __init__(self, count: int, steps: Iterator[Step]) -> None:
        self._count, self._steps = count, steps

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> "_Epoch":
        return self

    def __next__(self) -> Step:
        return next(self._steps)


def _plan(
    steps: list[NDArray[np.int64]], grids: Grids, costs: Costs, world_size: int, lockstep: bool, epoch: int, place: int
) -> tuple[list[int], Plan]:
    sample_ids = steps[place].tolist()
    return sample_ids, plan_step(
        sample_ids, grids[steps[place]], costs, world_size, lockstep=lockstep, turn=epoch + place
    )
