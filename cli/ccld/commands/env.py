from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from .flags import Config, RingDir

app = typer.Typer()


@app.command("env", epilog='\b\nExample:\n  eval "$(ccld env)" && torchrun --nproc-per-node 8 train.py')
def _env(
    install: Annotated[
        Path | None, Option(metavar="DIR", help="First copy the probe to DIR, which you can mount into containers.")
    ] = None,
    ring_dir: RingDir = None,
    config: Config = None,
) -> None:
    """Print the shell `export` lines that turn the probe on."""
    from .. import environment

    probe = environment.install(install) if install else environment.PROBE
    print("\n".join(environment.export_lines(probe, ring_dir)))
