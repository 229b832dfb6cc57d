"""C programs that are linked with the probe's own sources."""

import subprocess
from pathlib import Path

from support.paths import ROOT

SOURCES = ROOT / "probe/ccld_probe/native"
_FLAGS = ["-std=gnu11", "-D_GNU_SOURCE", "-O2", "-g", "-Wall", "-Wextra", "-Werror", "-pthread", f"-I{SOURCES}"]


def build(name, folder, *flags):
    program = folder / Path(name).stem
    subprocess.run(
        ["cc", *_FLAGS, *flags, Path(__file__).parent / name, *SOURCES.glob("*.c"), "-o", program], check=True
    )
    return program


def logging_profiler(path, version):
    """A profiler plugin that is not ccld's, and goes by its file's name."""
    library = [f"-DVERSION={version}", f'-DNAME="{path.name}"', "-shared", "-fPIC", "-o", path]
    subprocess.run(["cc", *_FLAGS, Path(__file__).parent / "logging_profiler.c", *library], check=True)
    return path
