"""Runs a command where `python` and `torchrun` are a CUDA build of PyTorch, on stock NCCL over the CUDA stand-in.

usage: tools/stand-in COMMAND...

    tools/stand-in ccld run -- torchrun --nproc-per-node 3 train.py

That Python also has transformers and accelerate. The first use downloads about 3 GB, and compiles the stand-in.
Both are kept in ~/.cache/ccld.

    STAND_IN_NCCL=2.27.7      another NCCL: {releases}
    STAND_IN_MACHINE=FOLDER   commands that name one folder see each other's GPUs in NVML
"""

import contextlib
import fcntl
import hashlib
import os
import platform
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from support.nccl_rig import NCCL_SETTINGS, WHEEL, WHEEL_VERSION, compile_library

TORCH_VERSION = "2.14.1"
TRANSFORMERS_VERSION, ACCELERATE_VERSION = "5.27.1", "1.16.0"
NCCL_RELEASES = ("2.27.7", "2.28.9", "2.29.7", WHEEL_VERSION, "2.31.2")

_SOURCES = Path(__file__).resolve().parent
_CHECKOUT = _SOURCES.parents[2]
_DEFAULTS = NCCL_SETTINGS | {
    "GLOO_SOCKET_IFNAME": "lo",
    # PyTorch would send some operators to Triton.
    "TORCH_DISABLE_NATIVE_JIT": "1",
    # Accelerate would put the model on the one GPU that it sees, and have DDP send inputs to cuda:LOCAL_RANK.
    "ACCELERATE_BYPASS_DEVICE_MAP": "true",
}
_KEEP_UNUSED_S = 7 * 24 * 3600


class StandInError(Exception):
    pass


def unavailable() -> str | None:
    """Say why the stand-in cannot run here, or give None if it can."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        return f"the stand-in needs Linux on x86-64, not {platform.system()} on {platform.machine()}"
    if missing := [name for name in ("cc", "c++") if shutil.which(name) is None]:
        return f"the stand-in needs a compiler named {missing[0]}: install gcc and g++"
    return None


def build(release: str = WHEEL_VERSION) -> Path:
    """Make whatever is missing, and return the virtual environment that runs on this release of NCCL."""
    if reason := unavailable():
        raise StandInError(reason)
    if release not in NCCL_RELEASES:
        raise StandInError(f"STAND_IN_NCCL is {release!r}: choose from {', '.join(NCCL_RELEASES)}")
    torch = _torch()
    paths = [_site_packages(torch)] if release == WHEEL_VERSION else [_nccl(torch, release), _site_packages(torch)]
    paths.append(_hugging_face(torch))
    operators = _built(
        "operators", [*_sources("torch/*.cpp", "torch/*.h")], lambda draft, _: _compile_operators(draft, torch)
    )
    return _built(
        f"nccl-{release}",
        [*_sources("*.h", "cuda/*.[ch]", "nvml/*.[ch]", "torch/*.*", "__init__.py", "stand_in.py")],
        lambda draft, final: _make_environment(draft, final, torch, paths, operators, release),
    )


def environment(built: Path) -> dict[str, str]:
    """Give the command's environment, less NCCL's settings: the stand-in's Python adds those that are unset."""
    path = [str(built / "bin"), os.environ.get("PATH", os.defpath)]
    if shutil.which("ccld") is None:
        path.append(str(_checkouts_ccld()))
    libraries = filter(None, [str(built / "lib/nvml"), os.environ.get("LD_LIBRARY_PATH")])
    machine = Path(os.environ.get("STAND_IN_MACHINE") or _new_machine()).absolute()
    machine.mkdir(parents=True, exist_ok=True)
    return os.environ | {
        "PATH": os.pathsep.join(path),
        "LD_LIBRARY_PATH": os.pathsep.join(libraries),
        "STAND_IN_MACHINE": str(machine),
    }


