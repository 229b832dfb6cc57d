"""The planner: rules that every plan keeps, and choices that a reader can check."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ccld_dcp._errors import TrainerError
from ccld_dcp._planning.planner import check_fit, plan_step
from support.trainer.plan_inputs import model, seeded, steps


def plan_of(lengths, costs, world_size, **options):
    return plan_step(
        range(len(lengths)), np.array(lengths, dtype=np.int64).reshape(-1, 1), costs, world_size, **options
    )


def shapes(plan):
    """Each pass's size, tokens and recomputed layers."""
    return sorted((len(one.ranks), one.tokens, one.recomputed_layers) for one in plan.placements)


@seeded
@given(steps(), st.booleans(), st.integers(0, 50))
def test_every_plan_keeps_the_rules(step, lockstep, turn):
    ids, grids, costs, world_size = step
    plan = plan_step(ids, grids, costs, world_size, lockstep=lockstep, turn=turn)

    assert sorted(sample for one in plan.placements for sample in one.sample_ids) == sorted(ids)
    for one in plan.placements:
        size, own = len(one.ranks), grids[[ids.index(sample) for sample in one.sample_ids]]
        assert size in costs.capacity and one.ranks.start % size == 0 and one.ranks.stop <= world_size
        assert one.tokens == own.prod(axis=1).sum()
        if not one.sample_ids:
            assert lockstep and size == 1 and one.seconds == 0
            continue
        assert one.tokens >= size
        needed = -(-one.tokens // size) + (len(own) - 1) * costs.sample_tokens
        assert one.recomputed_layers == [held >= needed for held in costs.capacity[size]].index(True)
        pairs = [mask.pairs(own).sum() for mask in costs.masks]
        seconds = costs.seconds(one.tokens, pairs, size, one.recomputed_layers, samples=len(own))
        assert one.seconds == pytest.approx(seconds)

    by_rank = [plan.of_rank(rank) for rank in range(world_size)]
    if lockstep:
        for together in zip(*by_rank, strict=True):
            assert all(together[rank] is one for one in together for rank in one.ranks)
    else:
        sizes = [len(one.ranks) for one in plan.placements]
        assert sizes == sorted(sizes, reverse=True)


@settings(seeded, max_examples=30)
@given(steps(), st.booleans(), st.integers(1, 50))
def test_a_plan_follows_from_its_inputs_and_a_turn_only_renames_ranks(step, lockstep, turn):
    ids, grids, costs, world_size = step
    plan = plan_step(*step, lockstep=lockstep)
    reordered = replace(costs, capacity=dict(reversed(costs.capacity.items())))
    assert plan_step(ids, grids, reordered, world_size, lockstep=lockstep) == plan
    assert sorted(plan_step(*step, lockstep=lockstep, turn=turn).rank_seconds) == sorted(plan.rank_seconds)


@pytest.mark.parametrize("lockstep", [False, True])
class TestChoices:
    def test_small_passes_beat_a_recomputed_one(self, lockstep):
        assert shapes(plan_of([50] * 6, model(1), 1, lockstep=lockstep)) == [(1, 100, 0)] * 3

    def test_one_recomputed_pass_wins_where_passes_are_dear(self, lockstep):
        assert shapes(plan_of([50] * 6, model(1, pass_seconds=200), 1, lockstep=lockstep)) == [(1, 300, 2)]

    def test_only_as_many_layers_are_recomputed_as_memory_demands(self, lockstep):
        plan = plan_of([100, 150, 300], model(1), 1, lockstep=lockstep)
        assert shapes(plan) == [(1, 100, 0), (1, 150, 1), (1, 300, 2)]

    def test_long_samples_are_spread_over_a_fast_link_and_recomputed_over_a_slow_one(self, lockstep):
        assert shapes(plan_of([200, 200], model(2), 2, lockstep=lockstep)) == [(2, 200, 0)] * 2
        assert shapes(plan_of([200, 200], model(2, exchange_seconds=1), 2, lockstep=lockstep)) == [(1, 200, 2)] * 2

    def test_a_rank_changes_size_within_a_step(self, lockstep):
        plan = plan_of([200, 100, 100], model(2), 2, lockstep=lockstep)
        assert [len(one.ranks) for one in plan.of_rank(0)] == [2, 1]
        assert plan.idle_share == 0

    def test_a_lone_sample_is_spread_although_one_rank_could_hold_it(self, lockstep):
        assert shapes(plan_of([96], model(3), 3, lockstep=lockstep)) == [(3, 96, 0)]

    def test_the_fields_of_samples_take_room_in_a_pass(self, lockstep):
        costs = replace(model(1, pass_seconds=10), sample_tokens=20)
        assert shapes(plan_of([20] * 9, costs, 1, lockstep=lockstep)) == [(1, 60, 0)] * 3

    def test_layers_are_recomputed_to_make_room_for_the_fields_of_samples(self, lockstep):
        costs = replace(model(1, pass_seconds=200), sample_tokens=40)
        assert shapes(plan_of([10] * 6, costs, 1, lockstep=lockstep)) == [(1, 60, 2)]

    def test_the_time_of_each_sample_counts_in_the_balance(self, lockstep):
        costs = model(2, exchange_seconds=5)
        costs = replace(costs, plain=replace(costs.plain, sample_seconds=10.0))
        plan = plan_of([70, 10, 10, 10, 10], costs, 2, lockstep=lockstep)
        assert (shapes(plan), plan.rank_seconds) == ([(1, 40, 0), (1, 70, 0)], (81, 81))

    def test_a_step_with_no_samples_has_no_passes(self, lockstep):
        plan = plan_of([], model(2), 2, lockstep=lockstep)
        assert (plan.placements, plan.seconds, plan.idle_share) == ((), 0, 0)


def test_ranks_are_level_where_longest_first_would_not_be():
    plan = plan_of([30, 30, 20, 20, 20], model(2, exchange_seconds=5), 2)
    assert plan.rank_seconds == pytest.approx((61, 61))


def test_a_rank_with_no_work_has_no_pass_or_sits_the_round_out():
    assert plan_of([1], model(2), 2).of_rank(1) == []
    assert [one.sample_ids for one in plan_of([1], model(2), 2, lockstep=True).of_rank(1)] == [()]


@pytest.mark.parametrize(("world_size", "length"), [(2, 1), (3, 1), (6, 1), (8, 400), (24, 600)])
def test_every_rank_has_its_turn_at_the_longest_sample(world_size, length):
    costs = model(world_size, exchange_seconds=50)
    costs = replace(costs, capacity={size: held for size, held in costs.capacity.items() if size <= 2})
    turns = [plan_of([length], costs, world_size, turn=turn).placements[0].ranks for turn in range(world_size)]
    assert sorted(rank for ranks in turns for rank in ranks) == sorted([*range(world_size)] * len(turns[0]))


def test_a_printed_plan_is_a_table_of_ranks():
    assert str(plan_of([200, 100, 100], model(2), 2)).splitlines() == [
        "samples: 3, tokens: 400, ranks: 2, planned: 212.000 s, idle: 0.0%",
        "rank  seconds  passes     tokens  most recomputed  parallel sizes",
        "   0  212.000       2        200                0  2, 1",
        "   1  212.000       2        200                0  2, 1",
    ]


def test_a_plan_for_1024_ranks_is_level_prints_briefly_and_survives_pickling():
    lengths = np.random.default_rng(0).lognormal(3, 1.2, 20_000).clip(1, 2000)
    plan = plan_of(lengths, model(1024, pair_seconds=0.002), 1024)
    assert plan.idle_share < 0.02
    assert len(str(plan).splitlines()) == 11
    assert pickle.loads(pickle.dumps(plan)) == plan


def test_a_sample_that_cannot_fit_is_named_with_the_cure():
    check_fit(np.array([[5], [1200]]), model(4), 4)
    with pytest.raises(TrainerError) as refusal:
        check_fit(np.array([[5], [1201], [9000], [1500]]), model(4), 4)
    assert str(refusal.value) == (
        "Sample 2 has 9,000 tokens, but at most 1,200 fit, at parallel size 4 with every layer recomputed. "
        "2 other samples are too long. Raise memory_limit, max_tokens_per_rank or max_parallel_size, use more ranks, "
        "or split the sample."
    )


@pytest.mark.parametrize(
    ("tokens", "capacity", "complaint"),
    [(601, 300, "at most 600 fit"), (0, 300, "Remove empty samples"), (1, 0, "at most 0 fit")],
)
def test_planning_refuses_a_misfit_by_its_id(tokens, capacity, complaint):
    with pytest.raises(TrainerError, match=f"Sample 77 has {tokens} tokens.*{complaint}"):
        plan_step([77], np.array([[tokens]]), model(4, (capacity,)), 2)


def test_a_sample_too_long_for_two_ranks_and_too_short_for_four_is_refused():
    with pytest.raises(TrainerError, match="too few to share"):
        check_fit(np.array([[3]]), model(4, (1,)), 4)
