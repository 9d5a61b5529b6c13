"""The flags that describe a product, and the device that runs it."""

import functools
import re
from typing import TYPE_CHECKING, Annotated

import typer

from ..schedulers.space import MAX_DIMENSION

if TYPE_CHECKING:
    import torch

_size = functools.partial(typer.Option, min=1, max=MAX_DIMENSION)
Rows = Annotated[int | None, _size("-m", help="Rows of the result.")]
Columns = Annotated[int | None, _size("-n", help="Columns of the result.")]
Depth = Annotated[int | None, _size("-k", help="Length of the sum.")]
DtypeName = Annotated[
    str | None, typer.Option(help="fp16, bf16 (the default), fp8 (e4m3), bf8 (e5m2) or fp32.")
]
Workers = Annotated[int | None, typer.Option(min=1, help="By default, one for each SM.")]
TileSides = Annotated[str | None, typer.Option(help="As 128x128x64. By default, planned.")]

WITHOUT_GPU = "no GPU: this is the reference executor, for checking"


def read_tile(tile: str | None) -> tuple[int, ...] | None:
    if tile is None:
        return None
    if not (match := re.fullmatch(r"(\d+)[x,](\d+)[x,](\d+)", tile.lower().replace(" ", ""))):
        raise ValueError(f"--tile must be three sides, as in 128x128x64, not {tile!r}")
    return tuple(map(int, match.groups()))


def best_device() -> "torch.device":
    import torch

    return torch.device("cuda" if torch.cuda.is_available() else "cpu")
