import logging
from typing import Annotated

import typer

from ccld_probe.agent.ring.location import DEFAULT_DIRECTORY

from ..output import messages
from ..settings.libraries import configure_libraries
from .flags import AgentToken, Analyzer, ClientCert, ClientKey, Config, Host, RingDir, TlsCa, address

app = typer.Typer()


@app.command("agent", epilog="\b\nExample:\n  ccld agent --analyzer head-node:7770")
def _agent(
    analyzer: Analyzer,
    ring_dir: RingDir = None,
    host: Host = None,
    metrics: Annotated[
        str | None,
        address("CCLD_METRICS", "Serve the agent's own /metrics here, with no authentication. They name no job."),
    ] = None,
    agent_token_file: AgentToken = None,
    tls_ca: TlsCa = None,
    client_cert: ClientCert = None,
    client_key: ClientKey = None,
    config: Config = None,
) -> None:
    """Run the agent, which reports this node's ranks to the analyzer."""
    configure_libraries()
    from ..services.agent import run_agent
    from ..settings.secrets import agent_credentials

    credentials = agent_credentials(agent_token_file, tls_ca, client_cert, client_key)
    messages.log_to_stderr(logging.INFO)
    raise typer.Exit(run_agent(analyzer, credentials, ring_dir or DEFAULT_DIRECTORY, host, metrics))
