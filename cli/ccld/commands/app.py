"""The Typer application with all commands. `ccld run` bypasses it, to start its job sooner."""

import os
import re
from typing import Annotated, Any

import typer
from typer import Option

from ..errors import BadInput
from ..run import options, start
from . import check, client, deploy, diagnose, env, services, simulate

# Typer exposes its UsageError class only as the base of BadParameter.
_UsageError: Any = typer.BadParameter.__base__
_app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
for _command in (services, env, check, client, diagnose, deploy, simulate):
    _app.add_typer(_command.app)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version as installed_version

        print(f"ccld {installed_version('ccld')}")
        raise typer.Exit


@_app.callback(epilog="\b\nExample:\n  ccld run -- torchrun --nproc-per-node 8 train.py")
def _ccld(
    context: typer.Context,
    version: Annotated[
        bool, Option("--version", is_eager=True, callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Name the rank that hangs or slows a distributed training job."""
    # numpy and gRPC read these when they are imported. A job must not inherit them.
    if context.invoked_subcommand != "run":
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # otherwise each core gets a thread, which spins
        os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # otherwise gRPC logs every lost connection


@_app.command(
    "run",
    help=options.SUMMARY,
    add_help_option=False,  # `ccld.run.options` parses all flags
    context_settings={"allow_extra_args": True, "ignore_unknown_options": True, "allow_interspersed_args": False},
)
def _run(context: typer.Context) -> None:
    start.run(context.args)


@_app.command("demo", epilog="\b\nExample:\n  ccld demo")
def _demo() -> None:
    """Run a small job with two faults, and watch ccld find them."""
    from ..demo.director import demo

    raise typer.Exit(demo())


def call() -> int:
    """Run the command that `sys.argv` names, and return its exit status."""
    try:
        status = _app(prog_name="ccld", standalone_mode=False)
    except _UsageError as error:
        context = getattr(error, "ctx", None)
        message = re.sub(r"(?<=\w)$", ".", error.format_message())  # not all of Typer's messages end in a full stop
        raise BadInput(f"{message} See `{context.command_path if context else 'ccld'} --help`.") from error
    except typer.Abort as error:
        raise KeyboardInterrupt from error
    return status if isinstance(status, int) else os.EX_OK
