"""The tables as the newest migration leaves them."""

from sqlalchemy import JSON, BigInteger, Column, DateTime, Index, Integer, MetaData, String, Table, UniqueConstraint

metadata = MetaData()
# SQLite numbers rows by itself only in a column of type INTEGER.
_ROW = BigInteger().with_variant(Integer, "sqlite")

# `body` is the object as REST serves it. The other columns are there to be searched.
jobs = Table(
    "jobs",
    metadata,
    Column("position", _ROW, primary_key=True),
    Column("job", String(200), nullable=False),
    Column("attempt", Integer, nullable=False),
    Column("state", String(32), nullable=False),
    Column("ended_at", DateTime(timezone=True)),
    Column("launch", String(200), nullable=False),
    Column("processes", JSON, nullable=False),
    Column("body", JSON, nullable=False),
    UniqueConstraint("job", "attempt", name="jobs_by_key"),
)

diagnoses = Table(
    "diagnoses",
    metadata,
    Column("position", _ROW, primary_key=True),
    Column("id", String(64), nullable=False),
    Column("job", String(200), nullable=False),
    Column("attempt", Integer, nullable=False),
    Column("state", String(32), nullable=False),
    Column("class", String(32), nullable=False),
    Column("severity", String(32), nullable=False),
    Column("body", JSON, nullable=False),
    UniqueConstraint("id", name="diagnoses_by_id"),
    Index("diagnoses_by_job", "job", "attempt"),
)
