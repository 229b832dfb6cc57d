"""The trainer in one process, with no process group: its profile, its state, and what it refuses."""

import copy
import itertools
import json
import random
import types
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import ccld_dcp as dcp
from ccld_dcp._profiling.fitting import fit_terms
from ccld_dcp._profiling.profiler import Profiler
from support.paths import RELEASED
from support.trainer.dcp_models import (
    CAUSAL,
    LENGTHS,
    Tiny,
    gradient_error,
    peak_bytes,
    plain_backward,
    samples,
    seeded,
    small,
    train,
)
from support.trainer.dcp_ranks import compare


def ids_of(steps):
    return [step.sample_ids for step in steps]


def test_an_epoch_follows_from_the_seed_and_fills_its_steps():
    dataset = samples(LENGTHS)
    first, *others = (
        ids_of(dcp.prepare(small(), max_tokens_per_rank=most).steps(dataset, tokens_per_step=16, **order))
        for most, order in ((20, {}), (64, {"lengths": LENGTHS}), (20, {"seed": 1}), (20, {"epoch": 1}))
    )
    assert [other == first for other in others] == [True, False, False]
    assert sorted(index for ids in first for index in ids) == list(range(len(LENGTHS)))
    for ids, following in itertools.pairwise(first):
        tokens = sum(LENGTHS[index] for index in ids)
        assert (tokens <= 16 or len(ids) == 1) and tokens + LENGTHS[following[0]] > 16


def test_profiling_leaves_no_trace():
    class Counting(Tiny):
        def __init__(self, **options):
            super().__init__(**options)
            self.register_buffer("calls", torch.zeros(()))
            self.head = nn.Sequential(nn.Dropout(0.5), self.head)

        def forward(self, **inputs):
            self.calls += 1 + random.random() + np.random.rand()
            return super().forward(**inputs)

    def everything():
        gradients = [parameter.grad for parameter in model.parameters()]
        states = [torch.get_rng_state(), torch.tensor(random.getstate()[1]), np.random.get_state()[1:3]]
        return copy.deepcopy([model.state_dict(), gradients, states, [each.training for each in model.modules()]])

    model = small(Counting)
    model.embedding.weight.grad = torch.ones_like(model.embedding.weight)
    model.blocks[0].eval()
    before = everything()
    next(dcp.prepare(model).steps(samples(LENGTHS), tokens_per_step=30))
    torch.testing.assert_close(everything(), before, rtol=0, atol=0)


def test_the_profile_is_kept_until_something_changes(monkeypatch, tmp_path, caplog):
    def measures(model, **options):
        calls.clear()
        dcp.prepare(model, **{"cache_dir": tmp_path / "kept"} | options).steps(samples(LENGTHS), tokens_per_step=30)
        return bool(calls)

    calls, measure = [], Profiler.measure
    monkeypatch.setattr(Profiler, "measure", lambda *arguments: calls.append(1) or measure(*arguments))
    assert measures(small()) and not measures(small())
    (kept,) = (tmp_path / "kept").iterdir()
    for damage in (kept.read_bytes()[:50], b"\xff\xfe", b"[]"):
        kept.write_bytes(damage)
        assert measures(small())
    assert measures(small(), memory_limit=10e6)
    assert measures(seeded(masks=[CAUSAL, {}]))
    assert measures(small(), cache_dir=kept) and "Could not cache the model's profile" in caplog.text


def test_the_fit_finds_the_terms_and_none_is_negative():
    tokens = np.array([16.0, 64, 256, 1024, 4096])
    features = np.stack([tokens**0, tokens, tokens**2], axis=1)
    seconds = features @ [0.01, 1e-4, 1e-8]
    assert fit_terms(features, seconds, seconds) == pytest.approx([0.01, 1e-4, 1e-8])
    assert fit_terms(features, np.sqrt(tokens), np.sqrt(tokens))[2] == 0


def test_only_as_many_layers_are_recomputed_as_the_limit_demands():
    model, reference = seeded(masks=[CAUSAL] * 4), seeded(masks=[CAUSAL] * 4)
    standing, room = 4 * sum(parameter.nbytes for parameter in model.parameters()), 1_000_000
    dataset, recomputed = samples([90, 200, 380]), {}
    for step in dcp.prepare(model, memory_limit=standing + room).steps(dataset, tokens_per_step=1):
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter)
        assert room / 2 < peak_bytes(lambda step=step: train(model, step)) <= room
        recomputed[step.sample_ids[0]] = step.plan.placements[0].recomputed_layers
        plain_backward(reference, dataset, step.sample_ids)
        assert gradient_error(model, reference) < 1e-5
        reference.zero_grad()
    assert 0 == recomputed[0] < recomputed[1] < recomputed[2]


def test_noise_and_dropout_are_the_same_again_after_a_resume():
    class Noisy(list):
        def __getitem__(self, index):
            return super().__getitem__(index) | {"input_ids": torch.randint(9, (LENGTHS[index],))}

    def losses(state, workers):
        model = small()
        model.head = nn.Sequential(nn.Dropout(0.5), model.head)
        torch.seed()
        run, found = dcp.prepare(model), []
        run.load_state_dict(state or run.state_dict())
        for step in run.steps(Noisy(samples(LENGTHS)), tokens_per_step=20, num_workers=workers):
            train(model, step)
            found.append((step.loss, run.state_dict()))
        return found

    whole = losses(None, workers=1)
    assert len(whole) > 3 and losses(whole[1][1], workers=0) == whole[2:]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_an_evaluation_gives_its_loss_and_leaves_the_state_alone(mode):
    model, held_out = small(), samples([6, 11])
    run = dcp.prepare(model)
    train(model, next(run.steps(samples(LENGTHS), tokens_per_step=20)))
    state = run.state_dict()
    with mode():
        for step in run.steps(held_out, tokens_per_step=20):
            with torch.no_grad():
                train(model, step)
    assert step.loss == pytest.approx(plain_backward(model, held_out, [0, 1]))
    assert run.state_dict() == state and state["done"] == 1


