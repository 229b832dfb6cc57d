"""Waits of background threads, where the stacks are missing or the ranks are on GPUs."""

from ccld_analyzer.monitor.ledger import Ledger
from ccld_analyzer.state.answers import Examination
from ccld_analyzer.state.members import Condition
from support.scenes import NOW, Scene, diagnose

ON_FUTURE = ("wait (/lib/python3.11/threading.py:3)", "result (/lib/python3.11/concurrent/futures/_base.py:4)")
ELSEWHERE = ("load (/src/train.py:5)",)


def saving(stacks, *, quiet_s=9.0, gpu=False, entered=(0, 1)):
    """Return three ranks, of which the `entered` ones have a background thread in a collective."""
    scene = Scene(3, quiet_s, gpu)
    side = scene.group(range(3))
    for member in side.values():
        member.condition = Condition.BACKGROUND
    scene.enter(side, entered)
    for rank, stack in zip(scene.ranks.values(), stacks, strict=True):
        rank.examination = Examination(NOW, quiet_s, stack=stack, obstacle="" if stack else "it is not permitted")
    return scene


def test_a_background_wait_is_no_hang_while_training_pauses_elsewhere():
    assert saving([ELSEWHERE] * 3).verdicts() == []
    assert saving([()] * 3).verdicts() == []


def test_a_late_ranks_stack_says_whether_it_is_the_victim_of_a_background_wait():
    for gpu in (False, True):
        for stack, culprit in ((ON_FUTURE, 2), (ELSEWHERE, 0)):
            scene = saving([stack, ELSEWHERE, ELSEWHERE], gpu=gpu)
            scene.enter(scene.world, [1, 2])
            assert scene.verdicts() == [("not_entered/stalled", [culprit], [])]


def test_a_place_that_only_a_victims_stack_shows_is_published_at_once_and_outlives_the_victim():
    on_queue = ("get (/lib/python3.11/queue.py:7)", "<module> (/src/train.py:9)", "Thread feeder:")
    feeding = (*on_queue, "read (/src/train.py:2)", "feed (/src/train.py:4)")
    scene = saving([(), feeding, ()], quiet_s=6.0, entered=(0, 2))
    scene.enter(scene.world, [2])
    scene.ranks[0].examination = None
    ledger = Ledger(scene.job, "")
    (first,) = ledger.review(NOW, 1e9, ended=False)
    assert (first.culprits[0].rank, first.where[0].frame) == (1, "<module> (/src/train.py:9)")
    assert ledger.review(NOW + 0.1, 1e9 + 0.1, ended=False) == []

    in_collective = ("all_reduce (/torch/distributed/distributed_c10d.py:8)", "feed (/src/train.py:5)")
    scene.ranks[0].examination = Examination(NOW, 6.0, stack=(*on_queue, *in_collective))
    changed = ledger.review(NOW + 0.2, 1e9 + 0.2, ended=False)
    assert [(one.id, one.where[0].frame) for one in changed] == [(first.id, "read (/src/train.py:2)")]

    scene.kill([0], ago_s=0, signal=15)
    ledger.review(NOW + 0.3, 1e9 + 0.3, ended=False)
    assert [one.where[0].frame for one in ledger.diagnoses] == ["read (/src/train.py:2)"]

    scene.ranks[1].examination.stack = ELSEWHERE
    assert [one.where[0].frame for one in ledger.review(NOW + 0.4, 1e9 + 0.4, ended=False)] == list(ELSEWHERE)


def test_with_no_stack_both_ends_are_suspects():
    scene = saving([()] * 3)
    scene.enter(scene.world, [1, 2])
    assert scene.verdicts() == [("not_entered/unknown", [], [0, 2])]


def test_a_job_that_waits_for_threads_whose_collectives_go_on_is_not_hung():
    for stack, hung in ((ON_FUTURE, False), (ELSEWHERE, True)):
        scene = saving([stack] * 3, quiet_s=9999.0, entered=())
        scene.job.member_table.moved_at[:], scene.job.rank_table.steps[:] = NOW, 50
        assert [(one.cause, one.hung) for one in diagnose(scene.job, NOW)] == [("all_stalled", hung)]


def test_a_rank_on_a_lock_and_the_rank_that_its_background_thread_lacks_are_both_suspects():
    for entered, expected in (((0, 1), ("not_entered/unknown", [], [0, 2])), ((1,), ("not_entered/stalled", [0], []))):
        scene = saving([ELSEWHERE] * 3, quiet_s=6.0, entered=entered)
        scene.ranks[0].examination.on_lock = True
        scene.enter(scene.world, [1, 2])
        assert scene.verdicts() == [expected]


def test_ranks_on_a_lock_that_nobody_waits_for_are_not_hung_by_a_background_wait():
    scene = saving([ELSEWHERE] * 3, quiet_s=9999.0)
    for rank in scene.ranks.values():
        rank.examination.on_lock = True
    assert not any(one.hung or one.named for one in diagnose(scene.job, NOW))
