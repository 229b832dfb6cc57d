"""The routes for a job's ranks and heat map. Only the analyzer that tracks the job has them, in memory."""

import math
from typing import Annotated, Literal

import numpy as np
from fastapi import APIRouter, HTTPException, Query, Response
from pydantic import BaseModel, Field

from ...monitor.snapshot import ENDED_JOB_KEPT_S, JobSnapshot
from ...monitor.views.roster import RankState, Roster
from ..sources import Sources
from .heat_map import HeatMap, heat_map
from .paging import json_response
from .parameters import NO_DATABASE, Cursor, JobKey, Limit, Number, Text, WhichAttempt, problem
from .records import find_snapshot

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
    role: Role | None = Field(description="the rank's role in the open diagnoses")
    operations: int
    steps: int
    quiet_seconds: float = Field(description="how long the rank had made no call, at its last report")
    step_seconds: float | None
    compute_ratio: float | None = Field(description="the share of recent time with no operation running")
    plan_ratio: float | None = Field(description="measured over planned computing time, relative to the peers")
    dropped_records: int


class RankPage(BaseModel):
    ranks: list[RankItem]
    next: str | None


def rank_routes(sources: Sources) -> APIRouter:
    routes = APIRouter()

    def find(job: str, attempt: int | None) -> tuple[JobSnapshot, Roster]:
        snapshot = find_snapshot(sources, job, attempt)
        if snapshot.roster:
            return snapshot, snapshot.roster
        if snapshot.summary.state == "ended":
            why = f"An ended job's ranks are kept for {ENDED_JOB_KEPT_S / 60:.0f} minutes, by the analyzer that saw it."
            raise HTTPException(404, why)
        raise HTTPException(404, "This analyzer has no data on that job's ranks. Another analyzer may track the job.")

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
        """List the ranks that have reported, in order."""
        snapshot, roster = find(job, attempt)
        roles, wanted = _roles(snapshot), roster.number >= min(int(cursor or 0), 2**31 - 1)
        if rank is not None:
            wanted &= roster.number == rank
        if host is not None:
            wanted &= np.array([place.host == host for place in roster.places])
        if state is not None:
            wanted &= roster.state == RankState[state.upper()]
        if role is not None:
            wanted &= np.isin(roster.number, [number for number, its in roles.items() if its == role])
        items = [_item(roster, place, roles) for place in np.flatnonzero(wanted)[: limit + 1].tolist()]
        return json_response(RankPage(ranks=items[:limit], next=str(items[-1].rank) if len(items) > limit else None))

    @routes.get("/v1/jobs/{job}/timeline", response_model=HeatMap, responses=_NO_RANKS)
    def timeline(
        job: JobKey,
        attempt: WhichAttempt = None,
        span: Annotated[Literal["minutes", "hour"], Query(description="The last 4 minutes, or 60.")] = "minutes",
        first: Annotated[int, Query(ge=0, lt=2**31, description="The first rank.")] = 0,
        last: Annotated[Number, Query(description="The last rank.")] = None,
        rows: Annotated[int, Query(ge=1, le=256, description="If there are more ranks, they share rows.")] = 128,
    ) -> Response:
        """Get the ranks' states over time, which the status page draws as a heat map."""
        snapshot, roster = find(job, attempt)
        highest = max((snapshot.summary.world_size or 0) - 1, roster.number.item(-1))
        shown = range(first, 1 + (highest if last is None else min(last, highest)))
        return json_response(heat_map(roster, roster.hour if span == "hour" else roster.minutes, shown, rows))

    return routes


def _roles(snapshot: JobSnapshot) -> dict[int, Role]:
    unresolved = [diagnosis for diagnosis in snapshot.diagnoses if diagnosis.state == "open"]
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
        step_seconds=rounded(roster.step_s.item(place)),
        compute_ratio=rounded(roster.compute_ratio.item(place)),
        plan_ratio=rounded(roster.sheet.ratio.item(place)) if roster.sheet else None,
        dropped_records=roster.dropped_records.item(place),
    )


def rounded(value: float) -> float | None:
    return None if math.isnan(value) else round(value, 4)
