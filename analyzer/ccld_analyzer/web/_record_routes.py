"""Routes to what the database keeps: jobs, diagnoses and hosts."""

from datetime import UTC, datetime
from functools import partial
from typing import Annotated, Literal

from fastapi import APIRouter, HTTPException, Query, Response
from pydantic import BaseModel

from ..schema.report import Diagnosis, Host, JobSummary, Report
from ..schema.verdicts import Remedy, Severity, VerdictClass
from ..store.hosts import HostFilter
from ..store.records import Records
from ._paging import first_items, page
from ._parameters import NO_DATABASE, NO_JOB, Cursor, JobKey, Limit, Number, Text, WhichAttempt, problem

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


def find_job(records: Records, job: str, attempt: int | None) -> JobSummary:
    found, _ = records.jobs({"job": job, "attempt": attempt}, 1, None, certain=True)
    if not found:
        raise HTTPException(404, "No job has that key." if attempt is None else "No job has that key and attempt.")
    return found[0]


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
        """One item for each attempt, newest first. With `state=ended`, the last to end is first."""
        where = {"job": job, "name": name, "user": user, "state": state}

        def fetch(count: int, before: int | None) -> tuple[list[JobSummary], int | None]:
            found, following = records.jobs(where, count, before)
            # A report on time would make each item 40 times as long, and pages as much shorter.
            return [one.model_copy(update={"time": None}) if one.time else one for one in found], following

        return page("jobs", fetch, limit, cursor)

    @routes.get("/v1/jobs/{job}", response_model=Report, responses=NO_JOB)
    def job(job: JobKey, attempt: WhichAttempt = None) -> Response:
        """One attempt, with its open diagnoses and a page of its latest resolved ones, newest first."""
        summary = find_job(records, job, attempt)
        listed: dict[str, Diagnosis] = {}
        for state in ("open", "resolved"):  # one that is resolved in between is listed once
            fetch = partial(records.diagnoses, {"job": job, "attempt": summary.attempt, "state": state})
            listed |= {one.id: one for one in first_items(fetch, _DIAGNOSES_REPORTED)}
        newest_first = sorted(listed.values(), key=lambda one: one.detected_at, reverse=True)
        return _json(Report(**dict(summary), diagnoses=newest_first))

    @routes.get("/v1/diagnoses", response_model=DiagnosisPage, responses=NO_DATABASE)
    def diagnoses(
        job: Text = None,
        attempt: Number = None,
        state: Literal["open", "resolved"] | None = None,
        kind: Annotated[VerdictClass | None, Query(alias="class")] = None,
        cause: Text = None,
        severity: Severity | None = None,
        remedy: Remedy | None = None,
        host: Annotated[Text, Query(description="Those that convict this host.")] = None,
        limit: Limit = 100,
        cursor: Cursor = None,
    ) -> Response:
        """Open and resolved diagnoses, newest first."""
        verdict = {"class": kind, "cause": cause, "severity": severity, "remedy": remedy}
        where = {"job": job, "attempt": attempt, "state": state, "host": host, **verdict}
        return page("diagnoses", partial(records.diagnoses, where), limit, cursor)

    @routes.get("/v1/diagnoses/{id}", response_model=Diagnosis, responses=NO_DATABASE | problem(404, "No such id."))
    def diagnosis(id: str) -> Response:
        items, _ = records.diagnoses({"id": id.replace("\0", "?")}, 1, None, certain=True)
        if not items:
            raise HTTPException(404, "No diagnosis has that id.")
        return _json(items[0])

    @routes.get("/v1/hosts", response_model=HostPage, responses=NO_DATABASE)
    def hosts(
        host: Text = None,
        remedy: Literal["drain_host", "investigate"] | None = None,
        min_jobs: Annotated[int, Query(ge=1, lt=2**31, description="Convicted in at least so many jobs.")] = 1,
        since: Annotated[
            datetime | None, Query(description="Count only diagnoses from then on, and open ones. UTC unless said.")
        ] = None,
        limit: Limit = 100,
        cursor: Cursor = None,
    ) -> Response:
        """Hosts that diagnoses have convicted, those with the most jobs first."""
        since_s = since.replace(tzinfo=since.tzinfo or UTC).timestamp() if since else None
        found, skipped = records.hosts(HostFilter(host, remedy, min_jobs, since_s), limit, int(cursor or 0))
        return _json(HostPage(hosts=found, next=str(skipped) if skipped else None))

    return routes


def _json(answer: BaseModel) -> Response:
    return Response(answer.model_dump_json(), media_type="application/json")
