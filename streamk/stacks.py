"""A batch or groups as the single products that they hold, for the reference and the checks."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from .inputs import Inputs
from .plans import Plan
from .schedulers import IterationSpace, Schedule
from .schedulers.schedules import dealt
from .schedulers.space import checked_ends


class Part(NamedTuple):
    number: int
    plan: Plan
    inputs: Inputs
    out: torch.Tensor
    first_row: int  # in the whole result, if groups divide its rows
    first_tile: int  # its first row of tiles in the whole schedule


def read_ends(offs: torch.Tensor, limit: int) -> tuple[int, ...]:
    """Bad offsets raise on the CPU. A GPU's are mended as its kernel mends them."""
    ends = offs if offs.is_cpu else offs.clamp(0, limit).cummax(0).values
    return checked_ends("offs", ends.tolist(), limit)


def parts(plan: Plan, inputs: Inputs, out: torch.Tensor) -> Iterator[Part]:
    """Those that have an output. With groups of rows, the plan is for their real ends."""
    problem, space, units = plan.problem, plan.schedule.space, plan.schedule.units
    if not problem.is_stack:
        yield Part(0, plan, inputs, out, 0, 0)
        return
    if not out.numel():
        return
    depths: tuple[int, ...] = ()
    if inputs.offs is not None and not problem.groups_rows and problem.k:
        depths = read_ends(inputs.offs, problem.k)
    order = np.argsort(units["problem"], kind="stable")
    starts = np.searchsorted(units["problem"][order], np.arange(problem.count + 1))
    first_tiles = np.cumsum(space.tiles_down) - space.tiles_down
    for number in np.flatnonzero(space.tiles_down).tolist():
        rows, depth = _span(space.ends, number), _span(depths, number)
        own, own_out = _inputs_of(number, plan, inputs, rows, depth), _of(number, out)[rows]
        sizes = IterationSpace(len(own_out), space.n, len(own.b), space.tile)
        if depths:
            schedule = dealt(sizes, plan.workers, "data_parallel", None)
        else:
            own_units = units[order[starts[number] : starts[number + 1]]]
            own_units["tile_m"] -= first_tiles[number]
            schedule = Schedule(sizes, plan.workers, plan.policy, own_units)
        shapes = {"a": own.a.shape, "b": own.b.shape, "out": own_out.shape}
        matrices = {
            name: getattr(problem, name)._replace(shape=tuple(shape), matrices=1, ragged_axis=None)
            for name, shape in shapes.items()
        }
        single = replace(problem, **matrices, count=1, offs_stride=None)
        own_plan = replace(plan, problem=single, schedule=schedule)
        yield Part(number, own_plan, own, own_out, rows.start or 0, int(first_tiles[number]))


def _span(ends: tuple[int, ...], number: int) -> slice:
    return slice(ends[number - 1] if number else 0, ends[number]) if ends else slice(None)


def _inputs_of(number: int, plan: Plan, inputs: Inputs, rows: slice, depth: slice) -> Inputs:
    problem = plan.problem
    scale_a, scale_b, bias, residual = (
        _of(number, each) for each in (inputs.scale_a, inputs.scale_b, inputs.bias, inputs.residual)
    )
    if problem.scale_a and problem.scale_a.lines:
        scale_a = scale_a[rows]
    return inputs._replace(
        a=_of(number, inputs.a)[rows, depth],
        b=_of(number, inputs.b)[depth],
        scale_a=scale_a,
        scale_b=scale_b,
        bias=bias,
        residual=None if residual is None else residual[rows],
        offs=None,
    )


def _of(number: int, tensor: torch.Tensor | None) -> Any:
    return tensor[number] if tensor is not None and tensor.ndim == 3 else tensor
