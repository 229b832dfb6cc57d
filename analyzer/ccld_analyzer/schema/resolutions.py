"""The end of a diagnosis, whether a ledger or the store brings it about."""

from .report import Diagnosis, moment


def resolve(diagnosis: Diagnosis, resolution: str, lasted_until_s: float, unix_s: float) -> Diagnosis:
    """Date the end by when the fault was last known to last, which may be long before it is resolved."""
    resolved_at = max(moment(max(lasted_until_s, 0)), diagnosis.detected_at)
    times = {"resolved_at": resolved_at, "updated_at": max(moment(unix_s), resolved_at, diagnosis.updated_at)}
    return diagnosis.model_copy(update={"state": "resolved", "resolution": resolution} | times)


def reopen(diagnosis: Diagnosis) -> Diagnosis:
    """For a job that was only taken to have ended."""
    if diagnosis.resolution != "job_ended":
        return diagnosis
    return diagnosis.model_copy(update={"state": "open", "resolution": None, "resolved_at": None})
