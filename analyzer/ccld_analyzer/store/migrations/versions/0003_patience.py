"""How long each attempt's ranks usually pause, which a restarted analyzer would take for a stall."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("patience_s", sa.Double, nullable=False, server_default="0"))
