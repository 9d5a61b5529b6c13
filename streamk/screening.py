"""Put a problem's hundreds of shapes in rough order, so that only a few need pricing in full.

It prices them all at once, in arrays, as if each ran whole tiles or even shares.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from . import cost, fitting
from .constants import FITTED
from .gpus import Gpu
from .kernel_shapes import HopperShape, KernelShape
from .problem import Problem
from .schedulers.clusters import ALONE, CLUSTERS, Cluster
from .steps import Step, norm, price_step

Option = tuple[KernelShape, Cluster, Step]
# The sizes of groups are only typical, so a closer fit to them would be chance.
_GROUPS_GRAIN = 32


class _Row(NamedTuple):
    """An option's figures; or, in a table, an array of each."""

    kernel: Any  # its number
    tile_m: Any
    tile_n: Any
    tile_k: Any
    narrower_m: Any  # of the kernel's next narrower tile, or 0
    narrower_n: Any
    down: Any  # its cluster
    across: Any
    workers: Any  # that its clusters can use
    start: Any  # and end
    step: Any
    power: Any  # a step's part of the chip's limits
    l2: Any
    store: Any
    cut: Any
    partial: Any  # what each one's traffic adds to it


class Freedom(NamedTuple):
    """What a plan may do."""

    narrows: bool = True
    clusters: bool = True
    keeps_tiles_whole: bool = True
    cuts: bool = True


def screened(
    problem: Problem, gpu: Gpu, kernels: tuple[KernelShape, ...], workers: int, free: Freedom
) -> Iterator[Option]:
    """The kernels' options, likeliest first. Of widths that tile alike, only the narrowest."""
    grains = tuple(free.narrows and fitting.width_grain(problem, each) for each in kernels)
    if problem.groups_rows:
        grains = tuple(grain and max(grain, _GROUPS_GRAIN) for grain in grains)
    workers = min(workers, gpu.sms)
    options, t = _table(problem.formats, gpu, kernels, grains, workers, free.clusters)
    space = problem.space((1, 1, 1))
    m, n, k, batch = (max(size, 1) for size in (space.m, space.n, space.k, space.batch))
    down, across = np.ceil(m / t.tile_m), np.ceil(n / t.tile_n)
    is_useful = (across * t.narrower_n < n) & (down % t.down + across % t.across == 0)
    if space.ends:
        heights, which = np.unique(t.tile_m, return_inverse=True)
        down = np.ceil(space.tiles_down[:, None] / heights).sum(0).clip(1)[which]
    else:
        is_useful &= down * t.narrower_m < m
    tiles, depth = batch * down * across, np.ceil(k / t.tile_k)
    steps, waves = tiles * depth, np.ceil(tiles / t.workers)
    moved = 0 if problem.is_stack else problem.a.nbytes + problem.b.nbytes
    device = moved / gpu.bandwidth * FITTED.memory_slowdown
    chip = norm(FITTED.chip_corner, steps * t.power, steps * t.l2, device)

    readers = np.maximum(across / t.across * (t.across > 1), down / t.down * (t.down > 1))
    step = cost.queued(t.step, np.minimum(readers, t.workers / t.across / t.down), FITTED)

    def lasting(busiest: Any, busy: Any) -> Any:
        running = norm(FITTED.chip_corner, busiest * step + (waves - 1) * t.store, chip)
        return t.start + cost.setting_up(busy, gpu, FITTED) + running

    times: Any = np.inf
    if free.keeps_tiles_whole:
        times = lasting(waves * depth, np.minimum(tiles, t.workers))
    if free.cuts:
        # Few tiles are cut into equal parts. Others stream, and their workers leave step.
        parts = np.floor(t.workers / tiles)
        busiest = np.where(parts > 1, np.ceil(depth / parts.clip(1)), np.ceil(steps / t.workers))
        partials = np.where(parts > 1, (parts - 1) * tiles, t.workers)
        times = np.minimum(times, lasting(busiest, t.workers) + t.cut + partials * t.partial)
    if problem.may_copy:
        starts = [cost.start_time(problem, gpu, each, FITTED) for each in kernels]
        times = times + np.array(starts)[t.kernel]
    useful = np.flatnonzero(is_useful)
    return (options[i] for i in useful[np.argsort(times[useful], kind="stable")])


@functools.lru_cache(maxsize=128)
def _table(
    formats: Problem,
    gpu: Gpu,
    kernels: tuple[KernelShape, ...],
    grains: tuple[int, ...],
    workers: int,
    clusters: bool,
) -> tuple[list[Option], _Row]:
    options, rows = [], []
    possible = [each for each in CLUSTERS if each.among(workers)]
    for number, (kernel, grain) in enumerate(zip(kernels, grains, strict=True)):
        shapes = fitting.every_width(kernel, grain)
        for shape, following in zip(shapes, [*shapes[1:], shapes[-1]], strict=True):
            sides = zip(following.tile[:2], shape.tile, strict=False)
            tiling = number, *shape.tile, *(side * (side < own) for side, own in sides)
            can_cluster = clusters and isinstance(shape, HopperShape) and shape.can_cluster
            for cluster in possible if can_cluster else (ALONE,):
                placing = *cluster, cluster.among(workers) * cluster.size
                step = price_step(formats, gpu, shape, cluster, FITTED)
                options.append((shape, cluster, step))
                rows.append((*tiling, *placing, *_prices(formats, gpu, options[-1])))
    return options, _Row(*np.array(rows).T.copy())._replace(
        kernel=np.array([row[0] for row in rows])
    )


def _prices(formats: Problem, gpu: Gpu, option: Option) -> tuple[float, ...]:
    """A row's fields from `start` on."""
    c, (shape, cluster, step) = FITTED, option
    loaded = step.megabytes[0] * step.l2_costs[0] / cluster.across
    loaded += step.megabytes[1] * step.l2_costs[1] / cluster.down
    partial = shape.tile[0] * shape.tile[1] * formats.halves * 4 / 1e6
    return (
        step.first + step.store * c.last_store,
        step.time,
        step.tensor * c.power_slowdown / gpu.sms + loaded * c.power_per_mb,
        loaded * c.l2_per_mb,
        step.store,
        c.heap + c.level + partial * (c.publish_per_mb + c.gather_per_mb),
        partial * c.partials_per_mb,
    )
