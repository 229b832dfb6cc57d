"""The database's tables, as the newest migration leaves them."""

from sqlalchemy import (
    JSON,
    BigInteger,
    Column,
    DateTime,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    String,
    Table,
    Text,
    UniqueConstraint,
)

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
    Column("body", JSON, nullable=False),
    Column("owner", Text),  # the analyzer that tracks the attempt, if any
    Column("written_at", Double, nullable=False, server_default="0"),  # by its owner, in Unix seconds
    Column("patience_s", Double, nullable=False, server_default="0"),  # the job's stall limit
    Column("name", Text),
    Column("user", Text),
    Column("kept_from_s", Double),  # the reading of `clock` when it was first seen to have ended
    Column("gathered_s", Double, nullable=False, server_default="0"),  # time spent waiting for ranks to reconnect
    Column("receiver", String(64)),  # where the attempt's events go, as in `events`
    UniqueConstraint("job", "attempt", name="jobs_by_key"),
    Index("jobs_by_state", "state", "written_at"),
    Index("jobs_by_age", "state", "kept_from_s"),
)

# Separate from `jobs`, because SQLite rewrites a whole row to change any part of it.
processes = Table(
    "processes",
    metadata,
    Column("job", String(200), primary_key=True),
    Column("attempt", Integer, primary_key=True, autoincrement=False),
    Column("by_rank", JSON, nullable=False),
    Column("births", JSON),  # each rank's start time, in Unix seconds on the attempt's clock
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
    Column("cause", Text),
    Column("remedy", Text),
    UniqueConstraint("id", name="diagnoses_by_id"),
    Index("diagnoses_by_job", "job", "attempt"),
)

# A row for each host that a diagnosis blames, with all that /v1/hosts needs, so that it reads no `body`.
convictions = Table(
    "convictions",
    metadata,
    Column("id", String(64), primary_key=True),
    Column("host", Text, primary_key=True),
    Column("job", String(200), nullable=False),
    Column("attempt", Integer, nullable=False),
    Column("state", String(32), nullable=False),
    Column("class", String(32), nullable=False),
    Column("cause", Text, nullable=False),
    Column("remedy", Text, nullable=False),
    Column("detected_at", Double, nullable=False),  # in Unix seconds
    Column("witness", Text),  # the tenant whose job it was, if that can confirm another tenant's diagnosis
    Index("convictions_by_host", "host", "detected_at"),
    Index("convictions_by_job", "job", "attempt"),
)

# The events that have not been delivered, oldest first.
events = Table(
    "events",
    metadata,
    Column("position", _ROW, primary_key=True),
    Column("id", String(64), nullable=False),
    Column("diagnosis", String(64), nullable=False),
    Column("receiver", String(64), nullable=False),  # a hash of the webhook's URL
    Column("sender", Text),  # the analyzer that must deliver it, if any
    Column("made_at", Double, nullable=False),  # in Unix seconds
    Column("body", LargeBinary, nullable=False),
    UniqueConstraint("id", name="events_by_id"),
    Index("events_by_diagnosis", "diagnosis"),
    Index("events_by_sender", "sender", "receiver", "made_at"),
)

# The analyzers that have events to deliver, and when each last renewed its lease, in Unix seconds.
senders = Table(
    "senders",
    metadata,
    Column("sender", Text, primary_key=True),
    Column("renewed_at", Double, nullable=False),
)

# One row: for how long analyzers have run on this database. No step of a wall clock changes it.
clock = Table("clock", metadata, Column("running_s", Double, nullable=False))
