"""The command line. torch is imported inside the commands, so that --help is quick."""

import contextlib
import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.progress import track

from .bench.classes import CLASSES, Setup
from .dtypes import ALL
from .schedulers import POLICIES

if TYPE_CHECKING:
    import torch

app = typer.Typer(
    help="Scheduled GEMM: Stream-K, data-parallel and hybrid.",
    no_args_is_help=True,
    add_completion=False,
)

_DTYPES = {dtype.name: dtype for dtype in ALL}
# Shapes with a ragged last wave: a Llama-3-8B down projection, and one that a laptop runs at once.
_DEFAULT_SHAPES = {"cuda": (1100, 4096, 14336), "cpu": (200, 512, 2048)}


@app.command()
def run(
    m: Annotated[int | None, typer.Option("-m", min=1, help="Rows of the result.")] = None,
    n: Annotated[int | None, typer.Option("-n", min=1, help="Columns of the result.")] = None,
    k: Annotated[int | None, typer.Option("-k", min=1, help="Length of the sum.")] = None,
    dtype: Annotated[
        str, typer.Option(help="fp16, bf16, fp8 (e4m3), bf8 (e5m2) or fp32.")
    ] = "bf16",
    policy: Annotated[str, typer.Option(help=f"auto, {', '.join(POLICIES)}.")] = "auto",
    reduction: Annotated[str, typer.Option(help="fixup or atomic.")] = "fixup",
    workers: Annotated[int | None, typer.Option(min=1, help="By default, one for each SM.")] = None,
) -> None:
    """Plan one product, check it, and time it against torch."""
    with _reporting_errors():
        if dtype not in _DTYPES:
            raise ValueError(f"unknown dtype {dtype!r}; choose one of {', '.join(_DTYPES)}")
        from .bench.duel import time_product
        from .bench.products import Product

        device = _device()
        rows, columns, depth = _DEFAULT_SHAPES[device.type]
        shape = m or rows, n or columns, k or depth
        options = {"policy": policy, "reduction": reduction, "workers": workers}
        product = Product(shape, Setup(_DTYPES[dtype], _DTYPES[dtype]), device, **options)
        typer.echo(product.plan)
        product.check()
        typer.echo(f"{'check':<10} every element is within tolerance of the FP64 product")
        result = time_product(product)
    operations = 2 * math.prod(shape)
    for label, name, us in (("time", "streamk", result.ours_us), ("", result.peer, result.peer_us)):
        typer.echo(f"{label:<10} {name:<18}{us:>12,.1f} us{operations / us / 1e6:>9.3g} TFLOP/s")
    note = (
        "" if device.type == "cuda" else " (no GPU: this is the reference executor, for checking)"
    )
    typer.echo(f"{'speed-up':<10} {result.speedup:.2f}x{note}")


@app.command()
def bench(
    classes: Annotated[
        list[str] | None, typer.Argument(help=f"Any of {', '.join(CLASSES)}. By default, all.")
    ] = None,
    seed: Annotated[int, typer.Option(help="Draws the shapes and the data.")] = 0,
    count: Annotated[int, typer.Option(min=1, help="Shapes to draw from each class.")] = 24,
    output: Annotated[
        Path, typer.Option("--output", "-o", dir_okay=False, help="Where the JSON results go.")
    ] = Path("streamk-bench.json"),
) -> None:
    """Time streamk.matmul against stock PyTorch on classes of shapes."""
    with _reporting_errors():
        if unknown := [name for name in classes or () if name not in CLASSES]:
            raise ValueError(f"unknown class {unknown[0]!r}; choose from {', '.join(CLASSES)}")
        if not os.access(output.parent, os.W_OK) or not output.parent.is_dir():
            raise ValueError(f"cannot write {output}: {output.parent} is not a writable folder")
        import torch

        from .bench import report
        from .bench.duel import Result, run_case

        device, names = _device(), list(dict.fromkeys(classes or CLASSES))
        if device.type != "cuda" and names != ["host"]:
            raise ValueError("only the host class can be timed without an NVIDIA GPU")
        torch.manual_seed(seed)
        cases = [
            (name, shape) for name in names for shape in CLASSES[name].shapes(name, seed, count)
        ]
        results: dict[str, list[Result]] = {name: [] for name in names}
        for name, shape in track(cases, "Checking and timing", console=Console(stderr=True)):
            results[name].append(run_case(shape, CLASSES[name].setup, device))
            # A finished graph's pool is not reused until it is handed back.
            torch.cuda.empty_cache()
        Console().print(report.to_table(results))
        draft = output.with_name(f".{output.name}.part")
        draft.write_text(json.dumps(report.to_json(results, seed, device), indent=1) + "\n")
        draft.replace(output)
    typer.echo(f"Results are in {output}")


def _device() -> "torch.device":
    import torch

    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@contextlib.contextmanager
def _reporting_errors() -> Iterator[None]:
    """Bad input, a wrong result and lack of memory end in one message, without a traceback."""
    try:
        yield
    except (ValueError, AssertionError, OSError, RuntimeError) as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(1) from error
