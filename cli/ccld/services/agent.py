"""The main loop of `ccld agent`."""

import logging
import os
from pathlib import Path

from ccld_probe.agent.ring.location import DirectoryTaken, take_directory
from ccld_probe.agent.service.agent import Agent, node_name
from ccld_probe.agent.service.endpoint import Endpoint
from ccld_probe.agent.uplink.credentials import Credentials

from ..errors import BadInput
from ..settings.values import split_address
from .supervisor import Supervisor

_log = logging.getLogger("ccld")


def run_agent(analyzer: str, credentials: Credentials, directory: Path, host: str | None, metrics: str | None) -> int:
    supervisor = Supervisor()
    host = host or node_name()
    try:
        lock = take_directory(directory)
    except DirectoryTaken as error:
        raise BadInput(f"another agent serves {directory}. Stop it, or choose another --ring-dir.") from error
    except OSError as error:
        raise BadInput(f"cannot use {directory} for rings: {error.strerror}. Choose another --ring-dir.") from error
    endpoint = _listen(metrics) if metrics else None
    served = f", metrics on http://{metrics.rpartition(':')[0]}:{endpoint.port}/metrics" if metrics and endpoint else ""
    _log.info("Agent ready: reading %s as host %s%s", directory, host, served)
    agent = Agent(directory, analyzer, host, credentials=credentials)
    if endpoint:
        from ccld_probe.agent.service.metrics import Metrics

        endpoint.serve(Metrics(agent.tally, host).app)
    supervisor.notify("READY=1")
    while not supervisor.stopping.is_set():
        agent.report()
        supervisor.notify("WATCHDOG=1")
        agent.wait(supervisor.stopping)
    supervisor.notify("STOPPING=1")
    if endpoint:
        endpoint.close()
    agent.finish()
    os.close(lock)
    return 0


def _listen(address: str) -> Endpoint:
    try:
        return Endpoint(*split_address(address))
    except (OSError, UnicodeError) as error:
        why = (getattr(error, "strerror", None) or "invalid host name").partition(" (")[0]
        raise BadInput(f"cannot listen on {address} ({why}). Choose another address with --metrics.") from error
