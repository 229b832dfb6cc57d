"""`ccld analyzer` and `ccld agent`: each runs until SIGTERM or SIGINT."""

import ipaddress
import logging
import os
import signal
import socket
import threading
from pathlib import Path

from ._errors import BadInput
from ._options import split_address

_log = logging.getLogger("ccld")


def run_analyzer(grpc: str, http: str, database: str | None, *, insecure: bool) -> int:
    from ccld_analyzer._server import Address, CannotListen, Server
    from ccld_analyzer.store._store import Store, StoreError

    addresses = Address(*split_address(grpc)), Address(*split_address(http))
    for address in addresses:
        if not insecure and not _is_loopback(address.host):
            raise BadInput(
                f"{address} can be reached from other hosts, and the analyzer has no authentication. "
                "Pass --insecure if you trust that network."
            )
    stopping = _on_signal()
    try:
        server = Server(*addresses, Store(database or _default_database()))
    except StoreError as error:
        raise BadInput(f"cannot open the database: {error}. Check --db.") from error
    except CannotListen as error:
        raise BadInput(f"cannot listen on {error}. Choose another address with --grpc or --http.") from error
    _log.info("Analyzer ready: agents on %s, REST on http://%s", server.grpc_address, server.http_address)
    while server.running and not stopping.wait(1):
        pass
    server.close()
    return 0 if stopping.is_set() else 1


def run_agent(analyzer: str, directory: Path, host: str | None) -> int:
    # As numpy loads, it would start a thread for each core, for linear algebra that the agent never does.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from ccld_probe.agent._location import DirectoryTaken, take_directory
    from ccld_probe.agent._service import Agent, node_name

    stopping = _on_signal()
    host = host or node_name()
    try:
        lock = take_directory(directory)
    except DirectoryTaken as error:
        raise BadInput(f"another agent serves {directory}. Stop it, or choose another --ring-dir.") from error
    except OSError as error:
        raise BadInput(f"cannot use {directory} for rings: {error.strerror}. Choose another --ring-dir.") from error
    _log.info("Agent ready: reading %s as host %s", directory, host)
    agent = Agent(directory, analyzer, host)
    while not stopping.is_set():
        agent.report()
        agent.rest(stopping)
    agent.finish()
    os.close(lock)
    return 0


def _on_signal() -> threading.Event:
    stopping = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        # From a thread, since the handler may interrupt this one while it holds the event's lock.
        signal.signal(number, lambda *_: threading.Thread(target=stopping.set).start())
    return stopping


def _default_database() -> str:
    folder = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "ccld"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BadInput(f"cannot make {folder} for the database: {error.strerror}. Pass --db.") from error
    return f"sqlite:///{folder / 'ccld.db'}"


def _is_loopback(host: str) -> bool:
    try:
        return all(ipaddress.ip_address(found[4][0]).is_loopback for found in socket.getaddrinfo(host, None))
    except (OSError, UnicodeError) as error:
        raise BadInput(f"cannot resolve {host!r}: {error}. Give an address of this host.") from error
