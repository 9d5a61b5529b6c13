"""The flags that describe a product, and the device that runs it."""

import re
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    import torch

Rows = Annotated[int | None, typer.Option("-m", min=1, help="Rows of the result.")]
Columns = Annotated[int | None, typer.Option("-n", min=1, help="Columns of the result.")]
Depth = Annotated[int | None, typer.Option("-k", min=1, help="Length of the sum.")]
DtypeName = Annotated[
    str | None, typer.Option(help="fp16, bf16 (the default), fp8 (e4m3), bf8 (e5m2) or fp32.")
]
Workers = Annotated[int | None, typer.Option(min=1, help="By default, one for each SM.")]
TileSides = Annotated[str | None, typer.Option(help="As 128x128x64. By default, planned.")]

WITHOUT_GPU = "no GPU: this is the reference executor, for checking"


def sides(tile: str | None) -> tuple[int, ...] | None:
    if tile is None:
        return None
    if not (match := re.fullmatch(r"(\d+)[x,](\d+)[x,](\d+)", tile.lower().replace(" ", ""))):
        raise ValueError(f"--tile must be three sides, as in 128x128x64, not {tile!r}")
    return tuple(map(int, match.groups()))


def best_device() -> "torch.device":
    import torch

    return torch.device("cuda" if torch.cuda.is_available() else "cpu")
