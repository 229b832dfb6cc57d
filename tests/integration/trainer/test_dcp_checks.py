"""What would train on a wrong gradient is refused: in the model, and in the loop."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ccld_dcp as dcp
from support.trainer.dcp_models import (
    CAUSAL,
    LENGTHS,
    Block,
    Tiny,
    gradient_error,
    plain_backward,
    samples,
    small,
    train,
)
from support.trainer.dcp_ranks import Routed


def in_precision(model, precision):
    return torch.autocast("cpu", enabled=precision.itemsize < 4)(lambda inputs: model(**inputs))


class Averaging(Tiny):
    def forward(self, **inputs):
        return super().forward(**inputs) / inputs["labels"].numel()


class Shifting(Tiny):
    def forward(self, labels, **inputs):
        shifted = nn.functional.pad(labels[:, 1:], (0, 1), value=-100)
        return super().forward(labels=shifted, **inputs)


class Numbering(Tiny):
    def forward(self, position_ids, **inputs):
        return super().forward(position_ids=torch.arange(position_ids.numel()), **inputs)


class Unchanged(Tiny):
    def forward(self, **inputs):
        return super().forward(**inputs, attend=nn.functional.scaled_dot_product_attention)


class Convolving(Tiny):
    def __init__(self, **options):
        class Faint(Block):
            def forward(self, states, attend):
                return super().forward(states + 1e-4 * states.roll(1, dims=1), attend)

        super().__init__(**options)
        self.blocks.append(Faint(3, 1, CAUSAL))


class Gated(Tiny):
    """It mixes tokens after its last block, and only once it has learnt to."""

    def __init__(self, **options):
        class Mixer(nn.Module):
            def __init__(self):
                super().__init__()
                self.gate = nn.Parameter(torch.zeros(1))

            def forward(self, states):
                return states + self.gate * states.roll(1, dims=1)

        super().__init__(**options)
        self.head = nn.Sequential(Mixer(), self.head)


class NoisyAveraging(Averaging):
    def forward(self, **inputs):
        return super().forward(**inputs) * (1 + torch.rand(()))


class Lossless(Tiny):
    def forward(self, **inputs):
        return super().forward(**inputs).expand(2)


class FirstToken(Tiny):
    """It takes a value of the whole sample from the row's first token, as many diffusion models take the time step."""

    def forward(self, position_ids, input_ids, **inputs):
        return super().forward(position_ids=position_ids + input_ids[:, :1] / 50, input_ids=input_ids, **inputs)


class ByKeyword(Convolving):
    def forward(self, input_ids, labels, position_ids):
        states = self.embedding(input_ids)
        for block in self.blocks:
            states = block(states=states, attend=dcp.attention)
        return F.cross_entropy(self.head(states)[0], labels[0], reduction="sum")


class MixingFirst(Tiny):
    def forward(self, input_ids, **inputs):
        return super().forward(input_ids=input_ids.roll(1, dims=1), **inputs)


class FaintlyMixingFirst(Tiny):
    def __init__(self, **options):
        super().__init__(**options)
        self.embedding = nn.Sequential(self.embedding)
        self.embedding.register_forward_hook(lambda _, given, states: states + 1e-4 * states.roll(1, dims=1))


class RotatingByRow(Tiny):
    """Packing leaves its scores as they are, and only a cut changes them."""

    def forward(self, position_ids, **inputs):
        def attend(query, key, value, **mask):
            turns = torch.polar(torch.ones(()), torch.arange(query.shape[2])[:, None] / 4)
            query, key = (
                torch.view_as_complex(each.float().unflatten(-1, (-1, 2)).contiguous()) for each in (query, key)
            )
            query, key = (torch.view_as_real(each * turns).flatten(-2).to(value.dtype) for each in (query, key))
            return dcp.attention(query, key, value, **mask)

        return super().forward(position_ids=position_ids * 0, attend=attend, **inputs)


class BalancingInTraining(Tiny):
    def __init__(self, **options):
        super().__init__(**options)
        self.head = nn.Sequential(nn.Dropout(0.1), self.head)

    def forward(self, **inputs):
        return super().forward(**inputs) + self.training * 10 * self.embedding(inputs["input_ids"]).square().mean()


class Noisy(Tiny):
    def forward(self, position_ids, **inputs):
        return super().forward(position_ids=position_ids + torch.randn(position_ids.shape), **inputs)


