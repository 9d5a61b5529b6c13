"""`streamk plot`."""

from pathlib import Path
from typing import Annotated

import typer

from ..gpus import NAMED
from ..schedulers import POLICIES
from ..schedulers.drafts import drafting
from . import flags
from .figures import FIGURES, draw
from .outcomes import check_writable, reporting_errors

_FORMATS = ("png", "svg", "pdf")


def plot(
    figure: Annotated[str, typer.Argument(help=f"{', '.join(FIGURES)}.")] = "compare",
    files: Annotated[
        list[Path] | None,
        typer.Argument(help="Saved traces; for speedups and intensity, streamk bench's JSON."),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", dir_okay=False, help="PNG, SVG or PDF. By default streamk-FIGURE.png."
        ),
    ] = None,
    m: flags.Rows = None,
    n: flags.Columns = None,
    k: flags.Depth = None,
    dtype: flags.DtypeName = None,
    policy: Annotated[
        list[str] | None,
        typer.Option(help=f"auto, {', '.join(POLICIES)}. Repeat it for compare and sweep."),
    ] = None,
    splits: Annotated[
        int | None, typer.Option(min=1, help="Parts of a tile, for split_k and hybrid_one_tile.")
    ] = None,
    tile: flags.TileSides = None,
    workers: flags.Workers = None,
    gpu: Annotated[
        str | None, typer.Option(help=f"Plan for {', '.join(NAMED)}. By default h100.")
    ] = None,
    along: Annotated[
        str | None, typer.Option(help="sweep: the size that grows, m (the default), n or k.")
    ] = None,
    metric: Annotated[
        str | None, typer.Option(help="sweep: efficiency (the default) or time.")
    ] = None,
    classes: Annotated[
        list[str] | None, typer.Option("--class", help="speedups, intensity: only these classes.")
    ] = None,
    model: Annotated[
        str | None, typer.Option(help="errors: hopper (the default), ada, ampere or fp32.")
    ] = None,
    fast_accum: Annotated[
        bool, typer.Option("--fast-accum", help="errors: skip FP8's promotion to FP32.")
    ] = False,
) -> None:
    """Draw schedules, traces or benchmark results. Needs no GPU."""
    with reporting_errors():
        if figure not in FIGURES:
            raise ValueError(f"unknown figure {figure!r}; choose one of {', '.join(FIGURES)}")
        output = output or Path(f"streamk-{figure}.png")
        kind = output.suffix[1:].lower()
        if kind not in _FORMATS:
            raise ValueError(f"cannot write {output}: its name must end in .png, .svg or .pdf")
        check_writable(output, files or [])
        options: dict[str, object] = {"m": m, "n": n, "k": k, "dtype": dtype, "gpu": gpu}
        options["tile"] = flags.read_tile(tile)
        options |= {"policy": policy, "splits": splits, "workers": workers, "classes": classes}
        options |= {"along": along, "metric": metric, "model": model, "fast_accum": fast_accum}
        given = {name: value for name, value in options.items() if value not in (None, False)}
        drawn = draw(figure, files or [], given)
        with drafting(output) as draft:
            drawn.savefig(draft, format=kind)
    typer.echo(f"The figure is in {output}")
