"""Lists `ccld run` in `ccld --help`. Its flags are declared in `ccld.run.options`, which does not need Typer."""

import typer

from ..run import options, start

app = typer.Typer()


@app.command(
    "run",
    help=options.SUMMARY,
    add_help_option=False,
    context_settings={"allow_extra_args": True, "ignore_unknown_options": True, "allow_interspersed_args": False},
)
def _run(context: typer.Context) -> None:
    start.run(context.args)
