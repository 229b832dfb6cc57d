"""The immutable view of one attempt that REST, the metrics and `ccld run` read, from any thread."""

from collections.abc import Sequence
from typing import NamedTuple

from ..schema.report import Diagnosis, JobSummary
from .views.roster import Roster
from .views.time_sheet import TimeSheet

# How long an ended attempt stays in memory. Agents delete a dead rank's ring sooner, so the analyzer still recognises
# a ring that is reported again.
ENDED_JOB_KEPT_S = 900.0


class JobSnapshot(NamedTuple):
    """One attempt of a job, as of one review. Snapshots share a roster and a time sheet until those are renewed."""

    summary: JobSummary
    diagnoses: Sequence[Diagnosis] = ()  # oldest first
    roster: Roster | None = None
    time_sheet: TimeSheet | None = None
    stop: bool = False  # the job hangs, and `ccld run` was asked to stop it if it does
