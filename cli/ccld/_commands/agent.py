import logging
from typing import Annotated

import typer

from ccld_probe.agent.ring.location import DEFAULT_DIRECTORY

from .. import _messages, _terminal
from ._flags import AgentToken, ClientCert, ClientKey, Config, Host, RingDir, TlsCa, address

app = typer.Typer()


@app.command("agent", epilog="\b\nExample:\n  ccld agent --analyzer head-node:7770")
def _agent(
    analyzer: Annotated[str, address("CCLD_ANALYZER", "The analyzer's --grpc address.")],
    ring_dir: RingDir = None,
    host: Host = None,
    metrics: Annotated[
        str | None, address("CCLD_METRICS", "Serve the agent's own /metrics there. They name no job, and are open.")
    ] = None,
    agent_token_file: AgentToken = None,
    tls_ca: TlsCa = None,
    client_cert: ClientCert = None,
    client_key: ClientKey = None,
    config: Config = None,
) -> None:
    """Run this node's sidecar, which reports its ranks."""
    from .._agent_service import run_agent
    from .._secrets import agent_credentials

    credentials = agent_credentials(agent_token_file, tls_ca, client_cert, client_key)
    _messages.log_to_stderr(logging.INFO)
    _terminal.silence_grpc()
    raise typer.Exit(run_agent(analyzer, credentials, ring_dir or DEFAULT_DIRECTORY, host, metrics))
