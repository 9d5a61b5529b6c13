"""Hold a result against the exact product, tile by tile."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from .. import stacks
from ..calls import plan_with_inputs
from ..folding import result_shape
from ..plans import Plan
from ..schedulers import Schedule
from ..schedulers.space import MAX_DIMENSION, whole_number
from ..torch_dtypes import to_torch
from .bounds import Bound, bound_of_sum
from .propagation import expected

# The FP64 reference is made in blocks of about this many elements.
_BLOCK_ELEMENTS = 2**22
_UNITS_SHOWN = 12


class _Miss(NamedTuple):
    excess: float  # the error over the tolerance
    at: tuple[int, ...]  # in the folded result
    tile: tuple[int, int]
    got: float
    exact: float
    allowed: float


@torch.no_grad()
def assert_close(
    c: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor,
    *,
    workers_per_tile: int | None = None,
    partial_dtype: torch.dtype = torch.float32,
    worst_case: bool = False,
    **options: Any,
) -> None:
    """Raise AssertionError unless `c` is a right result of `matmul(a, b, **options)`.

    With `offs` among the options, the call is `grouped_matmul`.

    Each element gets its own tolerance, from its own products and its tile's partials. The message
    names the worst tile and the workers that shared it.

    For another library's kernel, give the most `workers_per_tile` that it uses, in place of our
    schedule, and the `partial_dtype` that it joins them in. `worst_case` is as for `tolerance`.
    """
    if not isinstance(c, torch.Tensor):
        raise TypeError(f"c must be a torch.Tensor, not {type(c).__name__}")
    if options.get("out_dtype") not in (None, c.dtype):
        raise AssertionError(f"c is {c.dtype}, not {options['out_dtype']}")
    chosen, inputs = plan_with_inputs(a, b, **{**options, "out_dtype": c.dtype})
    offs = None if inputs.offs is None else inputs.offs.shape
    shape = result_shape(a.shape, b.shape, chosen.problem.activation, offs)
    if c.shape != shape:
        raise AssertionError(f"c has shape {tuple(c.shape)}, not {shape}")
    if inputs.residual is not None and c.numel() and options["residual"].data_ptr() == c.data_ptr():
        raise ValueError("the residual has been overwritten by c; pass a copy made before the call")
    c, schedule = c.reshape(chosen.problem.out_shape), chosen.schedule
    if (ends := schedule.space.ends) and c[ends[-1] :].float().count_nonzero():
        raise AssertionError(f"the rows of c from {ends[-1]:,} on, past the groups, are not zeros")
    misses, wrong, wrong_tiles = [], 0, set[int]()
    for part in stacks.parts(chosen, inputs, c):
        bounds = _bounds(part.plan, workers_per_tile, partial_dtype, worst_case).to(a.device)
        for miss, tiles in _misses(part, bounds, partial_dtype):
            misses.append(miss._replace(at=(part.number, *miss.at)[-c.ndim :]))
            wrong += len(tiles)
            wrong_tiles.update(tiles.unique().tolist())
    if not misses:
        return
    miss = max(misses)
    counted = f"{wrong:,} of {c.numel():,} elements are wrong"
    described = (
        f"The worst is c{list(miss.at)} = {miss.got:.8g}, which should be "
        f"{miss.exact:.8g} within {miss.allowed:.3g}."
    )
    if workers_per_tile is not None:
        raise AssertionError(f"{counted}.\n{described}")
    raise AssertionError(
        f"{counted}, in {len(wrong_tiles):,} of {schedule.space.tiles:,} tiles.\n{described}\n"
        f"It lies in tile {miss.tile} of {schedule!r}, {chosen.reduction} reduction.\n"
        f"That tile's workers: {_workers(schedule, miss.tile)}."
    )


def _misses(
    part: stacks.Part, bounds: torch.Tensor, partial_dtype: torch.dtype
) -> Iterator[tuple[_Miss, torch.Tensor]]:
    """For each block with wrong elements: the worst, and the number of each one's tile."""
    _, chosen, inputs, c, first_row, first_tile = part
    # Measuring the chains takes a pass for each, so it is done only where it tightens the bound.
    by_chain = (chosen.problem.is_fp8 and chosen.promotes) or partial_dtype != torch.float32
    (tile_m, tile_n, _), device = chosen.tile, bounds.device
    for rows, columns in _blocks(chosen):
        tile_rows = torch.arange(rows.start, rows.stop, device=device) // tile_m
        tile_columns = torch.arange(columns.start, columns.stop, device=device) // tile_n
        bound = Bound(*bounds[:, tile_rows[:, None], tile_columns])
        exact, allowed, undecided = expected(chosen.problem, inputs, rows, columns, bound, by_chain)
        got = c[rows, columns].to(device, torch.float64)
        excess = _excess(got, exact, allowed, torch.finfo(c.dtype).max).masked_fill(undecided, 0)
        bad_rows, bad_columns = (excess > 1).nonzero().T
        if len(bad_rows):
            i, j = divmod(int(excess.argmax()), excess.shape[1])
            worst, *values = (float(each[i, j]) for each in (excess, got, exact, allowed))
            at = first_row + rows.start + i, columns.start + j
            tile = first_tile + int(tile_rows[i]), int(tile_columns[j])
            tiles = (first_tile + tile_rows[bad_rows]) * bounds.shape[2] + tile_columns[bad_columns]
            yield _Miss(worst, at, tile, *values), tiles


