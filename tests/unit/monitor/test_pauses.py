"""A job's long pauses are learned by their place in the code, and `info` is never lost time."""

from dataclasses import replace

import pytest

from ccld_analyzer.diagnosis.pauses import site_of, without_pauses
from ccld_analyzer.diagnosis.stall_limit import stall_limit_s
from ccld_analyzer.monitor.ledger import Ledger
from ccld_analyzer.monitor.views.time_sheet import TimeSheet, is_outdated, restated
from ccld_analyzer.schema.report import JobSummary, moment
from ccld_analyzer.schema.time_report import Fix, TimeReport
from ccld_analyzer.schema.verdicts import Verdict
from ccld_analyzer.state.answers import Examination
from ccld_analyzer.state.long_pauses import LongPauses, PastPause, Site
from ccld_analyzer.state.ranks import Liveness, Pause
from support.scenes import NOW, Scene, a_diagnosis, diagnose, waiting_for

LIBRARY = "/env/lib/python3.12/site-packages"
UPLOAD = ("upload (/src/train.py:5)", "<module> (/src/train.py:30)")
LOADER = ("load (/src/train.py:9)", "<module> (/src/train.py:28)")
STALLED, BUSY = ("stalled", "warning"), ("busy", "info")


class Pausing:
    """A job of three ranks that makes one step after each pause."""

    def __init__(self):
        self.scene = Scene(3, quiet_s=0)
        self.job, self.ledger = self.scene.job, Ledger(self.scene.job, "")

    def pause(self, stack, seconds, rank=1, *, frozen=False, work="", then=None):
        """Return the second at which each verdict first showed. `then` is a second, and the stack from then on."""
        scene, late, seen = self.scene, self.scene.ranks[rank], {}
        scene.enter(scene.world, set(scene.ranks) - {rank})
        late.is_quiet, late.liveness = True, Liveness.STOPPED if frozen else Liveness.ALIVE
        for second in range(1, seconds + 1):
            stack = then[1] if then and second >= then[0] else stack
            if rank in self.ledger.requests.examine:
                late.examination = Examination(scene.now + 1, second - 1, work, stack=stack)
            for one in self._review(second):
                assert [named.rank for named in one.culprits] == [rank]
                seen.setdefault((one.cause, one.severity), second)
            if self.ledger.should_stop:
                seen.setdefault("stop", second)
        scene.enter(scene.world, [rank])
        scene.finish(scene.world, scene.ranks)
        for one in scene.ranks.values():
            one.pauses.append(Pause(seconds + 1, one.steps))
            one.progress, one.steps, one.is_quiet, one.examination = one.progress + 1, one.steps + 1, False, None
        late.liveness = Liveness.ALIVE
        assert not self._review(0)
        return seen

    def lost_s(self):
        job = JobSummary(world_size=1, started_at=moment(NOW))
        return (
            3600
            * TimeSheet(self.scene.now, self.ledger.diagnoses, costs_s=self.ledger.costs_s).report(job).lost_gpu_hours
        )

    def _review(self, quiet_s):
        now = self.scene.now = self.scene.now + 1
        self.job.rank_table.received_at[:], self.job.rank_table.quiet_s[:] = now, quiet_s
        self.ledger.review(now, now, ended=False)
        return [one for one in self.ledger.diagnoses if one.state == "open"]


def test_a_pause_is_info_the_next_time_on_any_rank_until_it_lasts_three_times_its_longest():
    job = Pausing()
    assert job.pause(UPLOAD, 8) == {STALLED: 5}
    assert job.pause(UPLOAD, 10, rank=0) == {BUSY: 5}
    assert "has paused here before, for up to 8 s" in job.ledger.diagnoses[-1].summary
    assert job.pause(UPLOAD, 40, rank=2) == {BUSY: 5, STALLED: 32}
    assert "The job has paused here before, but for at most 10 s." in job.ledger.diagnoses[-1].evidence
    assert job.lost_s() == pytest.approx(40 - 32, abs=1.5)


