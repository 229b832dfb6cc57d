import logging
from typing import Annotated

import typer
from typer import Option

from ..output import messages
from ..settings import values
from .flags import AgentToken, Analyzer, ClientCert, ClientKey, Config, Job, TlsCa, parsed

app = typer.Typer()
_MAX_RANKS = 131_072  # with more, one process runs out of CPU time and TCP ports


@app.command(
    "simulate",
    epilog="\b\nExample:\n  ccld simulate --analyzer 127.0.0.1:7770 --ranks 1024 --fault not_entered --culprit 517",
)
def _simulate(
    analyzer: Analyzer,
    ranks: Annotated[int, Option(envvar="CCLD_RANKS", min=2, max=_MAX_RANKS, metavar="N", help="The job's size.")],
    fault: Annotated[
        str | None, Option(envvar="CCLD_FAULT", metavar="CLASS[/CAUSE]", help="The fault to inject, if any.")
    ] = None,
    culprit: Annotated[
        int | None, Option(envvar="CCLD_CULPRIT", min=0, metavar="RANK", help="The rank that has the fault.")
    ] = None,
    after: Annotated[float, parsed("CCLD_AFTER", values.delay, "SECONDS", "When the fault begins.")] = 20,
    seconds: Annotated[
        float | None, parsed("CCLD_SECONDS", values.seconds, "N", "End the job after N seconds, not at Ctrl-C.")
    ] = None,
    seed: Annotated[int, Option(envvar="CCLD_SEED", min=0, metavar="N", help="The random seed.")] = 0,
    job: Job = None,
    agent_token_file: AgentToken = None,
    tls_ca: TlsCa = None,
    client_cert: ClientCert = None,
    client_key: ClientKey = None,
    config: Config = None,
) -> None:
    """Report a simulated cluster to an analyzer."""
    from ..settings.secrets import agent_credentials
    from ..simulation.realtime import choose_fault, simulate

    messages.log_to_stderr(logging.INFO)
    credentials = agent_credentials(agent_token_file, tls_ca, client_cert, client_key)
    simulate(analyzer, credentials, ranks, choose_fault(ranks, fault, culprit, after, seed), seconds, seed, job)
