"""`streamk bench`."""

import json
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import track

from ..bench.classes import CLASSES
from ..bench.shapes import read_shapes
from ..schedulers.drafts import drafting
from . import flags
from .outcomes import check_writable, reporting_errors

_OWN_CLASS = "shapes"


def bench(
    classes: Annotated[
        list[str] | None,
        typer.Argument(help=f"Any of {', '.join(CLASSES)}. All, unless --shapes is given."),
    ] = None,
    shapes: Annotated[
        Path | None,
        typer.Option(help="Your own: a CSV file with columns m, n, k, and maybe dtype and layout."),
    ] = None,
    seed: Annotated[int, typer.Option(help="Draws the shapes and the data.")] = 0,
    count: Annotated[int, typer.Option(min=1, help="Shapes to draw from each class.")] = 24,
    output: Annotated[
        Path, typer.Option("--output", "-o", dir_okay=False, help="Where the JSON results go.")
    ] = Path("streamk-bench.json"),
) -> None:
    """Time streamk.matmul against stock PyTorch, on classes of shapes or on your own."""
    with reporting_errors():
        names = list(dict.fromkeys(classes or (() if shapes else CLASSES)))
        if unknown := [name for name in names if name not in CLASSES]:
            raise ValueError(f"unknown class {unknown[0]!r}; choose from {', '.join(CLASSES)}")
        check_writable(output, [shapes] if shapes else [])
        cases = [
            (name, shape, CLASSES[name].setup)
            for name in names
            for shape in CLASSES[name].shapes(name, seed, count)
        ]
        if shapes:
            cases += [(_OWN_CLASS, *case) for case in read_shapes(shapes)]
        import torch

        from ..bench import report
        from ..bench.duel import Result, run_case

        device = flags.best_device()
        if device.type != "cuda" and set(names) - {"host"}:
            raise ValueError("only the host class and --shapes can be timed without an NVIDIA GPU")
        if device.type != "cuda" and shapes:
            typer.echo(f"Note: {flags.WITHOUT_GPU}", err=True)
        torch.manual_seed(seed)
        results: dict[str, list[Result]] = {}
        for name, shape, setup in track(cases, "Checking and timing", console=Console(stderr=True)):
            results.setdefault(name, []).append(run_case(shape, setup, device))
            # A finished graph's pool is not reused until it is handed back.
            torch.cuda.empty_cache()
        if shapes:
            Console().print(report.to_rows(results[_OWN_CLASS]), "")
        Console().print(report.to_table(results))
        with drafting(output) as draft:
            draft.write_text(json.dumps(report.to_json(results, seed, device), indent=1) + "\n")
    typer.echo(f"Results are in {output}")
