"""Options that several commands have."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from ccld_probe.agent.ring.location import DEFAULT_DIRECTORY

from .. import _config, _options


def _load_config(context: typer.Context, path: Path | None) -> None:
    if path is not None:
        context.default_map = dict(_config.read_config(path))


def address(variable: str, meaning: str) -> Any:
    return Option(envvar=variable, parser=_options.address, metavar="HOST:PORT", help=meaning)


def file(variable: str, meaning: str) -> Any:
    return Option(envvar=variable, metavar="FILE", help=meaning)


Config = Annotated[
    Path | None,
    Option(envvar="CCLD_CONFIG", metavar="FILE", is_eager=True, callback=_load_config, help="A TOML file of options."),
]
RingDir = Annotated[
    Path | None,
    Option(envvar="CCLD_RING_DIR", metavar="DIR", help=f"Where ranks keep their rings. Usually {DEFAULT_DIRECTORY}."),
]
Job = Annotated[
    str | None, Option(envvar="CCLD_JOB", parser=_options.job_name, metavar="NAME", help="The job's key and name.")
]
Host = Annotated[
    str | None,
    Option(
        envvar="CCLD_HOST", metavar="NAME", help="This node's name in verdicts, if the scheduler has another for it."
    ),
]
AgentToken = Annotated[Path | None, file("CCLD_AGENT_TOKEN_FILE", "The token that agents show to the analyzer.")]
TlsCa = Annotated[Path | None, file("CCLD_TLS_CA", "Use TLS, and trust an analyzer that this CA has signed.")]
ClientCert = Annotated[Path | None, file("CCLD_CLIENT_CERT", "The certificate to show, for mutual TLS.")]
ClientKey = Annotated[Path | None, file("CCLD_CLIENT_KEY", "That certificate's private key.")]
Url = Annotated[str, Option(envvar="CCLD_URL", help="The analyzer's HTTP address.")]
DEFAULT_URL = "http://127.0.0.1:7771"
ReaderToken = Annotated[Path | None, file("CCLD_TOKEN_FILE", "The readers' token.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
