"""The route to a job's plans, which only the memory of the analyzer that follows it has."""

from typing import Annotated, Literal

import numpy as np
from fastapi import APIRouter, Query, Response
from pydantic import BaseModel, Field

from .._roster import Roster
from ..ingest.limits import MAX_RANKS
from ..service.analyzer import Analyzer
from ..state.columns import Column
from ..state.plans import COUNTS
from ..store.records import Records
from ._parameters import NO_JOB, Cursor, JobKey, Limit, Text, WhichAttempt
from ._rank_routes import known
from ._record_routes import find_job

_Ranks = Annotated[
    list[Annotated[int, Field(ge=0, lt=2**31)]] | None, Query(max_length=64, description="Any of these.")
]


class PlanItem(BaseModel):
    step: int
    rank: int
    host: str | None
    parallel_size: int = Field(description="the largest sequence-parallel size among its passes")
    passes: int = Field(description="its gradient accumulation; 0 for a rank with no work")
    recomputed_layers: int = Field(description="the most in any of its passes")
    layers: int
    tokens: int
    planned_seconds: float = Field(description="its own computing, without exchanges or waits")
    measured_seconds: float | None = Field(description="the same, once the step is over")
    expected_seconds: float | None = Field(description="its plan, at the pace that its peers kept in this step")
    opening_seconds: float | None = Field(description="from the end of the step before until it was ready for this one")
    step_seconds: float | None = Field(description="the whole step, with exchanges and waits")


class PlanPage(BaseModel):
    plans: list[PlanItem]
    next: str | None


def plan_routes(analyzer: Analyzer, records: Records) -> APIRouter:
    routes = APIRouter()

    @routes.get("/v1/jobs/{job}/plans", response_model=PlanPage, responses=NO_JOB)
    def plans(
        job: JobKey,
        attempt: WhichAttempt = None,
        step: Annotated[int | None, Query(ge=0, lt=2**63)] = None,
        rank: _Ranks = None,
        host: Text = None,
        state: Annotated[Literal["planned", "measured"] | None, Query(description="Whether the step is over.")] = None,
        limit: Limit = 100,
        cursor: Cursor = None,
    ) -> Response:
        """Each rank's plan for each of the latest steps: the newest step first, and then by rank."""
        roster = analyzer.rosters().get((job, find_job(records, job, attempt).attempt or 0))
        page = PlanPage(plans=[], next=None)
        if roster and roster.sheet:
            cells = roster.sheet.plans
            wanted = cells["step"] >= 0 if step is None else cells["step"] == step
            if rank is not None:
                wanted &= np.isin(roster.number, rank)[:, None]
            if host is not None:
                wanted &= np.array([place.host == host for place in roster.places])[:, None]
            if state is not None:
                wanted &= np.isfinite(cells["measured_s"]) == (state == "measured")
            page = _page(roster, cells, wanted, limit, cursor)
        return Response(page.model_dump_json(), media_type="application/json")

    return routes


def _page(roster: Roster, cells: Column, wanted: Column, limit: int, cursor: str | None) -> PlanPage:
    # A key falls along the list, so a cursor holds its place while new steps come.
    keys = cells["step"] * MAX_RANKS + (MAX_RANKS - 1 - roster.number[:, None])
    places, steps = (wanted & (keys <= int(cursor)) if cursor else wanted).nonzero()
    order = (-keys[places, steps]).argsort()[: limit + 1]
    items = [_item(roster, place, cells[place, step]) for place, step in zip(places[order], steps[order], strict=True)]
    following = str(keys[places[order[-1]], steps[order[-1]]]) if len(items) > limit else None
    return PlanPage(plans=items[:limit], next=following)


def _item(roster: Roster, place: int, plan: Column) -> PlanItem:
    return PlanItem(
        rank=roster.number.item(place),
        host=roster.places[place].host,
        planned_seconds=round(float(plan["planned_s"]), 4),
        measured_seconds=known(float(plan["measured_s"])),
        expected_seconds=known(float(plan["expected_s"])),
        opening_seconds=known(float(plan["opening_s"])),
        step_seconds=known(float(plan["elapsed_s"])),
        **{name: int(plan[name]) for name in ("step", "tokens", *COUNTS)},
    )
