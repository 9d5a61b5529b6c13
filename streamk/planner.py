"""Choose the executor, kernel shape and schedule for a problem. Nothing is timed."""

import math
from collections.abc import Iterator, Sequence

from . import cost, schedulers
from .gpus import H100, Gpu
from .kernel_shapes import KernelShape, ReferenceShape, hopper_shapes, portable_shapes
from .options import Options
from .plans import Candidate, Plan
from .problem import Problem
from .schedulers import POLICIES, IterationSpace, policies

WORKSPACE_LIMIT = 63_000_000  # for partials, which leaves 1 MB of 64 for counters


def make_plan(problem: Problem, gpu: Gpu | None, options: Options) -> Plan:
    """The plan for `gpu`, or for the CPU if that is None. The CPU follows an H100's schedule."""
    executor = _executor(problem, gpu, options.executor)
    gpu = gpu or H100
    shapes = _kernel_shapes(problem, executor, options)
    workers = options.workers or gpu.sms
    sizes = problem.m, problem.n, problem.k
    candidates: tuple[Candidate, ...] = ()
    if options.schedule is not None:
        shape, schedule = shapes[0], options.schedule
        space = schedule.space
        if (space.m, space.n, space.k) != sizes:
            raise ValueError(f"{schedule!r} does not fit this {'x'.join(map(str, sizes))} product")
    elif callable(options.policy):
        shape = _rank(problem, gpu, shapes, workers, Options())[0].kernel_shape
        schedule = schedulers.schedule(*sizes, shape.tile, workers, options.policy)
    else:
        candidates = _rank(problem, gpu, shapes, workers, options)
        _, shape, policy, splits, _ = candidates[0]
        schedule = schedulers.schedule(*sizes, shape.tile, workers, policy, splits)
    return Plan(
        problem, gpu, executor, shape, schedule, options.reduction, options.fast_accum, candidates
    )


def executors(gpu: Gpu | None) -> tuple[str, ...]:
    """Those that run on a device, best first."""
    if gpu is None:
        return ("reference",)
    return ("hopper", "portable") if gpu.is_hopper else ("portable",)


def _executor(problem: Problem, gpu: Gpu | None, wanted: str | None) -> str:
    if gpu is not None and gpu.capability < (needed := (8, 9) if problem.is_fp8 else (8, 0)):
        raise ValueError(
            f"{problem.a.dtype.name} needs compute capability {needed[0]}.{needed[1]}, "
            f"and {gpu.name} has {gpu.capability[0]}.{gpu.capability[1]}"
        )
    available = executors(gpu)
    if wanted not in (None, *available):
        raise ValueError(
            f"executor {wanted!r} does not run on {gpu.name if gpu else 'the CPU'}; "
            f"choose {' or '.join(available)}"
        )
    return wanted or available[0]


def _kernel_shapes(problem: Problem, executor: str, options: Options) -> Sequence[KernelShape]:
    family = portable_shapes if executor == "portable" else hopper_shapes
    shapes = family(problem.a.dtype.itemsize)
    if options.tile is None:
        return shapes
    pinned = [shape for shape in shapes if shape.tile == options.tile]
    if not pinned and executor != "reference":
        raise ValueError(
            f"the {executor} kernel has no tile {options.tile} for {problem.a.dtype.name}; "
            f"it has {', '.join(str(shape.tile) for shape in shapes)}"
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
        for policy, splits in choices(model.space, workers, options):
            deal = policies.deal(model.space, workers, policy, splits)
            estimate = model.estimate(deal)
            excess = max(
                deal.most_partials * shape.tile[0] * shape.tile[1] * 4 - WORKSPACE_LIMIT, 0
            )
            best = best if excess else min(best, estimate.total)
            ranked.append(
                ((excess, estimate.total), Candidate(estimate, shape, policy, splits, deal))
            )
    return tuple(candidate for _, candidate in sorted(ranked, key=lambda pair: pair[0]))


def choices(
    space: IterationSpace, workers: int, options: Options
) -> Iterator[tuple[str, int | None]]:
    """(policy, splits) pairs to price. Of two that deal alike, the first wins."""
    assert isinstance(options.policy, str)
    ragged = space.tiles % workers
    most = min(workers // ragged, space.steps_per_tile) if ragged else 1
    parts = sorted({count for count in (2, 3, 4, most // 2, most) if 2 <= count <= most})
    if options.policy == "split_k" and options.splits is None:
        too_large = space.tiles * space.tile[0] * space.tile[1] * 4 >= WORKSPACE_LIMIT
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
