from typing import Annotated

import typer
from typer import Argument, Option

from .flags import DEFAULT_URL, ClientCert, ClientKey, Config, Json, ReaderToken, TlsCa, Url

app = typer.Typer()


@app.command("report", epilog="\b\nExample:\n  ccld report --url http://head-node:7771 slurm-8841.0")
def _report(
    key: Annotated[str, Argument(metavar="JOB", help="The job, as `ccld status` lists it.")],
    url: Url = DEFAULT_URL,
    token_file: ReaderToken = None,
    tls_ca: TlsCa = None,
    client_cert: ClientCert = None,
    client_key: ClientKey = None,
    as_json: Json = False,
    attempt: Annotated[int | None, Option(min=0, metavar="N", help="Which attempt. Default: the latest.")] = None,
    communicator: Annotated[
        str | None, Option(metavar="NAME", help="List only this communicator's bandwidths.")
    ] = None,
    config: Config = None,
) -> None:
    """Show where a job's time goes, and what is worth fixing."""
    from ..client.api import Api
    from ..client.report import report_time

    report_time(Api(url, token_file, tls_ca, client_cert, client_key), key, attempt, communicator, as_json=as_json)
