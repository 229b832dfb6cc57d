"""The routes for what the database stores: jobs, diagnoses and blamed hosts."""

from datetime import UTC, datetime
from functools import partial
from typing import Annotated, Literal

from fastapi import APIRouter, HTTPException, Query, Response
from pydantic import BaseModel

from ...monitor.snapshot import JobSnapshot
from ...monitor.views.time_sheet import is_outdated, restated
from ...schema.report import Diagnosis, Host, JobSummary, Report
from ...schema.verdicts import Remedy, Severity, VerdictClass
from ...store.hosts import HostFilter
from ...store.records import Records
from ..sources import Sources
from .paging import first_items, json_response, page
from .parameters import NO_DATABASE, NO_JOB, Cursor, JobKey, Limit, Number, Text, WhichAttempt, problem

_DIAGNOSES_REPORTED = 100


class JobPage(BaseModel):
    jobs: list[JobSummary]
    next: str | None


class DiagnosisPage(BaseModel):
    diagnoses: list[Diagnosis]
    next: str | None


class HostPage(BaseModel):
    hosts: list[Host]
    next: str | None


def _find_job(records: Records, job: str, attempt: int | None) -> JobSummary:
    found, _ = records.jobs({"job": job, "attempt": attempt}, 1, None, certain=True)
    if not found:
        raise HTTPException(404, "No job has that key." if attempt is None else "No job has that key and attempt.")
    return found[0]


def find_snapshot(sources: Sources, job: str, attempt: int | None) -> JobSnapshot:
    """Return a job attempt's stored summary, with its ranks and timings if this analyzer has them."""
    summary = _find_job(sources.records, job, attempt)
    snapshot = sources.find(job, summary.attempt or 0)
    return snapshot._replace(summary=summary) if snapshot else JobSnapshot(summary)


def record_routes(records: Records) -> APIRouter:
    routes = APIRouter()

    @routes.get("/v1/jobs", response_model=JobPage, responses=NO_DATABASE)
    def jobs(
        job: Text = None,
        name: Text = None,
        user: Text = None,
        state: Literal["running", "silent", "ended"] | None = None,
        limit: Limit = 100,
        cursor: Cursor = None,
    ) -> Response:
        """List job attempts, newest first. With `state=ended`, the last to end is first."""
        where = {"job": job, "name": name, "user": user, "state": state}

        def fetch(count: int, before: int | None) -> tuple[list[JobSummary], int | None]:
            found, following = records.jobs(where, count, before)
            # The time report would make each item 40 times larger, so far fewer would fit on a page.
            return [one.model_copy(update={"time": None}) if one.time else one for one in found], following

        return page("jobs", fetch, limit, cursor)

    @routes.get("/v1/jobs/{job}", response_model=Report, responses=NO_JOB)
    def job(job: JobKey, attempt: WhichAttempt = None) -> Response:
        """Get one attempt, with its open diagnoses and a page of its latest resolved ones, newest first."""
        summary = _find_job(records, job, attempt)
        listed: dict[str, Diagnosis] = {}
        for state in ("open", "resolved"):  # one that is resolved between the two reads is listed once
            fetch = partial(records.diagnoses, {"job": job, "attempt": summary.attempt, "state": state})
            listed |= {one.id: one for one in first_items(fetch, _DIAGNOSES_REPORTED)}
        newest_first = sorted(listed.values(), key=lambda one: one.detected_at, reverse=True)
        if summary.time and is_outdated(summary.time):
            summary = summary.model_copy(update={"time": restated(summary.time, summary, newest_first)})
        return json_response(Report(**dict(summary), diagnoses=newest_first))

    @routes.get("/v1/diagnoses", response_model=DiagnosisPage, responses=NO_DATABASE)
    def diagnoses(
        job: Text = None,
        attempt: Number = None,
        state: Literal["open", "resolved"] | None = None,
        kind: Annotated[VerdictClass | None, Query(alias="class")] = None,
        cause: Text = None,
        severity: Severity | None = None,
        remedy: Remedy | None = None,
        host: Annotated[Text, Query(description="Only diagnoses that blame this host.")] = None,
        limit: Limit = 100,
        cursor: Cursor = None,
    ) -> Response:
        """List open and resolved diagnoses, newest first."""
        verdict = {"class": kind, "cause": cause, "severity": severity, "remedy": remedy}
        where = {"job": job, "attempt": attempt, "state": state, "host": host, **verdict}
        return page("diagnoses", partial(records.diagnoses, where), limit, cursor)

    @routes.get("/v1/diagnoses/{id}", response_model=Diagnosis, responses=NO_DATABASE | problem(404, "No such id."))
    def diagnosis(id: str) -> Response:
        items, _ = records.diagnoses({"id": id.replace("\0", "?")}, 1, None, certain=True)
        if not items:
            raise HTTPException(404, "No diagnosis has that id.")
        return json_response(items[0])

    @routes.get("/v1/hosts", response_model=HostPage, responses=NO_DATABASE)
    def hosts(
        host: Text = None,
        remedy: Literal["drain_host", "investigate"] | None = None,
        min_jobs: Annotated[int, Query(ge=1, lt=2**31, description="Only hosts blamed in this many jobs or more.")] = 1,
        since: Annotated[
            datetime | None, Query(description="Count only open or later diagnoses. UTC by default.")
        ] = None,
        limit: Limit = 100,
        cursor: Cursor = None,
    ) -> Response:
        """List blamed hosts. Those blamed in the most jobs are first."""
        since_s = since.replace(tzinfo=since.tzinfo or UTC).timestamp() if since else None
        found, skipped = records.hosts(HostFilter(host, remedy, min_jobs, since_s), limit, int(cursor or 0))
        return json_response(HostPage(hosts=found, next=str(skipped) if skipped else None))

    return routes
