"""Applies the tables of many batches at once. A wave has at most one batch from each host."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ccld_proto import tables as layout
from ccld_proto.tables import Rows

from ..peer_log import peer_log
from ..state.columns import Column, marked
from ..state.job import Job
from ..state.operations import PENDING
from ..state.standstills import add_standstills
from . import call_history, periods, positions, progress, vitals
from . import plans as _plans
from .attempts import Attempt, Attempts


class Parcel(NamedTuple):
    tables: Mapping[str, bytes]  # by the field of Tables
    at: float
    sent_at: float
    answers_requests: bool


class _Table(NamedTuple):
    places: Column  # of each row's rank, in the wave's table of ranks
    rows: Rows

    def where(self, kept: Column) -> "_Table":
        return self if kept.all() else _Table(self.places[kept], self.rows.compress(kept))


def apply_wave(attempts: Attempts, parcels: Sequence[Parcel]) -> list[Attempt]:
    """Returns the attempts that it spoke of."""
    lengths = _lengths(parcels, "ranks")
    told = _joined(parcels, "ranks")
    heard = np.repeat([parcel[1:] for parcel in parcels], lengths, axis=0).T
    spoken_of, owners, rows = attempts.rows_of(told["process"])
    tables = {name: _table(parcels, name, lengths) for name in parcels[0].tables if name != "ranks"}
    tables["ranks"] = _Table(np.arange(len(told)), told)
    for attempt, own in zip(spoken_of, _by_job(tables, owners, len(spoken_of)), strict=True):
        with contained(f"job {attempt.job.key}"):
            _apply(attempt, _believed(attempt.job, own, rows), rows, heard)
    return spoken_of


@contextlib.contextmanager
def contained(subject: str) -> Iterator[None]:
    """What one job's agents say must not cost the other jobs their batches."""
    try:
        yield
    except Exception:
        peer_log.exception("News of %s could not be taken in. Please report this as a bug.", subject)


def layout_of(name: str) -> np.dtype[Any]:
    return layout.LAYOUTS[name] if name in layout.LAYOUTS else layout.DECLARED[name].layout


def _believed(job: Job, tables: Mapping[str, _Table], rows: Column) -> dict[str, _Table]:
    """Also strikes the others from `rows`."""
    places, told = tables["ranks"]
    believed = progress.believed(job.rank_table, rows[places], told)
    rows[places[~believed]] = -1
    return {name: table if believed.all() else table.where(rows[table.places] >= 0) for name, table in tables.items()}


def _apply(attempt: Attempt, tables: Mapping[str, _Table], rows: Column, heard: Column) -> None:
    """The last two are by place: the rank's row in the job, and all of its parcel but the tables."""
    job, (places, told), (at, sent_at, answering) = attempt.job, tables["ranks"], heard
    if not len(places):
        return
    job.rank_table.answers_requests[rows[places]] = answering[places]
    progress.apply_progress(attempt, rows[places], told, at[places], sent_at[places])
    vitals.apply_usage(job.rank_table, rows[places], told, at[places])
    if len((paces := tables["paces"]).rows):
        vitals.apply_paces(job.rank_table, rows[paces.places], paces.rows, at[paces.places])
    for name in layout.DECLARED:
        if len((declared := tables[name]).rows):
            job.rank_table.set_latest(layout.DECLARED[name], rows[declared.places], declared.rows, at[declared.places])
    if len((plans := tables["plans"]).rows):
        _plans.apply_plans(job, rows[plans.places], plans.rows, at[plans.places].max().item())
    for name, apply in (
        ("positions", positions.apply_positions),
        ("peers", positions.apply_peers),
        ("flows", vitals.apply_flows),
    ):
        members, table = _members(job, rows, tables[name])
        if len(members):
            apply(job, members, table.rows, at[table.places])
    for name, add in (("timings", positions.apply_timings), ("marks", call_history.apply_marks)):
        members, table = _members(job, rows, tables[name])
        if len(members):
            add(job, members, table.rows)
    if len(tables["periods"].rows):
        _apply_periods(job, tables, rows, at)
    if (still := told["flags"] & layout.STANDSTILL != 0).any():
        resting = np.full(len(rows), -1)
        resting[places[still]] = rows[places[still]]
        job.rank_table.unconfirmed[rows[places[still]]] = told["flags"][still] & layout.UNCONFIRMED
        pending, calls = (tables[name].where(resting[tables[name].places] >= 0) for name in ("pending", "calls"))
        members, pending = _members(job, rows, pending)
        add_standstills(job, rows[places[still]], members, call_history.narrowed(pending.rows, PENDING))
        members, calls = _members(job, rows, calls)
        if len(members):
            call_history.apply_calls(job, members, calls.rows)


def _apply_periods(job: Job, tables: Mapping[str, _Table], rows: Column, at: Column) -> None:
    places, told = tables["periods"]
    new = marked(places[periods.apply_periods(job, rows[places], told, at[places].max().item())], len(rows))
    for name, apply in (("totals", periods.apply_totals), ("samples", periods.apply_samples)):
        members, table = _members(job, rows, tables[name].where(new[tables[name].places]))
        if len(members):
            apply(job, members, table.rows)


def _members(job: Job, rows: Column, table: _Table) -> tuple[Column, _Table]:
    """Without the rows whose communicator is not known."""
    if not len(table.rows):
        return table.places, table
    members = job.members_of(rows[table.places], table.rows["communicator"].copy())
    known = members >= 0
    return members if known.all() else members[known], table.where(known)


def _lengths(parcels: Sequence[Parcel], name: str) -> Column:
    return np.asarray(np.array([len(parcel.tables[name]) for parcel in parcels]) // layout_of(name).itemsize)


def _joined(parcels: Sequence[Parcel], name: str) -> Rows:
    return np.frombuffer(b"".join([parcel.tables[name] for parcel in parcels]), layout_of(name))


def _table(parcels: Sequence[Parcel], name: str, ranks: Column) -> _Table:
    """`ranks` says how many each parcel has. A row of a rank beyond them is left out."""
    rows = _joined(parcels, name)
    if not len(rows):
        return _Table(np.empty(0, np.intp), rows)
    lengths, ends = _lengths(parcels, name), ranks.cumsum()
    places = np.repeat(ends - ranks, lengths) + rows["rank"]
    return _Table(places, rows).where(places < np.repeat(ends, lengths))


def _by_job(tables: Mapping[str, _Table], owners: Column, count: int) -> Iterator[dict[str, _Table]]:
    if count == 1 and owners.min() == 0:
        yield dict(tables)
        return
    orders = {name: owners[table.places].argsort(kind="stable") for name, table in tables.items()}
    bounds = {name: owners[tables[name].places[order]].searchsorted(range(count + 1)) for name, order in orders.items()}
    for owner in range(count):
        own = {name: order[bounds[name][owner] : bounds[name][owner + 1]] for name, order in orders.items()}
        yield {name: _Table(table.places[own[name]], table.rows.take(own[name])) for name, table in tables.items()}
