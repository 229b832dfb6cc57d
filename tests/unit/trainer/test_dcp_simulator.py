"""The simulator and the baselines in benchmarks/dcp, and the planner measured against them."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from dcp import baselines
from dcp.simulator import bound, simulate
from dcp.workloads import WORKLOADS
from hypothesis import given, settings
from hypothesis import strategies as st

from ccld_dcp._data.order import draw_steps
from ccld_dcp._planning.plan import Placement, Plan
from ccld_dcp._planning.planner import plan_step
from support.trainer.plan_inputs import model, seeded, steps

GRIDS = np.array([[10], [40], [20], [100]])
FREE_OF_OVERHEAD = model(2, pass_seconds=0, exchange_seconds=0)


def scripted(*passes, lockstep=False):
    """Each pass is its ranks and its samples. The planned tokens and seconds are wrong, and must not matter."""
    placements = tuple(Placement(range(ranks[0], ranks[-1] + 1), ids, 0, 0, 0.0) for ranks, ids in passes)
    return [Plan(2, placements, lockstep)]


def test_a_group_waits_for_its_last_member():
    outcome = simulate(scripted(([0], (1,)), ([0, 1], (3,)), ([1], (0,))), GRIDS, FREE_OF_OVERHEAD)
    assert outcome.seconds == 40 + 50 + 10
    assert outcome.idle_share == (40 + 10) / 200


def test_a_round_lasts_as_long_as_its_slowest_pass():
    passes = ([0], (0,)), ([0], (3,)), ([1], (1,)), ([1], (2,))
    assert simulate(scripted(*passes), GRIDS, FREE_OF_OVERHEAD).seconds == 10 + 100
    assert simulate(scripted(*passes, lockstep=True), GRIDS, FREE_OF_OVERHEAD).seconds == 40 + 100


def test_fillers_and_the_optimizer_take_their_time():
    outcome = simulate(scripted(([0], (0,))) * 2, GRIDS, FREE_OF_OVERHEAD, step_seconds=3, filler_seconds=15)
    assert outcome.step_seconds == (18, 18)


def test_a_plan_that_would_overflow_or_hang_is_refused():
    with pytest.raises(MemoryError):
        simulate(scripted(([0], (0, 3))), GRIDS, FREE_OF_OVERHEAD)
    with pytest.raises(ValueError, match="would hang"):
        simulate(scripted(([0], (0,)), ([0, 1], (3,)), ([1], (1,)), lockstep=True), GRIDS, FREE_OF_OVERHEAD)


def test_plans_run_under_costs_other_than_their_own():
    plan = plan_step(range(4), GRIDS, FREE_OF_OVERHEAD, 2)
    slower = replace(FREE_OF_OVERHEAD, plain=replace(FREE_OF_OVERHEAD.plain, token_seconds=2.0))
    assert simulate([plan], GRIDS, slower).seconds == pytest.approx(2 * plan.seconds)


@settings(seeded, max_examples=60)
@given(steps(), st.booleans())
def test_a_plan_takes_as_long_as_it_says_and_never_beats_the_bound(step, lockstep):
    _, grids, costs, world_size = step
    plan = plan_step(range(len(grids)), grids, costs, world_size, lockstep=lockstep)
    outcome = simulate([plan], grids, costs)
    assert (outcome.seconds, outcome.idle_share) == pytest.approx((plan.seconds, plan.idle_share), abs=1e-9)
    assert bound(grids, costs, world_size) <= outcome.seconds + 1e-9


@pytest.mark.parametrize("lockstep", [False, True])
@pytest.mark.parametrize("world_size", [2, 3])
def test_each_baseline_runs_every_sample_once_under_its_own_restrictions(world_size, lockstep):
    grids = np.random.default_rng(0).lognormal(3.5, 1.2, (120, 1)).clip(4, 400).astype(np.int64)
    costs, drawn = model(world_size, pair_seconds=0.002), draw_steps(grids[:, 0], 2000, seed=0)
    bucket = baselines.best_bucket_parallel(grids, costs, world_size, lockstep=lockstep)
    ours = baselines.dcp(drawn, grids, costs, world_size, lockstep=lockstep)
    fixed = partial(baselines.best_fixed, drawn, grids, costs, world_size, lockstep=lockstep)
    neither, sizing, recomputing = (
        fixed(one_size=size, one_recomputation=layers)[1]
        for size, layers in [(True, True), (False, True), (True, False)]
    )

    def passes(plans):
        return [one for plan in plans for one in plan.placements if one.sample_ids]

    for plans in bucket, neither, sizing, recomputing:
        assert sorted(sample for one in passes(plans) for sample in one.sample_ids) == list(range(len(grids)))
        assert simulate(plans, grids, costs).seconds == pytest.approx(sum(plan.seconds for plan in plans))
        assert simulate(plans, grids, costs).seconds > simulate(ours, grids, costs).seconds
    assert {(len(one.ranks), one.recomputed_layers) for one in passes(bucket)} == {(2, costs.layers)}
    assert len({(len(one.ranks), one.recomputed_layers) for one in passes(neither)}) == 1
    assert len({one.recomputed_layers for one in passes(sizing)}) == 1 < len({len(one.ranks) for one in passes(sizing)})
    assert len({len(one.ranks) for one in passes(recomputing)}) == 1
    assert len({one.recomputed_layers for one in passes(recomputing)}) > 1


@pytest.mark.parametrize("name", WORKLOADS)
def test_at_32_ranks_plans_are_level_near_the_bound_and_ahead_of_packing(name):
    grids, costs = WORKLOADS[name].data(64_000_000), WORKLOADS[name].costs()
    drawn = draw_steps(grids.prod(axis=1), 4_000_000, seed=0)[:3]
    run = partial(simulate, grids=grids, costs=costs)
    ours = run(baselines.dcp(drawn, grids, costs, 32))
    assert ours.idle_share <= 0.02
    assert ours.seconds <= 1.01 * sum(bound(grids[ids], costs, 32) for ids in drawn)
    _, packing = baselines.best_fixed(drawn, grids, costs, 32, one_size=True, one_recomputation=False)
    assert ours.seconds <= run(packing).seconds