def main(command: list[str]) -> int:
    command = command[1:] if command[:1] == ["--"] else command
    if not command or command[0] in ("-h", "--help"):
        print(__doc__.format(releases=", ".join(NCCL_RELEASES)), end="", file=sys.stdout if command else sys.stderr)
        return 0 if command else 2
    try:
        variables = environment(build(os.environ.get("STAND_IN_NCCL") or WHEEL_VERSION))
    except (StandInError, OSError) as error:
        _say(str(error))
        return 2
    except subprocess.CalledProcessError as error:
        _say(f"{Path(error.cmd[0]).name} failed with status {error.returncode}: see its messages above")
        return 2
    except KeyboardInterrupt:
        return 130
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and the command would inherit that
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, variables)
    except OSError as error:
        _say(f"cannot run {command[0]}: {error.strerror}")
        return 127


def _say(text: str) -> None:
    print(f"stand-in: {text}", file=sys.stderr, flush=True)


def _run(*command: object) -> None:
    # PYTHONPATH could make pip take a package for installed.
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    subprocess.run([str(word) for word in command], check=True, env=variables, stdin=subprocess.DEVNULL, stdout=2)


def _cache(*parts: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ccld", *parts).absolute()


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_name(f".{path.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _made(folder: Path, doing: str, fill: Callable[[Path], None]) -> Path:
    """Make the folder unless it exists. It is filled under another name, so one that exists is whole."""
    if not folder.exists():
        with _locked(folder):
            if not folder.exists():
                _say(doing)
                draft = folder.with_name(f".{folder.name}.draft")
                shutil.rmtree(draft, ignore_errors=True)
                draft.mkdir()
                fill(draft)
                draft.rename(folder)
    return folder


def _pip_install(python: Path, *arguments: object) -> None:
    _run(python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", *arguments)


def _torch() -> Path:
    def install(draft: Path) -> None:
        _run(sys.executable, "-m", "venv", draft)
        _pip_install(draft / "bin/python", f"torch=={TORCH_VERSION}", f"{WHEEL}=={WHEEL_VERSION}", "numpy")

    return _made(_cache("stand-in", f"torch-{TORCH_VERSION}"), f"installing PyTorch {TORCH_VERSION}", install)


def _nccl(torch: Path, release: str) -> Path:
    def install(draft: Path) -> None:
        _pip_install(torch / "bin/python", "--no-deps", "--target", draft, f"{WHEEL}=={release}")

    return _made(_cache("nccl", release), f"installing NCCL {release}", install)


def _hugging_face(torch: Path) -> Path:
    transformers, accelerate = f"transformers=={TRANSFORMERS_VERSION}", f"accelerate=={ACCELERATE_VERSION}"
    packages = "site-packages"  # by this name ccld tells a library's frames from the user's

    def install(draft: Path) -> None:
        _pip_install(torch / "bin/python", "--target", draft / packages, transformers, "psutil")
        # With its dependencies, pip would install a second PyTorch.
        _pip_install(torch / "bin/python", "--no-deps", "--upgrade", "--target", draft / packages, accelerate)

    folder = _cache("stand-in", f"hugging-face-{TRANSFORMERS_VERSION}-{ACCELERATE_VERSION}")
    return _made(folder, "installing transformers and accelerate", install) / packages


def _site_packages(venv: Path) -> Path:
    return next(venv.glob("lib/python*/site-packages"))


def _sources(*patterns: str) -> Iterator[Path]:
    for pattern in patterns:
        yield from sorted(_SOURCES.glob(pattern))


def _built(name: str, sources: Iterable[Path], fill: Callable[[Path, Path], None]) -> Path:
    digest = hashlib.sha256(TORCH_VERSION.encode())
    for source in sources:
        digest.update(source.name.encode() + source.read_bytes())
    folder = _cache("stand-in", "builds", f"{name}-{digest.hexdigest()[:16]}")
    _made(folder, f"building {folder}", lambda draft: fill(draft, folder)).touch()
    _remove_unused(folder.parent, _KEEP_UNUSED_S)
    return folder


def _remove_unused(parent: Path, unused_s: float, is_in_use: Callable[[Path], bool] = lambda _: False) -> None:
    for folder in parent.iterdir():
        with contextlib.suppress(OSError):  # another command is removing it too
            if folder.is_dir() and time.time() - folder.stat().st_mtime > unused_s and not is_in_use(folder):
                shutil.rmtree(folder)


def _new_machine() -> Path:
    """Name a folder for this command's GPUs. Nothing stays to remove it, so a later command does."""
    machines = _cache("stand-in", "machines")
    machines.mkdir(exist_ok=True)
    _remove_unused(machines, 3600, lambda folder: Path("/proc", folder.name.partition("-")[0]).exists())
    return machines / f"{os.getpid()}-{os.urandom(4).hex()}"


def _checkouts_ccld() -> Path:
    """Give a folder that holds the checkout's `ccld`, and none of its environment's other commands."""
    ccld = _CHECKOUT / ".venv/bin/ccld"
    if not ccld.exists():
        with _locked(_cache("stand-in", "checkout")):
            _say(f"installing ccld in {ccld.parents[1]}")
            _run("make", "--silent", "-C", _CHECKOUT, ".venv/installed", f"PYTHON={sys.executable}")
    folder = _cache("stand-in", "commands", hashlib.sha256(bytes(ccld)).hexdigest()[:16])
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError):
        (folder / "ccld").symlink_to(ccld)
    return folder


def _compile_operators(draft: Path, torch: Path) -> None:
    packages = _site_packages(torch)
    # The runtime's wheel lacks the headers under crt/, which Triton's has.
    headers = ("torch/include", "nvidia/cu13/include", "triton/backends/nvidia/include")
    _run(
        *("c++", "-std=c++20", "-O1", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC"),
        *(f"-isystem{packages / folder}" for folder in headers),
        *(_SOURCES / "torch/operators.cpp", "-o", draft / "liboperators.so"),
        *(f"-L{packages}/torch/lib", "-lc10", "-lc10_cuda", "-ltorch_cpu", "-ltorch_cuda"),
    )


def _make_environment(draft: Path, final: Path, torch: Path, paths: list[Path], operators: Path, release: str) -> None:
    """Make a virtual environment that borrows PyTorch's packages, and sets up the stand-in as its Python starts."""
    packages = draft / _site_packages(torch).relative_to(torch)
    entry_point = packages / "stand_in-0.dist-info"
    for folder in (draft / "bin", draft / "lib/nvml", entry_point):
        folder.mkdir(parents=True)

    compile_library(_sources("nvml/*.c"), draft / "lib/nvml/libnvidia-ml.so.1", "-Wl,-soname,libnvidia-ml.so.1")
    compile_library(
        _sources("cuda/*.c", "torch/*.c"),
        draft / "lib/libcuda.so.1",
        *(f"-DNCCL_MINOR={release.split('.')[1]}", "-DHAS_KERNELS=1", "-fvisibility=hidden", "-ldl"),
        "-Wl,-soname,libcuda.so.1",
    )
    shutil.copy(operators / "liboperators.so", draft / "lib")

    shutil.copy(torch / "pyvenv.cfg", draft)
    for name in ("python", "python3", packages.parent.name):
        (draft / "bin" / name).symlink_to((torch / "bin/python").resolve())
    torchrun = draft / "bin/torchrun"
    torchrun.write_text(
        f"#!{final}/bin/python\nfrom torch.distributed.run import main\n\nif __name__ == '__main__':\n    main()\n"
    )
    torchrun.chmod(0o755)

    # PyTorch loads the first NCCL that it finds on sys.path.
    lines = [*map(str, paths), f"import _stand_in; _stand_in.start({_DEFAULTS!r})"]
    (packages / "stand_in.pth").write_text("\n".join(lines) + "\n")
    shutil.copy(_SOURCES / "torch/startup.py", packages / "_stand_in.py")
    (entry_point / "METADATA").write_text("Metadata-Version: 2.1\nName: stand-in\nVersion: 0\n")
    (entry_point / "entry_points.txt").write_text("[torch.backends]\nstand_in = _stand_in:attach\n")
    _run(torch / "bin/python", "-m", "compileall", "-q", "-d", final / packages.relative_to(draft), packages)
