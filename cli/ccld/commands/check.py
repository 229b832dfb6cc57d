from typing import Annotated, Any

import typer
from typer import Option
from typer.core import TyperCommand

from ccld_probe.agent.ring.location import DEFAULT_DIRECTORY

from .flags import AgentToken, ClientCert, ClientKey, Config, Host, Json, RingDir, TlsCa, address

app = typer.Typer()


class _HealthFirst(TyperCommand):
    """Parses --health before --config and the variables, so that a bad setting cannot fail a scheduler's check."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, [*(flag for flag in ("--help", "--health") if flag in args), *args])


def _check_health(asked: bool) -> None:
    if asked:
        from ..check.health import check_health

        raise typer.Exit(check_health())


@app.command(
    "check",
    cls=_HealthFirst,
    epilog="\b\nExample:\n  ccld check\n  ccld check --passive --json --analyzer head-node:7770\n  ccld check --health",
)
def _check(
    health: Annotated[
        bool,
        Option(
            "--health",
            is_eager=True,
            callback=_check_health,
            help="For schedulers: check only the hardware, print one line, and exit with 1 only for a fault. "
            "Other options are ignored.",
        ),
    ] = False,
    as_json: Json = False,
    passive: Annotated[
        bool, Option("--passive", envvar="CCLD_PASSIVE", help="Do not create a CUDA context or launch a kernel.")
    ] = False,
    ring_dir: RingDir = None,
    analyzer: Annotated[
        str | None, address("CCLD_ANALYZER", "Test the connection to this analyzer (its --grpc address).")
    ] = None,
    host: Host = None,
    agent_token_file: AgentToken = None,
    tls_ca: TlsCa = None,
    client_cert: ClientCert = None,
    client_key: ClientKey = None,
    config: Config = None,
) -> None:
    """Test whether this node is ready for a job. Exits with 1 if a check fails."""
    from ccld_probe.agent.uplink.credentials import NO_CREDENTIALS

    from ..check.node import check_node
    from ..check.summary import print_outcome
    from ..settings.secrets import agent_credentials

    credentials = agent_credentials(agent_token_file, tls_ca, client_cert, client_key) if analyzer else NO_CREDENTIALS
    outcome = check_node((ring_dir or DEFAULT_DIRECTORY).absolute(), analyzer, credentials, passive=passive)
    print_outcome(outcome, host, as_json=as_json)
    raise typer.Exit(0 if outcome.ok else 1)
