"""One case for each row of the table of fates, and one for each way of choosing culprits among dead ranks."""

from signal import SIGABRT, SIGKILL, SIGSEGV, SIGTERM

import pytest

from ccld_analyzer.diagnosis.hang.case import Case
from ccld_analyzer.diagnosis.hang.fates import Fate, Timeline
from ccld_analyzer.diagnosis.hang.waits.builder import wait_graph
from ccld_analyzer.schema.verdicts import Verdict
from ccld_analyzer.state.job import Coverage
from ccld_analyzer.state.members import Condition
from ccld_analyzer.state.operations import Trait
from ccld_analyzer.state.ranks import Ending
from support.scenes import NOW, Scene, waiting_for


def fate_of(scene, number, **death):
    """Kill a rank, and classify its death. Keywords that `Scene.kill` does not take are set on the rank."""
    scene.kill([number], **{key: death.pop(key) for key in ("ago_s", "exception", "ending", "signal") if key in death})
    for name, value in death.items():
        setattr(scene.ranks[number], name, value)
    dead = [rank for rank in scene.ranks.values() if rank.dead]
    return Timeline(Case(scene.job, NOW, 5.0, wait_graph(scene.job, NOW)), dead).fate(scene.ranks[number])


@pytest.mark.parametrize(
    ("death", "outside_an_operation", "inside_one"),
    [
        ({"exception": "KeyError"}, Fate.OWN_ERROR, Fate.TIMEOUT),
        ({"exception": "KeyError", "quiet_s": 0.5}, Fate.OWN_ERROR, Fate.OWN_ERROR),
        ({"exception": "DistBackendError"}, Fate.PEER_ERROR, Fate.PEER_ERROR),
        ({"exception": "RuntimeError", "unconfirmed": True}, Fate.TIMEOUT, Fate.TIMEOUT),
        ({"exception": "RuntimeError", "bypasses": True, "quiet_s": 44}, Fate.OWN_ERROR, Fate.TIMEOUT),
        ({"exception": "RuntimeError", "bypasses": True, "quiet_s": 46}, Fate.TIMEOUT, Fate.TIMEOUT),
        ({"exception": "SystemExit", "ending": Ending.SIGNAL}, Fate.KILLED_BY_LAUNCHER, Fate.KILLED_BY_LAUNCHER),
        ({"ending": Ending.EXIT_WITH_HANDLER, "exit_code": 1}, Fate.KILLED_BY_LAUNCHER, Fate.KILLED_BY_LAUNCHER),
        ({"signal": SIGTERM}, Fate.KILLED_BY_LAUNCHER, Fate.KILLED_BY_LAUNCHER),
        ({"signal": SIGSEGV}, Fate.CRASH, Fate.CRASH),
        ({"signal": SIGABRT}, Fate.CRASH, Fate.TIMEOUT),
        ({"signal": SIGABRT, "joining": True}, Fate.TIMEOUT, Fate.TIMEOUT),
        ({"exit_code": 1}, Fate.OWN_ERROR, Fate.TIMEOUT),
        ({"exit_code": 0}, Fate.CLEAN_EXIT, Fate.CLEAN_EXIT),
        ({}, Fate.UNKNOWN, Fate.UNKNOWN),
    ],
)
def test_a_fate_follows_from_how_and_where_the_rank_ended(death, outside_an_operation, inside_one):
    assert fate_of(waiting_for([2]), 2, **death) is outside_an_operation
    assert fate_of(waiting_for([2]), 0, **death) is inside_one


def test_a_rank_whose_operation_failed_died_of_a_peers_error():
    assert fate_of(waiting_for([2], traits=Trait.FAILED), 0, signal=SIGSEGV) is Fate.PEER_ERROR


@pytest.mark.parametrize(("gpu", "fate"), [(True, Fate.OWN_ERROR), (False, Fate.TIMEOUT)])
def test_an_active_rank_was_not_waiting_for_a_receive_that_it_posted_on_a_gpu(gpu, fate):
    scene = Scene(4, quiet_s=0.5, gpu=gpu)
    scene.transfer(1, "recv", 0)
    assert fate_of(scene, 1, exit_code=1) is fate


