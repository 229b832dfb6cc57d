"""`ccld diagnose` on the dumps of one real gloo job. test_hangs.py does the same for each fault of the catalogue."""

import contextlib
import os
import pickle
import shutil

import pytest

from ccld_analyzer.postmortem.diagnose import diagnose
from support.lab import GLOO, Lab
from support.postmortem.dumps import verdicts

SIZE, CULPRIT, KEPT = 4, 3, 40
JOB = f"""
    import pickle
    from datetime import timedelta
    from support.faults.recorder import dump
    from support.faults.training import meet

    def step():
        dist.broadcast(torch.ones(2), 0)
        dist.all_to_all_single(torch.ones(sum(range(size + 1))), torch.ones(size * (rank + 1)),
                               list(range(1, size + 1)), [rank + 1] * size)
        dist.gather(torch.ones(2), [torch.ones(2) for _ in range(size)] if rank == 1 else None, 1)
        if rank < 2:
            dist.all_reduce(torch.ones(3), group=pair)
        dist.all_reduce(torch.ones(4))

    def until_marked():  # gloo's thread marks an operation after it has woken the caller
        while not all(one["retired"] for one in pickle.loads(torch._C._distributed_c10d._dump_fr_trace())["entries"]):
            time.sleep(0.01)

    def settled(name):
        meet(name)
        until_marked()
        dump(name + "/{{}}")

    pair = dist.new_group([0, 1])
    step()
    settled("short")
    for count in range(20):
        step()
        if count == 12 + 2 * rank:
            dump("moments/{{}}")
    settled("wrapped")
    meet("timed")
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=1))
    try:
        if rank != {CULPRIT}:
            dist.all_reduce(torch.ones(4))
    finally:
        if rank != {CULPRIT}:
            until_marked()
            dump("timeout/{{}}")
        meet("over")
        if rank == {CULPRIT}:
            dump("timeout/{{}}")
"""


@pytest.fixture(scope="module")
def dumps(tmp_path_factory):
    with contextlib.closing(Lab(tmp_path_factory.mktemp("gloo"))) as lab:
        script = lab.script(f"import os; os.environ['TORCH_FR_BUFFER_SIZE'] = '{KEPT}'", GLOO, JOB)
        for rank, process in enumerate(lab.ranks(SIZE, script)):
            process.finish(int(rank != CULPRIT))
            (lab.folder / f"rank{rank}.log").write_text(process.err)
    return lab.folder / "dumps"


@pytest.mark.parametrize("when", ["short", "wrapped", "moments"])
def test_a_healthy_jobs_dumps_give_no_fault(dumps, when):
    first = pickle.loads((dumps / when / "0").read_bytes())["entries"][0]
    assert (first["record_id"] > 0) == (when != "short")
    assert verdicts(dumps / when) == []


def test_an_operation_that_timed_out_is_marked_as_finished_and_still_gives_its_culprit(dumps, tmp_path):
    assert all(entry["retired"] for entry in pickle.loads((dumps / "timeout" / "0").read_bytes())["entries"])
    expected = [("not_entered/stalled", [CULPRIT], [])]
    assert verdicts(dumps / "timeout") == expected
    for path in shutil.copytree(dumps / "timeout", tmp_path / "copied").iterdir():
        os.utime(path, (path.stat().st_mtime + 86_400,) * 2)
    assert verdicts(tmp_path / "copied") == expected
    (diagnosis,) = diagnose([str(path) for path in (tmp_path / "copied", *dumps.parent.glob("rank*.log"))]).diagnoses
    assert ([one.rank for one in diagnosis.culprits], diagnosis.severity) == ([CULPRIT], "critical")


def test_of_several_dumps_of_a_rank_the_latest_is_used(dumps):
    report = diagnose([str(dumps)])
    used = [file.name for file in report.files if file.used_as]
    assert used == [str(dumps / "timeout" / str(rank)) for rank in range(SIZE)] and len(report.files) == 4 * SIZE