class BalancingWithJitter(Tiny):
    def forward(self, **inputs):
        states = self.embedding(inputs["input_ids"])
        return super().forward(**inputs) + (
            10 * (states * torch.rand_like(states)).square().mean() if self.training else 0
        )


class NoisyNumbering(Noisy, Numbering):
    pass


@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("make", "words"),
    [
        (Averaging, "a sum over tokens, not a mean"),
        (Shifting, "shift labels in the data set"),
        (Numbering, "position from position_ids"),
        (Unchanged, "never calls dcp.attention"),
        (Convolving, "mix tokens outside dcp.attention"),
        (Gated, "mix tokens outside dcp.attention"),
        (NoisyAveraging, "a sum over tokens, not a mean"),
        (Lossless, "as loss="),
        (FirstToken, "read no token's field for another"),
        (ByKeyword, "mix tokens outside dcp.attention"),
        (FaintlyMixingFirst, "mix tokens outside dcp.attention"),
        (MixingFirst, "states change when samples are packed"),
        (RotatingByRow, "states change when a sample is cut"),
        (BalancingInTraining, "a sum over tokens, not a mean"),
        (BalancingWithJitter, "a sum over tokens, not a mean"),
        (NoisyNumbering, "position from position_ids"),
    ],
)
def test_a_model_that_would_train_wrongly_is_refused(make, words, precision):
    model = small(make)
    with pytest.raises(dcp.TrainerError, match=words):
        dcp.prepare(model, loss=in_precision(model, precision)).steps(samples(LENGTHS), tokens_per_step=30)


