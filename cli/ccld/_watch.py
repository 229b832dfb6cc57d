"""The services beside one `ccld run`: an agent unless the node has one, an analyzer unless one is named."""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

import psutil

from ccld_analyzer._report import Report
from ccld_probe.agent._credentials import Credentials
from ccld_probe.agent._location import is_served, off_switch
from ccld_probe.agent._service import READ_EVERY_S, Agent, node_name

from . import _terminal
from ._environment import PROBE
from ._evidence import save_evidence
from ._run_options import RunOptions
from ._verdicts import Verdicts

_log = logging.getLogger("ccld")
# A command that ends sooner than this may never have meant to start a rank.
_LONG_ENOUGH_FOR_RANKS_S = 20.0


def watch(
    options: RunOptions,
    run: str,
    directory: Path,
    stopping: Callable[[], AbstractContextManager[None]],
    ended: threading.Event,
) -> None:
    began, server, analyzer, credentials = time.monotonic(), None, options.analyzer, options.credentials
    if analyzer is None:
        from ccld_analyzer._access import Access, Door
        from ccld_analyzer._server import Address, Server
        from ccld_analyzer.store._store import Store

        credentials = Credentials(token=os.urandom(32).hex())  # any user of the node can reach loopback
        for name in ("ccld.analyzer.readers", "uvicorn"):  # a stray request is no matter for the job's log
            logging.getLogger(name).setLevel(logging.ERROR)
        anywhere, access = Address("127.0.0.1", 0), Access(Door(credentials.token), Door(os.urandom(16).hex()))
        server = Server(anywhere, anywhere, Store("sqlite://"), access=access, http_on_demand=True)
        analyzer = str(server.grpc_address)
        if not ended.is_set():
            _terminal.show(_terminal.page(f"{server.page_url}#token={access.readers.token}"))
    agent = Agent(directory, analyzer, options.host or node_name(), run, credentials)

    def save_and_stop(report: Report) -> None:
        with stopping():
            save_evidence(report, options.report.parent if options.report else Path(), directory, run)

    verdicts = Verdicts(options, run, analyzer, credentials, save_and_stop)
    if switch := off_switch(directory):
        _log.warning("%s turns the probe off on this node, so its ranks run unwatched.", switch)
    was_served = warned = unhooked = False
    while not ended.is_set():
        served = server is None and is_served(directory)
        if served:
            agent.check_uplink()
        else:
            if was_served and not warned:
                warned = True
                _log.warning("the agent for %s has gone, so `ccld run` reads this job's rings itself.", directory)
            agent.report()
        was_served = served
        if not (unhooked or verdicts.saw_ranks) and (unhooked := _runs_torch_without_hook()):
            _log.warning(
                "this job runs PyTorch without ccld's hook, because its command replaced PYTHONPATH. Add to it "
                'instead, as in PYTHONPATH="src:$PYTHONPATH".'
            )
        if served:
            ended.wait(READ_EVERY_S)
        else:
            agent.rest(ended)
    # Even where the node has an agent: its next read would come too late for the report.
    delivered = agent.finish(remove_dead=not is_served(directory))
    verdicts.close(ask_once_more=delivered)
    if server is not None:
        server.close()
    explained = switch or unhooked or verdicts.saw_ranks
    if delivered and not explained and time.monotonic() - began > _LONG_ENOUGH_FOR_RANKS_S:
        _log.warning(
            "no rank was seen. ccld watches torch.distributed and NCCL 2.27 or later, in processes on this node that "
            "inherit its environment."
        )


def _runs_torch_without_hook() -> bool:
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error, OSError):
            environment = process.environ()
            # A process that sets its own title overwrites what can be seen of its environment.
            if "CCLD_RUN" in environment and str(PROBE) not in environment.get("PYTHONPATH", ""):
                libraries = Path(f"/proc/{process.pid}/maps").read_bytes()
                if b"libtorch_python" in libraries and b"libccld" not in libraries:
                    return True
    return False
