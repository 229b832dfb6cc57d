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
        list[Role] | None, Option(help="Put only this service's files, in their places under DIR. Repeat it for both.")
    ] = None,
) -> None:
    """Write the files for systemd, Slurm, Prometheus and Grafana.

    A file that you have edited is kept, and a later version goes beside it as NAME.new. Nothing is started.
    """
    from .._deploy import deploy

    deploy(directory, {role.value for role in install or ()})
