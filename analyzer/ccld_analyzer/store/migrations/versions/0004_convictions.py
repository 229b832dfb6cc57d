"""The hosts that each diagnosis convicts, and columns for the filters of REST. All are filled in from the bodies."""

import contextlib
import json
from collections.abc import Iterator
from datetime import datetime
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"

_AT_ONCE = 200
_SEARCHED = {"jobs": ("name", "user"), "diagnoses": ("cause", "remedy")}


def upgrade() -> None:
    convictions = op.create_table(
        "convictions",
        sa.Column("id", sa.String(64), primary_key=True),
        sa.Column("host", sa.Text, primary_key=True),
        sa.Column("job", sa.String(200), nullable=False),
        sa.Column("attempt", sa.Integer, nullable=False),
        sa.Column("state", sa.String(32), nullable=False),
        sa.Column("class", sa.String(32), nullable=False),
        sa.Column("cause", sa.Text, nullable=False),
        sa.Column("remedy", sa.Text, nullable=False),
        sa.Column("detected_at", sa.Double, nullable=False),
    )
    op.create_index("convictions_by_host", "convictions", ["host", "detected_at"])
    op.create_index("convictions_by_job", "convictions", ["job", "attempt"])
    for name, searched in _SEARCHED.items():
        for column in searched:
            op.add_column(name, sa.Column(column, sa.Text))
        table = sa.table(name, *map(sa.column, ("position", "body", *searched)))
        update = table.update().where(table.c.position == sa.bindparam("its_position"))
        for bodies in _bodies(table):
            filled = [{"its_position": at} | {key: _text(body.get(key)) for key in searched} for at, body in bodies]
            if filled:
                op.get_bind().execute(update, filled)
            if name == "diagnoses" and (rows := [row for _, body in bodies for row in _convictions(body)]):
                op.get_bind().execute(convictions.insert(), rows)


def _bodies(table: sa.TableClause) -> Iterator[list[tuple[int, dict[str, Any]]]]:
    """One that is damaged is left as it is."""
    query = sa.select(table.c.position, sa.cast(table.c.body, sa.Text)).order_by(table.c.position).limit(_AT_ONCE)
    after = -1
    while rows := op.get_bind().execute(query.where(table.c.position > after)).all():
        after, bodies = rows[-1][0], []
        for position, text in rows:
            with contextlib.suppress(ValueError):
                if isinstance(body := json.loads(text), dict):
                    bodies.append((position, body))
        yield bodies


def _convictions(body: dict[str, Any]) -> list[dict[str, Any]]:
    try:
        drain = body["remedy"] == "drain_host"
        named = body["culprits"] + (body["suspects"] if drain and body["class"] == "hardware_fault" else [])
        hosts = {_text(rank["host"]) for rank in named if rank["host"] and body["severity"] != "info"}
        shared = {key: _text(body[key]) or "" for key in ("id", "job", "state", "class", "cause", "remedy")}
        if drain and body["resolution"] == "recovered" and body["cause"] != "gpu":
            shared["remedy"] = "investigate"
        when = {"attempt": int(body["attempt"]), "detected_at": datetime.fromisoformat(body["detected_at"]).timestamp()}
        return [shared | when | {"host": host} for host in hosts]
    except (KeyError, TypeError, ValueError):
        return []


def _text(value: object) -> str | None:
    if not isinstance(value, str):
        return None
    return value.replace("\0", "\N{REPLACEMENT CHARACTER}").encode(errors="replace").decode()
