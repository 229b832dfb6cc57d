"""Tells by its stack what a busy rank is working on, and what to advise for that."""

import re
from functools import lru_cache
from typing import NamedTuple

from ...schema.stacks import function_and_file
from ...state.answers import Examination, Transfer
from ..places import place_of

_STACKS_REMEMBERED = 256
_NEVER = "(?!)"


class Task(NamedTuple):
    doing: str  # ends the sentence "Rank 3 is ..."
    advice: str
    files: str = _NEVER  # found in the path of any frame
    functions: str = _NEVER  # the whole name of any frame's function, less leading underscores
    children: str = _NEVER  # the whole name of the child process that works
    transfer: Transfer | None = None
    in_servers: bool = False  # a server does this too while it waits for a request, or serves one


# The first row that fits counts. A rank compiles while it generates, and generates and loads data while it evaluates.
TASKS = (
    Task(
        "compiling",
        "To compile less often, keep the compiler's cache between runs, and give all ranks the same shapes. "
        "`TORCH_LOGS=recompiles` says why torch.compile compiles again.",
        files=r"/torch/_dynamo/(convert_frame|output_graph|symbolic_convert|__init__)\.py"
        r"|/torch/_inductor/(compile_fx|codecache|async_compile|cpp_builder|select_algorithm)\.py"
        r"|/triton/(compiler/|runtime/(autotuner|build)\.py)|/torch/utils/cpp_extension\.py|/op_builder/"
        r"|/numba/core/compiler\.py|/flashinfer/jit/",
        functions=r"autotune_to_one_config|precompile",
        children=r"cc1(plus)?|([\w-]+-)?(gcc|g\+\+|c\+\+|clang\S*)|nvcc|cicc|ptxas|cudafe\+\+|ninja|hipcc",
    ),
    Task(
        "saving a checkpoint",
        "A checkpoint can be sharded, or written in the background with `torch.distributed.checkpoint.async_save`.",
        files=r"/torch/distributed/checkpoint/(state_dict_saver|staging)\.py|/callbacks/model_checkpoint\.py",
        functions=r"(async_|legacy_|atomic_)?save(_(?!for_|to_disk)\w+)?|(write|dump)_(checkpoint|ckpt)",
    ),
    Task(
        "downloading",
        "The other ranks need not wait if the files are fetched before the job starts, or kept in a local cache.",
        files=r"/huggingface_hub/(file_download|_snapshot_download)\.py|/datasets/download/",
        functions=r"urlretrieve|download_(url\w*|file(obj)?|and_extract\w*)",
        transfer=Transfer.DOWNLOAD,
    ),
    Task(
        "uploading",
        "The other ranks need not wait if the upload runs on a thread or in a process that the rank does not wait for.",
        functions=r"upload_(file(obj)?|folder)|push_to_hub",
        transfer=Transfer.UPLOAD,
    ),
    Task(
        "generating",
        "The other ranks wait less if the prompts are spread over all ranks, or generation overlaps with training.",
        files=r"/transformers/generation/utils\.py|/vllm/entrypoints/llm\.py",
        functions=r"generate(_(sequences|completions|responses|samples|text|tokens|and_score\w*))?|(\w+_)?rollouts?",
        in_servers=True,
    ),
    Task(
        "evaluating",
        "The other ranks wait less if each evaluates a part of the data, or if a separate job evaluates.",
        files=r"/loops/evaluation_loop\.py|/lm_eval/",
        functions=r"(run_|do_)?(eval|evaluate|evaluation|validate|validation)(_(loop|model|step|epoch))?|estimate_loss",
    ),
    Task(
        "loading a checkpoint",
        "The other ranks wait less if each loads its own shard, or if the checkpoint is on a local disk.",
        files=r"/torch/(serialization|distributed/checkpoint/state_dict_loader)\.py",
        functions=r"from_pretrained|load_(checkpoint|state_dict|weights)",
    ),
    Task(
        "loading data",
        "The other ranks wait less if the data is prepared before the job starts, or if the DataLoader has more "
        "`num_workers`.",
        files=r"/torch/utils/data/|/torchdata/|/datasets/(arrow_dataset|builder|load|iterable_dataset)\.py|/webdataset/",
        functions=r"(load|prepare|build)_(data|datasets?)|(load|get|next)_batch",
        children=r"pt_data_worker",
    ),
)
_CHILD = re.compile(r"its child (\S+) ")


def task_of(examination: Examination | None) -> Task | None:
    """Return what an examined rank is working on or stuck in, if that is one of the known tasks."""
    if examination is None:
        return None
    place, child = place_of(examination), _CHILD.match(examination.work)
    return _task(place.frames + place.awaited if place else (), child[1] if child else "", examination.transfer)


@lru_cache(_STACKS_REMEMBERED)
def _task(frames: tuple[str, ...], child: str, transfer: Transfer | None) -> Task | None:
    calls = [function_and_file(frame) for frame in frames]
    functions = {function.lstrip("_") for function, _ in calls}
    for task in TASKS:
        if (
            any(re.search(task.files, file) for _, file in calls)
            or any(re.fullmatch(task.functions, function) for function in functions)
            or re.fullmatch(task.children, child)
            or (transfer and transfer is task.transfer)
        ):
            return task
    return None
