"""The end of a diagnosis, whether a ledger or the store brings it about."""

from ._report import Diagnosis, moment


def resolve(diagnosis: Diagnosis, resolution: str, unix_s: float) -> Diagnosis:
    at = moment(unix_s)
    return diagnosis.model_copy(
        update={"state": "resolved", "resolution": resolution, "resolved_at": at, "updated_at": at}
    )


def reopen(diagnosis: Diagnosis) -> Diagnosis:
    """For a job that was only taken to have ended."""
    if diagnosis.resolution != "job_ended":
        return diagnosis
    return diagnosis.model_copy(update={"state": "open", "resolution": None, "resolved_at": None})
