"""A plan as it prints."""

from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

from .kernel_shapes import HopperShape, KernelShape

if TYPE_CHECKING:
    from .plans import Candidate, Plan

_SHOWN = 6


def describe(plan: "Plan") -> str:
    problem, schedule = plan.problem, plan.schedule
    a, b, out = problem.a, problem.b, problem.out
    lines = {
        "problem": f"{replace(schedule.space, n=b.shape[1])}, "
        f"{a.dtype.name} x {b.dtype.name} -> {out.dtype.name}" + ", as TF32" * plan.uses_tf32,
        "executor": f"{plan.executor}, planned for {plan.gpu.name}",
        "tile": _tile(plan.kernel_shape),
        "schedule": f"{plan.policy}: {schedule.space.tiles:,} tiles, {len(schedule.units):,} "
        f"units, {plan.workers} workers, {schedule.efficiency:.1%} efficient",
        "reduction": _reduction(plan),
    }
    packed = [name for name, axis in zip("ab", plan.repacks, strict=True) if axis is not None]
    if packed:
        lines["repack"] = f"{' and '.join(packed)}, to a layout that TMA and wgmma can read"
    if shared := [name for name, side in zip("ab", plan.cluster[::-1], strict=True) if side > 1]:
        lines["cluster"] = (
            f"{sides(plan.cluster)} tiles share their loads of {' and '.join(shared)}"
        )
    if plan.copied:
        lines["copy"] = f"{' and '.join(plan.copied)}, whose leading dimensions have no one stride"
    if problem.is_grouped:
        lines["table"] = "written on the device, by a kernel that reads offs"
    text = [f"{name:<10} {line}" for name, line in lines.items()]
    return "\n".join(text + _reasons(plan))


def _reduction(plan: "Plan") -> str:
    schedule = plan.schedule
    if cut := int((schedule.workers_per_tile > 1).sum()):
        return (
            f"{plan.reduction}: {cut:,} cut tiles, at most {schedule.max_workers_per_tile} "
            f"workers a tile, {plan.workspace_bytes / 1e6:.1f} MB of partials"
        )
    if len(schedule.units) > schedule.space.tiles:
        return f"{plan.reduction}: each tile's worker folds its segments"
    return "none: no tile is shared"


def _reasons(plan: "Plan") -> list[str]:
    if not plan.candidates:
        return []
    best: dict[str, Candidate] = {}
    grouped = plan.problem.is_grouped
    for candidate in plan.candidates:
        best.setdefault(candidate.policy, candidate)
    lines = [
        f"{'why':<10} the fastest of {len(plan.candidates)} candidates; "
        f"each policy at its best, in predicted us{' for typical groups' * grouped}:",
        f"  {'policy':<19}{'tile':<13}{'total':>9}{'compute':>9}{'memory':>9}{'reduction':>11}",
    ]
    for estimate, shape, policy, splits, *_ in list(best.values())[:_SHOWN]:
        name = f"{policy} /{splits}" if splits else policy
        lines.append(
            f"  {name:<19}{sides(shape.tile):<13}{estimate.total:>9.1f}"
            f"{estimate.compute:>9.1f}{estimate.memory:>9.1f}{estimate.reduction:>11.1f}"
        )
    return lines


def sides(sizes: Iterable[int]) -> str:
    return "x".join(map(str, sizes))


def _tile(shape: KernelShape) -> str:
    if not isinstance(shape, HopperShape):
        return sides(shape.tile)
    left = "b" if shape.swapped else "a"
    notes = ", operands swapped" * shape.swapped
    notes += f", {left} through registers" * shape.in_registers
    notes += " and not aligned" * shape.in_strands
    return sides(shape.tile) + notes
