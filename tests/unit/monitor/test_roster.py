"""What readers see of a simulated job's ranks: the heat map, and who waits for whom."""

import numpy as np
import pytest

from ccld.simulation.cluster.faults import Injection
from ccld.simulation.cluster.state import Cluster
from ccld_analyzer.monitor.views.roster import COLUMNS, RankState, Recorder
from ccld_analyzer.schema.verdicts import Verdict
from ccld_analyzer.web.routes.heat_map import heat_map
from support.paces.streaming import Streaming
from support.scenes import NOW, Scene

RANKS, CULPRIT = 48, 29


def watched(kind, cause, after_s, seconds):
    watch, recorder = (
        Streaming(Cluster(RANKS, 1, Injection(Verdict(f"{kind}/{cause}"), CULPRIT, after_s=after_s))),
        Recorder(),
    )
    for _ in watch.run(seconds):
        recorder.note(watch.attempt.job, watch.clock, 1.8e9 + watch.now, ended=False, lagging=False)
    return watch, recorder.roster


def members(ranks):
    return {rank for first, last in ranks.spans for rank in range(first, last + 1)}


def test_a_stalled_rank_shows_in_a_shared_row_and_every_wait_leads_to_it():
    watch, roster = watched("not_entered", "stalled", 4, 12)
    drawn = heat_map(roster, roster.minutes, range(RANKS), 7)
    assert [(row.first, row.last) for row in drawn.rows] == [(first, first + 7) for first in range(0, RANKS, 8)]
    assert [row.states[0] + row.states[-1] for row in drawn.rows] == ["rw"] * 3 + ["ri"] + ["rw"] * 2
    assert len({row.host for row in drawn.rows} - {None}) == 6 and drawn.median[-1] is None

    (diagnosis,) = watch.ledger.diagnoses
    reached = {0: {CULPRIT}}
    for hop in diagnosis.waits:
        assert set() < members(hop.awaited) <= reached[hop.depth - 1]
        reached.setdefault(hop.depth, set()).update(members(hop.ranks))
    assert len(reached) > 2 and sorted(rank for ranks in reached.values() for rank in ranks) == list(range(RANKS))


def test_each_side_of_a_deadlock_waits_for_the_other():
    (diagnosis,) = watched("inconsistent", "deadlock", 1, 9)[0].ledger.diagnoses
    own, *others = diagnosis.waits
    assert (own.depth, CULPRIT in members(own.ranks), own.awaited.count > 0) == (0, True, True)
    assert any(CULPRIT in members(hop.awaited) for hop in others)


def test_a_straggler_computes_the_most_with_or_without_optimizer_steps():
    watch, roster = watched("computation_slow", "straggler", 1, 8)
    assert roster.compute_ratio.argmax() == CULPRIT and (roster.state == RankState.RUNNING).all()
    assert roster.step_s == pytest.approx(np.full(RANKS, 0.6), rel=0.4)
    drawn = heat_map(roster, roster.hour, range(16, 40), 3)
    highest = [row.highest[-1] for row in drawn.rows]
    assert highest[1] == max(highest) > drawn.rows[1].lowest[-1]

    watch.attempt.job.rank_table.paces.count[:] = 0
    (stepless := Recorder()).note(watch.attempt.job, watch.clock, 1.8e9, ended=False, lagging=False)
    assert stepless.roster.compute_ratio == pytest.approx(roster.compute_ratio, abs=0.1)


def test_a_timeline_is_bounded_has_gaps_where_nobody_looked_and_stops_at_the_jobs_end():
    job, recorder = Scene(2).job, Recorder()
    job.world_size = 3

    def note(seconds, **state):
        job.rank_table.received_at[0] = NOW + seconds
        recorder.note(job, NOW + seconds, 1.8e9 + seconds, **{"ended": False, "lagging": False} | state)
        return heat_map(recorder.roster, recorder.roster.minutes, range(3), 9)

    note(0)
    note(6, lagging=True)
    rows = note(8).rows
    assert [row.states[1:] for row in rows[1:]] == ["...q", "...."] and "." not in rows[0].states[3:]
    assert note(9, ended=True).columns == note(500, ended=True).columns == 6
    revived = note(5000)
    assert revived.columns == len(recorder.roster.hour.columns) == COLUMNS
    assert revived.start.timestamp() + COLUMNS * revived.column_seconds == pytest.approx(1.8e9 + 5001, abs=2)
