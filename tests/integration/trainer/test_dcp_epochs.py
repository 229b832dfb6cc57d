"""One `steps` object over several epochs, in one process."""

import itertools

import pytest
import torch

import ccld_dcp as dcp
from ccld_dcp._data.layout import Layout
from ccld_dcp._data.source import Source
from ccld_dcp._world import World
from support.trainer.dcp_models import samples, seeded, train

DATASET = samples([20, 3, 9, 14, 1, 7, 12, 5])


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """Return a model, and a function that makes a new run of it. All runs share one profile."""
    torch.set_num_threads(1)
    model, cache = seeded(masks=[{"is_causal": True}]), tmp_path_factory.mktemp("profiles")
    return model, lambda: dcp.prepare(model, cache_dir=cache)


def seen(steps):
    return [(step.number, step.sample_ids) for step in steps]


@pytest.fixture(scope="module")
def epochs(start):
    run = start[1]()
    return [seen(run.steps(DATASET, tokens_per_step=20, epoch=epoch)) for epoch in range(3)]


@pytest.mark.parametrize("loaded_first", [True, False])
def test_each_loop_is_the_next_epoch_and_resumes_with_the_same_length(start, epochs, loaded_first, caplog):
    model, new_run = start
    run, found, states = new_run(), [], []
    steps = run.steps(DATASET, tokens_per_step=20)
    for epoch in epochs:
        for step in steps:
            train(model, step)
            found.append((step.number, step.sample_ids))
            states.append(run.state_dict())
        assert len(steps) == len(epoch)
    assert found == [*itertools.chain(*epochs)] and epochs[0][0][1] != epochs[1][0][1]

    for done in (1, len(epochs[0]), len(epochs[0]) + 2):
        run = new_run()
        if loaded_first:
            run.load_state_dict(states[done - 1])
        held_out, steps = run.steps(DATASET[:2], tokens_per_step=99), run.steps(DATASET, tokens_per_step=20)
        if not loaded_first:
            run.load_state_dict(states[done - 1])
        assert len(steps) == len(epochs[0])
        with torch.no_grad():
            assert len(seen(held_out)) == 1
        assert [each for _ in epochs for each in seen(steps)] == found[done:]
        assert ("pass its first epoch" in caplog.text) == (done > len(epochs[0]))

    run.load_state_dict(states[done - 1])
    steps = run.steps(DATASET, tokens_per_step=20, epoch=1)
    assert [each for _ in range(1, 3) for each in seen(steps)] == found[done:]


def test_a_loop_that_was_left_goes_on_and_loses_no_step(start, epochs):
    model, new_run = start
    steps, found = new_run().steps(DATASET, tokens_per_step=20), []
    assert next(iter(steps)).number == 0
    for count in (2, len(epochs[0]) - 2, 1):
        for step in itertools.islice(steps, count):
            train(model, step)
            found.append((step.number, step.sample_ids))
    assert found + seen([next(steps)]) + seen(steps) == epochs[0] + epochs[1]
    assert next(steps, None) is None and seen(steps) == epochs[2]


def test_an_evaluation_repeats_its_samples_and_takes_no_epoch(start, epochs):
    model, new_run = start
    steps, first = new_run().steps(DATASET, tokens_per_step=20), [ids for _, ids in epochs[0]]
    for step in steps:
        with torch.no_grad():
            train(model, step)
    for epoch in epochs[:2]:
        with torch.no_grad():
            assert next(iter(steps)).sample_ids == first[0] and [step.sample_ids for step in steps] == first
        assert seen(steps) == epoch


def test_a_workers_refusal_arrives_as_it_is_and_skips_no_step(start):
    steps = start[1]().steps(samples([4, 5]), tokens_per_step=20, lengths=[3, 5], num_workers=1)
    for _ in range(2):
        with pytest.raises(dcp.TrainerError, match=r"^Sample 0 has the length \[4\], but was planned at \[3\]"):
            list(steps)


def test_a_rare_kind_of_sample_is_among_the_checked_ones():
    dataset = samples([9] + [5] * 99)
    dataset[41]["rare"] = torch.ones(5)
    source = Source(dataset, Layout(), 0, 0)
    _, kinds = source.read_grids(World(torch.device("cpu")), None)
    assert kinds == [0, 41] and any("rare" in sample.kind for sample in source.examples(kinds).checked)
