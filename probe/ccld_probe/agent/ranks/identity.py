"""Works out which job and rank a ring belongs to, from its header and the launcher's variables in it."""

import contextlib
import functools
import hashlib
import ipaddress
import math
import pwd
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ccld_proto.runs import claimed_run, run_digest
from ccld_proto.v1.telemetry_pb2 import Identity, Rendezvous

from ..ring import layout
from ..ring.reader import LARGEST_COMMUNICATOR

# In characters: as many as the analyzer keeps.
_MAX_NAME_LENGTH = 200
# Innermost launcher first: torchrun under srun leaves every rank on a node with the same SLURM_PROCID.
# Each row: the rank, the size, and what tells one launch from another.
_RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE", ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID")),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", ("PMIX_NAMESPACE",)),
    ("PMI_RANK", "PMI_SIZE", ("SLURM_JOB_ID", "SLURM_STEP_ID")),
    ("SLURM_PROCID", "SLURM_NTASKS", ("SLURM_JOB_ID", "SLURM_STEP_ID")),
)
# All ranks of one launch agree on these. Not on SLURM_STEP_ID: each node may have an `srun` of its own.
_AGREED = "CCLD_JOB", "TORCHELASTIC_RUN_ID", "SLURM_JOB_ID", "SLURM_RESTART_COUNT", "PBS_JOBID", "LSB_JOBID", "ray_run"
# Each host has its own, so a file there is no evidence that two hosts' ranks meet.
_LOCAL_FOLDERS = "/tmp/", "/var/tmp/", "/dev/shm/", "/run/"


def identify(header: Any, owner: int) -> tuple[int, Identity] | None:
    """Return a unique key for the ring's process and its identity, or None while its rank is unknown."""
    environment = variables(bytes(header["environment"]))
    rank, world_size = _rank_and_size(header, environment)
    if not 0 <= rank < (world_size or LARGEST_COMMUNICATOR) <= LARGEST_COMMUNICATOR:
        return None
    address = _address(header, environment, world_size)
    identity, job_and_launch = _describe(environment, address, rank, world_size, owner, int(header["net_namespace"]))
    process = [int(header[field]) for field in ("pid_namespace", "pid", "start_ticks", "opened_ns")]
    # A running job is known by these keys, so every release must make them in the same way.
    return _number((_boot(), process, *job_and_launch, rank)), identity


def identify_starter(environment: dict[str, str], command: bytes, owner: int, network: int) -> Identity | None:
    """Return the identity that a process with no ring will probably have, or None if it is not one of several ranks."""
    _, rank, world_size = next(meetings(environment, owner, network), (0, 0, 0))
    host, port = environment.get("MASTER_ADDR"), environment.get("MASTER_PORT", "")
    # Slurm and MPI number the tasks of any program. With no store, only a job that asks to be watched counts.
    is_meant = host or environment.get("CCLD_RUN") or environment.get("CCLD_JOB")
    if not (is_meant and rank < world_size and 1 < world_size <= LARGEST_COMMUNICATOR):
        return None
    arguments = [argument.rpartition("/")[2] for argument in command.decode(errors="replace").split("\0")]
    # As native/surroundings.c would write them.
    copied = {name: value[:_MAX_NAME_LENGTH] for name, value in environment.items() if value}
    copied["program"] = next((name for name in arguments if name.endswith(".py")), arguments[0])
    copied["CCLD_RUN"] = environment.get("CCLD_RUN", "") and run_digest(environment["CCLD_RUN"])
    address = f"{copied['MASTER_ADDR']}:{port}" if host else copied.get("PMIX_NAMESPACE", "")
    return _describe(copied, address, rank, world_size, owner, network)[0]


def _describe(
    environment: dict[str, str], address: str, rank: int, world_size: int, owner: int, network: int
) -> tuple[Identity, tuple[str, object]]:
    """Return a rank's identity, with the job and the launch that go into its process's key."""
    host, _, port = address.rpartition(":")
    # Every machine and container has its own loopback.
    place = f"localhost-{_digest((_boot(), network)).hex()[:6]}:{port}" if is_loopback(host) else address
    run_id = environment.get("TORCHELASTIC_RUN_ID", "none")
    scheduled = _scheduler_job(environment)
    given = environment.get("CCLD_JOB") or scheduled
    job = given or _job_by_rendezvous(place, run_id)
    ray_run = "" if given else re.sub(r"\W", "", environment.get("ray_run", ""))[:12]
    # Not TORCHELASTIC_RESTART_COUNT: only the node whose worker failed counts a restart.
    launch = (place, run_id, scheduled, environment.get("SLURM_RESTART_COUNT"), world_size, owner)
    name = environment.get("CCLD_JOB") or environment.get("SLURM_JOB_NAME") or environment.get("program", "")
    local_size = _count(environment.get("LOCAL_WORLD_SIZE") or environment.get("OMPI_COMM_WORLD_LOCAL_SIZE"))
    identity = Identity(
        job=f"ray-{ray_run}" if ray_run else job[:_MAX_NAME_LENGTH],
        launch=_digest(launch).hex(),
        name=name[:_MAX_NAME_LENGTH],
        user=_user(owner),
        run=claimed_run(environment.get("CCLD_RUN", "")[:_MAX_NAME_LENGTH]),
        rank=rank,
        world_size=world_size,
        local_world_size=local_size if local_size <= LARGEST_COMMUNICATOR else 0,
        hang_after_s=_seconds(environment.get("CCLD_HANG_AFTER", "")),
        one_host=place.startswith("localhost-"),
        rendezvous=_as_spelled(environment, address, world_size, owner, network, alone=0 < world_size == local_size),
    )
    identity.rendezvous.gives_key = not (given or ray_run)
    # Use the outermost launcher that agrees: a script may have set RANK itself, which /proc does not show.
    for meeting, *numbering in meetings(environment, owner, network):
        identity.meeting = meeting if numbering == [rank, world_size] else identity.meeting
    return identity, (job, launch)


