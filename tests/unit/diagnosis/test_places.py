"""Which frame of a stack is the user's, and what a rank waits for."""

import pytest

from ccld_analyzer.diagnosis.places import place_of
from ccld_analyzer.state.answers import Examination
from support.scenes import NOW, diagnose, waiting_for

STD = "/opt/conda/lib/python3.11"
SITE = f"{STD}/site-packages"
WAIT = f"wait ({STD}/threading.py:320)"
SCRIPT, TRAIN = "<module> (/src/train.py:40)", "train (/src/train.py:22)"
NEXT = f"__next__ ({SITE}/torch/utils/data/dataloader.py:733)"
FIT = f"train ({SITE}/transformers/trainer.py:2325)"
INSTALLED, CLIENT = f"load ({SITE}/acme/data.py:9)", f"get ({SITE}/objectstore/client.py:77)"
READ = "read_shard (/src/data.py:4)"
WORKER = ["Waits for its DataLoader's worker (pid 12):", READ, f"fetch ({SITE}/torch/utils/data/_utils/fetch.py:52)"]
STACKS = {
    "a script": ([WAIT, TRAIN, SCRIPT], TRAIN, ""),
    "a library that the script calls": ([WAIT, CLIENT, TRAIN, SCRIPT], TRAIN, ""),
    "a known library, from a flat script": ([f"get ({SITE}/requests/api.py:73)", SCRIPT], SCRIPT, ""),
    "an installed program": ([CLIENT, INSTALLED, f"_run_code ({STD}/runpy.py:86)"], INSTALLED, ""),
    "a console script": ([CLIENT, INSTALLED, "<module> (/opt/conda/bin/acme:8)"], INSTALLED, ""),
    "an installed callback": ([CLIENT, INSTALLED, FIT, TRAIN, SCRIPT], INSTALLED, ""),
    "the hook and generated code": (
        [
            "call (/mnt/hook/_kernels.py:9)",
            "forward (<eval_with_key>.3:5)",
            "call (/tmp/torchinductor_a/c.py:8)",
            TRAIN,
        ],
        TRAIN,
        "",
    ),
    "a framework's checkout": (["step (/src/DeepSpeed/deepspeed/runtime/engine.py:9)", TRAIN], TRAIN, ""),
    "no frame of the user's": ([WAIT, FIT, "_run_code (<frozen runpy>:88)"], WAIT, ""),
    "a loader without workers": ([READ, NEXT, TRAIN], READ, "its DataLoader"),
    "a worker": ([WAIT, NEXT, TRAIN, *WORKER, "Thread logger:", "log (/src/log.py:3)"], READ, "its DataLoader"),
    "a worker in no code of the user's": ([WAIT, NEXT, TRAIN, WORKER[0], WAIT], TRAIN, "its DataLoader"),
    "a thread": ([WAIT, TRAIN, "Waits for thread upload:", WAIT, READ], READ, "thread upload"),
    "a thread that is only beside it": ([WAIT, TRAIN, "Thread upload:", READ], TRAIN, ""),
}


def place(stack):
    return place_of(Examination(0, 1, stack=tuple(stack)))


@pytest.mark.parametrize("shape", STACKS)
def test_the_stuck_frame_is_the_users_with(shape):
    stack, frame, waits_for = STACKS[shape]
    assert (place(stack).frame, place(stack).waits_for) == (frame, waits_for)


def test_the_chain_is_the_same_in_whichever_library_call_or_worker_a_rank_waits():
    assert place([WAIT, NEXT, TRAIN, SCRIPT, *WORKER]).chain == place([CLIENT, TRAIN, SCRIPT]).chain == (TRAIN, SCRIPT)
    assert place([WAIT, FIT]).chain == (WAIT, FIT)


def test_there_is_no_place_without_the_training_threads_stack():
    assert place_of(None) is place([]) is place(["Thread upload:", READ]) is None


def test_a_function_may_come_with_its_class():
    assert place([WAIT, f"_BaseDataLoaderIter.{NEXT}", TRAIN]).waits_for == "its DataLoader"


def test_where_groups_the_ranks_by_place_and_puts_a_workers_frame_before_its_ranks():
    scene = waiting_for([1, 2, 3], quiet_s=20)
    for number in (1, 2):
        scene.ranks[number].examination = Examination(NOW, 9, stack=(WAIT, NEXT, TRAIN, *WORKER))
    scene.ranks[3].examination = Examination(NOW, 9, stack=(SCRIPT,), polls=True)
    (finding,) = diagnose(scene.job, NOW)
    assert finding.where == ((READ, (1, 2), None, None), (SCRIPT, (3,), None, True), (TRAIN, (1, 2), None, None))
    assert finding.summary.endswith("Each of ranks 1, 2 is waiting for its DataLoader.")
