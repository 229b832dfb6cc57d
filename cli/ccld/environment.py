"""The environment variables that turn the probe on in a job, and `ccld env --install`, which copies the probe."""

import logging
import os
import shlex
from collections.abc import Mapping
from pathlib import Path

import ccld_probe.hook

from .errors import BadInput
from .files import install_file

_log = logging.getLogger("ccld")

PROBE = Path(ccld_probe.hook.__file__).parent
_LIBRARY, _LOADER = "libccld.so", "_ccld_autoload.py"
_MAX_PLUGIN_PATH_BYTES = 254  # NCCL truncates a longer path


def nccl_variables(probe: Path, environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that make NCCL load ccld's plugin.

    NCCL loads only one profiler. If the user has set another, ccld's plugin replaces it and forwards the events to it.
    """
    theirs = environment.get("NCCL_PROFILER_PLUGIN", "")
    if theirs.lower() == "none":
        _log.warning(
            "NCCL_PROFILER_PLUGIN=%s turns ccld's plugin off, so ccld sees only PyTorch's calls, and no network links. "
            "Unset it for a full diagnosis.",
            theirs,
        )
        return {}
    moved = {"CCLD_NEXT_PROFILER": theirs} if theirs and Path(theirs).name != _LIBRARY else {}
    return {"NCCL_PROFILER_PLUGIN": str(probe / _LIBRARY), **moved}


def _has_another_copy(environment: Mapping[str, str], probe: Path) -> bool:
    """Return whether PYTHONPATH already has the hook of another copy of the probe, as Slurm's TaskProlog sets it.

    This copy must then come first. With the hook from one copy and the plugin from another, a rank would have two
    rings.
    """
    entries = map(Path, environment.get("PYTHONPATH", "").split(os.pathsep))
    return any(entry.name == "site" and entry.parent != probe and os.path.exists(entry / _LOADER) for entry in entries)


def with_probes(environment: Mapping[str, str]) -> dict[str, str]:
    """Return a copy of an environment, with the variables added that load the hook and the NCCL plugin."""
    entries = [environment.get("PYTHONPATH"), str(PROBE / "site")]
    path = os.pathsep.join(filter(None, entries[::-1] if _has_another_copy(environment, PROBE) else entries))
    return {**environment, **nccl_variables(PROBE, environment), "PYTHONPATH": path}


def export_lines(probe: Path, ring_dir: Path | None) -> list[str]:
    """Return the shell `export` lines that load the probe from the folder `probe`."""
    variables = nccl_variables(probe, os.environ) | ({"CCLD_RING_DIR": str(ring_dir.absolute())} if ring_dir else {})
    # The shell expands $PYTHONPATH, so that the lines can be saved and used where PYTHONPATH is different.
    site = shlex.quote(str(probe / "site"))
    first, last = site + '"${PYTHONPATH:+:$PYTHONPATH}"', '"${PYTHONPATH:+$PYTHONPATH:}"' + site
    lines = [f"export PYTHONPATH={first if _has_another_copy(os.environ, probe) else last}"]
    return lines + [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]


def install(directory: Path) -> Path:
    """Copy the in-process probe into a directory, and return the directory's absolute path."""
    directory = directory.resolve()
    if os.pathsep in str(directory) or len(os.fsencode(directory / _LIBRARY)) > _MAX_PLUGIN_PATH_BYTES:
        raise BadInput(f"PYTHONPATH or NCCL cannot use {directory}. Choose a shorter path with no colon.")
    if (directory / "__init__.py").exists() and not (directory / _LIBRARY).exists():
        raise BadInput(f"{directory} holds another Python package. Give the probe a directory of its own.")
    files = [file for file in PROBE.rglob("*") if file.is_file() and "__pycache__" not in file.parts]
    try:
        # A job may start during the copy, so write the library first and the module that loads the rest last.
        for file in sorted(files, key=lambda file: (file.name != _LIBRARY, file.name == _LOADER)):
            install_file(directory / file.relative_to(PROBE), file.read_bytes(), executable=file.name == _LIBRARY)
    except OSError as error:
        raise BadInput(f"cannot copy the probe to {directory}: {error.strerror}. Choose a writable path.") from error
    return directory
