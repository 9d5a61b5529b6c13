"""Put a problem's hundreds of shapes in rough order, so that only a few need pricing in full.

It prices them all at once, in arrays, as if each ran whole tiles or even shares.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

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


class _Tiling(NamedTuple):
    """How an option covers the output; or, in a table, an array of each."""

    tile_m: Any
    tile_n: Any
    narrower_m: Any  # of the kernel's next narrower tile, or 0
    narrower_n: Any
    down: Any  # its cluster
    across: Any


class _Prices(NamedTuple):
    """Likewise what its time depends on."""

    tile_k: Any
    workers: Any  # that its clusters can use
    clusters: Any
    readers_down: Any  # the clusters that each tile down adds to a block's multicast queue
    readers_across: Any
    start: Any  # and end
    set_up: Any  # against that of a worker in no cluster
    step: Any
    chip: Any  # a step's part of the power budget, or of L2's bandwidth
    store: Any
    cut: Any
    partial: Any  # what each one's traffic adds to it


class _Table(NamedTuple):
    options: list[Option]
    tilings: NDArray[np.int64]  # a row for each field
    prices: NDArray[np.float64]
    readers: list[KernelShape]  # one kernel for each way of reading the operands
    reader: NDArray[np.int64]  # which of them copies the same operands as each option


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
    table = _table(problem.formats, gpu, kernels, min(workers, gpu.sms), *free[:2])
    space = problem.space((1, 1, 1))
    m, n, k, batch = (max(size, 1) for size in (space.m, space.n, space.k, space.batch))
    t = _Tiling(*table.tilings)
    down, across = (m - 1) // t.tile_m + 1, (n - 1) // t.tile_n + 1
    # A cluster's sides are powers of two.
    is_useful = (across * t.narrower_n < n) & (down & t.down - 1 | across & t.across - 1 == 0)
    if space.ends:
        heights, which = np.unique(t.tile_m, return_inverse=True)
        down = (-(-space.tiles_down[:, None] // heights)).sum(0).clip(1)[which]
    else:
        is_useful &= down * t.narrower_m < m
    useful = np.flatnonzero(is_useful)
    p = _Prices(*table.prices.take(useful, 1))
    down, across = down[useful].astype(float), across[useful].astype(float)

    tiles, depth = batch * down * across, np.ceil(k / p.tile_k)
    steps, waves = tiles * depth, np.ceil(tiles / p.workers)
    moved = 0 if problem.is_stack else problem.a.nbytes + problem.b.nbytes
    device = moved / gpu.bandwidth * FITTED.memory_slowdown
    chip = _soft_maximum(steps * p.chip, device)
    readers = np.maximum(across * p.readers_across, down * p.readers_down)
    step = _soft_maximum(p.step, np.minimum(readers, p.clusters) * FITTED.multicast_queue)
    stores = (waves - 1) * p.store

    def lasting(busiest: Any, busy: Any) -> Any:
        running = _soft_maximum(busiest * step + stores, chip)
        return p.start + cost.setting_up(busy, gpu, FITTED) * p.set_up + running

    times: Any = np.inf
    if free.keeps_tiles_whole:
        times = lasting(waves * depth, np.minimum(tiles, p.workers))
    if free.cuts:
        # Few tiles are cut into equal parts. Others stream, and their workers leave step.
        parts = np.floor(p.workers / tiles)
        busiest = np.ceil(np.where(parts > 1, depth / np.maximum(parts, 1), steps / p.workers))
        partials = np.where(parts > 1, (parts - 1) * tiles, p.workers)
        times = np.minimum(times, lasting(busiest, p.workers) + p.cut + partials * p.partial)
    if problem.may_copy:
        starts = [cost.start_time(problem, gpu, each, FITTED) for each in table.readers]
        times = times + np.array(starts)[table.reader[useful]]
    return (table.options[i] for i in useful[times.argsort(kind="stable")])


def _soft_maximum(one: Any, other: Any) -> Any:
    """The norm of power 4, which is near the model's. Other powers of arrays are slow."""
    return np.sqrt(np.sqrt((one**2) ** 2 + (other**2) ** 2))


@functools.lru_cache(maxsize=128)
def _table(
    formats: Problem,
    gpu: Gpu,
    kernels: tuple[KernelShape, ...],
    workers: int,
    narrows: bool,
    clusters: bool,
) -> _Table:
    options, tilings, which = [], [], []
    readers = {_way_of_reading(kernel): kernel for kernel in kernels}
    possible = [each for each in CLUSTERS if each.among(workers)]
    for kernel in kernels:
        grain = narrows and fitting.width_grain(formats, kernel)
        shapes = fitting.every_width(
            kernel, grain and max(grain, _GROUPS_GRAIN * formats.groups_rows)
        )
        reader = list(readers).index(_way_of_reading(kernel))
        for shape, following in zip(shapes, [*shapes[1:], shapes[-1]], strict=True):
            sides = zip(following.tile[:2], shape.tile, strict=False)
            tiling = *shape.tile[:2], *(side * (side < own) for side, own in sides)
            can_cluster = clusters and isinstance(shape, HopperShape) and shape.can_cluster
            for cluster in possible if can_cluster else (ALONE,):
                options.append((shape, cluster, price_step(formats, gpu, shape, cluster, FITTED)))
                tilings.append((*tiling, *cluster))
                which.append(reader)
    prices = [_prices(formats, gpu, workers, option) for option in options]
    by_field = np.array(tilings).T.copy(), np.array(prices).T.copy()
    return _Table(options, *by_field, [*readers.values()], np.array(which))


def _way_of_reading(kernel: KernelShape) -> tuple[bool, ...]:
    if isinstance(kernel, HopperShape) and kernel.in_registers:
        return kernel.swapped, kernel.in_strands
    return ()


def _prices(formats: Problem, gpu: Gpu, workers: int, option: Option) -> _Prices:
    c, (shape, cluster, step) = FITTED, option
    loaded = step.megabytes[0] * step.l2_costs[0] / cluster.across
    loaded += step.megabytes[1] * step.l2_costs[1] / cluster.down
    partial = shape.tile[0] * shape.tile[1] * formats.halves * 4 / 1e6
    power = step.tensor * c.power_slowdown / gpu.sms + loaded * c.power_per_mb
    return _Prices(
        shape.tile[2],
        cluster.among(workers) * cluster.size,
        cluster.among(workers),
        (cluster.down > 1) / cluster.down,
        (cluster.across > 1) / cluster.across,
        step.first + step.store * c.last_store,
        cluster.size**c.cluster_setting_up,
        step.time,
        norm(c.chip_corner, power, loaded * c.l2_per_mb),
        step.store,
        c.heap + c.level + partial * (c.publish_per_mb + c.gather_per_mb),
        partial * c.partials_per_mb,
    )
