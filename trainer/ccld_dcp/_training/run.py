"""`prepare` and `Run`, the trainer's entry points: they turn a model and a data set into resumable epochs of steps."""

import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from .. import _randomness
from .._data.examples import Examples
from .._data.loading import IndexedSteps, StepLoader
from .._data.order import draw_steps
from .._data.source import Source
from .._data.stream import Stream, is_stream
from .._errors import TrainerError, check_count
from .._profiling.profiler import Demands
from .._profiling.profiles import Limits, Profile, default_folder, parse, profile_of
from .._runtime.model import Loss, Model
from .epochs import IndexedEpoch
from .passes import RunState, SizedSteps, Steps
from .progress import Progress, restore
from .reporting import Reporter
from .streaming import StreamEpoch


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
        self._state = RunState(model, Reporter(on_gpu=model.world.device.type == "cuda"))

    @property
    def _profile(self) -> Profile | None:
        return self._state.profile

    def steps(
        self,
        dataset: Any,
        *,
        tokens_per_step: int,
        seed: int = 0,
        epoch: int | None = None,
        lengths: Any = None,
        num_workers: int = 0,
    ) -> Steps:
        """Return the data set's steps. Each loop over them runs the next epoch, starting with `epoch`, or else 0.

        Every rank must pass the same whole data set. The order depends only on `seed` and the epoch. `lengths` gives
        each sample's token count or grid, which saves reading all samples first. `num_workers` processes load the next
        steps. A stream, such as an IterableDataset, is read in its own order, and its steps have no `len()`.
        """
        model = self._model
        tokens_per_step, seed = check_count("tokens_per_step", tokens_per_step), check_count("seed", seed, 0)
        first = None if epoch is None else check_count("epoch", epoch, 0)
        workers = check_count("num_workers", num_workers, 0)

        def indexed(number: int) -> IndexedEpoch:
            source = Source(dataset, model.layout, seed, number)
            grids, kinds = source.read_grids(model.world, lengths)
            steps = draw_steps(grids.prod(axis=1), tokens_per_step, seed, number)
            data = f"{_randomness.digest(grids.tobytes()):016x}"
            fresh = Progress(0, seed, number, tokens_per_step, data, 0, len(steps))
            return IndexedEpoch(model, self._fit, IndexedSteps(source, grids, steps), kinds, workers, fresh)

        def streamed(number: int) -> StreamEpoch:
            return StreamEpoch(model, self._fit, Stream(dataset, model.layout, seed, number, tokens_per_step), workers)

        if not is_stream(dataset):
            return SizedSteps(self._state, indexed, first)
        if lengths is not None:
            raise TrainerError("A stream's lengths are read from its samples. Leave `lengths` out.")
        return Steps(self._state, streamed, first)

    def state_dict(self) -> dict[str, Any]:
        """Return the run's state as numbers and strings, the same on every rank. Call it after the optimizer's step."""
        profile = self._profile.text() if self._profile else ""
        return {**self._state.progress.saved(), "profile": profile}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load a saved state, even from another number of ranks. `steps` then skips the finished epochs and steps."""
        own = self._state
        own.progress, own.profile = restore(state), parse(state.get("profile", ""))
        own.resuming, own.restores = True, own.restores + 1

    def _fit(self, examples: Examples, demands: Demands) -> tuple[Profile, StepLoader]:
        """Check and profile the model, and return the loader that plans with that profile."""
        model = self._model
        examples = model.adapted(examples)
        profile = profile_of(model, self._limits, examples, demands, self._cache, self._profile)
        filler = examples.filler(self._limits.max_tokens)
        rank, ranks = model.world.rank, model.world.size
        reduces, lockstep = model.replicas.reduces_in_backward, model.replicas.lockstep
        return profile, StepLoader(profile.costs, rank, ranks, examples, filler, reduces, lockstep)
