"""Installs the working tree and its dependencies in a folder, and leaves this Python's own packages alone."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from machine import CannotRun

ROOT = Path(__file__).resolve().parents[2]
FOLDER = ROOT / "build/gpu-check"
WHEELS, SITE = FOLDER / "wheels", FOLDER / "site"
# Links to this Python's numpy. Its whole folder of packages could shadow ours in a namespace, such as google.
BORROWED = FOLDER / "borrowed"
_PATH = [str(SITE), str(BORROWED)]
# Not through PYTHONPATH, where the ranks would find ccld's packages in place of their own.
CCLD = [sys.executable, "-S", "-c", f"import sys; sys.path[:0] = {_PATH!r}; import ccld.__main__"]

_PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
# pip matches each tag exactly. glibc 2.28 is the oldest that PyTorch runs on.
_PLATFORMS = ["manylinux1", "manylinux2014", *(f"manylinux_2_{minor}" for minor in range(5, 29))]
_PIP_S = 240
_IMPORT_S = 60
# With the working tree, the wheels must fit in the 64 MiB that can be copied to a GPU machine.
_MOST_WHEELS_MIB = 40
_REQUIREMENTS = {re.split(r"[^\w-]", line)[0]: line for line in _PROJECT["project"]["dependencies"]}
# GPU images have it, and the other wheels nearly fill the limit.
_LARGE = {name: _REQUIREMENTS[name] for name in ("numpy",)}
_SMALL = [line for name, line in _REQUIREMENTS.items() if name not in _LARGE]
_INDEX = ["--retries=1"]
_ASK_PACKAGES = """
import importlib, json, sys
modules = map(importlib.import_module, sys.argv[1:])
print(json.dumps({module.__name__: (module.__version__, module.__path__[0]) for module in modules}))
"""


def prepare(python_version: str) -> int:
    requirements = _SMALL + _PROJECT["build-system"]["requires"]
    target = [f"--python-version={python_version}", *(f"--platform={name}_x86_64" for name in _PLATFORMS)]
    shutil.rmtree(WHEELS, ignore_errors=True)
    if complaint := _pip("download", "--only-binary=:all:", *target, f"--dest={WHEELS}", *requirements):
        raise CannotRun(f"pip could not download the wheels:\n{complaint}")
    size_mib = sum(wheel.stat().st_size for wheel in WHEELS.iterdir()) / 2**20
    if size_mib > _MOST_WHEELS_MIB:
        raise CannotRun(f"the wheels take {size_mib:.1f} MiB, and at most {_MOST_WHEELS_MIB} MiB can be taken along.")
    print(f"Take {WHEELS.relative_to(ROOT)} ({size_mib:.1f} MiB) to the machine, with the working tree.")
    print(f"Its Python must have {' and '.join(_LARGE.values())}.")
    return 0


def install() -> None:
    """Compiles the C library too. Afterwards this process can import ccld's packages."""
    files = _sources()
    lack = _borrow()
    contents = [(file, file.read_bytes()) for file in files]
    digest = hashlib.sha256(repr((sys.version, bool(lack), contents)).encode()).hexdigest()
    stamp = SITE / f"installed-{digest}"
    if not stamp.exists():
        print(f"Installing ccld in {SITE}", file=sys.stderr, flush=True)
        # From a copy, because setuptools builds in place and would reuse what an earlier build left.
        with tempfile.TemporaryDirectory() as copy:
            for file in files:
                target = copy / file.relative_to(ROOT)
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(file, target)
            _install_from(copy)
        if lack and (complaint := _pip_install(*_INDEX, *_LARGE.values())):
            raise CannotRun(
                f"ccld needs {' and '.join(_LARGE.values())}, which the prepared wheels leave out. {lack}, and no "
                f"index has it:\n{complaint}\nInstall it, or choose another Python with PYTHON=."
            )
        stamp.touch()
    sys.path.insert(0, str(SITE))


def _borrow() -> str:
    """Links this Python's numpy into BORROWED. Returns why it cannot, or nothing."""
    shutil.rmtree(BORROWED, ignore_errors=True)
    command = [sys.executable, "-c", _ASK_PACKAGES, *_LARGE]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_IMPORT_S)
    except subprocess.TimeoutExpired:
        return f"{sys.executable} does not import it in {_IMPORT_S} s"
    if done.returncode:
        reason = done.stderr.strip().rpartition("\n")[2] or f"status {done.returncode}"
        return f"{sys.executable} cannot import it ({reason})"
    found = json.loads(done.stdout.splitlines()[-1])
    for name, (version, _) in found.items():
        if _release(version) < _release(_LARGE[name]):
            return f"{sys.executable} has {name} {version}"
    BORROWED.mkdir(parents=True)
    for name, (_, folder) in found.items():
        (BORROWED / name).symlink_to(Path(folder).absolute())
    return ""


def _release(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)[:2]]


def _sources() -> list[Path]:
    packages = _PROJECT["tool"]["setuptools"]["packages"]["find"]["where"]
    files = [ROOT / name for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE")]
    files += [file for folder in (*packages, "deploy") for file in (ROOT / folder).rglob("*")]
    return sorted(file for file in files if file.is_file() and file.suffix not in (".so", ".pyc"))


def _install_from(source: str) -> None:
    origins = {"the index": _INDEX}
    if WHEELS.is_dir():  # first, since a machine with no network may take long to find that out
        origins = {str(WHEELS): ["--no-index", f"--find-links={WHEELS}"]} | origins
    complaints = ""
    for origin, arguments in origins.items():
        shutil.rmtree(SITE, ignore_errors=True)
        if not (complaint := _pip_install(*arguments, *_SMALL) or _pip_install(*arguments, "--no-deps", source)):
            return
        complaints += f"From {origin}:\n{complaint}\n"
    version = f"{sys.version_info.major}.{sys.version_info.minor}"
    raise CannotRun(
        f"pip could not install ccld.\n{complaints}It needs a C compiler, and an index or else the wheels that "
        f"`make gpu-check ARGS=--prepare={version}` downloads on another machine."
    )


def _pip_install(*arguments: str) -> str:
    return _pip("install", "--no-compile", f"--target={SITE}", *arguments)


def _pip(*arguments: str) -> str:
    """The end of its complaint, or nothing if it succeeded."""
    # GPU images pin their own packages with a constraints file, which has no bearing on ours.
    environment = os.environ | {"PIP_CONSTRAINT": os.devnull, "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
    command = [sys.executable, "-m", "pip", "--quiet", "--no-input", *arguments]
    try:
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=_PIP_S)
    except subprocess.TimeoutExpired:
        return f"no end in {_PIP_S} s"
    return done.stderr.strip()[-1500:] or f"status {done.returncode}" if done.returncode else ""
