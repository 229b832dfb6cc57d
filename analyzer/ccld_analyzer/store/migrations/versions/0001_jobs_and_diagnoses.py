"""Jobs and diagnoses."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    row = sa.BigInteger().with_variant(sa.Integer, "sqlite")
    op.create_table(
        "jobs",
        sa.Column("position", row, primary_key=True),
        sa.Column("job", sa.String(200), nullable=False),
        sa.Column("attempt", sa.Integer, nullable=False),
        sa.Column("state", sa.String(32), nullable=False),
        sa.Column("ended_at", sa.DateTime(timezone=True)),
        sa.Column("launch", sa.String(200), nullable=False),
        sa.Column("processes", sa.JSON, nullable=False),
        sa.Column("body", sa.JSON, nullable=False),
        sa.UniqueConstraint("job", "attempt", name="jobs_by_key"),
    )
    op.create_table(
        "diagnoses",
        sa.Column("position", row, primary_key=True),
        sa.Column("id", sa.String(64), nullable=False),
        sa.Column("job", sa.String(200), nullable=False),
        sa.Column("attempt", sa.Integer, nullable=False),
        sa.Column("state", sa.String(32), nullable=False),
        sa.Column("class", sa.String(32), nullable=False),
        sa.Column("severity", sa.String(32), nullable=False),
        sa.Column("body", sa.JSON, nullable=False),
        sa.UniqueConstraint("id", name="diagnoses_by_id"),
    )
    op.create_index("diagnoses_by_job", "diagnoses", ["job", "attempt"])
