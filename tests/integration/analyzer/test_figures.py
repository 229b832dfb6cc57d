"""Times and GPU-hours stop when a job was last heard, whatever the analyzer and the wall clock did meanwhile."""

import pytest

from ccld_analyzer.monitor.views.time_sheet import TimeSheet
from ccld_proto.v1 import telemetry_pb2 as wire
from support.analyzers import age, batch
from support.batches import change_rank
from support.databases import sql

NIGHT_S, DAY_S = 19 * 3600, 86_400


@pytest.fixture
def wall(start):
    """The wall clock goes with the test's monotonic one, and is `ahead_s` of it."""
    clock = start("sqlite://").clock
    clock.ahead_s, clock.time = 1_800_000_000, lambda: clock.now + clock.ahead_s
    return clock


class Job:
    """It begins now, and its batches give its true age."""

    def __init__(self, clock, name="j", first=100):
        self._clock, self._name, self._first, self._born_at = clock, name, first, clock.now

    def tell(self, running, state="running", *, seconds=1, dead_s=0, **options):
        for _ in range(seconds):
            told = batch(self._name, state, first=self._first, **options)
            for index, rank in enumerate(told.ranks):
                rank.identity.age_ns = int((self._clock.now + 1 - self._born_at) * 1e9)
                change_rank(told, index, liveness_ns=dead_s * 10**9)
            running.hear(told)
        return running


def seconds(running):
    """For how long the only job has run, and how much of that it has lost, as REST would say."""
    (job,), _ = running.records.jobs({}, 9, None)
    report = job.time or TimeSheet(running.clock.time(), running.diagnoses()).report(job)
    for one in running.diagnoses():
        assert job.started_at <= one.started_at <= one.detected_at <= (one.resolved_at or one.updated_at)
        assert not job.ended_at or one.resolved_at <= job.ended_at
    return pytest.approx((report.gpu_hours * 1200, report.lost_gpu_hours * 1200), abs=4)


def hung(start, sqlite, wall):
    """A job that ran for 30 s, and has hung for 20."""
    job = Job(wall)
    return job, job.tell(job.tell(start(sqlite), seconds=49), "hung")


@pytest.mark.parametrize("step_s", [0, 3600, -3600])
@pytest.mark.parametrize("how", ["never heard again", "its dead rings come late"])
def test_a_hung_job_that_ended_while_the_analyzer_was_away(start, sqlite, wall, how, step_s):
    job, _ = hung(start, sqlite, wall)
    wall.now, wall.ahead_s = wall.now + NIGHT_S, wall.ahead_s + step_s
    second = start(sqlite)
    assert seconds(second) == (50, 20)
    if how == "never heard again":
        second.after(70)
    else:
        job.tell(second, "dead", dead_s=NIGHT_S - 10, seconds=2)
    assert second.jobs() == [("j", 0, "ended")] and second.events == [("resolved", "warning")]
    assert seconds(second) == (50 if how == "never heard again" else 61, 20)


def test_a_job_whose_agent_is_gone_counts_no_further(start, sqlite, wall):
    _, running = hung(start, sqlite, wall)
    assert seconds(running.after(1000)) == (50, 20)
    assert running.after(3000).jobs() == [("j", 0, "ended")] and seconds(running) == (50, 20)


@pytest.mark.parametrize(("state", "lost_s"), [("running", 20), ("hung", 40)])
def test_a_hang_that_passed_unseen_is_not_charged_for_the_night(start, sqlite, wall, state, lost_s):
    job, _ = hung(start, sqlite, wall)
    wall.now += NIGHT_S
    second = job.tell(start(sqlite), state, operations=900, seconds=2)
    second = job.tell(second, state, operations=900 + (state == "running"))
    assert second.diagnoses()[-1].resolution == "recovered"
    (summary,), _ = second.records.jobs({}, 9, None)
    assert TimeSheet(0, second.diagnoses()).report(summary).lost_gpu_hours * 1200 == pytest.approx(lost_s, abs=4)


def test_two_stalls_with_a_short_restart_between_them_stay_two(start, sqlite, wall):
    job, _ = hung(start, sqlite, wall)
    wall.now += 9
    second = job.tell(start(sqlite), "hung", operations=9, quiet_s=6, seconds=2)
    assert [one.resolution for one in second.diagnoses()] == [None, "recovered"]


@pytest.mark.parametrize("step_s", [40 * DAY_S, -40 * DAY_S])
@pytest.mark.parametrize("restarts", [False, True])
def test_a_step_of_the_wall_clock_changes_no_figure(start, sqlite, wall, step_s, restarts):
    job, running = hung(start, sqlite, wall)
    wall.ahead_s += step_s
    running = job.tell(start(sqlite) if restarts else running, "hung", seconds=70)
    assert seconds(running) == (120, 90)
    assert seconds(job.tell(running, "dead")) == (121, 91)
    Job(wall, "new", 200).tell(running)
    assert running.records.jobs({}, 1, None)[0][0].last_heard_at.timestamp() == wall.time()


def test_a_step_of_the_wall_clock_neither_deletes_a_job_nor_ends_another_analyzers(start, sqlite, wall):
    first = start(sqlite, keep_days=1).hear(batch("over", "dead"))
    start(sqlite).hear(batch("theirs", first=200))
    first.after(70)
    wall.ahead_s += 40 * DAY_S
    assert first.after(10).after(10).jobs() == [("over", 0, "ended"), ("theirs", 0, "silent")]
    assert first.after(3600).jobs() == [("over", 0, "ended"), ("theirs", 0, "ended")]
    wall.ahead_s += 40 * DAY_S
    second = start(sqlite, keep_days=1)
    assert len(second.after(DAY_S - 4000).jobs()) == 2
    assert second.after(1000).jobs() == [("theirs", 0, "ended")]


def test_a_clock_that_was_set_back_does_not_keep_a_lost_job_running(start, sqlite, wall):
    start(sqlite).hear(batch("j"))
    age(sqlite, -400 * DAY_S)
    assert start(sqlite).after(70).after(3700).jobs() == [("j", 0, "ended")]
    assert sql(sqlite, "SELECT state FROM jobs") == [("ended",)]


def test_a_pause_of_the_whole_job_is_not_charged_to_an_open_hang(start, sqlite, wall):
    running = start(sqlite).hear(batch("j"), seconds=2).hear(batch("j", "hung", quiet_s=7), seconds=2)
    paused = batch("j", "hung", quiet_s=9)
    for index in range(3):
        change_rank(paused, index, liveness=wire.LIVENESS_STOPPED)
    running.hear(paused, seconds=300, save=False)
    for operations in range(10, 20):
        running.hear(batch("j", operations=operations))
    assert running.verdicts() == [("j", 0, "stalled", "recovered")]
    (summary,), _ = running.hear(batch("j", "dead", operations=20)).records.jobs({}, 9, None)
    assert summary.time.lost_gpu_hours * 1200 == pytest.approx(9, abs=4)