def test_the_first_pause_blames_no_host_and_costs_nothing_once_it_has_recurred():
    job = Pausing()
    job.pause(UPLOAD, 8)
    assert job.lost_s() > 7
    job.pause(UPLOAD, 7)
    assert [(one.cause, one.severity, one.blamed_hosts()) for one in job.ledger.diagnoses] == [(*BUSY, set())] * 2
    assert job.lost_s() == 0


@pytest.mark.parametrize("work", ["", "it reads or writes 5 MB/s"])
def test_long_pauses_in_every_step_delay_no_stall_elsewhere(work):
    job = Pausing()
    for turn in range(4):
        job.pause((f"sample (/src/model.py:{turn})",) * bool(work) + UPLOAD, 20, work=work)
    assert job.pause(LOADER, 6) == {STALLED: 5}


def test_work_that_wanders_is_known_by_its_outer_frames_but_excuses_no_idle_rank():
    def inside(function):
        return (f"{function} (/src/model.py:1)", *UPLOAD)

    job, work = Pausing(), "its stack keeps changing"
    job.pause(inside("attend"), 8, work=work, then=(5, inside("sample")))
    job.job.hang_after_s = 10
    assert job.pause(inside("embed"), 12, work=work) == {BUSY: 5}
    assert job.pause(inside("lock"), 6) == {STALLED: 5}


def test_pauses_under_a_limit_that_start_up_has_raised_are_learned_too():
    job = Pausing()
    for rank in job.scene.ranks.values():
        rank.pauses.append(Pause(60))
    assert [job.pause(UPLOAD, 20) for _ in range(3)] == [{}, {BUSY: 5}, {BUSY: 5}]
    assert job.pause(LOADER, 6) == {STALLED: 5}


def test_without_stacks_pauses_in_every_step_raise_the_stall_limit():
    job = Pausing()
    assert [job.pause((), 8) for _ in range(4)] == [{STALLED: 5}, {}, {}, {}]
    assert stall_limit_s(job.job) == 13.5


def test_a_frozen_rank_teaches_nothing_and_is_frozen_even_at_a_known_place():
    job = Pausing()
    job.pause(UPLOAD, 8, frozen=True)
    assert not job.job.long_pauses.known
    job = Pausing()
    for _ in range(2):
        job.pause(UPLOAD, 8)
    assert job.pause(UPLOAD, 8, frozen=True) == {("frozen", "warning"): 5}


def test_a_known_pause_is_not_stopped_for_until_it_overruns():
    job = Pausing()
    job.job.hang_after_s = 10
    job.pause(UPLOAD, 8)
    assert job.pause(UPLOAD, 30) == {BUSY: 5, ("stalled", "critical"): 26, "stop": 26}


def test_a_rank_that_moves_on_from_a_known_place_gets_the_usual_limit_at_the_new_one():
    job = Pausing()
    for _ in range(2):
        job.pause(UPLOAD, 20)
    assert job.pause(UPLOAD, 22, then=(20, LOADER)) == {BUSY: 5}
    assert job.pause(UPLOAD, 26, then=(20, LOADER)) == {BUSY: 5, STALLED: 24}


def test_a_job_that_pauses_all_the_time_is_told_only_of_longer_pauses():
    job = Pausing()
    assert [job.pause(UPLOAD, 6) for _ in range(17)][-2:] == [{BUSY: 5}, {}]
    assert job.pause(UPLOAD, 21) == {BUSY: 10, STALLED: 20}


def test_a_restarted_analyzer_knows_the_pauses_from_the_stored_diagnoses():
    job = Pausing()
    job.pause(UPLOAD, 8)
    stored, job.ledger, job.job.long_pauses = job.ledger.diagnoses, Ledger(job.job, ""), LongPauses()
    job.ledger.restore(stored, (), job.scene.now, None)
    assert job.pause(UPLOAD, 8) == {BUSY: 5}


