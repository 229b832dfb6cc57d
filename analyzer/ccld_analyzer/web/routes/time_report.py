"""The route for a job's time report: from memory while the job runs, and from the database once it has ended."""

import time
from typing import Annotated

from fastapi import APIRouter, Query, Response

from ...monitor.views.time_sheet import BANDWIDTHS_STORED, MAX_BANDWIDTHS, TimeSheet, is_outdated, restated
from ...schema.time_report import TimeReport
from ..sources import Sources
from .paging import json_response
from .parameters import NO_JOB, JobKey, Text, WhichAttempt
from .records import find_snapshot

_DIAGNOSES_COUNTED = 256
_NOT_HELD = "There is no time breakdown here. Another analyzer tracks this job, or none was saved when it ended."


class JobTime(TimeReport):
    job: str
    attempt: int


def time_routes(sources: Sources) -> APIRouter:
    routes = APIRouter()

    @routes.get("/v1/jobs/{job}/report", response_model=JobTime, responses=NO_JOB)
    def report(
        job: JobKey,
        attempt: WhichAttempt = None,
        communicator: Annotated[Text, Query(description="Only this communicator's bandwidths.")] = None,
        limit: Annotated[
            int, Query(ge=1, le=MAX_BANDWIDTHS, description="The maximum number of bandwidth rows.")
        ] = BANDWIDTHS_STORED,
    ) -> Response:
        """Get the job's time breakdown and the suggested fixes."""
        snapshot = find_snapshot(sources, job, attempt)
        summary = snapshot.summary
        attempt_only = {"job": job, "attempt": summary.attempt}
        if sheet := snapshot.time_sheet:
            found = sheet.report(summary, limit, communicator)
        elif stored := summary.time:
            if is_outdated(stored):
                stored = restated(stored, summary, sources.records.diagnoses(attempt_only, _DIAGNOSES_COUNTED, None)[0])
            rows = [row for row in stored.bandwidths if communicator in (None, row.communicator)]
            more = len(rows[limit:]) + (0 if communicator else stored.more_bandwidths)
            found = stored.model_copy(update={"bandwidths": rows[:limit], "more_bandwidths": more})
        else:
            diagnoses, _ = sources.records.diagnoses(attempt_only, _DIAGNOSES_COUNTED, None)
            found = TimeSheet(time.time(), diagnoses).report(summary).model_copy(update={"notes": [_NOT_HELD]})
        return json_response(JobTime.model_validate(dict(found) | {"job": job, "attempt": summary.attempt or 0}))

    return routes
