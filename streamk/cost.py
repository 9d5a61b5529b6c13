"""The cost model: how long a deal of tiles takes on a GPU, in microseconds.

A schedule has up to two phases, the whole tiles and the streamed ones. Each takes as long as the
slowest of its busiest SM, the chip's power budget, L2 and device memory, with soft corners between
them. The launch and the reduction come on top.
"""

import math
from typing import Any, NamedTuple

from . import fitting
from .constants import FITTED, Constants
from .gpus import Gpu
from .kernel_shapes import SLICE_LINES, HopperShape, KernelShape
from .problem import Problem
from .schedulers import IterationSpace, summation
from .schedulers.clusters import ALONE, Cluster
from .schedulers.policies import Deal
from .schedulers.space import ceil_div
from .steps import Step, norm, price_step

# The part of an expert's weights that each further row of its tiles reads from device memory again.
# Groups begin anywhere in a wave, so their workers are less in step than a single product's.
_GROUPS_DRIFT = 0.25
# The count of their tiles is only typical, so the last wave is priced as this much idle time.
_GROUPS_LAST_WAVE = 0.1


class Estimate(NamedTuple):
    total: float
    compute: float  # the busiest SM, or the power budget
    memory: float  # L2 or device memory
    reduction: float


class Model:
    """Prices the deals of one problem at one kernel shape.

    Its space and workers are those of the clusters. `step` is its price, if that is known.
    """

    def __init__(
        self,
        problem: Problem,
        gpu: Gpu,
        shape: KernelShape,
        workers: int,
        constants: Constants = FITTED,
        cluster: Cluster = ALONE,
        step: Step | None = None,
    ) -> None:
        self._shape = shape
        self._size = size = cluster.size
        space = problem.space(shape.tile)
        if not space.steps:  # An empty problem is priced like the smallest.
            space = IterationSpace(1, 1, 1, shape.tile)
        space = cluster.space(space)
        self.space, self.workers, self._sms = space, cluster.among(workers), cluster.among(gpu.sms)
        self._gpu, self._c = gpu, constants
        self._tiles, self._depth = space.tiles, space.steps_per_tile
        self._length, self._across = space.tiles_along, space.tiles_across
        self._square = space.band(self.workers)
        c, (tile_m, tile_n, _) = constants, shape.tile
        self._start = start_time(problem, gpu, shape, c)
        step = step or price_step(problem.formats, gpu, shape, cluster, c)

        # TMA reads nothing past an edge, so the chip's traffic follows the average tile.
        rows, columns = space.batch * space.m / space.tiles_m, space.n / space.tiles_n
        a_mb, b_mb = step.megabytes[0] * rows / tile_m, step.megabytes[1] * columns / tile_n
        panels = a_mb * space.k / space.tile[2], b_mb * space.k / space.tile[2]
        self._across_mb, self._along_mb = panels[::-1] if space.short_axis else panels
        self._step_mb = a_mb * step.l2_costs[0] + b_mb * step.l2_costs[1]
        self._partial_mb = tile_m * tile_n * problem.halves * 4 / 1e6
        self._result_mb = rows * columns * problem.out.dtype.itemsize / 1e6
        self._step_power = step.tensor * size * c.power_slowdown / gpu.sms
        self._step_power += self._step_mb * c.power_per_mb
        self._line_ends = _line_ends(problem, shape)
        self._device = c.memory_slowdown * (1 + c.line_ends * self._line_ends)
        readers = space.tiles_n * (cluster.across > 1), space.tiles_m * (cluster.down > 1)
        queue = min(max(readers), self.workers) * c.multicast_queue
        self._step = norm(c.sm_corner, step.time, queue)
        self._store = step.store
        self._start += step.first

    def estimate(self, deal: Deal, segments: int = 1, tiles: int | None = None) -> Estimate:
        """Whole tiles are folded from `segments`. `tiles` prices only so many of the tiles."""
        c, workers, depth = self._c, self.workers, self._depth
        band = min(deal.band(self._square), self._across)
        whole = (tiles or self._tiles) - deal.streamed
        phases, reduction = [], 0.0
        if whole:
            waves: float = self._waves(whole, workers)
            if self.space.ends and tiles is None:
                waves = max(whole / workers + _GROUPS_LAST_WAVE, 1)
            memory_mb = self._in_step_mb(whole, band, waves)
            phases.append(self._phase(whole, waves * depth, waves, memory_mb))
            if segments > 1:
                reduction = waves * (segments - 1) * self._reduction_path(2)
        if deal.streamed:
            waves = self._waves(deal.shares * deal.gang, deal.lanes(workers) * deal.gang)
            share = ceil_div(deal.groups * depth, deal.shares)
            if deal.is_aligned:
                memory_mb = self._in_step_mb(deal.streamed, band, waves)
                units, parts = 1.0, deal.shares // deal.groups
            else:
                memory_mb = self._out_of_step_mb(deal, band)
                memory_mb *= 1 + c.lone_line_ends * self._line_ends
                units, parts = share / depth + 1, min(ceil_div(depth - 1, share) + 1, deal.shares)
            phases.append(self._phase(deal.streamed, waves * share, waves * units, memory_mb))
            traffic = deal.most_partials * self._size * self._partial_mb * c.partials_per_mb
            reduction += waves * self._reduction_path(parts) + traffic
        time, compute, memory = map(math.fsum, zip(*phases, strict=True))
        # Nothing hides the last epilogue, nor the writes that follow it.
        last = deal.streamed or (whole - 1) % workers + 1
        time += len(phases) * self._store * c.last_store
        time += min(last, workers) * self._result_mb * c.flush_per_mb
        busy = min(max(whole, deal.shares * deal.gang), workers) * self._size
        time += setting_up(busy, self._gpu, c) * self._size**c.cluster_setting_up
        return Estimate(self._start + time + reduction, compute, memory, reduction)

    def _waves(self, jobs: int, workers: int) -> int:
        """Workers past the SMs take turns on them."""
        return ceil_div(jobs, workers) * ceil_div(min(jobs, workers), self._sms)

    def _phase(self, tiles: int, steps: float, units: float, memory_mb: float) -> tuple[float, ...]:
        """(time, compute, memory) for `tiles`. `steps` and `units` are the busiest worker's."""
        c, all_steps = self._c, tiles * self._depth
        misses = memory_mb * steps / all_steps * c.miss_per_mb
        sm = norm(c.sm_corner, steps * self._step, misses)
        sm += (units - 1) * self._store
        memory_mb += tiles * self._result_mb * self._lost(self._tiles * self._result_mb, 1)
        power = all_steps * self._step_power
        l2 = all_steps * self._step_mb * c.l2_per_mb
        device = memory_mb * 1e6 / self._gpu.bandwidth * self._device
        return norm(c.chip_corner, sm, power, l2, device), max(sm, power), max(l2, device)

    def _footprint(self, tiles: float, band: int) -> tuple[float, float]:
        """The panels that consecutive tiles touch, in MB: across their bands, and along them."""
        across = max(min(band, tiles), tiles / self._length)
        return across * self._across_mb, tiles / band * self._along_mb

    def _in_step_mb(self, tiles: int, band: int, waves: float) -> float:
        """A wave reads its panels once. The next may find the band's; the next band, the rest."""
        across, along = self._footprint(tiles, band)
        wave_across, wave_along = self._footprint(tiles / waves, band)
        size = self._c.l2_in_step
        again = max(waves * wave_across - across, 0) * self._lost(wave_across + wave_along, size)
        if self.space.ends:
            again += max(tiles * self._along_mb - along, 0) * _GROUPS_DRIFT
        once = min(along, self._tiles / self._across * self._along_mb)
        return across + again + once + (along - once) * self._lost(once + wave_across, size)

    def _out_of_step_mb(self, deal: Deal, band: int) -> float:
        """Shares are equal and run last to first, so their first units all begin K together, and
        their last ones all end it together. Any other unit is in step only with its gang, or where
        the cuts repeat. What is read at another time comes from L2 only if L2 has kept it.
        """
        across, along = self._footprint(deal.streamed, band)
        share = deal.groups / deal.shares
        astray = 1 - min(share, 1 / share)
        phases = deal.shares // math.gcd(deal.groups, deal.shares)

        def again(all_reads: float, once: float, working_set: float) -> float:
            rest = max(all_reads - once, 0)
            reread = min(rest, once + astray * rest, phases * once)
            return reread * self._lost(working_set, self._c.l2_out_of_step)

        across_again = again(deal.streamed * self._across_mb, across, across)
        return (
            across
            + along
            + across_again
            + again(deal.groups * self._along_mb, along, across + along)
        )

    def _lost(self, megabytes: float, l2s: float) -> float:
        """The part of its reuse that a working set loses, given the size that loses half."""
        pressure = (megabytes * 1e6 / (l2s * self._gpu.l2_bytes)) ** 2
        return pressure / (1 + pressure)

    def _reduction_path(self, parts: int) -> float:
        """From a tile's deepest partial to its finisher."""
        c, shape, tile = self._c, self._shape, self._shape.tile
        if parts < 2:
            return 0.0
        publish = c.level + self._partial_mb * c.publish_per_mb
        if parts in summation.flat_counts(tile):
            slices = ceil_div(
                shape.width if isinstance(shape, HopperShape) else tile[0], SLICE_LINES
            )
            each = ceil_div(slices, parts)
            reading = parts * each / slices * self._partial_mb * c.gather_per_mb
            return publish + c.sliced + each * ceil_div(parts, 16) * c.slice_trip + reading
        levels = summation.levels(parts, tile)
        gathered = min(parts - 1, levels * summation.fan_in(tile))
        return c.heap + levels * publish + gathered * self._partial_mb * c.gather_per_mb


def _line_ends(problem: Problem, shape: KernelShape) -> float:
    """For each element of strands that run across K. The next tile loads those ends too."""
    if not (isinstance(shape, HopperShape) and shape.in_strands):
        return 0
    left, _ = fitting.sides(problem, shape)
    return (left.matrix.line_axis != left.k_axis) / shape.height


def setting_up(busy: Any, gpu: Gpu, c: Constants) -> Any:
    """What shows of it, after a kernel with as many workers. Of numbers, or of arrays."""
    return c.setting_up * (2 * busy > gpu.sms) + c.crowding * (3 * busy > gpu.sms)


def start_time(problem: Problem, gpu: Gpu, shape: KernelShape, c: Constants) -> float:
    """The launch, and any copies before it."""
    if not problem.may_copy:
        return c.launch
    copies = zip((problem.a, problem.b), fitting.repacks(problem, shape), strict=True)
    copied = sum(operand.nbytes for operand, axis in copies if axis is not None)
    return c.launch + (copied and c.repack + 2 * copied / gpu.bandwidth * c.repack_slowdown)