def test_a_mean_over_a_short_span_is_refused():
    class Infilling(Tiny):
        def forward(self, span, labels, **inputs):
            return super().forward(labels=labels.masked_fill(~span, -100), **inputs) / span.sum()

    dataset = [each | {"span": torch.arange(len(each["labels"])) // 2 == 21} for each in samples([300, 250, 280])]
    with pytest.raises(dcp.TrainerError, match="not a mean"):
        dcp.prepare(small(Infilling)).steps(dataset, tokens_per_step=300)


def test_a_model_is_checked_again_in_training_mode():
    model = small(BalancingInTraining).eval()
    step = next(dcp.prepare(model).steps(samples(LENGTHS), tokens_per_step=30))
    with pytest.raises(dcp.TrainerError, match="not a mean"):
        train(model.train(), step)


def test_a_term_that_is_zero_at_first_is_found_in_a_later_step():
    model = small()
    with pytest.raises(dcp.TrainerError, match="The loop's loss"):
        for step in dcp.prepare(model).steps(samples([5] * 12, masked=0), tokens_per_step=5):
            for batch in step:
                batch.backward(model(**batch.inputs) + step.number * model.head.weight.square().mean())
    assert step.number == 9


@pytest.mark.parametrize("seed", range(3))
def test_rounding_noise_and_experts_are_no_reason_to_refuse(seed):
    torch.manual_seed(seed)
    model = Noisy(masks=[CAUSAL] * 4)
    model.head = nn.Sequential(nn.Dropout(0.1), Routed(model.head))
    for expert in model.head[1].experts:
        expert.reset_parameters()
    model.head[1].register_forward_pre_hook(lambda _, given: given[0].bfloat16())  # the type of its logits
    loss = in_precision(model, torch.bfloat16)
    step = next(dcp.prepare(model, loss=loss).steps(samples([30, 25, 20]), tokens_per_step=80))
    for batch in step:
        batch.backward(loss(batch.inputs))
    assert 3 < step.loss < 6


class Predicting(Tiny):
    """Returns its logits with its loss, as a transformers model does."""

    def forward(self, *arguments, **inputs):
        logits = []
        with self.head.register_forward_hook(lambda _, given, output: logits.append(output[0])):
            return {"loss": super().forward(*arguments, **inputs), "logits": logits[0]}


def by_token(model, inputs, **options):
    return F.cross_entropy(model(**inputs)["logits"], inputs["labels"][0], reduction="none", **options)


def run_loop(loop, **options):
    """Returns the model, and the first step after the loop."""
    model = small(Predicting)
    step = next(dcp.prepare(model, max_tokens_per_rank=30, **options).steps(samples(LENGTHS), tokens_per_step=99))
    for batch in step:
        loop(model, batch)
    return model, step


def shifting_in_place(model, inputs):
    inputs["labels"].copy_(inputs["labels"].roll(1))
    return model(**inputs)["loss"]


@pytest.mark.parametrize(
    "loss",
    [
        lambda model, inputs: F.cross_entropy(model(**inputs)["logits"][:-1], inputs["labels"][0, 1:], reduction="sum"),
        lambda model, inputs: by_token(model, inputs).mean(),
        lambda model, inputs: model(**inputs)["loss"] * (1 / (inputs["labels"] >= 0).sum()),
        lambda model, inputs: model(**inputs | {"position_ids": inputs["position_ids"] * 0})["loss"],
        shifting_in_place,
    ],
    ids=["the usual shift", "a mean", "a mean that looks like a scale", "other inputs", "changed inputs"],
)
def test_a_loop_with_another_loss_than_the_checked_one_is_refused(loss):
    with pytest.raises(dcp.TrainerError, match="The loop's loss is not the one that was checked"):
        run_loop(lambda model, batch: batch.backward(loss(model, batch.inputs)))


@pytest.mark.parametrize("scale", [None, 1024.0])
@pytest.mark.parametrize("own", [True, False])
def test_a_loop_may_write_the_checked_loss_itself_and_scale_it(own, scale):
    scaler, reference, calls = torch.amp.GradScaler("cpu", scale or 1, enabled=bool(scale)), small(), []

    def loop(model, batch):
        if not calls:
            model.register_forward_hook(lambda *_: calls.append(1))
        batch.backward(scaler.scale(by_token(model, batch.inputs).sum() if own else model(**batch.inputs)["loss"]))

    model, step = run_loop(loop)
    if scale:
        scaler.unscale_(torch.optim.SGD(model.parameters()))
    assert step.loss == pytest.approx(plain_backward(reference, samples(LENGTHS), step.sample_ids))
    assert gradient_error(model, reference) < 1e-5
    assert len(calls) == len(step) * (2 if own else 1)  # the model's own loss needs no second run


def test_a_batch_names_its_samples_so_that_they_can_be_weighted():
    dataset, reference, losses = samples(LENGTHS), small(), dict.fromkeys(range(len(LENGTHS)), 0.0)

    def loop(model, batch):
        each = by_token(model, batch.inputs)
        for index, start, stop in zip(batch.sample_ids, batch.bounds, batch.bounds[1:], strict=False):
            losses[index] += each[start:stop].sum().item()
        batch.backward(each, weights=[1 + index for index in batch.sample_ids])

    model, step = run_loop(loop)
    counts = [int((sample["labels"] != -100).sum()) for sample in dataset]
    assert step.label_count == sum(counts)
    expected = {
        index: reference(each["input_ids"][None], each["labels"][None], torch.arange(LENGTHS[index]))
        for index, each in enumerate(dataset)
    }
    assert losses == pytest.approx({index: loss.item() for index, loss in expected.items()})
    (mean := sum((1 + index) * loss for index, loss in expected.items()) / sum(counts)).backward()
    assert step.loss == pytest.approx(mean.item()) and gradient_error(model, reference) < 1e-5
    with pytest.raises(dcp.TrainerError, match="tokens with no label"):
        run_loop(lambda model, batch: batch.backward(by_token(model, batch.inputs).roll(1), weights=batch.sample_ids))
    with pytest.raises(dcp.TrainerError, match="a number for each of the batch's"):
        run_loop(lambda model, batch: batch.backward(by_token(model, batch.inputs)[1:], weights=batch.sample_ids))


@pytest.mark.parametrize("in_place", [True, False])
def test_compiled_blocks_are_not_compiled_again(in_place):
    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    model, reference, graphs = small(), small(), []
    for place, block in enumerate(model.blocks):
        if in_place:
            block.compile(backend=backend)
        else:
            model.blocks[place] = torch.compile(block, backend=backend)
    dataset, standing = samples([90, 1, 200, 380, 2, 24], masked=0), 4 * sum(each.nbytes for each in model.parameters())
    steps, recomputed = dcp.prepare(model, memory_limit=standing + 900_000).steps(dataset, tokens_per_step=1), set()
    assert graphs
    with torch.compiler.set_stance("fail_on_recompile"):
        for step in steps:
            train(model, step)
            plain_backward(reference, dataset, step.sample_ids)
            recomputed.add(step.plan.placements[0].recomputed_layers)
    assert len(recomputed) > 1 and gradient_error(model, reference) < 1e-5
