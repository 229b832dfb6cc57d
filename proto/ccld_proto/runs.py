"""A run's token is the secret of one `ccld run`. Rings and identities carry its digest, which reads no report."""

import hashlib

_MARK = "sha256:"


def run_digest(token: str) -> str:
    """Return the digest of a token, as the probe's native/surroundings.c writes it."""
    return _MARK + hashlib.sha256(token.encode(errors="replace")).hexdigest()


def claimed_run(run: str) -> str:
    """Return the digest of the run that a ring or an identity names. Older probes wrote the token itself."""
    return run if not run or run.startswith(_MARK) else run_digest(run)
