"""The command line. torch and matplotlib are imported inside the commands, so --help is quick."""

import typer

from . import bench, plot, run

app = typer.Typer(
    help="Scheduled GEMM: Stream-K, data-parallel and hybrid.",
    no_args_is_help=True,
    add_completion=False,
)
for command in (run.run, plot.plot, bench.bench):
    app.command()(command)
