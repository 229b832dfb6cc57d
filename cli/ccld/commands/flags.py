"""The options that several commands share, and functions that declare an option in one line."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from ..run.options import OPTIONS
from ..settings import config, values


def parsed(variable: str, parse: Callable[[str], Any], metavar: str, help: str) -> Any:
    """Declare an option that can also be set by an environment variable, and whose value `parse` validates."""

    def parser(text: str) -> Any:
        try:
            return parse(text)
        except values.BadValue as error:
            raise typer.BadParameter(str(error)) from error

    return Option(envvar=variable, parser=parser, metavar=metavar, help=help)


def address(variable: str, help: str) -> Any:
    return parsed(variable, values.address, "HOST:PORT", help)


def file(variable: str, help: str) -> Any:
    return Option(envvar=variable, metavar="FILE", help=help)


def _same_as_run(name: str) -> Any:
    """Declare an option with the variable, parser and help text that it has in `ccld run`."""
    return parsed(f"CCLD_{name.upper()}", *OPTIONS[name])


def _load_config(context: typer.Context, path: Path | None) -> None:
    if path is not None:
        context.default_map = dict(config.read_config(path))


Config = Annotated[
    Path | None,
    Option(envvar="CCLD_CONFIG", metavar="FILE", is_eager=True, callback=_load_config, help="A TOML file of options."),
]
RingDir = Annotated[Path | None, _same_as_run("ring_dir")]
Job = Annotated[str | None, _same_as_run("job")]
Host = Annotated[str | None, _same_as_run("host")]
AgentToken = Annotated[Path | None, _same_as_run("agent_token_file")]
TlsCa = Annotated[Path | None, _same_as_run("tls_ca")]
ClientCert = Annotated[Path | None, _same_as_run("client_cert")]
ClientKey = Annotated[Path | None, _same_as_run("client_key")]
Analyzer = Annotated[str, address("CCLD_ANALYZER", "The analyzer's --grpc address.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
