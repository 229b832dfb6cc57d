from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from ccld_probe.agent._credentials import NO_CREDENTIALS

from .. import _options
from ._flags import AgentToken, ClientCert, ClientKey, Config, Host, Job, RingDir, TlsCa, address

app = typer.Typer()


class _OnHang(StrEnum):
    REPORT = "report"
    STOP = "stop"


@app.command(
    "run",
    context_settings={"allow_interspersed_args": False},
    epilog="\b\nExample:\n  ccld run --report ccld.json -- torchrun --nproc-per-node 8 train.py",
)
def _run(
    command: Annotated[list[str], Argument(metavar="-- COMMAND...")],
    analyzer: Annotated[
        str | None, address("CCLD_ANALYZER", "The analyzer to report to. A job on several nodes needs one.")
    ] = None,
    job: Job = None,
    report: Annotated[
        Path | None, Option(envvar="CCLD_REPORT", metavar="FILE", help="Keep the report in this file, as JSON.")
    ] = None,
    hang_after: Annotated[
        float | None,
        Option(
            envvar="CCLD_HANG_AFTER",
            parser=_options.seconds,
            metavar="SECONDS",
            help="When a stall becomes critical. 300 unless given.",
        ),
    ] = None,
    on_hang: Annotated[
        _OnHang,
        Option(
            envvar="CCLD_ON_HANG",
            help="With stop, a critical hang saves its evidence and ends the job with status 124.",
        ),
    ] = _OnHang.REPORT,
    ring_dir: RingDir = None,
    host: Host = None,
    agent_token_file: AgentToken = None,
    tls_ca: TlsCa = None,
    client_cert: ClientCert = None,
    client_key: ClientKey = None,
    config: Config = None,
) -> None:
    """Run a command, and watch every rank that it starts.

    Verdicts go to standard error. Signals are passed on, and the exit status is the command's.
    """
    from .._run import run
    from .._run_options import RunOptions
    from .._secrets import agent_credentials

    options = RunOptions(
        analyzer=analyzer,
        credentials=agent_credentials(agent_token_file, tls_ca, client_cert, client_key)
        if analyzer
        else NO_CREDENTIALS,
        job=job,
        report=report,
        hang_after_s=hang_after,
        stop_on_hang=on_hang is _OnHang.STOP,
        ring_dir=ring_dir,
        host=host,
    )
    raise typer.Exit(run(command, options))
