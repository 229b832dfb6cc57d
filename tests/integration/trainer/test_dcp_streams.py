"""Data sets that can only be iterated: their order, their resuming, and samples that the first profile did not see."""

import itertools
import json
import random
from unittest import mock

import numpy as np
import pytest
import torch

import ccld_dcp as dcp
from ccld_dcp._data.assignment import Assignment
from ccld_dcp._data.frozen import FrozenSample
from ccld_dcp._data.samples import Sample
from ccld_dcp._profiling import profiler
from support.trainer.dcp_models import samples, seeded, train
from support.trainer.dcp_ranks import on_ranks
from support.trainer.dcp_streams import DATASET, MASKS, TOKENS_PER_STEP, Streamed


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    torch.set_num_threads(1)
    return tmp_path_factory.mktemp("profiles")


@pytest.fixture
def go(cache):
    """Return a function that trains on a stream, and returns each step's samples, loss and state."""

    def trained(stream, state=None, epochs=1, count=None, workers=0, **limits):
        model, found = seeded(masks=MASKS), []
        model.head = torch.nn.Sequential(torch.nn.Dropout(0.5), model.head)
        run = dcp.prepare(model, cache_dir=cache, **limits)
        steps = run.steps(stream, tokens_per_step=TOKENS_PER_STEP, num_workers=workers)
        if state:
            run.load_state_dict(json.loads(json.dumps(state)))
        for _ in range(epochs):
            for step in itertools.islice(steps, count):
                train(model, step)
                found.append((step.sample_ids, step.loss, run.state_dict()))
        return found

    return trained


class Noisy:
    """It is endless and no IterableDataset, draws from all global generators, and reuses its tensor."""

    read = 0

    def __iter__(self):
        ids, seed = torch.zeros(9, dtype=torch.long), torch.utils.data.get_worker_info() is None
        while True:
            self.read += 1
            row = ids.random_(9 + seed + np.random.randint(9))[: random.randint(1, 9)]
            yield {"input_ids": row, "labels": row}


def test_an_endless_noisy_stream_is_the_same_in_a_worker_and_after_a_resume(go):
    whole = go(stream := Noisy(), count=20)
    places = [place for ids, *_ in whole for place in ids]
    assert places == list(range(len(places))) and stream.read < len(places) + 2 * TOKENS_PER_STEP
    assert go(Noisy(), count=20, workers=2) == whole
    assert go(Noisy(), whole[16][2], count=3) == whole[17:]


def test_reading_leaves_the_users_random_state_alone(cache):
    def states():
        return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()

    run = dcp.prepare(seeded(masks=MASKS), cache_dir=cache)
    before = states()
    steps = run.steps(Noisy(), tokens_per_step=TOKENS_PER_STEP)
    assert len(list(itertools.islice(steps, 20))) == 20 and states() == before and not hasattr(steps, "__len__")


