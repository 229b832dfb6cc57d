"""The flags of `ccld status` and `ccld report`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from ..errors import BadInput
from ..settings import values
from .flags import ClientCert, ClientKey, Config, Json, TlsCa, file, parsed

app = typer.Typer()
Url = Annotated[str, Option("--url", envvar="CCLD_URL", metavar="URL", help="The analyzer's HTTP address.")]
DEFAULT_URL = "http://127.0.0.1:7771"
ReaderToken = Annotated[Path | None, file("CCLD_TOKEN_FILE", "A file with the readers' token for the analyzer.")]


@app.command(
    "status",
    epilog="\b\nExample:\n  ccld status --url http://head-node:7771 slurm-8841.0\n"
    "  bad=$(sinfo -ahNo %N | sort -u | grep -Fx \"$(ccld status --exclude | tr , '\\n')\" | paste -sd,)\n"
    '  sbatch --exclude="$bad" train.sbatch',
)
def _status(
    key: Annotated[str | None, Argument(metavar="[JOB]", help="Show this job, with its past diagnoses.")] = None,
    url: Url = DEFAULT_URL,
    token_file: ReaderToken = None,
    tls_ca: TlsCa = None,
    client_cert: ClientCert = None,
    client_key: ClientKey = None,
    as_json: Json = False,
    hosts: Annotated[bool, Option("--hosts", help="List blamed hosts instead of jobs.")] = False,
    exclude: Annotated[
        bool, Option("--exclude", help="Print the hosts that should be drained, as a list for Slurm's --exclude.")
    ] = False,
    days: Annotated[float, parsed("CCLD_DAYS", values.days, "N", "How many days --hosts and --exclude cover.")] = 7,
    config: Config = None,
) -> None:
    """Show jobs and their diagnoses, from a running analyzer."""
    from ..client.api import Api
    from ..client.status import print_exclude_list, print_hosts, print_jobs

    if key is not None and (hosts or exclude):
        raise BadInput("--hosts and --exclude cover all jobs. Leave JOB out.")
    if exclude and (hosts or as_json):
        raise BadInput("--exclude prints a plain list for Slurm. For a table or JSON, give --hosts instead.")
    api = Api(url, token_file, tls_ca, client_cert, client_key)
    if exclude:
        print_exclude_list(api, days)
    elif hosts:
        print_hosts(api, days, as_json=as_json)
    else:
        print_jobs(api, key, as_json=as_json)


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
