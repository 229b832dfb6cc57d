"""The Typer application with all commands.

`ccld run` normally bypasses it, to start its job without importing Typer.
"""

import os
from typing import Annotated, Any

import typer
from typer import Option

from ..errors import BadInput
from . import agent, analyzer, check, demo, deploy, diagnose, env, report, run, simulate, status

# Typer exposes its UsageError class only as the base of BadParameter.
_UsageError: Any = typer.BadParameter.__base__
_app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
for _command in (run, analyzer, agent, env, check, status, report, diagnose, deploy, simulate, demo):
    _app.add_typer(_command.app)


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
    """Name the rank that hangs or slows a distributed training job."""


def call() -> int:
    """Run the command that `sys.argv` names, and return its exit status."""
    try:
        status = _app(prog_name="ccld", standalone_mode=False)
    except _UsageError as error:
        context = getattr(error, "ctx", None)
        hint = f"See `{context.command_path if context else 'ccld'} --help`."
        raise BadInput(f"{error.format_message()} {hint}") from error
    except typer.Abort as error:
        raise KeyboardInterrupt from error
    return status if isinstance(status, int) else os.EX_OK
