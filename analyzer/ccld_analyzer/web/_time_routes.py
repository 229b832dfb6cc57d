"""The route to where a job's time goes: from memory while it runs, and from the database once it has ended."""

import time
from typing import Annotated

from fastapi import APIRouter, Query, Response

from .._time_sheet import BANDWIDTHS_STORED, MOST_BANDWIDTHS, TimeSheet
from ..schema.time_report import TimeReport
from ..service.analyzer import Analyzer
from ..store.records import Records
from ._parameters import NO_JOB, JobKey, Text, WhichAttempt
from ._record_routes import find_job

_DIAGNOSES_COUNTED = 256
_NOT_HELD = "This analyzer has no split of this job's time: another follows it, or none that makes one saw it end."


class JobTime(TimeReport):
    job: str
    attempt: int


def time_routes(analyzer: Analyzer, records: Records) -> APIRouter:
    routes = APIRouter()

    @routes.get("/v1/jobs/{job}/report", response_model=JobTime, responses=NO_JOB)
    def report(
        job: JobKey,
        attempt: WhichAttempt = None,
        communicator: Annotated[Text, Query(description="List only this one's bandwidths.")] = None,
        limit: Annotated[int, Query(ge=1, le=MOST_BANDWIDTHS, description="Of bandwidths.")] = BANDWIDTHS_STORED,
    ) -> Response:
        """Where the time goes, and what is worth fixing."""
        summary = find_job(records, job, attempt)
        if sheet := analyzer.time_sheets().get((job, summary.attempt or 0)):
            found = sheet.report(summary, limit, communicator)
        elif stored := summary.time:
            rows = [row for row in stored.bandwidths if communicator in (None, row.communicator)]
            more = len(rows[limit:]) + (0 if communicator else stored.more_bandwidths)
            found = stored.model_copy(update={"bandwidths": rows[:limit], "more_bandwidths": more})
        else:
            diagnoses, _ = records.diagnoses({"job": job, "attempt": summary.attempt}, _DIAGNOSES_COUNTED, None)
            found = TimeSheet(time.time(), diagnoses).report(summary).model_copy(update={"notes": [_NOT_HELD]})
        answer = JobTime.model_validate(dict(found) | {"job": job, "attempt": summary.attempt or 0})
        return Response(answer.model_dump_json(), media_type="application/json")

    return routes
