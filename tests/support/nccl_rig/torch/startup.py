"""Sets up each process of the stand-in's Python. `nccl_rig.stand_in` installs this file as `_stand_in`."""

import ctypes
import os
import sys

_HOST_PREFIX = "stand-in-"
_PENDING_LAUNCHES = 1024
_LIBRARIES = os.path.join(sys.prefix, "lib")

# Global, so that PyTorch's libraries find its functions before those of the real CUDA runtime.
_cuda = ctypes.CDLL(os.path.join(_LIBRARIES, "libcuda.so.1"), ctypes.RTLD_GLOBAL)


def start(defaults):
    """Prepare the environment, as the interpreter starts."""
    for name, value in defaults.items():
        os.environ.setdefault(name, value)
    if _is_on_loopback():
        os.environ.setdefault("PET_LOCAL_ADDR", "127.0.0.1")  # or torchrun looks up the host's name
    _pose_as_host()
    os.register_at_fork(after_in_child=_pose_as_host)


def attach():
    """Connect PyTorch and its NCCL to the stand-in, as `import torch` ends."""
    import torch

    nvml = ctypes.CDLL(os.path.join(_LIBRARIES, "nvml", "libnvidia-ml.so.1"))
    nvml.nvml_show_only(ctypes.byref(ctypes.c_void_p.in_dll(_cuda, "own_gpu")))

    nccl = _loaded("libnccl.so.2")
    _cuda.standin_install(nccl, ctypes.c_int64(_gpu_clock_offset_ns()))
    _cuda.polite_sleep_when_idle(nccl)
    _cuda.streams_limit_launches(_PENDING_LAUNCHES)
    if _is_on_loopback():
        _cuda.listen_only_on_loopback(_loaded("libtorch_cpu.so"))
    ctypes.CDLL(os.path.join(_LIBRARIES, "liboperators.so")).install_operators()
    _show_one_gpu(torch)


def _show_one_gpu(torch):
    """Hide the further ordinals, which name the same GPU, until the script selects one."""

    def device_count():
        return _cuda.device_ordinals_in_use()

    def share_generator():
        generators = torch.cuda.default_generators
        torch.cuda.default_generators = generators[:1] * len(generators)

    torch.cuda.device_count = device_count
    torch.cuda._lazy_call(share_generator)


def _loaded(name):
    return ctypes.c_void_p(ctypes.CDLL(name, os.RTLD_NOLOAD)._handle)


def _is_on_loopback():
    return os.environ.get("NCCL_SOCKET_IFNAME") in ("lo", "=lo")


def _pose_as_host():
    if os.environ.get("NCCL_HOSTID", _HOST_PREFIX).startswith(_HOST_PREFIX):
        os.environ["NCCL_HOSTID"] = _HOST_PREFIX + os.urandom(8).hex()


def _gpu_clock_offset_ns():
    """Choose how far the GPU's timer is from the host's clock. No two GPUs agree."""
    return (os.getpid() % 1000 + 1) * 1000 * 10**9
