"""The executor for CPU tensors: each unit's sum, the reduction and the epilogue, in PyTorch.

Given another way to multiply, it is the emulator. So all that follows the sums is rounded as the
kernels round it.
"""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch

from . import formulas, stacks
from .blocks import Block, blocks
from .inputs import Inputs
from .plans import Plan
from .problem import Problem

# The FP32 sums of a block's units, as (units, *piece). The block's columns are those of B.
Multiply = Callable[[Problem, Inputs, Block], torch.Tensor]

_MOST_SUMS = {"cpu": 2**20, "cuda": 2**23}


def multiply_in_fp64(problem: Problem, inputs: Inputs, block: Block) -> torch.Tensor:
    sums = inputs.a.new_zeros((len(block.units), *block.piece), dtype=torch.float32)
    lefts, rights = [], []
    for rows in _pieces(block.rows, block.piece[0]):
        lefts.append((inputs.a[rows], formulas.block_scales_a(problem, inputs, rows)))
    for columns in _pieces(block.columns, block.piece[1]):
        rights.append((inputs.b.T[columns], formulas.block_scales_b(problem, inputs, columns)))
    units = zip(
        block.down, block.across, map(slice, block.depth_begin, block.depth_end), strict=True
    )
    for unit, (down, across, depth) in enumerate(units):
        left, right = (formulas.scaled(x, y, depth) for x, y in (lefts[down], rights[across]))
        product = left @ right.T
        sums[unit, : product.shape[0], : product.shape[1]] = product
    return sums


def _pieces(lines: slice, side: int) -> list[slice]:
    starts = range(lines.start, lines.stop, side)
    return [slice(start, min(start + side, lines.stop)) for start in starts]


def run(
    plan: Plan,
    inputs: Inputs,
    out: torch.Tensor,
    multiply: Multiply = multiply_in_fp64,
    partial_dtype: torch.dtype = torch.float32,
) -> torch.Tensor:
    """A plan without steps has only the epilogue, of zero, and runs on any device."""
    if inputs.offs is not None and plan.problem.groups_rows and out.numel():
        plan = plan.with_ends(stacks.read_ends(inputs.offs, plan.problem.m))
    result = out.new_zeros(out.shape)
    for _, own_plan, own_inputs, own_result, *_ in stacks.parts(plan, inputs, result):
        for at, totals in _totals(own_plan, own_inputs, multiply, partial_dtype):
            own_result[at] = _finish(own_plan.problem, own_inputs, totals, *at, out.dtype)
    # Last, so that an activation that raises leaves `out` as it was.
    return out.copy_(result)


def _totals(
    plan: Plan, inputs: Inputs, multiply: Multiply, partial_dtype: torch.dtype
) -> Iterator[tuple[tuple[slice, slice], Iterable[torch.Tensor]]]:
    """Rectangles of the output, each with its sums for each half of B."""
    problem = plan.problem
    if not plan.schedule.space.steps:
        zeros = inputs.a.new_zeros((problem.halves, *problem.out.shape), dtype=torch.float32)
        yield (slice(0, problem.m), slice(0, problem.n)), zeros
        return
    for block in blocks(plan.schedule, _MOST_SUMS[inputs.a.device.type]):
        halves = (block._replace(columns=half) for half in formulas.halves(problem, block.columns))
        sums = (multiply(problem, inputs, half).to(partial_dtype) for half in halves)
        yield (block.rows, block.columns), [_reduce(plan, block, each).float() for each in sums]


def _reduce(plan: Plan, block: Block, sums: torch.Tensor) -> torch.Tensor:
    """The block's totals. Atomics have no order, so theirs is one they may take: by worker."""
    units = plan.schedule.units[block.units]
    rank = units["rank"].astype(np.int64)
    by_rank = np.lexsort((rank, block.across, block.down))
    if plan.reduction == "atomic":
        parent = np.roll(by_rank, 1)[np.argsort(by_rank)]
    else:
        parent = np.searchsorted(block.units, units["parent"])
    # A unit is complete before its parent adds it, and the parent adds in rank order.
    partials = np.flatnonzero(rank)
    turn = rank[partials] - rank[parent[partials]] * len(rank)
    order = np.argsort(turn)
    for adding in np.split(partials[order], np.flatnonzero(np.diff(turn[order])) + 1):
        if len(adding):
            sums[torch.from_numpy(parent[adding])] += sums[torch.from_numpy(adding)]
    finishers = torch.from_numpy(by_rank[rank[by_rank] == 0].reshape(block.grid))
    whole = sums[finishers].transpose(1, 2).flatten(2).flatten(0, 1)
    return whole[: block.shape[0], : block.shape[1]]


def _finish(
    problem: Problem,
    inputs: Inputs,
    totals: Iterable[torch.Tensor],
    rows: slice,
    columns: slice,
    dtype: torch.dtype,
) -> torch.Tensor:
    pairs = zip(totals, formulas.halves(problem, columns), strict=True)
    arguments = [formulas.affine(problem, inputs, total, rows, half) for total, half in pairs]
    if problem.activation is not None:
        # In FP32, torch rounds an activation differently at the end of a row of vectors.
        arguments = [formulas.activate(problem.activation, [x.double() for x in arguments]).float()]
    value = formulas.with_residual(inputs, arguments[0], rows, columns)
    return formulas.saturated(formulas.with_scale_out(inputs, value), dtype).to(dtype)
