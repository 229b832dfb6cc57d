"""Routes to a job's ranks, which only the memory of the analyzer that follows it has."""

import math
from typing import Annotated, Literal

import numpy as np
from fastapi import APIRouter, HTTPException, Query, Response
from pydantic import BaseModel, Field

from .._roster import RankState, Roster
from ..monitor.snapshot import ENDED_JOB_KEPT_S
from ..schema.report import JobSummary
from ..service.analyzer import Analyzer
from ..store.records import Records
from ._heat_map import HeatMap, heat_map
from ._parameters import NO_DATABASE, Cursor, JobKey, Limit, Number, Text, WhichAttempt, problem
from ._record_routes import find_job

State = Literal["running", "waiting", "idle", "stopped", "silent", "exited", "unheard"]
Role = Literal["culprit", "suspect", "waiting"]
_NO_RANKS = NO_DATABASE | problem(404, "No such job or attempt, or this analyzer does not hold its ranks.")


class RankItem(BaseModel):
    rank: int
    host: str | None
    pid: int | None
    gpu: str | None
    gpu_index: int | None
    pci: str | None
    state: State
    role: Role | None = Field(description="in the attempt's open diagnoses")
    operations: int
    steps: int
    quiet_seconds: float = Field(description="for how long it had done nothing when it was last heard")
    step_seconds: float | None
    compute_ratio: float | None = Field(description="the share of its recent time with no operation running")
    plan_ratio: float | None = Field(description="its recent computing time over its plans', at its peers' pace")
    dropped_records: int


class RankPage(BaseModel):
    ranks: list[RankItem]
    next: str | None


def rank_routes(analyzer: Analyzer, records: Records) -> APIRouter:
    routes = APIRouter()

    def find(job: str, attempt: int | None) -> tuple[JobSummary, Roster]:
        summary = find_job(records, job, attempt)
        if roster := analyzer.rosters().get((job, summary.attempt or 0)):
            return summary, roster
        if summary.state == "ended":
            why = f"An ended job's ranks are kept for {ENDED_JOB_KEPT_S / 60:.0f} minutes, by the analyzer that saw it."
            raise HTTPException(404, why)
        raise HTTPException(404, "This analyzer has not heard that job's ranks. Another may follow it.")

    @routes.get("/v1/jobs/{job}/ranks", response_model=RankPage, responses=_NO_RANKS)
    def ranks(
        job: JobKey,
        attempt: WhichAttempt = None,
        rank: Number = None,
        host: Text = None,
        state: State | None = None,
        role: Role | None = None,
        limit: Limit = 100,
        cursor: Cursor = None,
    ) -> Response:
        """The ranks that have been heard, in order."""
        summary, roster = find(job, attempt)
        roles, wanted = _roles(analyzer, summary), roster.number >= min(int(cursor or 0), 2**31 - 1)
        if rank is not None:
            wanted &= roster.number == rank
        if host is not None:
            wanted &= np.array([place.host == host for place in roster.places])
        if state is not None:
            wanted &= roster.state == RankState[state.upper()]
        if role is not None:
            wanted &= np.isin(roster.number, [number for number, its in roles.items() if its == role])
        items = [_item(roster, place, roles) for place in np.flatnonzero(wanted)[: limit + 1].tolist()]
        page = RankPage(ranks=items[:limit], next=str(items[-1].rank) if len(items) > limit else None)
        return Response(page.model_dump_json(), media_type="application/json")

    @routes.get("/v1/jobs/{job}/timeline", response_model=HeatMap, responses=_NO_RANKS)
    def timeline(
        job: JobKey,
        attempt: WhichAttempt = None,
        span: Annotated[Literal["minutes", "hour"], Query(description="The last 4 minutes, or 60.")] = "minutes",
        first: Annotated[int, Query(ge=0, lt=2**31, description="The first rank.")] = 0,
        last: Annotated[Number, Query(description="The last rank.")] = None,
        rows: Annotated[int, Query(ge=1, le=256, description="With more ranks than this, they share rows.")] = 128,
    ) -> Response:
        """Ranks over time, as the status page draws them."""
        summary, roster = find(job, attempt)
        highest = max((summary.world_size or 0) - 1, roster.number.item(-1))
        shown = range(first, 1 + (highest if last is None else min(last, highest)))
        drawn = heat_map(roster, roster.hour if span == "hour" else roster.minutes, shown, rows)
        return Response(drawn.model_dump_json(), media_type="application/json")

    return routes


def _roles(analyzer: Analyzer, job: JobSummary) -> dict[int, Role]:
    held = (
        shown for summary, shown in analyzer.summaries() if (summary.job, summary.attempt) == (job.job, job.attempt)
    )
    unresolved = [diagnosis for shown in held for diagnosis in shown if diagnosis.state == "open"]
    roles: dict[int, Role] = {rank: "waiting" for one in unresolved for rank in one.waiting}
    roles.update((named.rank, "suspect") for one in unresolved for named in one.suspects if named.rank is not None)
    roles.update((named.rank, "culprit") for one in unresolved for named in one.culprits if named.rank is not None)
    return roles


def _item(roster: Roster, place: int, roles: dict[int, Role]) -> RankItem:
    (host, pid, gpu), number = roster.places[place], roster.number.item(place)
    uuid, index, pci = gpu or (None, None, None)
    return RankItem(
        rank=number,
        host=host,
        pid=pid,
        gpu=uuid,
        gpu_index=index,
        pci=pci,
        state=RankState(roster.state[place]).name.lower(),  # type: ignore[arg-type]
        role=roles.get(number),
        operations=roster.operations.item(place),
        steps=roster.steps.item(place),
        quiet_seconds=round(roster.quiet_s.item(place), 1),
        step_seconds=known(roster.step_s.item(place)),
        compute_ratio=known(roster.compute_ratio.item(place)),
        plan_ratio=known(roster.sheet.ratio.item(place)) if roster.sheet else None,
        dropped_records=roster.dropped_records.item(place),
    )


def known(value: float) -> float | None:
    return None if math.isnan(value) else round(value, 4)
