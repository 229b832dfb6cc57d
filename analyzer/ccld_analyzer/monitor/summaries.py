"""What is served and stored of an attempt itself, beside its diagnoses."""

import numpy as np

from ..diagnosis.blind_spots import blind_spots
from ..ingest.attempts import Attempt
from ..schema.report import JobSummary, moment
from ..service.load import SHEDDING
from .job_monitor import Followed
from .views.roster import MOMENT_S
from .views.time_sheet import time_sheet

_LARGEST_COUNT = 2**63 - 1


def last_heard_s(attempt: Attempt, earlier: JobSummary, now: float, unix_s: float) -> float:
    """Return when a rank was last known to be alive, in Unix seconds. A dead one may be reported long after."""
    ranks = attempt.job.rank_table
    alive_at = np.where(ranks.dead, ranks.liveness_at, ranks.received_at).max(initial=attempt.born_at)
    known = earlier.last_heard_at or earlier.started_at
    return max(unix_s - max(now - float(alive_at), 0), known.timestamp() if known else 0)


def summarize(
    attempt: Attempt, earlier: JobSummary, ended: bool, now: float, unix_s: float, *, shedding: bool
) -> JobSummary:
    job, ranks = attempt.job, attempt.job.rank_table
    heard = (~ranks.gone & ~ranks.silent(now)).any()
    spots = blind_spots(job) or [spot for spot in earlier.blind_spots if spot != SHEDDING]
    last_heard_at = moment(last_heard_s(attempt, earlier, now, unix_s))
    return JobSummary(
        job=job.key,
        name=attempt.name or None,
        attempt=job.attempt,
        user=attempt.user or None,
        world_size=job.world_size,
        ranks_seen=len(attempt.processes),
        # Just after a restart, only some of the ranks have been heard from again.
        operations=min(max(sum(ranks.operations.tolist()), earlier.operations), _LARGEST_COUNT),
        dropped_records=min(max(sum(ranks.dropped_records.tolist()), earlier.dropped_records), _LARGEST_COUNT),
        blind_spots=spots + [SHEDDING] * shedding,
        state="ended" if ended else "running" if heard else "silent",
        started_at=earlier.started_at or moment(max(unix_s - (now - attempt.born_at), 0)),
        ended_at=last_heard_at if ended else None,
        last_heard_at=last_heard_at,
    )


def with_time(followed: Followed, summary: JobSummary, now: float, unix_s: float) -> JobSummary:
    """Renews the attempt's time sheet. Its last report is stored with it."""
    sheet, diagnoses = followed.time_sheet, followed.ledger.diagnoses
    same_end = summary.ended_at and summary.ended_at == followed.summary.ended_at
    if same_end and followed.summary.time and (sheet is None or sheet.diagnoses == diagnoses):
        return summary.model_copy(update={"time": followed.summary.time})
    if summary.ended_at or sheet is None or abs(unix_s - sheet.unix_s) >= MOMENT_S or sheet.diagnoses != diagnoses:
        sheet = followed.time_sheet = time_sheet(followed.attempt.job, diagnoses, followed.ledger.costs_s, now, unix_s)
    return summary.model_copy(update={"time": sheet.report(summary)}) if summary.ended_at else summary
