import typer

app = typer.Typer()


@app.command("demo", epilog="\b\nExample:\n  ccld demo")
def _demo() -> None:
    """Run a small job, inject two faults, and watch ccld name them."""
    from ..demo.director import demo

    raise typer.Exit(demo())