def test_a_longer_sample_is_profiled_or_refused_and_a_resume_keeps_that_profile(go, monkeypatch):
    whole = go(Streamed(DATASET), epochs=2)
    first = whole[: len(whole) // 2]
    assert [place for ids, *_ in first for place in ids] == list(range(len(DATASET)))
    assert first[0][2]["profile"] != first[-2][2]["profile"]
    with pytest.raises(dcp.TrainerError, match="Sample 280 has 60 tokens, but at most 32 fit"):
        go(Streamed(DATASET), max_tokens_per_rank=32)
    monkeypatch.delattr(profiler.Profiler, "measure")
    for done in (len(first) - 1, len(first), len(whole) - 1):
        assert go(Streamed(DATASET), whole[done - 1][2], epochs=2) == whole[done:]
    for items, words in ((DATASET[:99] + DATASET[100:], "went on differently"), (DATASET[1:], "another stream")):
        with pytest.raises(dcp.TrainerError, match=words):
            go(Streamed(items), first[-2][2])


@pytest.mark.parametrize("dataset", [Streamed(DATASET), DATASET[:99]])
def test_steps_that_were_planned_ahead_are_the_same(go, monkeypatch, dataset):
    whole = go(dataset)
    monkeypatch.setattr("ccld_dcp._data.planning_ahead._MANY_RANKS", 1)
    with mock.patch.object(Assignment, "of", wraps=Assignment.of) as planned_here:
        assert go(dataset) == whole
    assert planned_here.call_count == len({state["profile"] for *_, state in whole}) < len(whole)


@pytest.mark.parametrize(("shuffled", "workers"), [(False, 0), (False, 1), (True, 0)])
def test_a_streams_own_state_is_used_only_if_it_is_exact(go, tmp_path, shuffled, workers):
    import datasets

    def noted(item):
        with (tmp_path / "read").open("a") as read:
            read.write(".")
        return item

    def stream():
        rows = [{name: row.tolist() for name, row in item.items()} for item in samples([2, 3, 1] * 300)]
        made = datasets.Dataset.from_list(rows).to_iterable_dataset(num_shards=3)
        return (made.shuffle(seed=1, buffer_size=20) if shuffled else made).map(noted)

    whole = go(stream(), epochs=2)
    done = len(whole) // 2 - 1
    assert (whole[0][1] != whole[done + 1][1]) and whole[done - 1][2]["mark"]
    (tmp_path / "read").unlink()
    resumed = go(stream(), whole[done - 1][2], epochs=2, workers=workers)
    assert [each[:2] for each in resumed] == [each[:2] for each in whole[done:]]
    assert ((tmp_path / "read").stat().st_size < 2 * 900) != shuffled


def test_a_sample_of_a_new_kind_is_checked_when_it_comes(cache):
    def rare():
        return [any("rare" in each.kind for each in call.args[2].checked) for call in profiled.call_args_list]

    items, model = [*DATASET[:280], samples([6])[0] | {"rare": torch.ones(6)}], seeded(masks=MASKS)
    run = dcp.prepare(model, cache_dir=cache)
    next(steps := run.steps(Streamed(items), tokens_per_step=1))
    with mock.patch("ccld_dcp._training.run.profile_of", return_value=steps._epoch.fitted[0]) as profiled:
        assert len(list(steps)) == len(items) - 1 and rare() == [True]


@pytest.mark.parametrize(
    ("stream", "options", "words"),
    [
        (Streamed([]), {}, "The stream is empty"),
        (Streamed(iter(DATASET[:9])), {}, "start again on each call"),
        ((item for item in DATASET), {}, "is a generator"),
        (torch.utils.data.DataLoader(Streamed(DATASET)), {}, "is a DataLoader"),
        (Streamed(DATASET), {"lengths": [1]}, "Leave `lengths` out"),
        (Streamed([*DATASET[:280], "text"]), {"num_workers": 1}, "^Sample 280 is a str"),
        (Streamed(samples([4, (2, 2)])), {}, "samples 0 and 1 differ in their number of axes"),
    ],
)
def test_a_bad_stream_is_named(cache, stream, options, words):
    run = dcp.prepare(seeded(masks=MASKS), cache_dir=cache)
    with pytest.raises(dcp.TrainerError, match=words):
        steps = run.steps(stream, tokens_per_step=TOKENS_PER_STEP, **options)
        list(steps), list(steps)


def test_any_tensor_survives_freezing():
    fields = {"half": torch.randn(3, 2).bfloat16().T, "one": torch.tensor(7).expand(1), "mask": torch.rand(2) < 0.5}
    whole = {"none": torch.zeros(1, 0), "number": torch.tensor(0.5)}
    thawed = FrozenSample.of(Sample((2,), fields, whole, fields["mask"])).thawed()
    torch.testing.assert_close((thawed.fields, thawed.whole, thawed.anchored), (fields, whole, fields["mask"]))


def test_ranks_train_a_stream_exactly_and_one_process_resumes_it(lab, go):
    found, other = on_ranks(lab, 2, "support.trainer.dcp_streams", "on_ranks()")
    for worst in (found["ddp"], found["fsdp"], other["ddp"], other["fsdp"]):
        assert worst["gradient"] < 1e-5 and worst["loss"] < 1e-5 and worst["ids"] == list(range(len(DATASET)))
    assert (found["said"], found["state"]) == (other["said"], other["state"])
    assert ["streams differ" in said for said in found["said"]] == [True] * 4
    assert "Rank 0 says: The stream is empty" in found["said"][-1]
    resumed, whole = ([ids for ids, *_ in go(Streamed(DATASET), state)] for state in (found["state"], None))
    assert resumed == whole[3:]
