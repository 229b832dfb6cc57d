"""Which analyzer follows each attempt and when it last wrote it, and a table of its own for the processes."""

import time

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.create_table(
        "processes",
        sa.Column("job", sa.String(200), primary_key=True),
        sa.Column("attempt", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("by_rank", sa.JSON, nullable=False),
    )
    op.execute("INSERT INTO processes (job, attempt, by_rank) SELECT job, attempt, processes FROM jobs")
    with op.batch_alter_table("jobs") as jobs:
        jobs.drop_column("processes")
        jobs.add_column(sa.Column("owner", sa.Text))
        jobs.add_column(sa.Column("written_at", sa.Double, nullable=False, server_default="0"))
    # Retention counts from here, so that nothing which an earlier release kept for ever goes at this one's first start.
    op.execute(sa.text("UPDATE jobs SET written_at = :now").bindparams(now=time.time()))
    op.create_index("jobs_by_state", "jobs", ["state", "written_at"])
