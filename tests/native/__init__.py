"""C programs that are linked with the probe's own sources."""

import subprocess
from pathlib import Path

SOURCES = Path(__file__).parents[2] / "probe/ccld_probe/native"
_FLAGS = ["-std=gnu11", "-D_GNU_SOURCE", "-O2", "-g", "-Wall", "-Wextra", "-Werror", "-pthread", f"-I{SOURCES}"]


def build(name, folder, *flags):
    program = folder / Path(name).stem
    subprocess.run(
        ["cc", *_FLAGS, *flags, Path(__file__).parent / name, *SOURCES.glob("*.c"), "-o", program], check=True
    )
    return program
