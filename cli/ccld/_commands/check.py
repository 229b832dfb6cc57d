from typing import Annotated, Any

import typer
from typer import Option
from typer.core import TyperCommand

from ccld_probe.agent.ring.location import DEFAULT_DIRECTORY

from .. import _terminal
from ._flags import AgentToken, ClientCert, ClientKey, Config, Host, RingDir, TlsCa, address

app = typer.Typer()


class _HealthFirst(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Handle --health before --config and the variables, so that a bad setting cannot fail a scheduler's check."""
        return super().parse_args(ctx, [*(flag for flag in ("--help", "--health") if flag in args), *args])


def _check_health(asked: bool) -> None:
    if asked:
        from .._check._health import check_health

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
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    passive: Annotated[
        bool, Option("--passive", envvar="CCLD_PASSIVE", help="Launch nothing: no CUDA context, and no kernel.")
    ] = False,
    ring_dir: RingDir = None,
    analyzer: Annotated[str | None, address("CCLD_ANALYZER", "The analyzer's --grpc address, to try it.")] = None,
    host: Host = None,
    agent_token_file: AgentToken = None,
    tls_ca: TlsCa = None,
    client_cert: ClientCert = None,
    client_key: ClientKey = None,
    config: Config = None,
) -> None:
    """Test this node's set-up before a job. Exits with 1 if a check fails."""
    from ccld_probe.agent._credentials import NO_CREDENTIALS

    from .._secrets import agent_credentials
    from .._services import keep_numpy_on_one_core

    files = agent_token_file, tls_ca, client_cert, client_key
    credentials = agent_credentials(*files) if analyzer else NO_CREDENTIALS
    _terminal.silence_grpc()
    keep_numpy_on_one_core()
    from .._check._checks import check_node
    from .._check._output import print_outcome

    outcome = check_node((ring_dir or DEFAULT_DIRECTORY).absolute(), analyzer, credentials, passive=passive)
    print_outcome(outcome, host, as_json=as_json)
    raise typer.Exit(0 if outcome.ok else 1)
