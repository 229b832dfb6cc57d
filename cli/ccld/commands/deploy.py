from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

app = typer.Typer()


class Role(StrEnum):
    agent = "agent"
    analyzer = "analyzer"


@app.command(
    "deploy",
    epilog="\b\nExample:\n"
    "  ccld deploy ./ccld-files           # to read, or for your configuration tool\n"
    "  ccld deploy --install analyzer /   # as root, on the head node\n"
    "  ccld deploy --install agent /      # as root, on each node",
)
def _deploy(
    directory: Annotated[
        Path, Argument(metavar="DIR", help="Where to write. With --install, the system's root: usually /.")
    ],
    install: Annotated[
        list[Role] | None, Option(help="Install this service's files at their system paths under DIR. Repeatable.")
    ] = None,
    runbook_url: Annotated[
        str | None, Option(metavar="URL", help="The runbook that alerts link to. Default: the copy in DIR/prometheus.")
    ] = None,
) -> None:
    """Write the files for systemd, Slurm, Prometheus and Grafana.

    If you have edited a file, it is kept, and the new version is written as NAME.new. No service is started.
    """
    from ..deploy.install import deploy

    deploy(directory, {role.value for role in install or ()}, runbook_url)
