"""The limits on what an analyzer accepts, and the errors for passing them."""

MAX_ATTEMPTS = 4096  # that have not ended
MAX_RANKS = 1 << 20  # of a job, and of a communicator
MAX_TRACKED_RANKS = 1 << 17  # of all jobs
MAX_RANKS_IN_BATCH = 4096  # an agent sends 16
# An agent whose rings are all full sends under 8 MB in a batch, and up to 4 MiB of answers with it.
MAX_MESSAGE_BYTES = 16 << 20
MAX_FIELDS_IN_BATCH = 600_000  # as parsing.py counts them; that agent stays below this too
MAX_COMMUNICATORS = 1024  # of a rank
MAX_COMMUNICATORS_IN_JOB = 1 << 19
MAX_PEERS = 2048  # of a rank, as in its ring
# Every member of a communicator takes a row, even if it is never reported. These limit the rows of all jobs together,
# the rows that any job may have, and the extra rows that it gets for each reported rank.
MAX_MEMBERS, MEMBERS_IN_JOB, MEMBERS_FOR_RANK = 1 << 24, 1 << 18, 1024


class BadBatch(Exception):
    """A batch is malformed or too large. The message goes back to its agent."""


class NoRoom(Exception):
    """The analyzer tracks as many ranks or jobs as it may, and cannot add another."""
