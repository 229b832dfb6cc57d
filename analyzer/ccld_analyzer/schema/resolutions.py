"""Resolving and reopening a diagnosis. Both the job monitor and the store do this."""

from .report import Diagnosis, moment


def resolve(diagnosis: Diagnosis, resolution: str, lasted_until_s: float, unix_s: float) -> Diagnosis:
    """Return a resolved copy. Its end is when the fault was last seen, which may be long before now (`unix_s`)."""
    resolved_at = max(moment(max(lasted_until_s, 0)), diagnosis.detected_at)
    times = {"resolved_at": resolved_at, "updated_at": max(moment(unix_s), resolved_at, diagnosis.updated_at)}
    return diagnosis.model_copy(update={"state": "resolved", "resolution": resolution} | times)


def reopen(diagnosis: Diagnosis) -> Diagnosis:
    """Return the diagnosis as open again, if it was resolved only because its job seemed to have ended."""
    if diagnosis.resolution != "job_ended":
        return diagnosis
    return diagnosis.model_copy(update={"state": "open", "resolution": None, "resolved_at": None})
