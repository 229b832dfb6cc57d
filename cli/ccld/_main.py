"""The command line."""

import logging
import os
import sys
from typing import Annotated

import typer
from typer import Option

from . import _terminal
from ._commands import agent, analyzer, check, demo, deploy, diagnose, env, report, run, simulate, status
from ._errors import BadInput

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
    """Names the rank that hangs or slows a distributed training job."""


def main() -> None:
    _terminal.log_to_stderr(logging.WARNING)
    try:
        code = _app(prog_name="ccld", standalone_mode=False)
    except typer.TyperException as error:
        context = getattr(error, "ctx", None)
        hint = "" if isinstance(error, BadInput) else f" See `{context.command_path if context else 'ccld'} --help`."
        print(f"ccld: error: {_terminal.plain(error.format_message())}{hint}", file=sys.stderr)
        code = error.exit_code
    except (typer.Abort, KeyboardInterrupt):
        code = 130
    sys.exit(code if isinstance(code, int) else os.EX_OK)
