import logging
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from .. import _messages, _options, _terminal
from ._flags import AgentToken, Config, address, file

app = typer.Typer()


@app.command("analyzer", epilog="\b\nExample:\n  ccld analyzer --grpc 0.0.0.0:7770 --agent-token-file agent.token")
def _analyzer(
    grpc: Annotated[str, address("CCLD_GRPC", "Where agents connect.")] = "127.0.0.1:7770",
    http: Annotated[str, address("CCLD_HTTP", "Where to serve the page, REST and /metrics.")] = "127.0.0.1:7771",
    db: Annotated[
        str | None,
        Option(envvar="CCLD_DB", metavar="URL", help="SQLAlchemy's URL. Unless given, ~/.local/state/ccld/ccld.db."),
    ] = None,
    keep_days: Annotated[
        float,
        Option(envvar="CCLD_KEEP_DAYS", parser=_options.days, metavar="DAYS", help="How long ended jobs are kept."),
    ] = 30,
    webhook: Annotated[
        str | None,
        Option(
            envvar="CCLD_WEBHOOK",
            parser=_options.url,
            metavar="URL",
            help="Post each diagnosis here as it opens, changes and resolves.",
        ),
    ] = None,
    public_url: Annotated[
        str | None,
        Option(
            envvar="CCLD_PUBLIC_URL",
            parser=_options.url,
            metavar="URL",
            help="The status page's address as people reach it, for `ccld run` to print.",
        ),
    ] = None,
    agent_token_file: AgentToken = None,
    reader_token_file: Annotated[
        Path | None, file("CCLD_READER_TOKEN_FILE", "The token that REST and /metrics ask for.")
    ] = None,
    tls_cert: Annotated[
        Path | None, file("CCLD_TLS_CERT", "Serve both addresses over TLS, with this certificate.")
    ] = None,
    tls_key: Annotated[Path | None, file("CCLD_TLS_KEY", "That certificate's private key.")] = None,
    agent_ca: Annotated[Path | None, file("CCLD_AGENT_CA", "Ask agents for a certificate from this CA.")] = None,
    reader_ca: Annotated[Path | None, file("CCLD_READER_CA", "Ask readers for a certificate from this CA.")] = None,
    insecure: Annotated[
        bool,
        Option("--insecure", envvar="CCLD_INSECURE", help="Where there is no token or CA, admit all users and hosts."),
    ] = False,
    config: Config = None,
) -> None:
    """Run the central service, which diagnoses jobs."""
    from .._analyzer_service import run_analyzer
    from .._guard import Guard, access_for

    _messages.log_to_stderr(logging.INFO)
    _terminal.silence_grpc()
    guard = Guard(
        agent_token_file=agent_token_file,
        reader_token_file=reader_token_file,
        tls_cert=tls_cert,
        tls_key=tls_key,
        agent_ca=agent_ca,
        reader_ca=reader_ca,
        insecure=insecure,
    )
    raise typer.Exit(run_analyzer(grpc, http, db, keep_days, access_for(guard, grpc, http), webhook, public_url))
