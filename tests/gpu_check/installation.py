"""Installs the working tree and its dependencies in a folder, and leaves this Python's own packages alone."""

import hashlib
import os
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
# Not through PYTHONPATH, where the ranks would find ccld's numpy in place of their own.
CCLD = [sys.executable, "-S", "-c", f"import sys; sys.path.insert(0, {str(SITE)!r}); import ccld.__main__"]

_PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
# pip matches each tag exactly. glibc 2.28 is the oldest that PyTorch runs on.
_PLATFORMS = ["manylinux1", "manylinux2014", *(f"manylinux_2_{minor}" for minor in range(5, 29))]
_PIP_S = 240


def prepare(python_version: str) -> int:
    requirements = _PROJECT["project"]["dependencies"] + _PROJECT["build-system"]["requires"]
    target = [f"--python-version={python_version}", *(f"--platform={name}_x86_64" for name in _PLATFORMS)]
    shutil.rmtree(WHEELS, ignore_errors=True)
    if complaint := _pip("download", "--only-binary=:all:", *target, f"--dest={WHEELS}", *requirements):
        raise CannotRun(f"pip could not download the wheels:\n{complaint}")
    size_mib = sum(wheel.stat().st_size for wheel in WHEELS.iterdir()) / 2**20
    print(f"Take {WHEELS.relative_to(ROOT)} ({size_mib:.0f} MiB) to the machine, with the working tree.")
    return 0


def install() -> None:
    """Compiles the C library too. Afterwards this process can import ccld's packages."""
    files = _sources()
    digest = hashlib.sha256(repr((sys.version, [(file, file.read_bytes()) for file in files])).encode()).hexdigest()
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
        stamp.touch()
    sys.path.insert(0, str(SITE))


def _sources() -> list[Path]:
    packages = _PROJECT["tool"]["setuptools"]["packages"]["find"]["where"]
    files = [ROOT / name for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE")]
    files += [file for folder in (*packages, "deploy") for file in (ROOT / folder).rglob("*")]
    return sorted(file for file in files if file.is_file() and file.suffix not in (".so", ".pyc"))


def _install_from(source: str) -> None:
    origins = {"the index": ["--retries=1"]}
    if WHEELS.is_dir():  # first, since a machine with no network may take long to find that out
        origins = {str(WHEELS): ["--no-index", f"--find-links={WHEELS}"]} | origins
    complaints = ""
    for origin, arguments in origins.items():
        shutil.rmtree(SITE, ignore_errors=True)
        if not (complaint := _pip("install", "--no-compile", f"--target={SITE}", *arguments, source)):
            return
        complaints += f"From {origin}:\n{complaint}\n"
    version = f"{sys.version_info.major}.{sys.version_info.minor}"
    raise CannotRun(
        f"pip could not install ccld.\n{complaints}It needs a C compiler, and an index or else the wheels that "
        f"`make gpu-check ARGS=--prepare={version}` downloads on another machine."
    )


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
