"""`prepare` and `Run`, the trainer's entry points: they turn a model and a data set into resumable epochs of steps."""

import dataclasses
import functools
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .. import _randomness
from .._data.loading import StepLoader
from .._data.order import draw_steps
from .._data.source import Source
from .._errors import TrainerError, check_count
from .._planning.planner import check_fit
from .._profiling.profiler import Demands
from .._profiling.profiles import Limits, Profile, default_folder, parse, profile_of
from .._runtime.model import Loss, Model
from .progress import VERSION, Progress, restore
from .reporting import Reporter
from .step import Step


def prepare(
    model: nn.Module,
    *,
    memory_limit: int | None = None,
    max_tokens_per_rank: int | None = None,
    max_parallel_size: int = 32,
    loss: Loss | None = None,
    blocks: Sequence[nn.Module] | None = None,
    per_sample: Sequence[str] = (),
    cache_dir: str | os.PathLike[str] | None = None,
) -> "Run":
    """Prepare a plain, DDP or FSDP2 model, already on its device. Every rank must pass the same settings.

    memory_limit: bytes on a rank for weights, gradients, Adam's state and a pass. By default, 90% of a GPU.
    max_tokens_per_rank: max tokens in any forward pass on a rank.
    max_parallel_size: max ranks that share a sample.
    loss: computes the loss from `batch.inputs` as the training loop does, if `model(**inputs)` alone does not,
        for example under autocast. The profiler runs the model through this function.
    blocks: the layers that may be recomputed. By default, the members of the model's outermost ModuleLists.
    per_sample: the fields that belong to a sample as a whole, such as its caption. A batch stacks them.
    cache_dir: where the profile is cached. By default, ~/.cache/ccld/profiles.
    """
    if not isinstance(model, nn.Module):
        raise TrainerError(f"prepare() takes a torch.nn.Module, and got a {type(model).__name__}.")
    limit = None if memory_limit is None else check_count("memory_limit", memory_limit)
    max_tokens = sys.maxsize if max_tokens_per_rank is None else check_count("max_tokens_per_rank", max_tokens_per_rank)
    max_size = check_count("max_parallel_size", max_parallel_size)
    prepared = Model(model, blocks, loss, per_sample)
    sizes = prepared.world.parallel_sizes(max_size)
    prepared.world.make_groups(sizes)
    return Run(prepared, Limits(limit, max_tokens, sizes), Path(cache_dir or default_folder()))


class Run:
    """A model that is ready to train, as `prepare` returns it. It yields steps, and saves and loads its progress."""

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
        """Return an iterator, with a `len()`, over one epoch's steps. Every rank must pass the same whole data set.

        The order depends only on `seed` and `epoch`. `lengths` gives each sample's token count or grid, which saves
        reading all samples first. `num_workers` processes plan and load the next steps.
        """
        model = self._model
        tokens_per_step = check_count("tokens_per_step", tokens_per_step)
        seed, epoch = check_count("seed", seed, 0), check_count("epoch", epoch, 0)
        workers = check_count("num_workers", num_workers, 0)
        source = Source(dataset, model.layout, seed, epoch)
        grids = source.read_grids(model.world, lengths)
        tokens = grids.prod(axis=1)
        steps = draw_steps(tokens, tokens_per_step, seed, epoch)

        training = torch.is_grad_enabled()
        data = f"{_randomness.digest(grids.tobytes()):016x}"
        fresh = Progress(self._progress.steps, seed, epoch, tokens_per_step, data, 0, len(steps))
        start = self._progress.resumed_in(fresh) if self._resuming and training else fresh
        if start is None:
            return _Epoch(0, iter(()))

        model.hugging_face.check_length(int(tokens.argmax()), int(tokens.max()))
        examples = model.adapted(source.examples(int(tokens.argmax())))
        demands = Demands.of(grids, tokens_per_step)
        profile = profile_of(model, self._limits, examples, demands, self._cache, self._profile)
        costs = profile.costs
        check_fit(grids, costs, model.world.size)
        filler = examples.filler(self._limits.max_tokens)
        rank, ranks = model.world.rank, model.world.size
        reduces, lockstep = model.replicas.reduces_in_backward, model.replicas.lockstep
        loader = StepLoader(source, grids, steps, costs, rank, ranks, examples, filler, reduces, lockstep)
        return _Epoch(start.total - start.done, self._steps(loader, workers, start, profile if training else None))

    def state_dict(self) -> dict[str, Any]:
        """Return the run's state as numbers and strings, the same on every rank. Call it after the optimizer's step."""
        profile = self._profile.text() if self._profile else ""
        return {"version": VERSION, **dataclasses.asdict(self._progress), "profile": profile}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load a saved state, even from another number of ranks. `steps` then skips the finished epochs and steps."""
        self._progress, self._resuming = restore(state), True
        self._profile = parse(state.get("profile", ""))

    def _steps(self, loader: StepLoader, workers: int, start: Progress, profile: Profile | None) -> Iterator[Step]:
        """Yield steps, and count each as done once trained or skipped. An evaluation (no `profile`) counts none."""
        evaluating, places = False, range(start.done, start.total)

        def reach(done: int, training: bool = True) -> None:
            nonlocal evaluating
            evaluating = not training
            if profile and training:
                self._progress, self._profile, self._resuming = start.at(done), profile, False

        for place, load in zip(places, loader.read(places, workers, self._model.copy_stream is not None), strict=True):
            yield Step(self._model, load, start.at(place).steps, self._reporter, functools.partial(reach, place + 1))
            reach(place + 1, not evaluating)
        self._reporter.flush()


class _Epoch(Iterator[Step]):
    def __init__(self, count: int, steps: Iterator[Step]) -> None:
        self._count, self._steps = count, steps

    def __len__(self) -> int:
        return self._count

    def __next__(self) -> Step:
        return next(self._steps)
