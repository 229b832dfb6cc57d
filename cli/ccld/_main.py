"""The command line. Each command imports what it needs only when it runs, so that `ccld run` starts a job at once."""

import logging
import os
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from ccld_probe.agent._location import DEFAULT_DIRECTORY

from . import _options, _terminal
from ._errors import BadInput

_app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
# The keys of the TOML file.
_CONFIGURABLE = (
    *("analyzer", "db", "grpc", "hang_after", "host", "http", "insecure", "job", "on_hang", "report"),
    *("ring_dir", "token_file", "url"),
)


class _OnHang(StrEnum):
    REPORT = "report"
    STOP = "stop"


def _load_config(context: typer.Context, path: Path | None) -> None:
    if path is not None:
        context.default_map = dict(_options.read_config(path, _CONFIGURABLE))


def _address(variable: str, meaning: str) -> Any:
    return Option(envvar=variable, parser=_options.address, metavar="HOST:PORT", help=meaning)


_Config = Annotated[
    Path | None,
    Option(envvar="CCLD_CONFIG", metavar="FILE", is_eager=True, callback=_load_config, help="A TOML file of options."),
]
_RingDir = Annotated[
    Path | None,
    Option(envvar="CCLD_RING_DIR", metavar="DIR", help=f"Where ranks keep their rings. Usually {DEFAULT_DIRECTORY}."),
]
_Host = Annotated[
    str | None,
    Option(
        envvar="CCLD_HOST", metavar="NAME", help="This node's name in verdicts, if the scheduler has another for it."
    ),
]


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version as installed_version

        print(f"ccld {installed_version('ccld')}")
        raise typer.Exit


@_app.callback(epilog="\b\nExample:\n  ccld run -- torchrun --nproc-per-node 8 train.py")
def _ccld(
    version: Annotated[
        bool, Option("--version", is_eager=True, callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Names the rank that hangs or slows a distributed training job."""


@_app.command(
    "run",
    context_settings={"allow_interspersed_args": False},
    epilog="\b\nExample:\n  ccld run --report ccld.json -- torchrun --nproc-per-node 8 train.py",
)
def _run(
    command: Annotated[list[str], Argument(metavar="-- COMMAND...")],
    analyzer: Annotated[
        str | None, _address("CCLD_ANALYZER", "The analyzer to report to. A job on several nodes needs one.")
    ] = None,
    job: Annotated[
        str | None, Option(envvar="CCLD_JOB", parser=_options.job_name, metavar="NAME", help="The job's key and name.")
    ] = None,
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
    ring_dir: _RingDir = None,
    host: _Host = None,
    config: _Config = None,
) -> None:
    """Run a command, and watch every rank that it starts.

    Verdicts go to standard error. Signals are passed on, and the exit status is the command's.
    """
    from ._run import run
    from ._run_options import RunOptions

    options = RunOptions(
        analyzer=analyzer,
        job=job,
        report=report,
        hang_after_s=hang_after,
        stop_on_hang=on_hang is _OnHang.STOP,
        ring_dir=ring_dir,
        host=host,
    )
    raise typer.Exit(run(command, options))


@_app.command("analyzer", epilog="\b\nExample:\n  ccld analyzer --grpc 0.0.0.0:7770 --insecure")
def _analyzer(
    grpc: Annotated[str, _address("CCLD_GRPC", "Where agents connect.")] = "127.0.0.1:7770",
    http: Annotated[str, _address("CCLD_HTTP", "Where REST and /metrics are served.")] = "127.0.0.1:7771",
    db: Annotated[
        str | None,
        Option(envvar="CCLD_DB", metavar="URL", help="SQLAlchemy's URL. Unless given, ~/.local/state/ccld/ccld.db."),
    ] = None,
    insecure: Annotated[
        bool, Option("--insecure", envvar="CCLD_INSECURE", help="Listen beyond loopback, with no authentication.")
    ] = False,
    config: _Config = None,
) -> None:
    """Run the central service, which diagnoses jobs."""
    from ._services import run_analyzer

    _terminal.log_to_stderr(logging.INFO)
    _terminal.silence_grpc()
    raise typer.Exit(run_analyzer(grpc, http, db, insecure=insecure))


@_app.command("agent", epilog="\b\nExample:\n  ccld agent --analyzer head-node:7770")
def _agent(
    analyzer: Annotated[str, _address("CCLD_ANALYZER", "The analyzer's --grpc address.")],
    ring_dir: _RingDir = None,
    host: _Host = None,
    config: _Config = None,
) -> None:
    """Run this node's sidecar, which reports its ranks."""
    from ._services import run_agent

    _terminal.log_to_stderr(logging.INFO)
    _terminal.silence_grpc()
    raise typer.Exit(run_agent(analyzer, ring_dir or DEFAULT_DIRECTORY, host))


@_app.command("env", epilog='\b\nExample:\n  eval "$(ccld env)" && torchrun --nproc-per-node 8 train.py')
def _env(
    install: Annotated[
        Path | None, Option(metavar="DIR", help="First copy the in-process probe here, to mount into containers.")
    ] = None,
    ring_dir: _RingDir = None,
    config: _Config = None,
) -> None:
    """Print the export lines that turn the probes on."""
    from . import _environment

    probe = _environment.install(install) if install else _environment.PROBE
    print("\n".join(_environment.export_lines(probe, ring_dir)))


@_app.command("status", epilog="\b\nExample:\n  ccld status --url http://head-node:7771 slurm-8841.0")
def _status(
    key: Annotated[str | None, Argument(metavar="[JOB]", help="Show this job, with its past diagnoses.")] = None,
    url: Annotated[str, Option(envvar="CCLD_URL", help="The analyzer's HTTP address.")] = "http://127.0.0.1:7771",
    token_file: Annotated[
        Path | None, Option(envvar="CCLD_TOKEN_FILE", metavar="FILE", help="Send this file's text as a bearer token.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    config: _Config = None,
) -> None:
    """Show jobs and their diagnoses, from a running analyzer."""
    from ._status import status

    status(url, token_file, key, as_json=as_json)


@_app.command("demo", epilog="\b\nExample:\n  ccld demo")
def _demo() -> None:
    """Watch ccld name a slow rank and a stalled one in a real job."""
    from ._demo import demo

    raise typer.Exit(demo())


def main() -> None:
    _terminal.log_to_stderr(logging.WARNING)
    try:
        status = _app(prog_name="ccld", standalone_mode=False)
    except typer.TyperException as error:
        context = getattr(error, "ctx", None)
        hint = "" if isinstance(error, BadInput) else f" See `{context.command_path if context else 'ccld'} --help`."
        print(f"ccld: error: {_terminal.plain(error.format_message())}{hint}", file=sys.stderr)
        status = error.exit_code
    except (typer.Abort, KeyboardInterrupt):
        status = 130
    sys.exit(status if isinstance(status, int) else os.EX_OK)
