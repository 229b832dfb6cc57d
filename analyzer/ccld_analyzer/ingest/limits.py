"""How much an analyzer takes in."""

MAX_ATTEMPTS = 4096  # that have not ended
MAX_RANKS = 1 << 20  # of a job, and of a communicator
MAX_TRACKED_RANKS = 1 << 17  # of all jobs
MOST_RANKS_IN_BATCH = 4096  # an agent sends 16
# An agent whose rings have every table full sends under 8 MB in a batch, and up to 4 MiB of answers with it.
MAX_MESSAGE_BYTES = 16 << 20
MOST_FIELDS_IN_BATCH = 600_000  # as `_sizes` counts them; such an agent stays below this too
MOST_COMMUNICATORS = 1024  # of a rank
MOST_COMMUNICATORS_IN_JOB = 1 << 19
MOST_PEERS = 2048  # of a rank, as in its ring
# Every member of a communicator has a row, seen or not. A job gets some, and more for each rank that is seen.
MOST_MEMBERS, MEMBERS_IN_JOB, MEMBERS_FOR_RANK = 1 << 24, 1 << 18, 1024


class BadBatch(Exception):
    pass


class NoRoom(Exception):
    """For a new rank."""
