"""`streamk bench`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer
from rich.console import Console
from rich.progress import track

from ..bench.classes import CLASSES, AnySetup
from ..bench.draws import AnyShape, Batch, Routed, Step
from ..bench.results import Result
from ..bench.shapes import read_shapes
from ..explanation import sides
from ..schedulers.drafts import drafting
from . import flags
from .outcomes import EXPECTED_ERRORS, check_writable, reporting_errors

if TYPE_CHECKING:
    import torch

_OWN_CLASS = "shapes"


class _Case(NamedTuple):
    name: str  # of its class
    shape: AnyShape
    setup: AnySetup
    origin: str  # for an error to name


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
    """Time streamk against stock PyTorch, on classes of shapes or on your own."""
    with reporting_errors():
        names = list(dict.fromkeys(classes or (() if shapes else CLASSES)))
        if unknown := [name for name in names if name not in CLASSES]:
            raise ValueError(f"unknown class {unknown[0]!r}; choose from {', '.join(CLASSES)}")
        check_writable(output, [shapes] if shapes else [])
        cases = [
            _Case(name, shape, CLASSES[name].setup, f"class {name}")
            for name in names
            for shape in CLASSES[name].shapes(name, seed, count)
        ]
        if shapes:
            cases += _own_cases(shapes)
        import torch

        from ..bench import report

        device = flags.best_device()
        if device.type != "cuda" and set(names) - {"host"}:
            raise ValueError("only the host class and --shapes can be timed without an NVIDIA GPU")
        if device.type != "cuda" and shapes:
            typer.echo(f"Note: {flags.WITHOUT_GPU}", err=True)
        torch.manual_seed(seed)
        results: dict[str, list[Result]] = {}

        def save(path: Path) -> None:
            with drafting(path) as draft:
                draft.write_text(json.dumps(report.to_json(results, seed, device), indent=1) + "\n")

        try:
            for case in track(cases, "Checking and timing", console=Console(stderr=True)):
                result = _run(case, device)
                results.setdefault(case.name, []).append(result)
        except BaseException:
            if results:
                save(partial := output.with_name(f"{output.stem}.partial.json"))
                typer.echo(f"The cases that had finished are in {partial}", err=True)
            raise
        if shapes:
            Console().print(report.to_rows(results[_OWN_CLASS]), "")
        Console().print(report.to_table(results))
        save(output)
    typer.echo(f"Results are in {output}")


def _own_cases(path: Path) -> list[_Case]:
    cases, totals = read_shapes(path)
    for line in totals:
        typer.echo(f"Note: {path}, line {line} is left out, as a row of totals", err=True)
    return [_Case(_OWN_CLASS, *case, f"{path}, line {line}") for line, case in cases.items()]


def _run(case: _Case, device: "torch.device") -> Result:
    import torch

    from ..bench.duel import run_case

    try:
        result = run_case(case.shape, case.setup, device)
    except EXPECTED_ERRORS as error:
        shape = case.shape if isinstance(case.shape, Batch | Routed | Step) else sides(case.shape)
        raise RuntimeError(f"{case.origin}, {shape}: {error}") from error
    # A finished graph's pool is not reused until it is handed back.
    torch.cuda.empty_cache()
    return result
