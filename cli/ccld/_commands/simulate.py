import logging
from typing import Annotated

import typer
from typer import Option

from .. import _messages, _options, _terminal
from ._flags import AgentToken, ClientCert, ClientKey, Config, Job, TlsCa, address

app = typer.Typer()


@app.command(
    "simulate",
    epilog="\b\nExample:\n  ccld simulate --analyzer 127.0.0.1:7770 --ranks 1024 --fault not_entered --culprit 517",
)
def _simulate(
    analyzer: Annotated[str, address("CCLD_ANALYZER", "The analyzer's --grpc address.")],
    ranks: Annotated[int, Option(envvar="CCLD_RANKS", metavar="N", help="How many ranks the job has.")],
    fault: Annotated[
        str | None, Option(envvar="CCLD_FAULT", metavar="CLASS[/CAUSE]", help="The fault to inject, if any.")
    ] = None,
    culprit: Annotated[
        int | None, Option(envvar="CCLD_CULPRIT", min=0, metavar="RANK", help="The rank that has the fault.")
    ] = None,
    after: Annotated[
        float, Option(envvar="CCLD_AFTER", parser=_options.delay, metavar="SECONDS", help="When the fault begins.")
    ] = 20,
    seconds: Annotated[
        float | None,
        Option(
            "--seconds",
            envvar="CCLD_SECONDS",
            parser=_options.seconds,
            metavar="SECONDS",
            help="How long the job runs. Unless given, until it is interrupted.",
        ),
    ] = None,
    seed: Annotated[int, Option(envvar="CCLD_SEED", min=0, metavar="N", help="The seed of the noise.")] = 0,
    job: Job = None,
    agent_token_file: AgentToken = None,
    tls_ca: TlsCa = None,
    client_cert: ClientCert = None,
    client_key: ClientKey = None,
    config: Config = None,
) -> None:
    """Report a simulated cluster to an analyzer, on one stream for each 8 ranks."""
    from .._secrets import agent_credentials

    credentials = agent_credentials(agent_token_file, tls_ca, client_cert, client_key)
    _messages.log_to_stderr(logging.INFO)
    _terminal.silence_grpc()
    from .._services import keep_numpy_on_one_core

    keep_numpy_on_one_core()
    from .._simulate import simulate

    status = simulate(
        analyzer,
        ranks,
        fault=fault,
        culprit=culprit,
        after_s=after,
        seconds=seconds,
        seed=seed,
        job=job,
        credentials=credentials,
    )
    raise typer.Exit(status)
