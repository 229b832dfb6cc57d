"""The watcher's main loop. It prints diagnoses, and runs an agent and an analyzer unless they already exist."""

import contextlib
import logging
import os
import socket
import time
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from ccld_probe.agent.ring.location import is_served, off_switch
from ccld_probe.agent.service.agent import READ_EVERY_S, Agent, node_name
from ccld_probe.agent.uplink.credentials import Credentials

from ..environment import PROBE
from ..errors import BadInput
from ..output import terminal
from ..settings.secrets import agent_credentials
from . import limits
from .options import RunOptions
from .stopping import Stopper
from .verdicts import Verdicts
from .watched_job import WatchedJob

if TYPE_CHECKING:
    from ccld_analyzer.service.server import Server

_log = logging.getLogger("ccld")
# Do not warn that no rank was seen if the command ends sooner than this. It may not be a training job.
_LONG_ENOUGH_FOR_RANKS_S = 20.0


def watch(options: RunOptions, run: str, directory: Path, pid: int, line: socket.socket) -> None:
    began, job, server = time.monotonic(), WatchedJob(pid, line), None
    if analyzer := options.analyzer:
        credentials = agent_credentials(
            options.agent_token_file, options.tls_ca, options.client_cert, options.client_key
        )
    else:
        credentials = Credentials(token=os.urandom(32).hex())  # other users of the node can connect to loopback
        server, page = _start_analyzer(credentials)
        analyzer = str(server.grpc_address)
        if not job.ended.is_set():
            terminal.show(terminal.page(page))
    agent = Agent(directory, analyzer, options.host or node_name(), run, credentials)
    stopper = Stopper(job, directory, run, options.report.parent if options.report else Path())
    verdicts = Verdicts(options, run, analyzer, credentials, stopper)
    if switch := off_switch(directory):
        _log.warning("%s turns the probe off on this node, so its ranks run unwatched.", switch)
    was_served = warned = unhooked = False
    while not job.ended.is_set():
        if limit := limits.nearly_reached():
            raise BadInput(f"the job is close to {limit}, so ccld stops its own threads.")
        served = server is None and is_served(directory)
        if served:
            agent.check_uplink()
        else:
            if was_served and not warned:
                warned = True
                _log.warning("the agent for %s has stopped, so `ccld run` reads this job's rings itself.", directory)
            agent.report()
        was_served = served
        if not (unhooked or verdicts.saw_ranks) and (unhooked := _runs_torch_without_hook(job)):
            _log.warning(
                "this job runs PyTorch without ccld's hook, because its command replaced PYTHONPATH. Add to it "
                'instead, as in PYTHONPATH="src:$PYTHONPATH".'
            )
        if served:
            job.ended.wait(READ_EVERY_S)
        else:
            agent.wait(job.ended)
    stopper.close()
    # Do this even if the node has an agent, whose next read would be too late for the report.
    delivered = agent.finish(remove_dead=not is_served(directory))
    verdicts.close(ask_once_more=delivered, succeeded=job.succeeded)
    if server is not None:
        server.close()
    explained = switch or unhooked or verdicts.saw_ranks
    if delivered and not explained and time.monotonic() - began > _LONG_ENOUGH_FOR_RANKS_S:
        _log.warning(
            "no rank was seen. ccld watches torch.distributed and NCCL 2.27 or later, in processes on this node that "
            "inherit its environment."
        )


def _start_analyzer(credentials: Credentials) -> tuple["Server", str]:
    """Start this run's own analyzer, and return it with the address of its status page."""
    from ccld_analyzer.access import Access, AccessPolicy
    from ccld_analyzer.service.server import Address, Server
    from ccld_analyzer.store.store import Store

    for name in ("ccld.analyzer.readers", "uvicorn"):  # stray requests do not belong in the job's log
        logging.getLogger(name).setLevel(logging.ERROR)
    anywhere = Address("127.0.0.1", 0)
    access = Access(AccessPolicy(credentials.token), AccessPolicy(os.urandom(16).hex()))
    server = Server(anywhere, anywhere, Store("sqlite://"), access=access, private=True)
    return server, f"{server.page_url}#token={access.readers.token}"


def _runs_torch_without_hook(job: WatchedJob) -> bool:
    for process in job.processes():
        with contextlib.suppress(psutil.Error, OSError):
            environment = process.environ()
            # A process that sets its own title overwrites its environment in /proc, and then has no CCLD_RUN.
            if "CCLD_RUN" in environment and str(PROBE) not in environment.get("PYTHONPATH", ""):
                libraries = Path(f"/proc/{process.pid}/maps").read_bytes()
                if b"libtorch_python" in libraries and b"libccld" not in libraries:
                    return True
    return False
