"""The main loop of `ccld analyzer`, and the process-wide settings that it needs at scale."""

import contextlib
import gc
import itertools
import logging
import os
import resource
import sys
from collections.abc import Sequence
from pathlib import Path

from ccld_analyzer.access import Access
from ccld_analyzer.actions.action import Action
from ccld_analyzer.service.server import Address, CannotListen, Server, check_free, room_for_connections
from ccld_analyzer.store.errors import StoreError
from ccld_analyzer.store.permissions import make_own_folder
from ccld_analyzer.store.store import Store

from ..errors import BadInput
from ..settings.values import split_address
from .supervisor import Supervisor

_log = logging.getLogger("ccld")
# An HTTP request releases the GIL dozens of times. During a review, it waits this long each time to get it back.
_SWITCH_INTERVAL_S = 0.0002
# A full garbage collection stops every thread, for 0.2 s with 16,384 ranks. Their streams would trigger one every few
# seconds, so it runs on a timer instead.
_YOUNG_OBJECTS, _COLLECT_EVERY_S = 5000, 300
_WARN_BELOW_CONNECTIONS = 2048  # 16,384 ranks, at 8 a node


def run_analyzer(
    grpc: str,
    http: str,
    database: str | None,
    keep_days: float,
    access: Access,
    actions: Sequence[Action],
    public_url: str | None,
) -> int:
    addresses = Address(*split_address(grpc)), Address(*split_address(http))
    _raise_descriptor_limit()
    if (room := room_for_connections()) < _WARN_BELOW_CONNECTIONS:
        _log.warning("The limit on open files leaves room for only %d connections. Raise `ulimit -Hn` for more.", room)
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    supervisor = Supervisor()
    try:
        for address in addresses:  # first, or we could migrate the tables of an older analyzer that still runs
            check_free(address)
        store = Store(database or _default_database())
        server = Server(*addresses, store, keep_days, access, actions=actions, public_url=public_url)
    except StoreError as error:
        raise BadInput(f"cannot open the database: {error}. Check --db.") from error
    except CannotListen as error:
        raise BadInput(f"cannot listen on {error}. Choose another address with --grpc or --http.") from error
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS, 10, 2**31 - 1)
    scheme = "https" if access.tls else "http"
    _log.info("Analyzer ready: agents on %s, REST on %s://%s", server.grpc_address, scheme, server.http_address)
    _log.info("Status page: %s", server.page_url)
    supervisor.notify("READY=1")
    for second in itertools.count(1):
        if server.reviewing:
            supervisor.notify("WATCHDOG=1")
        if not server.running or supervisor.stopping.wait(1):
            break
        if second % _COLLECT_EVERY_S == 0:
            gc.collect()
    supervisor.notify("STOPPING=1")
    server.close()
    return 0 if supervisor.stopping.is_set() else 1


def _raise_descriptor_limit() -> None:
    """Raise the limit on open files. The usual 1,024 protects select(), which the analyzer never calls."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _default_database() -> str:
    folder = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "ccld"
    try:
        make_own_folder(folder)
    except OSError as error:
        raise BadInput(f"cannot create {folder} for the database: {error.strerror}. Pass --db.") from error
    return f"sqlite:///{folder / 'ccld.db'}"
