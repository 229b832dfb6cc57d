"""Digests of run tokens. A token is the secret of one `ccld run`, so rings and batches carry only its digest."""

import hashlib

_MARK = "sha256:"


def run_digest(token: str) -> str:
    """Return the digest of a token, as the probe's native/surroundings.c writes it."""
    return _MARK + hashlib.sha256(token.encode(errors="replace")).hexdigest()


def claimed_run(run: str) -> str:
    """Return the digest of the run that a ring or an identity names. Released probes write the token itself."""
    return run if not run or run.startswith(_MARK) else run_digest(run)