def test_a_released_state_resumes_and_a_wrong_one_says_why():
    state = json.loads((RELEASED / "trainer-state-1.json").read_text())
    run, dataset = dcp.prepare(small()), samples(LENGTHS)
    run.load_state_dict(state)
    assert not list(run.steps(dataset, tokens_per_step=20, seed=7))
    for data, changes, words in ((dataset[1:], {}, "other sample lengths"), (dataset, {"seed": 8}, "with seed=7")):
        with pytest.raises(dcp.TrainerError, match=words):
            next(run.steps(data, **{"tokens_per_step": 20, "seed": 7, "epoch": 1} | changes))
    steps = run.steps(dataset, tokens_per_step=20, seed=7, epoch=1)
    assert [(step.number, step.sample_ids) for step in steps] == [(6, [2, 7, 4]), (7, [5]), (8, [0]), (9, [6])]
    for damage, words in (({"version": 3}, "Upgrade ccld"), ({"done": "1"}, "done missing"), ({"done": 99}, "step 99")):
        with pytest.raises(dcp.TrainerError, match=words):
            run.load_state_dict(state | damage)


def test_a_model_may_recompute_its_blocks_by_itself():
    class Saving(nn.Module):
        def __init__(self, block):
            super().__init__()
            self.block = block

        def forward(self, *arguments):
            return checkpoint(self.block, *arguments, use_reentrant=False)

    model, dataset = small(), samples(LENGTHS)
    blocks, model.blocks = list(model.blocks), nn.ModuleList(map(Saving, model.blocks))
    assert compare(dcp.prepare(model, blocks=blocks), model, small(), dataset, 40)["gradient"] < 1e-5


@pytest.mark.parametrize(
    ("dataset", "limits", "options", "words"),
    [
        (samples(LENGTHS), {"max_tokens_per_rank": 15}, {}, "Sample 0 has 20 tokens, but at most 15 fit"),
        (samples(LENGTHS), {"memory_limit": 1000}, {}, "Adam's state take .* of a limit of 1,000"),
        (samples(LENGTHS), {"memory_limit": "8GB"}, {}, "memory_limit must be a whole number"),
        (samples(LENGTHS), {}, {"tokens_per_step": 0}, "tokens_per_step must be"),
        (samples(LENGTHS), {}, {"lengths": LENGTHS[1:]}, "for each of the 8 samples"),
        (samples([4, 5]), {}, {"lengths": [3, 5]}, r"Sample 0 has the length \[4\], but was planned at \[3\]"),
        ([], {}, {}, "is empty"),
        (iter(samples([4])), {}, {}, r"needs len\(\)"),
        (samples([4, 0]), {}, {}, "Sample 1 has no tokens"),
        ([samples([4])[0] | {"name": "text"}], {}, {}, "Sample 0 has a field 'name' that cannot be a tensor"),
        ([samples([4])[0] | {"labels": [1, 2]}], {}, {}, "one row for each token"),
        ([samples([4])[0] | {"grid": (3, 2)}], {}, {}, "do not fill its grid"),
        ([{"input_ids": [1, 2], "targets": [2, -100]}], {}, {}, "Call that field labels"),
        (samples([4, (2, 2)]), {}, {}, "differ in their number of axes"),
    ],
)
def test_bad_data_and_settings_are_named(dataset, limits, options, words):
    with pytest.raises(dcp.TrainerError, match=words):
        list(dcp.prepare(small(), **limits).steps(dataset, **{"tokens_per_step": 30} | options))


def test_the_probe_hears_of_the_plan_and_of_all_the_time_within_batches(monkeypatch):
    model, told, now = small(), [], [0.0]
    step = next(dcp.prepare(model, max_tokens_per_rank=10).steps(samples([10, 10]), tokens_per_step=20))
    monkeypatch.setattr("ccld_dcp._runtime.stopwatch.time", types.SimpleNamespace(perf_counter=lambda: now[0]))
    monkeypatch.setattr("ccld_dcp._training.reporting._tell", lambda *values: told.append(values))
    for batch in step:
        now[0] += 1
        batch.backward(model(**batch.inputs))
        now[0] += 10
    assert told == [("planned", 0, mock.ANY, 1, 2, 0, 2, 20), ("measured", 0, 22)]
    assert 0 < told[0][2] <= step.plan.seconds


def test_the_loop_has_to_go_through_batch_backward():
    model = small()
    step = next(dcp.prepare(model).steps(samples(LENGTHS), tokens_per_step=30))
    with torch.no_grad():
        assert all(model(**batch.inputs) >= 0 for batch in step)
    with pytest.raises(dcp.TrainerError, match="known once"):
        _ = step.loss
    with pytest.raises(dcp.TrainerError, match=r"not go through batch\.backward"):
        for batch in step:
            model(**batch.inputs).backward()
    with pytest.raises(dcp.TrainerError, match="once for each batch"):
        for batch in list(step):
            batch.backward(model(**batch.inputs))
