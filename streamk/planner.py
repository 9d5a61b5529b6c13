"""Choose the executor, kernel shape and schedule for a problem. Nothing is timed."""

import math
from collections.abc import Iterator, Sequence

from . import cost, schedulers
from .activations import Activation
from .dtypes import FNUZ
from .fitting import hopper_shapes, portable_shapes
from .gpus import H100, Gpu
from .kernel_shapes import KernelShape, ReferenceShape
from .options import Options
from .plans import Candidate, Plan, sides, slot_bytes
from .problem import Problem
from .schedulers import POLICIES, IterationSpace, policies

WORKSPACE_LIMIT = 63_000_000  # for partials, which leaves 1 MB of 64 for counters


def make_plan(problem: Problem, gpu: Gpu | None, options: Options, emulated: bool = False) -> Plan:
    """The plan for `gpu`, or for the CPU if that is None. The CPU follows an H100's schedule.

    A plan that is only `emulated` needs no kernel, so like the CPU's it may have any tile.
    """
    wanted = None if emulated and options.executor == "reference" else options.executor
    executor = _executor(problem, gpu, wanted)
    needs_kernel = executor != "reference" and not emulated
    activation = problem.activation
    if needs_kernel and isinstance(activation, Activation) and not activation.triton_fn:
        raise ValueError("on a GPU, an Activation needs its triton_fn")
    gpu = gpu or H100
    shapes = kernel_shapes(problem, gpu, executor, options, any_tile=not needs_kernel)
    workers = options.workers or gpu.sms
    sizes = problem.m, problem.n, problem.k
    schedule, policy, splits = options.schedule, options.policy, None
    is_named = schedule is None and isinstance(policy, str)
    candidates = _rank(problem, gpu, shapes, workers, options if is_named else Options())
    shape = candidates[0].kernel_shape
    if is_named:
        policy, splits = candidates[0].policy, candidates[0].splits
    if schedule is None:
        schedule = schedulers.schedule(*sizes, shape.tile, workers, policy, splits)
    elif (schedule.space.m, schedule.space.n, schedule.space.k) != sizes:
        raise ValueError(f"{schedule!r} does not fit this {sides(sizes)} product")
    reasons = candidates if is_named else ()
    return Plan(
        problem, gpu, executor, shape, schedule, options.reduction, options.fast_accum, reasons
    )


def executors(gpu: Gpu | None) -> tuple[str, ...]:
    """Those that run on a device, best first."""
    if gpu is None:
        return ("reference",)
    return ("hopper", "portable") if gpu.is_hopper else ("portable",)


def _executor(problem: Problem, gpu: Gpu | None, wanted: str | None) -> str:
    available = executors(gpu)
    if wanted not in (None, *available):
        raise ValueError(
            f"executor {wanted!r} does not run on {gpu.name if gpu else 'the CPU'}; "
            f"choose {' or '.join(available)}"
        )
    executor = wanted or available[0]
    if executor == "hopper" and (lacking := _beyond_wgmma(problem)):
        if wanted:
            raise ValueError(f"executor 'hopper' does not take {lacking}; choose portable")
        executor = "portable"
    return executor


def _beyond_wgmma(problem: Problem) -> str | None:
    if problem.itemsize == 4 and not problem.tf32:
        return "FP32 unless torch's matmul precision allows TF32"
    if any(each.dtype in FNUZ for each in (problem.a, problem.b, problem.out)):
        return "the fnuz formats"
    return None


def kernel_shapes(
    problem: Problem, gpu: Gpu, executor: str, options: Options, any_tile: bool = False
) -> Sequence[KernelShape]:
    shapes: Sequence[KernelShape]
    if executor == "portable" or _beyond_wgmma(problem):
        shapes = portable_shapes(problem, gpu)
    else:
        shapes = hopper_shapes(problem, problem.promotes(options.fast_accum))
    if options.tile is None:
        return shapes
    pinned = [shape for shape in shapes if shape.tile == options.tile]
    if not pinned and not any_tile:
        tiles = ", ".join(map(str, sorted({shape.tile for shape in shapes})))
        raise ValueError(
            f"the {executor} kernel has no tile {options.tile} for this call; it has {tiles}"
        )
    return pinned or [ReferenceShape(options.tile)]


def _rank(
    problem: Problem, gpu: Gpu, shapes: Sequence[KernelShape], workers: int, options: Options
) -> tuple[Candidate, ...]:
    """The candidates, fastest first, but those within the workspace limit before the others."""
    models = [(cost.Model(problem, gpu, shape, workers), shape) for shape in shapes]
    ranked: list[tuple[tuple[int, float], Candidate]] = []
    best = math.inf
    for model, shape in sorted(models, key=lambda pair: pair[0].floor()):
        if model.floor() > best:
            break
        slot = slot_bytes(problem, shape.tile)
        for policy, splits in choices(model.space, workers, options, slot):
            deal = policies.deal(model.space, workers, policy, splits)
            candidate = Candidate(model.estimate(deal), shape, policy, splits, deal)
            excess = max(deal.most_partials * slot - WORKSPACE_LIMIT, 0)
            best = best if excess else min(best, candidate.estimate.total)
            ranked.append(((excess, candidate.estimate.total), candidate))
    return tuple(candidate for _, candidate in sorted(ranked, key=lambda pair: pair[0]))


def choices(
    space: IterationSpace, workers: int, options: Options, slot: int = 0
) -> Iterator[tuple[str, int | None]]:
    """(policy, splits) pairs to price. Of two that deal alike, the first wins."""
    assert isinstance(options.policy, str)
    ragged = space.tiles % workers
    most = min(workers // ragged, space.steps_per_tile) if ragged else 1
    parts = sorted({count for count in (2, 3, 4, most // 2, most) if 2 <= count <= most})
    if options.policy == "split_k" and options.splits is None:
        too_large = space.tiles * slot >= WORKSPACE_LIMIT
        fill = parts if space.tiles < workers else []
        yield from (("split_k", count) for count in fill or [1 if too_large else 2])
    elif options.policy != "auto":
        yield options.policy, options.splits
    else:
        yield "data_parallel", None
        if ragged:
            equal_parts = "split_k" if space.tiles < workers else "hybrid_one_tile"
            yield from ((equal_parts, count) for count in parts)
            yield from (
                (name, None) for name in POLICIES if name not in ("data_parallel", "split_k")
            )
