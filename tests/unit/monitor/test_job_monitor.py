"""One attempt's monitor, with no analyzer, clock or database around it."""

import math
import pickle

from ccld_analyzer.ingest.attempts import Attempts
from ccld_analyzer.ingest.inbox import Inbox
from ccld_analyzer.monitor.job_monitor import JobMonitor, LoadState, StoredAttempt
from support.analyzers import batch

NOW, EPOCH_S = 10_000.0, 1.8e9


def monitor_of_a_hang():
    attempts = Attempts()
    inbox = Inbox(attempts)
    inbox.take(batch("j", "hung"), NOW)
    inbox.settle(NOW)
    (attempt,) = attempts
    return JobMonitor(attempt, EPOCH_S, -math.inf, None)


def test_a_review_can_be_pickled():
    review = monitor_of_a_hang().review(NOW, LoadState())
    copy = pickle.loads(pickle.dumps(review))
    assert [one.cause for one in copy.changes] == ["stalled"] and copy.requests.examine == {1}
    assert (copy[1:], copy.snapshot[:2]) == (review[1:], review.snapshot[:2])
    assert copy.snapshot.roster.number.tolist() == [0, 1, 2] and copy.snapshot.time_sheet.diagnoses == review.changes


def test_a_review_that_finds_nothing_new_has_no_changes_and_copies_no_roster():
    monitor = monitor_of_a_hang()
    first, second = (monitor.review(now, LoadState()) for now in (NOW, NOW + 0.5))
    assert not second.changes and second.snapshot.diagnoses == first.changes
    assert second.snapshot.roster is first.snapshot.roster and second.snapshot.time_sheet is first.snapshot.time_sheet


def test_a_restored_attempt_keeps_its_number_and_the_id_of_its_diagnosis():
    before = monitor_of_a_hang().review(NOW, LoadState()).snapshot
    stored = [one.model_copy(update={"id": "stored"}) for one in before.diagnoses]
    monitor = monitor_of_a_hang()
    monitor.restore(StoredAttempt(3, before.summary, diagnoses=stored), NOW)
    after = monitor.review(NOW + 0.5, LoadState()).snapshot
    assert (after.summary.attempt, [(one.id, one.attempt) for one in after.diagnoses]) == (3, [("stored", 3)])
