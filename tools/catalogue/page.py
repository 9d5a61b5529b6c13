"""The page, from what was measured."""

import itertools
from collections.abc import Sequence
from typing import Any

from streamk.fitting import MOST_STAGES
from streamk.kernel_shapes import HopperShape

from .conflicts import METRICS, STEPS, Conflicts
from .kernels import Kernel
from .resources import Resources
from .speed import DEPTH, NARROW_ROWS, WAVES

Row = dict[str, Any]

_MISSING = "not measured"
_HEADER = """\
| Tile | Step | Stages | Layouts | Registers | Shared KiB | Spills | Conflicts | Speed |
|---|---|---|---|---|---|---|---|---|"""
_LEGEND = f"""\
| Column | Meaning |
|---|---|
| Tile, step | M x N, and the K of one step. A range is one kernel, measured at its widest. \
ᵀ computes the transposed product |
| Stages | Of its widest tile. Narrower ones get up to {MOST_STAGES} |
| Layouts | Those read without a copy: A then B, row- or column-major. Each has its own build, \
and the first is measured |
| Registers | A thread's at launch / the most that the code names. Hopper's consumers take \
registers from its producers |
| Spills | `LDL` and `STL` instructions in the main loops / bytes of stack in all |
| Conflicts | Shared-memory wavefronts beyond the ideal: a step in the main loop / a tile \
outside it |
| Speed | On {WAVES} whole waves with K = {DEPTH:,}, in no cluster. Tiles of up to \
{NARROW_ROWS} rows are timed \
with M of one tile, in bytes moved |

Each kernel writes the default output, with no bias or activation. Where a heading names both BF16
and FP16, BF16 is measured.

Conflicts are Nsight Compute's `{METRICS[0]}` less
`{METRICS[1]}`, for each instruction, over one tile of {STEPS} steps. They cover
what threads load and store. TMA and wgmma reach shared memory by themselves, in swizzled layouts.\
"""


def describe(kernel: Kernel, resources: Resources) -> Row:
    """What is known without a GPU. It is saved, so the page does not depend on later kernels."""
    shape, measured = kernel.shape, kernel.kind.setup.layout
    m, n = (_span([each.tile[axis] for each in kernel.shapes]) for axis in (0, 1))
    return {
        "kind": kernel.kind.title,
        "tile": f"{m} x {n}" + " ᵀ" * (isinstance(shape, HopperShape) and shape.swapped),
        "step": shape.tile[2],
        "stages": shape.stages,
        "layouts": sorted(kernel.layouts, key=lambda layout: layout != measured),
        **resources._asdict(),
        "speed": None,
    }


def render(hardware: str, rows: Sequence[Row], conflicts: Sequence[Conflicts | None]) -> str:
    spills = _verdict("spills", [row["main_loop_spills"] for row in rows])
    banks = _verdict("bank conflicts", [each.a_step if each else None for each in conflicts])
    parts = [
        "# Kernels",
        f"{len(rows)} kernels, for {hardware}.\n{spills} {banks}",
        "```sh\npython -m tools.catalogue measure FOLDER    # on a Hopper GPU, with ncu\n"
        "python -m tools.catalogue write FOLDER      # this page\n```",
        _LEGEND,
    ]
    pairs = zip(rows, conflicts, strict=True)
    for title, members in itertools.groupby(pairs, lambda pair: pair[0]["kind"]):
        parts += [f"## {title}", "\n".join([_HEADER, *itertools.starmap(_line, members)])]
    return "\n\n".join(parts) + "\n"


def _span(sizes: list[int]) -> str:
    return " to ".join(map(str, sorted({min(sizes), max(sizes)})))


def _verdict(what: str, figures: list[float | None]) -> str:
    unknown, found = figures.count(None), sum(map(bool, figures))
    if unknown == len(figures):
        return f"{what.capitalize()} were {_MISSING}."
    note = f" ({unknown} {_MISSING})" if unknown else ""
    if found:
        return f"Main loops have {what} in {found} of the kernels{note}."
    return f"Main loops have no {what}{note}."


def _line(row: Row, conflicts: Conflicts | None) -> str:
    speed = _MISSING
    if row["speed"]:
        figure, unit = row["speed"]
        speed = f"{figure:,.{0 if figure >= 10 else 2}f} {unit}"
    cells = (
        row["tile"],
        row["step"],
        row["stages"],
        " ".join(row["layouts"]),
        f"{row['launch_registers']} / {row['used_registers']}",
        round(row["shared_bytes"] / 1024),
        f"{row['main_loop_spills']} / {row['stack_bytes']}",
        f"{conflicts.a_step:.4g} / {conflicts.a_tile}" if conflicts else _MISSING,
        speed,
    )
    return f"| {' | '.join(map(str, cells))} |"
