"""The route for a trainer's plans. Only the analyzer that tracks the job has them, in memory."""

from typing import Annotated, Literal

import numpy as np
from fastapi import APIRouter, Query, Response
from pydantic import BaseModel, Field

from ...ingest.limits import MAX_RANKS
from ...monitor.views.roster import Roster
from ...state.columns import Column
from ...state.plans import COUNTS
from ..sources import Sources
from .paging import json_response
from .parameters import NO_JOB, Cursor, JobKey, Limit, Text, WhichAttempt
from .ranks import rounded
from .records import find_snapshot

_Ranks = Annotated[
    list[Annotated[int, Field(ge=0, lt=2**31)]] | None, Query(max_length=64, description="Only these ranks.")
]


class PlanItem(BaseModel):
    step: int
    rank: int
    host: str | None
    parallel_size: int = Field(description="the largest sequence-parallel size among the rank's passes")
    passes: int = Field(description="gradient accumulation passes; 0 for a rank with no work")
    recomputed_layers: int = Field(description="the maximum over the rank's passes")
    layers: int
    tokens: int
    planned_seconds: float = Field(description="planned computing time, without communication or waiting")
    measured_seconds: float | None = Field(description="measured computing time; null until the step is over")
    expected_seconds: float | None = Field(description="planned time, scaled by the peers' speed in this step")
    opening_seconds: float | None = Field(description="step setup time, from the end of the previous step")
    step_seconds: float | None = Field(description="the whole step, with communication and waiting")


class PlanPage(BaseModel):
    plans: list[PlanItem]
    next: str | None


def plan_routes(sources: Sources) -> APIRouter:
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
        """List each rank's plan for the latest steps: the newest step first, then by rank."""
        roster = find_snapshot(sources, job, attempt).roster
        if not (roster and roster.sheet):
            return json_response(PlanPage(plans=[], next=None))
        cells = roster.sheet.plans
        wanted = cells["step"] >= 0 if step is None else cells["step"] == step
        if rank is not None:
            wanted &= np.isin(roster.number, rank)[:, None]
        if host is not None:
            wanted &= np.array([place.host == host for place in roster.places])[:, None]
        if state is not None:
            wanted &= np.isfinite(cells["measured_s"]) == (state == "measured")
        return json_response(_page(roster, cells, wanted, limit, cursor))

    return routes


def _page(roster: Roster, cells: Column, wanted: Column, limit: int, cursor: str | None) -> PlanPage:
    # Keys decrease along the list, so a cursor stays valid when new steps arrive.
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
        measured_seconds=rounded(float(plan["measured_s"])),
        expected_seconds=rounded(float(plan["expected_s"])),
        opening_seconds=rounded(float(plan["opening_s"])),
        step_seconds=rounded(float(plan["elapsed_s"])),
        **{name: int(plan[name]) for name in ("step", "tokens", *COUNTS)},
    )
