"""Price a problem's kernel shapes and policies, and put them in order."""

import functools
from collections.abc import Iterator, Sequence

from . import cost, screening
from .gpus import Gpu
from .kernel_shapes import WIDTH_GRAIN, KernelShape, ReferenceShape
from .options import Options
from .plans import Candidate, slot_bytes
from .problem import Problem
from .schedulers import POLICIES, IterationSpace, policies
from .schedulers.space import ceil_div

WORKSPACE_LIMIT = 63_000_000  # for partials, which leaves 1 MB of 64 for counters
# It divides every kernel's tile_m, so an M rounded up to it has the same tiles and the same deals.
_ROW_GRAIN = WIDTH_GRAIN
_PRICED = 2  # of the shapes that screening puts first


def rank(
    problem: Problem,
    gpu: Gpu,
    shapes: Sequence[KernelShape],
    workers: int,
    segments: int,
    options: Options,
) -> tuple[Candidate, ...]:
    """The candidates, fastest first, but those within the workspace limit before the others."""
    # A column-major a has no room for more rows, and the reference executor's tile is any size.
    if problem.m > _ROW_GRAIN and not (problem.a.pitch(0) or isinstance(shapes[0], ReferenceShape)):
        problem = problem.with_rows(ceil_div(problem.m, _ROW_GRAIN) * _ROW_GRAIN)
    cuts = options.policy, options.splits, options.batch_invariant, options.tile is None
    return _rank(problem, gpu, tuple(shapes), workers, segments, *cuts)


@functools.lru_cache(maxsize=1024)
def _rank(
    problem: Problem,
    gpu: Gpu,
    shapes: tuple[KernelShape, ...],
    workers: int,
    segments: int,
    policy: str,
    splits: int | None,
    batch_invariant: bool,
    narrows: bool,
) -> tuple[Candidate, ...]:
    options = Options(policy, splits=splits, batch_invariant=batch_invariant)
    is_free = policy == "auto" and not batch_invariant and not problem.is_grouped
    free = screening.Freedom(
        narrows,
        clusters=is_free and workers <= gpu.sms,
        keeps_tiles_whole=policy in ("auto", "data_parallel"),
        cuts=policy != "data_parallel" and (segments > 1 or not batch_invariant),
    )
    order = screening.screened(problem, gpu, shapes, workers, free)
    ranked: list[tuple[tuple[int, float], Candidate]] = []
    any_fits = False
    for place, (shape, cluster, step) in enumerate(order):
        if place >= _PRICED and any_fits:
            break
        model = cost.Model(problem, gpu, shape, workers, cluster=cluster, step=step)
        slot = slot_bytes(problem, shape) * cluster.size
        if options.batch_invariant:
            named = _invariant_choices(model.space, model.workers, options, segments)
        else:
            named = choices(model.space, model.workers, options, slot)
        estimates: dict[policies.Deal, cost.Estimate] = {}  # several policies often deal alike
        for policy, splits in named:
            deal = policies.deal(model.space, model.workers, policy, splits)
            estimate = estimates[deal] = estimates.get(deal) or model.estimate(deal, segments)
            candidate = Candidate(estimate, shape, policy, splits, deal, cluster)
            excess = max(deal.most_slots * slot - WORKSPACE_LIMIT, 0)
            any_fits |= not excess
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
        # The last of several waves of groups is not known, and `grouping` decides on it.
        if ragged and not (space.ends and space.tiles > workers):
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
