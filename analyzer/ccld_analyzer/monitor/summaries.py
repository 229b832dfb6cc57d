"""Makes an attempt's summary: its state, times and counters, as REST serves them and the database stores them."""

import numpy as np

from ..diagnosis.blind_spots import blind_spots
from ..ingest.attempts import Attempt
from ..schema.report import JobSummary, moment

SHEDDING = "The analyzer is overloaded. It finds hangs and mismatches but no slowdowns, and may miss a lost host."
_MAX_COUNT = 2**63 - 1


def last_alive_s(attempt: Attempt, earlier: JobSummary, now: float, unix_s: float) -> float:
    """Return when a rank was last known to be alive, in Unix seconds. Its death may be reported much later."""
    ranks = attempt.job.rank_table
    alive_at = np.where(ranks.dead, ranks.liveness_at, ranks.received_at).max(initial=attempt.born_at)
    if attempt.job.latecomers and not attempt.job.ranks:
        alive_at = max(one.liveness_at if one.dead else one.received_at for one in attempt.job.latecomers.values())
    known = earlier.last_heard_at or earlier.started_at
    return max(unix_s - max(now - float(alive_at), 0), known.timestamp() if known else 0)


def summarize(
    attempt: Attempt, earlier: JobSummary, ended: bool, now: float, unix_s: float, *, shedding: bool
) -> JobSummary:
    job, ranks = attempt.job, attempt.job.rank_table
    reporting = bool((~ranks.gone & ~ranks.silent(now)).any())
    spots = blind_spots(job) or [spot for spot in earlier.blind_spots if spot != SHEDDING]
    last_heard_at = moment(last_alive_s(attempt, earlier, now, unix_s))
    if not job.ranks:
        reporting = any(not (rank.dead or rank.silent(now)) for rank in job.latecomers.values())
    return JobSummary(
        job=job.key,
        name=attempt.name or None,
        attempt=job.attempt,
        user=attempt.user or None,
        world_size=job.world_size,
        ranks_seen=len(attempt.processes),
        # Just after a restart, only some of the ranks have reported again.
        operations=min(max(sum(ranks.operations.tolist()), earlier.operations), _MAX_COUNT),
        dropped_records=min(max(sum(ranks.dropped_records.tolist()), earlier.dropped_records), _MAX_COUNT),
        blind_spots=spots + [SHEDDING] * shedding,
        state="ended" if ended else "running" if reporting else "silent",
        started_at=earlier.started_at or moment(max(unix_s - (now - attempt.born_at), 0)),
        ended_at=last_heard_at if ended else None,
        last_heard_at=last_heard_at,
    )


def merge_stored(summary: JobSummary, stored: JobSummary) -> JobSummary:
    """Combine the summary that was made since the analyzer restarted with the one that was stored before."""
    totals = ("ranks_seen", "operations", "dropped_records")
    return summary.model_copy(
        update={name: max(getattr(summary, name), getattr(stored, name)) for name in totals}
        | {"started_at": stored.started_at, "blind_spots": summary.blind_spots or stored.blind_spots}
        | {"last_heard_at": max(filter(None, (summary.last_heard_at, stored.last_heard_at)), default=None)}
    )