@pytest.mark.parametrize(
    ("first_signal", "ago_s", "fate"),
    [
        (SIGTERM, 2.99, Fate.CRASH),  # at the same moment
        (SIGTERM, 2.0, Fate.KILLED_BY_LAUNCHER),  # after the launcher began to end ranks
        (SIGKILL, 2.0, Fate.CRASH),  # waiting ranks outlived it
        (SIGKILL, 0.5, Fate.KILLED_BY_LAUNCHER),  # they did not
    ],
)
def test_a_later_sigkill_is_a_crash_only_if_it_stands_out(first_signal, ago_s, fate):
    scene = waiting_for([1, 2])
    scene.kill([1], signal=first_signal)
    assert fate_of(scene, 2, ago_s=ago_s, signal=SIGKILL) is fate


def test_a_death_without_a_status_is_a_crash_in_evidence_that_lists_only_first_failures():
    scene = Scene(4)
    scene.job.coverage = Coverage(has_every_death=False)
    assert fate_of(scene, 2) is Fate.CRASH
    assert scene.verdicts() == [(Verdict.EXITED, [2], [])]


@pytest.mark.parametrize(
    ("exception", "verdicts"), [("KeyError", [(Verdict.EXITED, [2], [])]), ("KeyboardInterrupt", [])]
)
def test_nobody_is_blamed_for_an_interrupt_by_the_user(exception, verdicts):
    scene = waiting_for([2], quiet_s=0.5)
    scene.kill([2], exception=exception)
    assert scene.verdicts() == verdicts


def test_nobody_is_blamed_until_every_live_rank_has_reported_since_the_death():
    scene = waiting_for([2], quiet_s=0.5)
    scene.kill([2], ago_s=1.5, exception="KeyError")
    scene.ranks[0].received_at = NOW - 2
    assert scene.verdicts() == []
    scene.ranks[0].received_at = NOW
    assert scene.verdicts() == [(Verdict.EXITED, [2], [])]


def test_a_rank_that_was_already_exiting_shares_the_blame_though_the_launcher_killed_it():
    scene = waiting_for([1, 2], quiet_s=0.5)
    scene.kill([1], exception="KeyError")
    scene.kill([2], ago_s=2.5, ending=Ending.EXIT, signal=SIGTERM)
    assert scene.verdicts() == [(Verdict.EXITED, [1, 2], [])]


def test_an_error_that_ends_all_ranks_together_blames_nobody():
    scene = Scene(4)
    scene.kill(range(4), exception="KeyError")
    assert scene.verdicts() == []


def test_the_ranks_of_a_host_that_all_got_sigkill_are_suspects():
    scene = waiting_for([2, 3], quiet_s=0.5)
    scene.kill([2, 3], signal=SIGKILL)
    assert scene.verdicts() == [(Verdict.EXITED, [], [2, 3])]


def test_a_death_that_shows_no_failure_is_not_blamed_while_ranks_wait_for_a_silent_host():
    scene = waiting_for([1, 2, 3], quiet_s=0.5)
    scene.kill([1])
    assert scene.verdicts() == [(Verdict.EXITED, [1], [])]
    scene.ranks[2].received_at = scene.ranks[3].received_at = NOW - 4
    assert scene.verdicts() == []


@pytest.mark.parametrize(
    ("quiet_s", "condition", "verdicts"),
    [
        (3.0, Condition(0), [(Verdict.STALLED, [2], [])]),
        (0.5, Condition.CLOSED, [(Verdict.EXITED, [2], [])]),
        (0.5, Condition(0), []),
    ],
)
def test_a_rank_that_was_killed_after_others_failed_is_blamed_if_it_had_stalled_or_left(quiet_s, condition, verdicts):
    scene = waiting_for([2], traits=Trait.FAILED, quiet_s=quiet_s)
    scene.world[2].condition = condition
    scene.kill([0, 1, 3], ago_s=3.2, exception="RuntimeError")
    scene.kill([2], signal=SIGTERM)
    assert scene.verdicts() == verdicts


@pytest.mark.parametrize(
    ("second", "named"),
    [
        ({"ago_s": 1.5}, ([1], [])),
        ({"ago_s": 2.5}, ([], [1, 2])),
        ({"ago_s": 2.5, "signal": SIGTERM}, ([1], [])),
        ({"ago_s": 2.5, "ending": Ending.EXIT}, ([2], [])),
    ],
)
def test_when_no_ending_shows_a_failure_the_first_to_die_unasked_is_blamed(second, named):
    scene = waiting_for([1, 2], quiet_s=0.5)
    scene.kill([1])
    scene.kill([2], **second)
    assert scene.verdicts() == [(Verdict.EXITED, *named)]
