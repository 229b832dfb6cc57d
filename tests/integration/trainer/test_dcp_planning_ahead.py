"""The planning processes give the plans that the rank would make itself, and never harm the job."""

import os
import select
import signal
import subprocess
import sys
from functools import partial
from subprocess import PIPE

import numpy as np
import psutil
import pytest

import ccld_dcp as dcp
from ccld_dcp._data import planning_ahead
from ccld_dcp._data.assignment import Assignment
from ccld_dcp._data.loading import with_next
from ccld_dcp._data.planning_ahead import STEPS_AHEAD, PlanningAhead
from ccld_dcp._planning.costs import Costs, Exchange, Mask, Rates
from ccld_dcp._planning.planner import plan_step

RANK, RANKS = 5, 128
RATES, SIZES = Rates(0.01, 1e-4, (1e-8,)), (1, 2, 4)
COSTS = Costs(1, 4, (Mask(),), RATES, RATES, dict.fromkeys(SIZES, Exchange(0, 0)), dict.fromkeys(SIZES, (500, 900)))


def planning(number, longest=3000, ranks=RANKS):
    grids = np.random.default_rng(number).integers(4, longest, (200, 1))
    return partial(plan_step, list(range(200)), grids, COSTS, ranks, lockstep=bool(number % 2), turn=number)


def assignments(ahead, numbers, **options):
    for window in with_next(iter(numbers), STEPS_AHEAD):
        yield ahead.assign([(number, partial(planning, number, **options)) for number in window])


def expected(numbers):
    return [Assignment.of(planning(number)(), RANK) for number in numbers]


def planners(pid=None):
    children = psutil.Process(pid).children()
    return [child for child in children if child.status() == "zombie" or "planning_ahead" in str(child.cmdline())]


@pytest.fixture
def planned_here(monkeypatch):
    """The plans that were made in this process."""
    plans, of = [], Assignment.of
    monkeypatch.setattr(Assignment, "of", lambda plan, rank: plans.append(plan) or of(plan, rank))
    return plans


def test_only_the_first_plan_is_made_here_and_an_outdated_one_is_dropped(planned_here):
    before = planners()
    with PlanningAhead(RANK, RANKS) as ahead:
        steps = assignments(ahead, range(9))
        found = [next(steps) for _ in range(5)]
        child, *others = set(planners()) - set(before)
        assert len(others) == STEPS_AHEAD - 1
        assert len(planned_here) == 1 and not any("torch" in each.path for each in child.memory_maps())
        found += assignments(ahead, range(20, 25))
        assert len(planned_here) == 2
    assert found == expected([*range(5), *range(20, 25)]) and planners() == before


def test_a_few_ranks_start_no_process_and_a_refusal_comes_at_its_step():
    before = planners()
    with PlanningAhead(0, 4) as ahead:
        assert len(list(assignments(ahead, range(3), ranks=4))) == 3 and planners() == before
    with PlanningAhead(RANK, RANKS) as ahead:
        steps = [(0, partial(planning, 0)), (1, partial(planning, 1, longest=9000))]
        assert [ahead.assign(steps)] == expected([0])
        with pytest.raises(dcp.TrainerError, match="at most 3,600 fit"):
            ahead.assign(steps[1:])


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP, "no interpreter"])
def test_a_failed_process_only_costs_time(monkeypatch, caplog, fault):
    before = planners()
    if fault == "no interpreter":
        monkeypatch.setattr(sys, "executable", "/no/python")
    if fault == signal.SIGSTOP:
        monkeypatch.setattr(planning_ahead, "_PATIENCE_S", 0.1)
    with PlanningAhead(RANK, RANKS) as ahead:
        steps = assignments(ahead, range(6))
        found = [next(steps)]
        for child in set(planners()) - set(before):
            child.send_signal(fault)
        assert [*found, *steps] == expected(range(6)) and planners() == before
    assert caplog.text.count("A planning process failed") == 1


def test_the_processes_end_with_a_killed_job_whose_fork_lives_on(tmp_path):
    script = tmp_path / "unguarded.py"
    script.write_text(
        f"import os, sys, {__name__} as test\n"
        "steps = test.assignments(test.PlanningAhead(0, test.RANKS), range(9))\n"
        "next(steps), next(steps)\n"
        "if os.fork():\n"
        "    print('forked', flush=True)\n"
        "sys.stdin.read()\n"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen([sys.executable, script], stdin=PIPE, stdout=PIPE, env=environment) as job:
        assert job.stdout.readline() == b"forked\n"
        children = [os.pidfd_open(child.pid) for child in planners(job.pid)]
        job.kill()
        assert [bool(select.select([child], [], [], 60)[0]) for child in children] == [True] * STEPS_AHEAD
    for child in children:
        os.close(child)