def _as_spelled(
    environment: dict[str, str], address: str, world_size: int, owner: int, network: int, *, alone: bool
) -> Rendezvous:
    """Return what a rank's own words say of its rendezvous. `alone` says that all ranks are on its host."""
    terms = [environment.get(name) for name in _AGREED], world_size, owner
    host, _, port = address.rpartition(":")
    if not (host and _is_count(port)) or "/" in host:  # a file, or NCCL's id
        here = home_of(network) if alone or address.startswith(_LOCAL_FOLDERS) else 0
        return Rendezvous(terms=_number((terms, address, here)), names=["anywhere"] if address else [])
    if alone:
        return Rendezvous(terms=_number((terms, int(port), home_of(network))), port=int(port), home=home_of(network))
    host = as_address(host) or host.lower().rstrip(".")
    return Rendezvous(terms=_number((terms, int(port))), port=int(port), names=[host])


def variables(block: bytes) -> dict[str, str]:
    """Parse NAME=value entries that each end in a zero byte, as in a ring and in /proc/PID/environ."""
    entries = block.decode(errors="replace").split("\0")
    return {name: value for name, _, value in (entry.partition("=") for entry in entries)}


def meetings(environment: dict[str, str], owner: int, network: int) -> Iterator[tuple[int, int, int]]:
    """Yield (meeting, rank, size) for each launcher that numbered the process. A meeting is the hash of one launch."""
    for rank, size, names in _RANK_VARIABLES:
        values = [environment.get(name, "") for name in (*names, "CCLD_JOB")]
        if _is_count(environment.get(rank)) and any(values):
            here = (_boot(), network) if is_loopback(values[0]) else None
            meeting = _number((rank, environment.get(size), values, owner, here))
            yield meeting, int(environment[rank]), _count(environment.get(size))


def _rank_and_size(header: Any, environment: dict[str, str]) -> tuple[int, int]:
    reported = int(header["rank"]), max(int(header["world_size"]), 0)
    if header["identity_source"] == layout.IDENTITY_TORCH:
        return reported[0], reported[1] or _count(environment.get("WORLD_SIZE"))
    for rank, size, _ in _RANK_VARIABLES:
        # A launcher that started fewer tasks than NCCL has ranks did not number these ranks.
        if _is_count(environment.get(rank)) and not 0 < _count(environment.get(size)) < reported[1]:
            return int(environment[rank]), _count(environment.get(size))
    return reported


def _address(header: Any, environment: dict[str, str], world_size: int) -> str:
    address = layout.text(header["rendezvous"])
    if header["identity_source"] != layout.IDENTITY_NCCL:
        return address
    if "MASTER_ADDR" in environment:
        return f"{environment['MASTER_ADDR']}:{environment.get('MASTER_PORT', '')}"
    # The first communicator's id is the same on every rank only if all of them are in it.
    return f"nccl-{address}" if header["world_size"] == world_size else environment.get("PMIX_NAMESPACE", "")


def home_of(network: int) -> int:
    """Return a digest of this machine and one of its network namespaces, which is never 0."""
    return _number((_boot(), network)) or 1


def as_address(host: str) -> str:
    """Return the usual spelling of an IP address, or "" for a name."""
    with contextlib.suppress(ValueError):
        address = ipaddress.ip_address(host.strip("[]"))
        return str(getattr(address, "ipv4_mapped", None) or address)
    return ""


def is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        address = ipaddress.ip_address(host.strip("[]"))
        return address.is_loopback or address.is_unspecified
    return host == "localhost"


def _scheduler_job(environment: dict[str, str]) -> str:
    if "SLURM_JOB_ID" in environment:
        return f"slurm-{environment['SLURM_JOB_ID']}.{environment.get('SLURM_STEP_ID', 'batch')}"
    for variable, scheduler in (("PBS_JOBID", "pbs"), ("LSB_JOBID", "lsf")):
        if variable in environment:
            return f"{scheduler}-{environment[variable]}"
    return ""


def _job_by_rendezvous(rendezvous: str, run_id: str) -> str:
    # torchrun takes a new port at each elastic restart, which must stay the same job.
    key = rendezvous if run_id == "none" else f"{rendezvous.rpartition(':')[0]}-{run_id}"
    return re.sub(r"[^\w.]+", "-", key).strip("-") or "unnamed"


def _is_count(text: str | None) -> bool:
    return re.fullmatch(r"[0-9]{1,9}", text or "") is not None


def _count(text: str | None) -> int:
    return int(text) if text and _is_count(text) else 0


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    return 0.0


def _digest(value: object) -> bytes:
    return hashlib.blake2b(repr(value).encode(), digest_size=8).digest()


def _number(value: object) -> int:
    return int.from_bytes(_digest(value), "little")


@functools.cache
def _boot() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text()


@functools.lru_cache(1024)
def _user(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)
