"""Checks PyTorch's version, whether it loads ccld's hook, and how long a kernel launch takes."""

import os
import re

from .child import Answer, ask_job, job_python
from .result import Launch, Result, failed, ok, skipped, together, warning

# The first import on a fresh node reads gigabytes from a cold disk.
LIMIT_S = 90.0
# In older versions, the hook mistakes gloo's blocking calls for asynchronous ones.
_OLDEST = 2, 8


def ask_pytorch(free_gpus: list[str] | None, *, launching: bool) -> Answer:
    return ask_job("pytorch", LIMIT_S, launching, free_gpus)


def check_pytorch(torch: Answer, *, off: bool) -> Result:
    if "version" not in torch.facts:
        if torch.failure:
            return failed(f"`import torch` {torch.failure}.", f"Try it in {job_python()}, and reinstall PyTorch.")
        return skipped(f"{job_python()} has no PyTorch. To check a job's PyTorch, activate its environment first.")
    version, cuda = torch.facts["version"], torch.facts["cuda"]
    name = f"PyTorch {version}, {f'for CUDA {cuda}' if cuda else 'without CUDA'}"
    if not torch.facts["distributed"]:
        return warning(f"{name}, has no torch.distributed.", "Install a build that has it.")
    if off:
        return ok(f"{name}. The hook is turned off.")
    if not torch.facts["hooked"]:
        disabled = os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") != "1"
        cure = "Unset TORCH_DEVICE_BACKEND_AUTOLOAD." if disabled else "Use PyTorch 2.8 or later, or reinstall ccld."
        return warning(f"{name}, does not load the hook. ccld sees no gloo operation, group name or step.", cure)
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST:
        seen = f"{name}, loads the hook, but slow ranks are harder to find with this version."
        return warning(seen, "Use PyTorch 2.8 or later.")
    return ok(f"{name}, loads the hook: ccld sees its calls, groups and steps.")


def measured_launch(torch: Answer) -> Launch | None:
    return Launch(torch.facts["device"], *torch.facts["launch_us"]) if "launch_us" in torch.facts else None


def check_launch(torch: Answer, gpus: int, free_gpus: list[str] | None, *, passive: bool) -> Result:
    if passive:
        return skipped("--passive launches nothing.")
    if "version" not in torch.facts:
        return skipped("This check needs PyTorch.")
    if (launch := measured_launch(torch)) is None:
        return failed(
            f"Launching on {torch.facts.get('device', 'the GPU')} {torch.failure or 'gave no answer'}.",
            "See what `nvidia-smi` and `dmesg` say, and that this PyTorch is built for this GPU and driver.",
        )
    costs = f"a launch takes {launch.sequential_us:g} us, or {launch.synchronized_us:g} us if each is synchronized"
    if launch.device != "cpu":
        results = [ok(f"{launch.device} ({torch.facts['device_name']}): {costs}.")]
        if os.environ.get("CUDA_LAUNCH_BLOCKING") == "1":
            results.append(warning("CUDA_LAUNCH_BLOCKING=1 synchronizes every launch.", "Unset CUDA_LAUNCH_BLOCKING."))
        return together(results)
    results = [ok(f"CPU: {costs}.")]
    if gpus and free_gpus is not None:
        results.append(ok("GPUs that are in use or faulty were not tested."))
    elif gpus and "CUDA_VISIBLE_DEVICES" not in os.environ:
        cure = "Install a PyTorch build for a CUDA version that this driver supports."
        results.append(warning("PyTorch can use none of this node's GPUs.", cure))
    return together(results)
