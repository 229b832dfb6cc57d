"""The flags of `ccld analyzer` and `ccld agent`."""

import logging
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from ccld_probe.agent.ring.location import DEFAULT_DIRECTORY

from ..output import messages
from ..settings import values
from .flags import AgentToken, Analyzer, ClientCert, ClientKey, Config, Host, RingDir, TlsCa, address, file, parsed

app = typer.Typer()


@app.command("analyzer", epilog="\b\nExample:\n  ccld analyzer --grpc 0.0.0.0:7770 --agent-token-file agent.token")
def _analyzer(
    grpc: Annotated[str, address("CCLD_GRPC", "The address that agents connect to.")] = "127.0.0.1:7770",
    http: Annotated[str, address("CCLD_HTTP", "The address of the status page, REST and /metrics.")] = "127.0.0.1:7771",
    db: Annotated[
        str | None,
        Option(envvar="CCLD_DB", metavar="URL", help="A SQLAlchemy URL. Default: SQLite in ~/.local/state/ccld."),
    ] = None,
    keep_days: Annotated[float, parsed("CCLD_KEEP_DAYS", values.days, "DAYS", "How long to keep ended jobs.")] = 30,
    webhook: Annotated[
        str | None, parsed("CCLD_WEBHOOK", values.url, "URL", "POST each new, changed or resolved diagnosis here.")
    ] = None,
    public_url: Annotated[
        str | None, parsed("CCLD_PUBLIC_URL", values.url, "URL", "The status page's address, as users reach it.")
    ] = None,
    agent_token_file: AgentToken = None,
    reader_token_file: Annotated[
        Path | None, file("CCLD_READER_TOKEN_FILE", "A file with the token that REST and /metrics require.")
    ] = None,
    tls_cert: Annotated[Path | None, file("CCLD_TLS_CERT", "Use TLS, with this server certificate.")] = None,
    tls_key: Annotated[Path | None, file("CCLD_TLS_KEY", "The private key of --tls-cert.")] = None,
    agent_ca: Annotated[Path | None, file("CCLD_AGENT_CA", "Require agent certificates from this CA.")] = None,
    reader_ca: Annotated[Path | None, file("CCLD_READER_CA", "Require reader certificates from this CA.")] = None,
    insecure: Annotated[
        bool, Option("--insecure", envvar="CCLD_INSECURE", help="Let anyone use an address that has no token or CA.")
    ] = False,
    config: Config = None,
) -> None:
    """Run the central service that diagnoses jobs."""
    from ccld_analyzer.actions.webhook import Webhook

    from ..services.analyzer import run_analyzer
    from ..services.security import Guard, access_for

    messages.log_to_stderr(logging.INFO)
    guard = Guard(agent_token_file, reader_token_file, tls_cert, tls_key, agent_ca, reader_ca, insecure)
    actions = [Webhook(webhook)] if webhook else []
    raise typer.Exit(run_analyzer(grpc, http, db, keep_days, access_for(guard, grpc, http), actions, public_url))


@app.command("agent", epilog="\b\nExample:\n  ccld agent --analyzer head-node:7770")
def _agent(
    analyzer: Analyzer,
    ring_dir: RingDir = None,
    host: Host = None,
    metrics: Annotated[
        str | None, address("CCLD_METRICS", "Serve the agent's /metrics here, open to anyone. It has no job data.")
    ] = None,
    agent_token_file: AgentToken = None,
    tls_ca: TlsCa = None,
    client_cert: ClientCert = None,
    client_key: ClientKey = None,
    config: Config = None,
) -> None:
    """Run the agent, which reports on this node's ranks."""
    from ..services.agent import run_agent
    from ..settings.secrets import agent_credentials

    credentials = agent_credentials(agent_token_file, tls_ca, client_cert, client_key)
    messages.log_to_stderr(logging.INFO)
    raise typer.Exit(run_agent(analyzer, credentials, ring_dir or DEFAULT_DIRECTORY, host, metrics))
