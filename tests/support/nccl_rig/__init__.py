"""Runs NVIDIA's stock libnccl on processes that have no GPU.

Bootstrap, scheduling, the proxy threads, the socket transport and every profiler callback are NCCL's own. `cuda/` takes
the place of the CUDA runtime and of NCCL's kernels, and `nvml/` that of NVML. Each rank poses as a host with one GPU.

A test calls `build` once and starts each rank with `Rig.env` added to its environment. The rank uses `nccl_rig.nccl`.
`nccl_rig.stand_in` and `torch/` run a CUDA build of PyTorch on the same stand-ins.

CCLD_TEST_LIBNCCL=/path/to/libnccl.so.2 selects another wheel's library than the installed one. On a release that is not
in KERNEL_VERSIONS launches do nothing: operations are submitted, their results are zeros, and only `abort` ends them.

Covered: the ring algorithm, the LL and Simple protocols, every reduction, sends and receives, CUDA graphs. Not covered:
any transport but sockets, registered buffers, 8-bit floats, and a real GPU's timing.

Collectives are connected when a communicator is made. With NCCL_CUMEM_ENABLE=1 NCCL connects them at their first use,
as it does by default on a recent GPU. Sends and receives are always connected at their first use.

With a profiler that asks for KernelCh, NCCL 2.30.7 can wait for ever in ncclCommDestroy for a timestamp that no kernel
writes. That happens soon after grouped Broadcasts with several roots, or an all-to-all followed by a Broadcast. The rig
keeps this behaviour; NCCL_ALLGATHERV_ENABLE=0 avoids it.
"""

import ctypes
import functools
import importlib.metadata
import os
import platform
import shutil
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

WHEEL = "nvidia-nccl-cu13"
WHEEL_VERSION = "2.30.7"
# cuda/nccl_layout.h restates private structures of exactly these releases.
KERNEL_VERSIONS = ((2, 26, 2), (2, 27, 3), (2, 27, 5), (2, 27, 7), (2, 28, 9), (2, 29, 7), (2, 30, 7), (2, 31, 2))

_SOURCES = Path(__file__).parent
_CUDA_STANDIN = "libcuda-standin.so"
_CC_FLAGS = ("-std=gnu11", "-D_GNU_SOURCE", "-O2", "-g", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-pthread")

NCCL_SETTINGS = {
    # The leading "=" asks for this exact name, where NCCL would otherwise match a prefix.
    "NCCL_SOCKET_IFNAME": "=lo",
    "NCCL_SOCKET_FAMILY": "AF_INET",
    "NCCL_NET": "Socket",
    "NCCL_NET_PLUGIN": "none",
    "NCCL_IB_DISABLE": "1",
    # RAS listens on a fixed port, which concurrent tests would share.
    "NCCL_RAS_ENABLE": "0",
    "NCCL_CUMEM_HOST_ENABLE": "0",
    # cuda/polite.c tells threads apart by name.
    "NCCL_SET_THREAD_NAME": "1",
    "NCCL_ALGO": "Ring",
    "NCCL_PROTO": "LL,Simple",
}


@dataclass(frozen=True)
class Rig:
    library_dir: Path
    """Holds the stand-ins. With this on LD_LIBRARY_PATH, pynvml loads the one for NVML."""

    def env(self, rank: int, world_size: int, rendezvous_dir: Path) -> dict[str, str]:
        """The variables to add to a rank's environment. Give each job its own `rendezvous_dir`."""
        library_path = filter(None, [str(self.library_dir), os.environ.get("LD_LIBRARY_PATH")])
        return {
            **NCCL_SETTINGS,
            "NCCL_HOSTID": f"rig-host-{rank}",
            "RANK": str(rank),
            "WORLD_SIZE": str(world_size),
            "LD_LIBRARY_PATH": os.pathsep.join(library_path),
            "RIG_LIBNCCL": str(libnccl_path()),
            "RIG_CUDA_STANDIN": str(self.library_dir / _CUDA_STANDIN),
            "RIG_RENDEZVOUS_DIR": str(rendezvous_dir.absolute()),
            "RIG_GPU_CLOCK_OFFSET_NS": str(gpu_clock_offset_ns(rank)),
        }


def gpu_clock_offset_ns(rank: int) -> int:
    """How far a rank's pTimer is ahead of Unix time: 1000 s, -2000 s, 3000 s and so on.

    Code that compares it with a host's clock or with another rank's is then wrong by a wide margin, in both directions.
    """
    return (-1) ** rank * (rank + 1) * 1000 * 10**9


def unavailable() -> str | None:
    """Why ranks cannot run here, or None if they can."""
    if not _can_patch():
        return f"the NCCL rig needs Linux on x86-64, not {platform.system()} on {platform.machine()}"
    if shutil.which("cc") is None:
        return "the NCCL rig needs a C compiler named cc"
    fix = f"pip install {WHEEL}=={WHEEL_VERSION}"
    try:
        found = version()
    except importlib.metadata.PackageNotFoundError:
        return f"the NCCL rig needs libnccl: {fix}"
    if found not in KERNEL_VERSIONS and not _chosen_libnccl():
        return f"the NCCL rig does not fit NCCL {'.'.join(map(str, found))}: {fix}"
    return None


def libnccl_path() -> Path:
    chosen = _chosen_libnccl()
    if chosen:
        return Path(chosen).absolute()
    return Path(str(importlib.metadata.distribution(WHEEL).locate_file("nvidia/nccl/lib/libnccl.so.2")))


@functools.cache
def version() -> tuple[int, int, int]:
    """The release that ranks run, such as (2, 30, 7). Call it in a rank, or where `unavailable` gives None."""
    # The cu12 and cu13 wheels install to one path, so the package's version does not prove the file's.
    code = ctypes.c_int()
    ctypes.CDLL(str(libnccl_path())).ncclGetVersion(ctypes.byref(code))
    return code.value // 10000, code.value // 100 % 100, code.value % 100


def build(out_dir: Path) -> Rig:
    """Compiles the stand-ins. This needs only cc, so the NVML stand-in is usable even where ranks cannot run."""
    out_dir = out_dir.absolute()
    out_dir.mkdir(parents=True, exist_ok=True)
    compile_library(_SOURCES.glob("nvml/*.c"), out_dir / "libnvidia-ml.so.1")
    if not unavailable():
        release = (f"-DNCCL_MINOR={version()[1]}", f"-DHAS_KERNELS={version() in KERNEL_VERSIONS:d}")
        compile_library(_SOURCES.glob("cuda/*.c"), out_dir / _CUDA_STANDIN, *release, "-fvisibility=hidden", "-ldl")
    return Rig(out_dir)


def compile_library(sources: Iterable[Path], library: Path, *flags: str) -> None:
    # -Bsymbolic keeps a stand-in's calls to its own functions from reaching the real ones.
    subprocess.run(["cc", *_CC_FLAGS, *sorted(sources), *flags, "-Wl,-Bsymbolic", "-o", library], check=True)


def _can_patch() -> bool:
    return (platform.system(), platform.machine()) == ("Linux", "x86_64")


def _chosen_libnccl() -> str | None:
    # A rank has the first from Rig.env, and may not have inherited the second.
    return os.environ.get("RIG_LIBNCCL") or os.environ.get("CCLD_TEST_LIBNCCL")