def _bounds(
    chosen: Plan,
    workers_per_tile: int | None,
    partial_dtype: torch.dtype,
    worst_case: bool,
) -> torch.Tensor:
    """The fields of each tile's `Bound`."""
    problem, space, units = chosen.problem, chosen.schedule.space, chosen.schedule.units
    wider = max(problem.a.dtype, problem.b.dtype, key=lambda dtype: dtype.itemsize)
    at = units["tile_m"], units["tile_n"]
    partials, longest = np.zeros((2, space.tiles_m, space.tiles_n), np.int64)
    if workers_per_tile is None:
        np.add.at(partials, at, 1)
        np.maximum.at(longest, at, units["depth_end"] - units["k_begin"] * space.tile[2])
    else:
        partials += whole_number("workers_per_tile", workers_per_tile, 1, MAX_DIMENSION)
        longest += space.k
    bounds = np.empty((len(Bound._fields), *partials.shape))
    for count, length in set(zip(partials.ravel().tolist(), longest.ravel().tolist(), strict=True)):
        bound = bound_of_sum(
            space.k,
            to_torch(wider),
            count or 1,
            partial_dtype,
            not chosen.promotes,
            length,
            problem.tf32,
            worst_case,
            measured=True,
        )
        bounds[:, (partials == count) & (longest == length)] = np.array(bound)[:, None]
    return torch.from_numpy(bounds)


def _blocks(chosen: Plan) -> Iterator[tuple[slice, ...]]:
    problem = chosen.problem
    side = max(1, min(math.isqrt(_BLOCK_ELEMENTS), 8 * _BLOCK_ELEMENTS // max(problem.k, 1)))
    spans = (
        [slice(start, min(start + side, size)) for start in range(0, size, side)]
        for size in (problem.m, problem.n)
    )
    return itertools.product(*spans)


def _excess(
    got: torch.Tensor, exact: torch.Tensor, allowed: torch.Tensor, largest: float
) -> torch.Tensor:
    """The error over what is allowed: 0 for a NaN or infinity that is due, infinite for others."""
    ratio = ((got - exact).abs() / allowed).nan_to_num(math.inf, math.inf)
    overflowed = got.isinf() & (got.sign() * exact + allowed > largest) & exact.isfinite()
    due = (got == exact) | (got.isnan() & exact.isnan()) | overflowed
    return ratio.masked_fill(due, 0)


def _workers(schedule: Schedule, tile: tuple[int, int]) -> str:
    units = schedule.units
    units = units[(units["tile_m"] == tile[0]) & (units["tile_n"] == tile[1])]
    shown = [
        f"worker {unit['worker']} (K {unit['k_begin'] * schedule.tile[2]} to {unit['depth_end']})"
        for unit in units[:_UNITS_SHOWN]
    ]
    if len(units) > _UNITS_SHOWN:
        shown.append(f"and {len(units) - _UNITS_SHOWN} more, up to worker {units['worker'][-1]}")
    return ", ".join(shown) or "none"
