"""`ccld diagnose` on texts, in the test's own process, and the faulty logs that tests share."""

import tempfile
from pathlib import Path
from typing import NamedTuple

from ccld_analyzer.postmortem.diagnose import diagnose
from ccld_analyzer.postmortem.files.unpacking import Refused
from support import pins
from support.postmortem.log_lines import Torch

NOW = Torch()
BUT_5 = [0, 1, 2, 3, 4, 6, 7]
BUT_2 = [0, 1, 3, 4, 5, 6, 7]
OUT_OF_MEMORY = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."


def mismatch(torch=NOW, odd=5):
    return [
        line for rank in range(8) for line in torch.timeout(rank, function="BROADCAST" if rank == odd else "ALLREDUCE")
    ]


def stall(torch=NOW, late=5, number=412):
    others = [rank for rank in range(8) if rank != late]
    return torch.timeouts(others, number) + torch.signalled(late, others[0], number - 1, number - 1)


class Verdict(NamedTuple):
    status: int
    text: str
    sentences: list
    kinds: list
    remedies: list
    culprits: list
    suspects: list
    hosts: list  # the culprits'


def verdict(folder, first=None, /, **files):
    """Each file is lines, text or bytes."""
    folder = Path(tempfile.mkdtemp(dir=folder))
    files |= {} if first is None else {"first": first}
    for name, content in files.items():
        text = "".join(f"{line}\n" for line in content) if isinstance(content, list) else content
        (folder / name).write_bytes(text.encode() if isinstance(text, str) else text)
    try:
        report = diagnose([str(folder)])
    except Refused as refusal:
        return Verdict(2, str(refusal), [str(refusal)], [], [], [], [], [])
    pins.note(found := report.diagnoses)
    culprits = [rank for one in found for rank in one.culprits]
    return Verdict(
        report.status,
        report.model_dump_json(indent=1),
        [*report.blind_spots, *(text for one in found for text in (one.summary, one.action, *one.evidence, *one.path))],
        [f"{one.kind}/{one.cause}" for one in found],
        [one.remedy for one in found],
        [culprit.rank for culprit in culprits],
        [suspect.rank for one in found for suspect in one.suspects],
        [culprit.host for culprit in culprits],
    )
