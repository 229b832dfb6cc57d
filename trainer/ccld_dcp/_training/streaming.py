"""One epoch of a stream. Its lengths are not known at the start, so the profile grows with them."""

import ast
import dataclasses
import itertools
import math
from collections.abc import Iterator

import numpy as np
import torch

from .. import _randomness
from .._data.examples import Examples, spread_over
from .._data.loading import LoadedStep, StepLoader, with_next
from .._data.planning_ahead import PlanningAhead
from .._data.stream import Bookmark, Chunk, Stream
from .._errors import TrainerError
from .._planning.planner import check_fit
from .._profiling.profiler import Demands
from .._profiling.profiles import Profile
from .._runtime.model import Model
from .epochs import Fit
from .progress import STREAM, Progress

# The first profile is of the stream's first two steps, and of more until they hold this many samples or bytes.
_HEAD_SAMPLES, _HEAD_BYTES = 256, 2**28
# A profile covers samples up to this factor of its longest. Otherwise slowly rising lengths would renew it every step.
_LENGTH_SLACK = 1.1


class StreamEpoch:
    def __init__(self, model: Model, fit: Fit, stream: Stream, workers: int) -> None:
        self._model, self._fit, self._stream, self._workers = model, fit, stream, workers
        self.fitted: tuple[Profile, StepLoader] | None = None
        chunks = stream.chunks(workers)
        head = self._head(chunks)
        self._unused: Iterator[Chunk | TrainerError] | None = _followed_by(head, chunks)
        self.fresh = Progress(0, stream.seed, stream.epoch, stream.tokens_per_step, STREAM + head[0].end.digest, 0, 1)

        self._head_grids = np.concatenate([chunk.grids for chunk in head])
        self._demands = Demands.of(self._head_grids, stream.tokens_per_step)
        samples = [sample for chunk in head for sample in chunk.samples]
        kinds = {kind: place for chunk in reversed(head) for kind, place in chunk.kinds.items()}
        places = [int(self._head_grids.prod(axis=1).argmax()), *sorted(kinds.values()), *spread_over(len(samples))]
        self._candidates = {place: samples[place].thawed() for place in places}

    def prepare(self, saved: Progress) -> tuple[Profile, StepLoader]:
        tokens = self._head_grids.prod(axis=1)
        self._model.hugging_face.check_length(int(tokens.argmax()), int(tokens.max()))
        if saved.demands and (saved.epoch, saved.data) == (self.fresh.epoch, self.fresh.data):
            self._demands = Demands(*ast.literal_eval(saved.demands))
        profile, loader = self._fit(Examples.of(self._candidates.values()), self._demands)
        check_fit(self._head_grids, profile.costs, self._model.world.size)
        self.fitted = profile, loader
        return self.fitted

    def loads(self, start: Progress) -> Iterator[tuple[LoadedStep, Progress, Profile]]:
        stream, fitted = self._stream, self.fitted or self.prepare(start)
        chunks = self._from(Bookmark(start.place, start.digest, start.mark))
        with PlanningAhead(self._model.world.rank, self._model.world.size) as ahead:
            for index, items in enumerate(with_next(itertools.chain(chunks, [_emptied()]), 1), start.done):
                chunk = self._agreed(items[0])
                profile, loader = fitted = self._covering(chunk, fitted)
                held = (each for each in items if isinstance(each, Chunk))
                draws = [each.draw(stream.seed, stream.epoch, number) for number, each in enumerate(held, index)]
                total, demands = index + (1 if chunk.last else 2), repr(dataclasses.astuple(self._demands))
                after = dataclasses.replace(start.at(index + 1), total=total, demands=demands, **chunk.end._asdict())
                yield loader.load(draws[0], loader.assign(draws, ahead)), after, profile

    def _head(self, chunks: Iterator[Chunk | TrainerError]) -> list[Chunk]:
        head, size = [self._agreed(next(chunks, _emptied()))], 0
        while not head[-1].last:
            size += sum(sample.nbytes for sample in head[-1].samples)
            if len(head) > 1 and (head[-1].end.place >= _HEAD_SAMPLES or size >= _HEAD_BYTES):
                break
            head.append(self._agreed(next(chunks)))
        return head

    def _from(self, start: Bookmark) -> Iterator[Chunk | TrainerError]:
        """Yield the chunks from `start` on. Get there by the stream's own state if that is exact, and else skip."""
        unused, self._unused = self._unused, None
        if start.mark:
            resumed = self._stream.starting_at(start).chunks(self._workers)
            if found := list(itertools.islice(resumed, 1)):
                del unused  # which ends its worker
                yield from _followed_by(found, resumed)
                return
        chunks = unused or self._stream.chunks(self._workers)
        if start.place:
            reached = next((each for each in chunks if not isinstance(each, Chunk) or _reaches(each, start)), None)
            if not isinstance(reached, Chunk) or reached.end.digest != start.digest or reached.last:
                yield TrainerError(
                    f"The loaded state was saved after {start.place:,} samples of a stream that began in the same way, "
                    "but went on differently. The stream must give the same samples for the same seed and epoch."
                )
                return
        yield from chunks

    def _agreed(self, item: Chunk | TrainerError) -> Chunk:
        """Return the chunk if all ranks have the same. Otherwise raise the same error on all, so that none waits."""
        world = self._model.world
        content = (item.end.digest, item.last) if isinstance(item, Chunk) else str(item)
        digest = _randomness.digest(content) % 2**_randomness.SUMMED_DIGEST_BITS
        if int(world.sum(torch.tensor([digest]))) != digest * world.size:
            errors = world.gather(item if isinstance(item, TrainerError) else None)
            said = next((f" Rank {rank} says: {error}" for rank, error in enumerate(errors) if error), "")
            raise TrainerError(
                "The ranks' streams differ. Give every rank the same whole stream, not split by rank, and the same "
                f"seed, epoch and tokens_per_step. Shuffle it with the same seed on each.{said}"
            )
        if isinstance(item, TrainerError):
            raise item
        return item

    def _covering(self, chunk: Chunk, fitted: tuple[Profile, StepLoader]) -> tuple[Profile, StepLoader]:
        """Return `fitted`, or check and profile the model again if `chunk` has a longer sample or one of a new kind."""
        places, tokens, ranks = chunk.places, chunk.grids.prod(axis=1), self._model.world.size
        row, profiled = int(tokens.argmax()), math.prod(self._demands.longest)
        known = {sample.kind for sample in self._candidates.values()}
        new = [place for kind, place in chunk.kinds.items() if kind not in known]
        outgrown = tokens[row] > _LENGTH_SLACK * profiled
        if tokens[row] > profiled:
            self._model.hugging_face.check_length(places[row], int(tokens[row]))
            try:
                check_fit(chunk.grids, fitted[0].costs, ranks)
            except TrainerError:
                outgrown = True
        if not new and not outgrown:
            return fitted
        candidates = self._candidates | {place: chunk.samples[place - places.start].thawed() for place in new}
        demands = self._demands
        if outgrown:
            demands = Demands(chunk.samples[row].grid, demands.typical, max(demands.tokens, int(tokens[row])))
        self.fitted = self._fit(Examples.of(candidates.values()), demands)
        self._candidates, self._demands = candidates, demands
        return self.fitted


def _reaches(chunk: Chunk, bookmark: Bookmark) -> bool:
    return chunk.end.place >= bookmark.place


def _followed_by(
    first: "list[Chunk] | list[Chunk | TrainerError]", rest: Iterator[Chunk | TrainerError]
) -> Iterator[Chunk | TrainerError]:
    """Yield both, and keep no chunk that was yielded."""
    while first:
        yield first.pop(0)
    yield from rest


def _emptied() -> TrainerError:
    return TrainerError("The stream is empty. If it had samples before, make its __iter__ start again on each call.")