def in_trainer(*functions):
    frames = [f"{function} ({LIBRARY}/transformers/trainer.py:1)" for function in functions]
    return (*frames[::-1], "<module> (/src/train.py:40)")


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        (UPLOAD, ("wait (/usr/lib/python3.12/threading.py:355)", *UPLOAD), True),
        (UPLOAD, tuple(frame.replace("/src", "/tmp/copy") for frame in UPLOAD), True),
        (in_trainer("train", "save", "put", "send"), in_trainer("train", "save", "put", "retry", "wait"), True),
        (UPLOAD, ("upload (/src/train.py:6)", UPLOAD[1]), False),
        (UPLOAD, (UPLOAD[0], "<module> (/src/train.py:31)"), False),
        (in_trainer("train", "save", "put"), in_trainer("train", "batches", "next", "fetch", "get"), False),
    ],
)
def test_a_place_is_the_users_lines_and_roughly_the_librarys_frames(one, other, same):
    assert site_of(Examination(0, 0, stack=one)).matches(site_of(Examination(0, 0, stack=other))) == same


def in_worker(*frames):
    fetch = f"__next__ ({LIBRARY}/torch/utils/data/dataloader.py:9)", "<module> (/src/train.py:28)"
    loop = f"_worker_loop ({LIBRARY}/torch/utils/data/_utils/worker.py:9)"
    return (*fetch, "Waits for its DataLoader's worker (pid 7):", *frames, loop)


@pytest.mark.parametrize("start", [(), ("connect (/src/data.py:3)",), ("__getitem__ (/src/data.py:8)",)])
def test_a_loader_that_was_slow_to_start_excuses_no_worker_that_is_stuck_elsewhere(start):
    job = Pausing()
    job.pause(in_worker(*start), 20)
    assert job.pause(in_worker(*start), 20) == {BUSY: 5}
    assert job.pause(in_worker("__getitem__ (/src/data.py:9)"), 6) == {STALLED: 5}


def test_places_are_bounded_and_those_that_recur_are_kept():
    pauses, usual = LongPauses(), Site(UPLOAD, ())
    for site in (usual, usual, *(Site((str(line),), ()) for line in range(200))):
        pauses.learn(site, 8)
    assert len(pauses.known) == 128 and pauses.find(usual)


@pytest.mark.parametrize(("rank", "pause_s", "stands"), [(2, 8, False), (1, 8, True), (2, 1, True)])
def test_a_slowdown_that_is_made_of_its_ranks_pauses_is_dropped(rank, pause_s, stands):
    job = waiting_for([2]).job
    straggler = replace(diagnose(job, NOW)[0], verdict=Verdict.STRAGGLER, since=NOW - 30, slowdown=0.7)
    for began_at in (NOW - 30, NOW - 20, NOW - 10):
        job.long_pauses.note_past(PastPause(began_at, began_at + pause_s, frozenset([rank])))
    assert without_pauses(job, NOW, [straggler]) == [straggler] * stands


def test_a_report_of_an_earlier_release_loses_its_info_and_its_tips_after_a_crash():
    tip = Fix(fix="balance_work", gain=0.5, proven=True, summary="", action="")
    text = TimeReport(gpu_hours=10, lost_gpu_hours=9, not_computing_gpu_hours=9, fixes=[tip]).model_dump_json(
        exclude={"halted_by"}
    )
    stored, job = (
        TimeReport.model_validate_json(text),
        JobSummary(world_size=1, started_at=moment(0), ended_at=moment(36000)),
    )
    busy = a_diagnosis(cause="busy", severity="info", started_at=moment(0), resolved_at=moment(28800))
    hang = a_diagnosis(started_at=moment(32400), resolved_at=moment(36000), resolution="job_ended")
    report = restated(stored, job, [busy, hang])
    assert is_outdated(stored) and not is_outdated(TimeReport.model_validate_json(report.model_dump_json()))
    assert (report.lost_gpu_hours, report.fixes, report.halted_by) == (1, [], [hang.id])
