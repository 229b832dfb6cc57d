"""Webhook events that wait, a clock for retention, what a restart must know of each attempt, and witnesses."""

import contextlib
import json
import time
from datetime import UTC, datetime

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.create_table(
        "events",
        sa.Column("position", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        sa.Column("id", sa.String(64), nullable=False),
        sa.Column("diagnosis", sa.String(64), nullable=False),
        sa.Column("receiver", sa.String(64), nullable=False),
        sa.Column("sender", sa.Text),
        sa.Column("made_at", sa.Double, nullable=False),
        sa.Column("body", sa.LargeBinary, nullable=False),
        sa.UniqueConstraint("id", name="events_by_id"),
    )
    op.create_index("events_by_diagnosis", "events", ["diagnosis"])
    op.create_index("events_by_sender", "events", ["sender", "receiver", "made_at"])
    op.create_table(
        "senders",
        sa.Column("sender", sa.Text, primary_key=True),
        sa.Column("renewed_at", sa.Double, nullable=False),
    )
    clock = op.create_table("clock", sa.Column("running_s", sa.Double, nullable=False))
    op.execute(clock.insert().values(running_s=0))
    op.add_column("jobs", sa.Column("kept_from_s", sa.Double))
    op.add_column("jobs", sa.Column("gathered_s", sa.Double, nullable=False, server_default="0"))
    op.add_column("jobs", sa.Column("receiver", sa.String(64)))
    op.create_index("jobs_by_age", "jobs", ["state", "kept_from_s"])
    op.add_column("processes", sa.Column("births", sa.JSON))
    op.add_column("convictions", sa.Column("witness", sa.Text))
    keep_ages = sa.text("UPDATE jobs SET kept_from_s = written_at - :now WHERE state = 'ended' AND written_at < :now")
    op.execute(keep_ages.bindparams(now=time.time()))
    _date_unended_jobs()


def _date_unended_jobs() -> None:
    """Take each one's last write for when it was last heard. A damaged row is left as it is."""
    jobs = sa.table("jobs", *map(sa.column, ("position", "state", "written_at")), sa.column("body", sa.JSON))
    query = sa.select(jobs.c.position, jobs.c.written_at, sa.cast(jobs.c.body, sa.Text)).where(jobs.c.state != "ended")
    for position, written_at, text in op.get_bind().execute(query).all():
        with contextlib.suppress(ValueError, TypeError):
            heard_at = f"{datetime.fromtimestamp(written_at, UTC):%Y-%m-%dT%H:%M:%SZ}"
            body = json.loads(text) | {"last_heard_at": heard_at}
            op.get_bind().execute(jobs.update().where(jobs.c.position == position).values(body=body))
