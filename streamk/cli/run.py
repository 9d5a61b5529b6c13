"""`streamk run`."""

import math
from pathlib import Path
from typing import Annotated

import typer

from ..bench.classes import Setup
from ..dtypes import dtype_named
from ..schedulers import POLICIES
from . import flags
from .outcomes import check_writable, reporting_errors

# A Llama-3-8B down projection, and a shape that a laptop runs at once.
_DEFAULT_SHAPES = {"cuda": (1100, 4096, 14336), "cpu": (200, 512, 2048)}


def run(
    m: flags.Rows = None,
    n: flags.Columns = None,
    k: flags.Depth = None,
    dtype: flags.DtypeName = None,
    policy: Annotated[str, typer.Option(help=f"auto, {', '.join(POLICIES)}.")] = "auto",
    reduction: Annotated[str, typer.Option(help="fixup or atomic.")] = "fixup",
    workers: flags.Workers = None,
    tile: flags.TileSides = None,
    trace: Annotated[
        Path | None,
        typer.Option(dir_okay=False, help="Where to save a measured timeline. Needs a GPU."),
    ] = None,
) -> None:
    """Plan one product, check it, and time it against torch."""
    with reporting_errors():
        element = dtype_named(dtype or "bf16")
        if trace:
            check_writable(trace, [])
        from ..bench.products import Product, time_product

        device = flags.best_device()
        if trace and device.type != "cuda":
            raise ValueError("--trace runs a kernel, so it needs an NVIDIA GPU")
        rows, columns, depth = _DEFAULT_SHAPES[device.type]
        shape = m or rows, n or columns, k or depth
        options = {"policy": policy, "reduction": reduction, "workers": workers}
        product = Product(
            shape, Setup(element, element), device, tile=flags.read_tile(tile), **options
        )
        typer.echo(product.plan)
        product.check()
        typer.echo(f"{'check':<10} every element is within tolerance of the FP64 product")
        if trace:
            product.trace().save(trace)
            typer.echo(f"{'trace':<10} in {trace}, for `streamk plot measured` or Perfetto")
        result = time_product(product)
    operations = 2 * math.prod(shape)
    for label, name, us in (("time", "streamk", result.ours_us), ("", result.peer, result.peer_us)):
        typer.echo(f"{label:<10} {name:<18}{us:>12,.1f} us{operations / us / 1e6:>9.3g} TFLOP/s")
    note = "" if device.type == "cuda" else f" ({flags.WITHOUT_GPU})"
    typer.echo(f"{'speed-up':<10} {result.speedup:.2f}x{note}")
