"""The general check: a few real samples, packed and cut, must give the loss and gradient of each alone.

Packing is compared with the untouched model. Cutting is compared with packing, with attention replaced by a function of
one token at a time. So the check needs no other rank, and all ranks run the same passes.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from .._data.samples import IGNORED, Sample
from .._data.shards import Shard, shard_of
from .._errors import TrainerError
from .._runtime import sketches
from .._runtime.attention import Substitute
from .dry_run import DryRun
from .steadiness import reseed, steadied
from .tokenwise import Tokenwise, by_token

_PARTS = 4  # that the samples are cut into
_SMALL_PASS_TOKENS = 128  # a larger pass, with images, recomputes every layer, since nothing is known to fit yet
# Rounding errors depend on the model. So they are measured, by runs in which each layer's output is off by as much as
# its rounding. A difference is a fault if it is this many times the largest of this many such runs.
_NOISE_FACTOR, _NOISY_RUNS = 4, 6
_SMALL_GRADIENT = 0.01  # of the median gradient; a smaller one is judged as if it were this large


class _Precision(NamedTuple):
    rounding: float  # of one layer's output
    tolerance: float  # a relative difference below this is never a fault
    outliers: float  # the share of the weights that may differ: in 16 bits, a token now and then goes to another expert


_FLOAT32, _TF32, _16_BITS = _Precision(1e-6, 1e-4, 0), _Precision(5e-4, 2e-3, 0.15), _Precision(4e-3, 0.01, 0.15)


class _Difference(NamedTuple):
    in_states: bool  # the last block's output differs, and not only what is computed from it
    words: str


_Run = Callable[[], sketches.Sketch]  # returns the loss, the last block's output, and each weight's gradient


def check_packed_and_cut(dry_run: DryRun, in_16_bits: bool) -> None:
    model, samples = dry_run.model, checked_samples(dry_run)
    grids, tokens = [sample.grid for sample in samples], sum(sample.tokens for sample in samples)
    layers, parts = len(model.blocks), min(_PARTS, max(1, tokens // 2))
    recomputed = layers * (tokens > _SMALL_PASS_TOKENS)
    shard = functools.partial(dry_run.examples.shard, grids, dict(enumerate(samples)))
    apart = [dry_run.examples.shard([sample.grid], {0: sample}, recomputed=recomputed) for sample in samples]
    alone = [shard_of([sample.grid], {0: sample}, recomputed=recomputed) for sample in samples]
    packed, cut = [shard(recomputed=layers)], [shard(parts, member, recomputed) for member in range(parts)]

    def run(shards: Sequence[Shard], substitute: Substitute | None = None, untouched: bool = False) -> _Run:
        return functools.partial(_outcome, dry_run, shards, substitute, untouched)

    tf32 = model.world.device.type == "cuda"  # cuDNN uses it by default
    compare = functools.partial(_compare, dry_run, _16_BITS if in_16_bits else _TF32 if tf32 else _FLOAT32)
    with steadied(model.module, model.world.device, run([shard(recomputed=recomputed)])):
        if found := compare(run(alone, untouched=True), run(packed)):
            if model.layout.transformers and (own := compare(run(alone, untouched=True), run(apart))):
                raise TrainerError(_unlike_its_own(own))
            raise TrainerError(_not_additive(found, "samples are packed into one row"))
        if found := compare(run(packed, Tokenwise()), run(cut, Tokenwise())):
            raise TrainerError(_not_additive(found, "a sample is cut in parts"))


def checked_samples(dry_run: DryRun) -> list[Sample]:
    """Return the examples, short enough to share one pass unless their images are too large."""
    samples = list(dry_run.examples.checked)
    spare = len(samples) > max(2, len({sample.kind for sample in samples}))  # the last is then a second of its kind
    if spare and samples[-1].anchored is not None and sum(sample.tokens for sample in samples) > dry_run.max_tokens:
        samples.pop()
    samples.sort(key=lambda sample: sample.anchored is not None)  # the last pass reduces, so it needs a gradient
    share = min(1.0, dry_run.max_tokens / sum(sample.tokens for sample in samples))
    made = [sample.cropped(max(1, int(share * sample.tokens))) for sample in samples]
    for sample in made if dry_run.model.layout.causal_lm else ():
        sample.fields["labels"][-1] = IGNORED  # nothing follows the last token
    return made


def _unlike_its_own(found: _Difference) -> str:
    if found.in_states:
        return (
            f"On one sample, the model differs from itself under the trainer: {found.words}. Its positions do not "
            "count from 0, as the trainer's position_ids do, or its attention has a mask or bias of its own. "
            "In the first case, give each sample the model's position_ids."
        )
    return (
        f"On one sample, the model's loss differs from its own under the trainer: {found.words}. It ignores "
        "shift_labels or num_items_in_batch. Pass prepare() a loss= that sums over the batch's labels, unshifted."
    )


def _not_additive(found: _Difference, when: str) -> str:
    if found.in_states:
        return (
            f"The model's states change when {when}: {found.words}. Take each token's position from position_ids, "
            "read no token's field for another, and mix no tokens outside dcp.attention."
        )
    return (
        f"The loss changes when {when}: {found.words}. Make it a sum over tokens, not a mean, and do not shift the "
        "batch's labels: shift labels in the data set, as the trainer does for a causal transformers model. "
        "If the model's own loss is a mean, pass prepare() a sum as loss=."
    )


def _outcome(
    dry_run: DryRun, shards: Sequence[Shard], substitute: Substitute | None, untouched: bool
) -> sketches.Sketch:
    model, tokens = dry_run.model, sum(sum(shard.pieces) for shard in shards)
    losses, states = [], []
    model.module.zero_grad()
    for shard in shards:
        reseed(model.world.device)
        last = model.replicas.hides_gradients and shard is shards[-1]
        with model.running(shard, last, substitute, untouched) as current:
            with _last_output(model.blocks, sum(shard.pieces)) as output:
                loss = model.loss(model.inputs(shard, copy=True))
            current.backward(loss, 1 / tokens)
        losses.append(loss.detach().double().reshape(1))
        states += output[-1:]
    joined = torch.cat(states) if len(states) == len(shards) else losses[0] * 0
    return [torch.stack(losses).sum(0), joined.flatten(), *sketches.of_gradients(model.module)]


@contextlib.contextmanager
def _last_output(blocks: Sequence[nn.Module], tokens: int) -> Iterator[list[torch.Tensor]]:
    outputs: list[torch.Tensor] = []

    def note(block: nn.Module, arguments: Any, output: Any) -> None:
        if (states := by_token(output, tokens)) is not None:
            outputs[:] = [states.detach().to(torch.float32, copy=True)]

    with contextlib.ExitStack() as hooks:
        for block in blocks:
            hooks.enter_context(block.register_forward_hook(note))
        yield outputs


def _compare(dry_run: DryRun, precision: _Precision, expect: _Run, find: _Run) -> _Difference | None:
    """Return how the two runs differ by more than rounding, if they do. All ranks get the same answer."""
    model, world = dry_run.model, dry_run.model.world
    expected, found = expect(), find()
    loss = world.broadcast(float(expected[0]))
    if not math.isfinite(loss) or not (loss or model.layout.causal_lm):
        raise TrainerError(
            f"The loss of a few shortened samples is {loss}, so it cannot be checked. Make it a sum over tokens, "
            "not a mean, and call the field of targets labels, with -100 where there is none."
        )
    if expected[1].shape != found[1].shape:
        expected[1] = found[1] = expected[0] * 0
    sizes, errors = sketches.norms(world, expected), sketches.norms(world, expected, found)
    judged = sizes.isfinite() & ((sizes > 0) | (errors != 0))  # float16 may overflow without a scaler
    typical = sizes[2:][judged[2:]].median().nan_to_num()
    allowed = precision.tolerance * torch.cat([sizes[:2], sizes[2:].clamp(min=_SMALL_GRADIENT * typical)])
    for number in range(_NOISY_RUNS + 1):
        off = judged & ~(errors <= allowed)
        if not off[:2].any() and off[2:].sum() <= precision.outliers * judged[2:].sum():
            return None
        if number < _NOISY_RUNS:
            with _jittered(model.module, precision.rounding, number):
                noisy = expect()
            noisy[1] = noisy[1] if noisy[1].shape == expected[1].shape else expected[1]
            allowed = allowed.fmax(_NOISE_FACTOR * sketches.norms(world, expected, noisy))
    error = float(errors[2:][judged[2:]].norm() / sizes[2:][judged[2:]].norm())
    losses = world.broadcast((float(found[0]), float(expected[0])))
    return _Difference(bool(off[1]), f"a loss of {losses[0]:.6g} for {losses[1]:.6g}, and a gradient {error:.2%} off")


@contextlib.contextmanager
def _jittered(model: nn.Module, rounding: float, number: int) -> Iterator[None]:
    def jitter(phase: int, module: nn.Module, arguments: Any, output: Any) -> Any:
        if type(output) is not torch.Tensor or not output.is_floating_point() or not output.ndim:
            return None
        # A product of two vectors, since a number for each logit would take much memory.
        rows = sketches.wave(output, output.shape[:-1].numel(), phase).view(*output.shape[:-1], 1).to(output.dtype)
        columns = sketches.wave(output, output.shape[-1], phase).to(output.dtype)
        return torch.addcmul(output, output * rows, columns, value=1.5 * rounding).to(output.dtype)

    with contextlib.ExitStack() as hooks:
        for place, module in enumerate(model.modules()):
            if next(module.children(), None) is None:
                hooks.enter_context(module.register_forward_hook(functools.partial(jitter, 1000 * number + place)))
        yield
