"""Tests ccld against other NCCL releases than the pinned one: stock libraries from PyPI, on the rig, with no GPU.

    .venv/bin/python tests/nccl_versions.py [VERSION ...]

Each release is a download of about 300 MB, kept for the next run, so CI does not run this.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest

from ccld.environment import with_probes
from support import nccl_rig
from support.paths import ROOT, TESTS
from support.records import finished, spelled

SUITES = [TESTS / f"system/test_{name}.py" for name in ("nccl_rig", "plugin", "nccl_traps", "nccl_harm")]
SUITES.append(TESTS / "integration/probe/test_forwarding.py")
RIG = TESTS / "system/test_nccl_rig.py"
SUBMITS = f"{__file__}::test_submissions_reach_the_ring"
UNHARMED = f"{__file__}::test_a_job_runs_unharmed_without_the_plugin"
LIBRARY = "nvidia/nccl/lib/libnccl.so.2"
THE_HOOK_OF_TORCH_2_8 = """
import os, torch.cuda.nccl
torch.cuda.nccl.version = lambda: (2, 27, 3)
store = torch.distributed.FileStore("store", 2)
torch.distributed.init_process_group("gloo", store=store, rank=int(os.environ["RANK"]), world_size=2)
"""


class Release(NamedTuple):
    cuda: int
    claim: str
    tests: list


RELEASES = {
    "2.26.2": Release(12, "refuses the plugin, runs unharmed", [UNHARMED]),
    "2.27.3": Release(
        12, "loads the plugin by name or by the hook", [RIG, UNHARMED, f"{SUBMITS}[name]", f"{SUBMITS}[hook]"]
    ),
    "2.27.5": Release(12, "drives the plugin", SUITES),
    "2.27.7": Release(13, "drives the plugin", SUITES),
    "2.28.9": Release(13, "drives the plugin", SUITES),
    "2.29.7": Release(13, "drives the plugin", SUITES),
    "2.30.7": Release(13, "drives the plugin", SUITES),
    "2.31.2": Release(13, "drives the plugin", SUITES),
    "2.32.7": Release(13, "delivers submissions; no kernels run", [f"{SUBMITS}[path]"]),
}


def newest_interface():
    """Of the NCCL that the rig runs."""
    if nccl_rig.unavailable():
        return 0
    return {27: 4, 28: 5, 29: 6, 30: 6}.get(nccl_rig.version()[1], 7)


def timed_by():
    """The variables with which that NCCL's kernels are timed. Skips the test if nothing makes them so."""
    if newest_interface() == 4:
        pytest.skip("ccld asks NCCL 2.27 for no kernel events")
    return {"CCLD_DETAIL": "links"}


@pytest.mark.parametrize("given_by", ["path", "name", "hook"])
def test_submissions_reach_the_ring(lab, rig, given_by):
    # Where launches do nothing, no operation ends. Aborting only on cue keeps each rank there for its peer to connect.
    body = """
        comm.all_reduce([1.0] * 8, wait=False)
        comm.all_gather([1.0] * 4, wait=False)
        comm.send([1.0] * 8, 1, wait=False) if rank == 0 else comm.recv(8, 0, wait=False)
        print("submitted", flush=True)
        while not os.path.exists("abort"):
            time.sleep(0.01)
        comm.abort()
    """
    plugin = Path(with_probes({})["NCCL_PROFILER_PLUGIN"])
    by_name = {"NCCL_PROFILER_PLUGIN": plugin.name, "LD_LIBRARY_PATH": f"{rig.library_dir}:{plugin.parent}"}
    before = THE_HOOK_OF_TORCH_2_8 if given_by == "hook" else ""
    job = lab.nccl_job(rig, 2, body, before=before, **(by_name if given_by == "name" else {}))
    for process in job:
        process.until("submitted")
    (lab.folder / "abort").touch()
    for process in job:
        process.finish()
    ranks = lab.read_rings()
    assert sorted(ranks) == [0, 1]
    for number, rank in ranks.items():
        assert spelled(finished(lab, rank)) == [
            ("all_reduce", "float32", 32, -1),
            ("all_gather", "int8", 32, -1),
            ("recv" if number else "send", "float32", 32, 1 - number),
        ]


def test_a_job_runs_unharmed_without_the_plugin(lab, rig):
    body = """
        assert comm.all_reduce([1.0] * 300_000) == [2.0] * 300_000
        half = comm.split(0, -rank)
        assert half.all_gather([rank]) == [1, 0]
        half.destroy()
        comm.destroy()
    """
    for process in lab.nccl_job(rig, 2, body, NCCL_DEBUG="INFO"):
        assert "PROFILER/Plugin" in process.finish().out
    assert not list(lab.rings.glob("*.ring"))


def download(version, cache):
    folder = cache / version
    if not folder.exists():
        wheel = f"nvidia-nccl-cu{RELEASES[version].cuda}=={version}"
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            draft = Path(scratch, version)
            subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "-t", draft, wheel], check=True)
            draft.rename(folder)
    return folder / LIBRARY


def check(version, cache):
    """Whether the release passed, and the lines to say about it."""
    try:
        environment = os.environ | {"CCLD_TEST_LIBNCCL": str(download(version, cache))}
    except subprocess.CalledProcessError:
        return False, ["pip could not fetch it"]
    log = cache / f"{version}.log"
    with log.open("w") as output:
        command = [sys.executable, "-m", "pytest", "-q", "-rfE", "--color=no", *RELEASES[version].tests]
        status = subprocess.run(command, env=environment, cwd=ROOT, stdout=output, stderr=output).returncode
    text = log.read_text()
    summary = text.strip().splitlines()[-1].strip("= ")
    # pytest is also content when it has skipped everything.
    if status == 0 and "passed" in summary:
        return True, [summary]
    return False, [summary, *re.findall(r"^(?:FAILED|ERROR) tests/.*", text, re.MULTILINE), f"see {log}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("versions", nargs="*", metavar="VERSION", help=f"default: {' '.join(RELEASES)}")
    default_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ccld", "nccl")
    parser.add_argument("--cache", type=Path, default=default_cache, help="for wheels and logs (default: %(default)s)")
    options = parser.parse_args()
    if unknown := set(options.versions) - set(RELEASES):
        parser.error(f"no tests are listed for {', '.join(sorted(unknown))}; choose from {', '.join(RELEASES)}")
    options.cache.mkdir(parents=True, exist_ok=True)

    print("Source: stock libnccl in real processes, over stand-ins for CUDA and NCCL's kernels. No GPU.")
    print(f"{'NCCL':8}{'CUDA':6}{'Claim':41}{'Result':8}Tests", flush=True)
    all_passed = True
    for version in options.versions or RELEASES:
        passed, lines = check(version, options.cache.absolute())
        cuda, claim, _ = RELEASES[version]
        print(f"{version:8}{cuda:<6}{claim:41}{'ok' if passed else 'FAILED':8}" + "\n    ".join(lines), flush=True)
        all_passed &= passed
    return 0 if all_passed else 1


if __name__ == "__main__":
    sys.exit(main())
