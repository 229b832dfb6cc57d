"""Applies the tables of many batches at once, as a "wave". A wave has at most one batch from each host."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ccld_proto import tables as layout
from ccld_proto.tables import Rows

from ..peer_log import peer_log
from ..state.columns import Column, marked
from ..state.job import Job
from ..state.operations import PENDING
from ..state.standstills import add_standstills
from . import call_history, periods, plans, positions, progress, vitals
from .attempts import Attempt, Attempts


class HeldBatch(NamedTuple):
    tables: Mapping[str, bytes]  # by name
    at: float
    sent_at: float
    answers_requests: bool


class _Table(NamedTuple):
    places: Column  # for each row, the index of its rank in the wave's table of ranks
    rows: Rows

    def where(self, kept: Column) -> "_Table":
        return self if kept.all() else _Table(self.places[kept], self.rows.compress(kept))

    def of_ranks(self, mask: Column) -> "_Table":
        return self.where(mask[self.places])


def apply_wave(attempts: Attempts, batches: Sequence[HeldBatch]) -> list[Attempt]:
    """Apply a wave of batches, and return the attempts that it covered."""
    lengths = _lengths(batches, "ranks")
    reported = _joined(batches, "ranks")
    arrivals = np.repeat([batch[1:] for batch in batches], lengths, axis=0).T
    covered, owners, rows = attempts.rows_of(reported["process"])
    tables = {name: _table(batches, name, lengths) for name in batches[0].tables if name != "ranks"}
    tables["ranks"] = _Table(np.arange(len(reported)), reported)
    for attempt, own in zip(covered, _by_job(tables, owners, len(covered)), strict=True):
        with logging_errors(f"job {attempt.job.key}"):
            _apply(attempt, _latest_only(attempt.job, own, rows), rows, arrivals)
    return covered


@contextlib.contextmanager
def logging_errors(subject: str) -> Iterator[None]:
    """Log and swallow any exception, so that bad data from one job cannot cost other jobs their batches."""
    try:
        yield
    except Exception:
        peer_log.exception("Could not apply the telemetry of %s. Please report this as a bug.", subject)


def layout_of(name: str) -> np.dtype[Any]:
    return layout.LAYOUTS[name] if name in layout.LAYOUTS else layout.DECLARED[name].layout


def _latest_only(job: Job, tables: Mapping[str, _Table], rows: Column) -> dict[str, _Table]:
    """Return the tables without the reports that a later one supersedes, and set their entries in `rows` to -1."""
    places, reported = tables["ranks"]
    latest = progress.is_latest(job.rank_table, rows[places], reported)
    rows[places[~latest]] = -1
    return {name: table if latest.all() else table.where(rows[table.places] >= 0) for name, table in tables.items()}


def _apply(attempt: Attempt, tables: Mapping[str, _Table], rows: Column, arrivals: Column) -> None:
    """Apply one job's tables. For each rank, `rows` has its row in the job, and `arrivals` has its batch's times."""
    job, (places, reported), (at, sent_at, answering) = attempt.job, tables["ranks"], arrivals
    if not len(places):
        return
    job.rank_table.answers_requests[rows[places]] = answering[places]
    progress.apply_progress(attempt, rows[places], reported, at[places], sent_at[places])
    vitals.apply_usage(job.rank_table, rows[places], reported, at[places])
    if len((paces := tables["paces"]).rows):
        vitals.apply_paces(job.rank_table, rows[paces.places], paces.rows, at[paces.places])
    if len((tokens := tables[layout.TOKENS.name]).rows):
        vitals.apply_tokens(job.rank_table, rows[tokens.places], tokens.rows, at[tokens.places])
    for name in layout.DECLARED:
        if len((declared := tables[name]).rows):
            job.rank_table.set_latest(layout.DECLARED[name], rows[declared.places], declared.rows, at[declared.places])
    if len((planned := tables["plans"]).rows):
        plans.apply_plans(job, rows[planned.places], planned.rows, at[planned.places].max().item())
    for name, apply in (
        ("positions", positions.apply_positions),
        ("peers", positions.apply_peers),
        ("flows", vitals.apply_flows),
    ):
        members, table = _members(job, rows, tables[name])
        if len(members):
            apply(job, members, table.rows, at[table.places])
    _apply_by_member(positions.apply_timings, job, rows, tables["timings"])
    _apply_by_member(call_history.apply_marks, job, rows, tables["marks"])
    if len((spent := tables["periods"]).rows):
        is_new = periods.apply_periods(job, rows[spent.places], spent.rows, at[spent.places].max().item())
        new = marked(spent.places[is_new], len(rows))
        _apply_by_member(periods.apply_totals, job, rows, tables["totals"].of_ranks(new))
        _apply_by_member(periods.apply_samples, job, rows, tables["samples"].of_ranks(new))
    if (still := reported["flags"] & layout.STANDSTILL != 0).any():
        quiet = marked(places[still], len(rows))
        job.rank_table.unconfirmed[rows[places[still]]] = reported["flags"][still] & layout.UNCONFIRMED
        members, pending = _members(job, rows, tables["pending"].of_ranks(quiet))
        add_standstills(job, rows[places[still]], members, call_history.narrowed(pending.rows, PENDING))
        _apply_by_member(call_history.apply_calls, job, rows, tables["calls"].of_ranks(quiet))


def _apply_by_member(apply: Callable[[Job, Column, Rows], None], job: Job, rows: Column, table: _Table) -> None:
    members, table = _members(job, rows, table)
    if len(members):
        apply(job, members, table.rows)


def _members(job: Job, rows: Column, table: _Table) -> tuple[Column, _Table]:
    """Return each row's index in the job's table of members, and the table. Rows of unknown members are dropped."""
    if not len(table.rows):
        return table.places, table
    members = job.members_of(rows[table.places], table.rows["communicator"].copy())
    known = members >= 0
    return members if known.all() else members[known], table.where(known)


def _lengths(batches: Sequence[HeldBatch], name: str) -> Column:
    return np.asarray(np.array([len(batch.tables[name]) for batch in batches]) // layout_of(name).itemsize)


def _joined(batches: Sequence[HeldBatch], name: str) -> Rows:
    return np.frombuffer(b"".join([batch.tables[name] for batch in batches]), layout_of(name))


def _table(batches: Sequence[HeldBatch], name: str, ranks: Column) -> _Table:
    """Join one table of all the batches. `ranks` has each batch's count of ranks; a row beyond it is dropped."""
    rows = _joined(batches, name)
    if not len(rows):
        return _Table(np.empty(0, np.intp), rows)
    lengths, ends = _lengths(batches, name), ranks.cumsum()
    places = np.repeat(ends - ranks, lengths) + rows["rank"]
    return _Table(places, rows).where(places < np.repeat(ends, lengths))


def _by_job(tables: Mapping[str, _Table], owners: Column, count: int) -> Iterator[dict[str, _Table]]:
    """Yield each job's part of the tables. `owners` has the index of each rank's job, or -1."""
    if count == 1 and owners.min() == 0:
        yield dict(tables)
        return
    orders = {name: owners[table.places].argsort(kind="stable") for name, table in tables.items()}
    bounds = {name: owners[tables[name].places[order]].searchsorted(range(count + 1)) for name, order in orders.items()}
    for owner in range(count):
        own = {name: order[bounds[name][owner] : bounds[name][owner + 1]] for name, order in orders.items()}
        yield {name: _Table(table.places[own[name]], table.rows.take(own[name])) for name, table in tables.items()}
