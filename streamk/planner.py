"""Choose the executor, kernel shape and schedule for a problem. Nothing is timed."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from . import cost, fitting, grouping
from .activations import Activation
from .dtypes import FNUZ, PROMOTION_INTERVAL
from .gpus import H100, Gpu
from .kernel_shapes import HopperShape, KernelShape, ReferenceShape
from .options import Options
from .plans import Candidate, Plan, slot_bytes
from .problem import Problem
from .schedulers import POLICIES, IterationSpace, Schedule, pairs, policies
from .schedulers.schedules import dealt
from .schedulers.segments import GRAIN, count_segments, segment_units
from .schedulers.space import ceil_div

WORKSPACE_LIMIT = 63_000_000  # for partials, which leaves 1 MB of 64 for counters
# It divides every kernel's tile_m, so an M rounded up to it has the same tiles and the same deals.
_ROW_GRAIN = 16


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
    if options.batch_invariant and problem.scale_a and problem.scale_a.lines > 1:
        raise ValueError("batch_invariant=True conflicts with a scale_a that 128 rows share")
    gpu = gpu or H100
    shapes = kernel_shapes(problem, gpu, executor, options, any_tile=not needs_kernel)
    workers = options.workers or gpu.sms
    is_named = options.schedule is None and isinstance(options.policy, str)
    if problem.is_grouped:
        options.check_uncut("grouped_matmul")
        if options.batch_invariant or not problem.groups_rows:
            options = replace(options, policy="data_parallel")
    segments = 1
    if options.batch_invariant and not problem.is_grouped:
        segments = count_segments(problem.b.shape[1], problem.k)
    priced = problem
    # A column-major a has no room for more rows, and the reference executor's tile is any size.
    if problem.m > _ROW_GRAIN and not (problem.a.pitch(0) or isinstance(shapes[0], ReferenceShape)):
        priced = problem.with_rows(ceil_div(problem.m, _ROW_GRAIN) * _ROW_GRAIN)
    wanted_cuts = (options.policy, options.splits, options.batch_invariant) if is_named else ()
    candidates = _rank(priced, gpu, tuple(shapes), workers, segments, *wanted_cuts)
    best = candidates[0]
    shares: tuple[int, ...] = ()
    shape = best.kernel_shape
    space = problem.space(shape.tile)
    schedule: Schedule
    if problem.is_grouped:
        cuts = options.policy == "auto" and space.steps
        shares = grouping.last_wave_shares(problem, gpu, shape, workers) if cuts else (0,) * workers
        schedule = grouping.GroupSchedule(space, workers, shares)
    elif options.schedule is not None:
        schedule = options.schedule
        if schedule.space != space:
            raise ValueError(f"{schedule!r} does not fit this {space} product")
    elif segments > 1 and space.steps:
        units = segment_units(space, workers, best.deal, segments)
        schedule = Schedule(space, workers, best.policy, units)
    elif is_named:
        schedule = schedule_of(best, space, workers)
    else:
        schedule = dealt(space, workers, options.policy, None)
    how = options.reduction, options.fast_accum, candidates if is_named else (), shares
    return Plan(problem, gpu, executor, shape, schedule, *how, best.pair_axis if is_named else None)


def schedule_of(candidate: Candidate, space: IterationSpace, workers: int) -> Schedule:
    if candidate.pair_axis is None:
        return dealt(space, workers, candidate.policy, candidate.splits)
    units = pairs.pair_units(space, workers, candidate.deal, candidate.pair_axis)
    return Schedule(space, workers, candidate.policy, units)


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
    if problem.groups_rows and not _read_in_place(problem, _hopper_shapes(problem, Options())):
        return "experts' weights that it would have to copy"
    if problem.is_grouped and not problem.groups_rows and not _is_16_bit(problem):
        return "groups that divide K, unless both operands have 16 bits"
    return None


def _is_16_bit(problem: Problem) -> bool:
    return problem.a.dtype.itemsize == problem.b.dtype.itemsize == 2


def _hopper_shapes(problem: Problem, options: Options) -> list[HopperShape]:
    return fitting.hopper_shapes(problem, problem.promotes(options.fast_accum))


def _read_in_place(problem: Problem, shapes: list[HopperShape]) -> list[HopperShape]:
    """A copy of B would read the weights of experts that have no rows."""
    return [shape for shape in shapes if fitting.repacks(problem, shape)[1] is None]


def _summing_alike(problem: Problem, shapes: list[HopperShape]) -> list[HopperShape]:
    """Block scales are applied at every step, so with them the steps must be of one length."""
    if not problem.has_block_scales:
        return shapes
    depth = PROMOTION_INTERVAL // min(problem.a.dtype.itemsize, problem.b.dtype.itemsize)
    return [shape for shape in shapes if shape.depth == depth]


def kernel_shapes(
    problem: Problem, gpu: Gpu, executor: str, options: Options, any_tile: bool = False
) -> Sequence[KernelShape]:
    shapes: Sequence[KernelShape]
    if executor == "portable" or _beyond_wgmma(problem):
        shapes = fitting.portable_shapes(problem, gpu)
        if options.batch_invariant:
            # Triton picks its instructions by the tile, and they do not all round alike.
            shapes = [shape for shape in shapes if shape.tile[:2] == (64, 64)]
    else:
        fitted = _hopper_shapes(problem, options)
        fitted = _read_in_place(problem, fitted) if problem.groups_rows else fitted
        shapes = _summing_alike(problem, fitted) if options.batch_invariant else fitted
    if options.tile is None:
        return shapes
    pinned = [shape for shape in shapes if shape.tile == options.tile]
    if not pinned and not any_tile:
        tiles = ", ".join(map(str, sorted({shape.tile for shape in shapes})))
        raise ValueError(
            f"the {executor} kernel has no tile {options.tile} for this call; it has {tiles}"
        )
    if options.batch_invariant and GRAIN % options.tile[2]:
        raise ValueError(f"batch_invariant=True needs a tile_k that divides {GRAIN}")
    return pinned or [ReferenceShape(options.tile)]


@functools.lru_cache(maxsize=1024)
def _rank(
    problem: Problem,
    gpu: Gpu,
    shapes: tuple[KernelShape, ...],
    workers: int,
    segments: int,
    policy: str = "auto",
    splits: int | None = None,
    batch_invariant: bool = False,
) -> tuple[Candidate, ...]:
    """The candidates, fastest first, but those within the workspace limit before the others."""
    options = Options(policy, splits=splits, batch_invariant=batch_invariant)
    models = [cost.Model(problem, gpu, shape, workers) for shape in shapes]
    if policy == "auto" and not batch_invariant and not problem.is_grouped:
        models += [paired for model in models for paired in model.paired()]
    ranked: list[tuple[tuple[int, float], Candidate]] = []
    best = math.inf
    for model in sorted(models, key=cost.Model.floor):
        if model.floor() > best:
            break
        slot = slot_bytes(problem, model.space.tile)
        if options.batch_invariant:
            named = _invariant_choices(model.space, model.workers, options, segments)
        else:
            named = choices(model.space, model.workers, options, slot)
        estimates: dict[policies.Deal, cost.Estimate] = {}  # several policies often deal alike
        for policy, splits in named:
            deal = policies.deal(model.space, model.workers, policy, splits)
            estimate = estimates[deal] = estimates.get(deal) or model.estimate(deal, segments)
            candidate = Candidate(estimate, model.shape, policy, splits, deal, model.pair_axis)
            excess = max(deal.most_slots * slot - WORKSPACE_LIMIT, 0)
            best = best if excess else min(best, estimate.total)
            ranked.append(((excess, estimate.total), candidate))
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
            yield from ((_equal_parts(space, workers), count) for count in parts)
            streaming = [name for name in POLICIES if name not in ("data_parallel", "split_k")]
            yield from ((name, None) for name in (["hybrid_one_tile"] if space.ends else streaming))


def _invariant_choices(
    space: IterationSpace, workers: int, options: Options, segments: int
) -> Iterator[tuple[str, int | None]]:
    """Fold every tile, or spread the segments of the last wave's."""
    yield "data_parallel", None
    if options.policy == "auto" and space.tiles % workers and 1 < segments <= workers:
        yield _equal_parts(space, workers), segments


def _equal_parts(space: IterationSpace, workers: int) -> str:
    return "split_k" if space.tiles < workers and not space.ends else "hybrid_one_tile"
