"""The executor for CPU tensors: the schedule run unit by unit in PyTorch."""

from collections.abc import Iterable

import torch

from . import formulas
from .inputs import Inputs
from .plans import Plan
from .problem import Problem


def run(plan: Plan, inputs: Inputs, out: torch.Tensor) -> None:
    """Partials are summed in the fixup order, which is also one that atomics could take."""
    problem, (tile_m, tile_n, tile_k) = plan.problem, plan.tile
    fields = ["tile_m", "tile_n", "k_begin", "row_end", "depth_end", "parent"]
    # What a unit gathers comes before it in the table, highest rank first.
    published: dict[int, list[torch.Tensor]] = {}
    finished = []
    for index, unit in enumerate(plan.schedule.units[fields].tolist()):
        row, column, step, row_end, depth_end, parent = unit
        rows, depth = slice(row * tile_m, row_end), slice(step * tile_k, depth_end)
        columns = slice(column * tile_n, min((column + 1) * tile_n, problem.n))
        left = formulas.scaled_a(problem, inputs, rows, depth)
        halves = formulas.halves(problem, columns)
        products = [left @ formulas.scaled_b(problem, inputs, depth, half) for half in halves]
        total = torch.stack(products).float()
        for partial in reversed(published.pop(index, [])):
            total += partial
        if parent >= 0:
            published.setdefault(parent, []).append(total)
        else:
            finished.append(
                (rows, columns, _finish(problem, inputs, total, rows, columns, out.dtype))
            )
    # Last, so that an activation that raises leaves `out` as it was.
    for rows, columns, values in finished:
        out[rows, columns] = values


def run_empty(plan: Plan, inputs: Inputs, out: torch.Tensor) -> None:
    """With no steps there is only the epilogue, of zero. It runs on any device."""
    problem = plan.problem
    zeros = out.new_zeros((problem.halves, *out.shape), dtype=torch.float32)
    out.copy_(_finish(problem, inputs, zeros, slice(0, problem.m), slice(0, problem.n), out.dtype))


def _finish(
    problem: Problem,
    inputs: Inputs,
    totals: Iterable[torch.Tensor],
    rows: slice,
    columns: slice,
    dtype: torch.dtype,
) -> torch.Tensor:
    pairs = zip(totals, formulas.halves(problem, columns), strict=True)
    value = formulas.activate(problem, [formulas.with_bias(inputs, *pair) for pair in pairs])
    value = formulas.with_scale_out(inputs, formulas.with_residual(inputs, value, rows, columns))
    return formulas.saturated(value, dtype).to(dtype)
