"""A rank that may be waiting where ccld cannot see is never a culprit. The job states are built by hand."""

from signal import SIGABRT

import pytest

from ccld_analyzer.state.members import Condition
from ccld_analyzer.state.operations import Operation, Trait
from support.scenes import Scene, waiting_for

STALLED, EXITED = "not_entered/stalled", "not_entered/exited"


@pytest.mark.parametrize("fate", [{"signal": SIGABRT}, {"exception": "RuntimeError"}])
def test_a_rank_that_may_have_timed_out_in_an_unseen_operation_is_only_a_suspect(fate):
    scene = waiting_for([1], gpu=True)
    scene.kill([1], **fate)
    assert scene.verdicts() == [(EXITED, [1], [])]
    scene.ranks[1].unconfirmed = True
    assert scene.verdicts() == [(EXITED, [], [1])]


def test_a_rank_with_a_kernel_that_nccl_never_reported_is_only_a_suspect():
    scene = waiting_for([1], gpu=True)
    other = scene.group([1, 2])
    scene.enter(other, [1], started=False)
    assert scene.verdicts() == [("not_entered/device_stalled", [1], [])]
    other[1].completed = other[1].settled_call = other[1].calls = other[1].started = other[1].submitted = 2
    other[2].completed = other[2].settled_call = other[2].calls = other[2].started = other[2].submitted = 2
    assert scene.verdicts() == [("not_entered/unknown", [], [1])]


def test_a_gloo_call_that_finished_does_not_show_that_an_unseen_gpu_has():
    scene = waiting_for([1])
    unseen = scene.group([1, 2])[1]
    unseen.condition = Condition.CALLS_ONLY
    assert scene.verdicts() == [(STALLED, [1], [])]
    unseen.unseen = 1
    assert scene.verdicts() == [("not_entered/unknown", [], [1])]


@pytest.mark.parametrize(
    ("others", "function", "suspects"),
    [
        (Condition.CAPTURED, "all_reduce", [1, 2]),
        (Condition.CAPTURED, "broadcast", []),
        (Condition.CAPTURED | Condition.CALLS_ONLY, "all_reduce", []),
        (Condition.NONE, "all_reduce", []),
    ],
)
def test_a_lead_in_replays_is_a_wait_only_where_it_must_be(others, function, suspects):
    scene = Scene(3, gpu=True)
    for number, member in scene.world.items():
        member.condition = others if number else Condition.CAPTURED
        member.submitted = member.started = member.completed = 5 + (number == 0)
        member.calls = member.settled_call = 100
        scene.call(member, Operation(function, call=1, traits=Trait.CAPTURED))
    assert scene.verdicts() == [("not_entered/unknown", [], suspects)] * bool(suspects)
