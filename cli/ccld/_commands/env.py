from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from ._flags import Config, RingDir

app = typer.Typer()


@app.command("env", epilog='\b\nExample:\n  eval "$(ccld env)" && torchrun --nproc-per-node 8 train.py')
def _env(
    install: Annotated[
        Path | None, Option(metavar="DIR", help="First copy the in-process probe here, to mount into containers.")
    ] = None,
    ring_dir: RingDir = None,
    config: Config = None,
) -> None:
    """Print the export lines that turn the probes on."""
    from .. import _environment

    probe = _environment.install(install) if install else _environment.PROBE
    print("\n".join(_environment.export_lines(probe, ring_dir)))
