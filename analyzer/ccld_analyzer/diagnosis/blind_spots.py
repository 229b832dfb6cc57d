"""Sentences that tell the user what ccld cannot see in a job, and how that limits its verdicts."""

import functools

import numpy as np

from ..state.job import Job
from ..state.members import Condition
from .wording import listed

_UNTIMED = "A rank that is late after such an operation may be only a suspect, and slowdowns can be missed."
_BY_HOOK = (
    "ccld's NCCL plugin does not report on {}, so ccld sees only PyTorch's calls, not when they start or end. "
    + _UNTIMED
)
_SENTENCES = {
    Condition.CALLS_ONLY: "Operations of {} are not timed, as at CCLD_DETAIL=calls, so only calls are seen. "
    + _UNTIMED,
    Condition.UNTRUSTED: "NCCL's kernel times are unreliable in {}, as happens after an all-to-all or a CUDA graph. "
    + _UNTIMED,
    Condition.CAPTURED: "CUDA graphs replay operations of {}, so its calls are not compared or timed, and its ranks "
    "may be only suspects of a stall.",
    Condition.REPLAYS_TIMED: "CUDA graphs replay operations of {}, so its calls are not compared.",
    Condition.PEERS_LOST: "Ranks have too many peers for all sends and receives of {} to be counted.",
}


def blind_spots(job: Job) -> list[str]:
    labels: dict[str, list[str]] = {}
    table = job.communicator_table
    plain = np.uint8(Condition.CLOSED | Condition.FOLLOWED)
    for communicator in table.at((table.conditions_seen & ~plain != 0) & (table.present > 0)):
        for sentence in _sentences(table.conditions_seen.item(communicator.row), communicator.gpu_clock):
            labels.setdefault(sentence, []).append(communicator.label)
    spots = sorted(sentence.format(_first_of(names)) for sentence, names in labels.items())
    if incomplete := job.rank_table.at(job.rank_table.incomplete):
        spots.append(
            f"The probe lost track of some communicators on {listed(incomplete)}, so a stall there is unproven."
        )
    if job.rank_table.bypasses.any():
        spots.append(
            "The job has kernels that communicate outside NCCL, so a rank is blamed for a stall only if its GPU is "
            "idle, and a slow rank is only a suspect."
        )
    return spots


@functools.cache
def _sentences(conditions: int, gpu_clock: bool) -> list[str]:
    seen = Condition(conditions)
    shown = seen & ~Condition.UNTRUSTED if Condition.CAPTURED in seen else seen
    if Condition.REPLAYS_TIMED in seen:
        shown = seen & ~Condition.CAPTURED
    sentences = (_BY_HOOK if one is Condition.CALLS_ONLY and not gpu_clock else _SENTENCES.get(one) for one in shown)
    return list(filter(None, sentences))


def _first_of(labels: list[str]) -> str:
    return min(labels) + (f" and {len(labels) - 1} more" if len(labels) > 1 else "")
