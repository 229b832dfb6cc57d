import typer

app = typer.Typer()


@app.command("demo", epilog="\b\nExample:\n  ccld demo")
def _demo() -> None:
    """Watch ccld name a slow rank and a stalled one in a real job."""
    from .._demo import demo

    raise typer.Exit(demo())
