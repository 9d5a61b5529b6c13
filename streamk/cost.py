"""The cost model: how long a deal of tiles takes on a GPU, in microseconds.

A schedule has up to two phases, the whole tiles and the streamed ones. Each takes as long as the
slowest of three things, with soft corners between them: its busiest SM, the chip's power budget, and
device memory. The launch, the last epilogue and the reduction come on top.
"""

import math
from typing import NamedTuple

from .gpus import Gpu
from .kernel_shapes import HopperShape, KernelShape
from .problem import Problem
from .schedulers import IterationSpace, summation
from .schedulers.policies import Deal
from .schedulers.space import ceil_div


class Constants(NamedTuple):
    """Fitted to an H100 by tools/fit_cost_model.py. Times are in us, and sizes in MB."""

    launch: float = 2.3
    # One SM
    tensor_slowdown: float = 1.1  # over the peak rate at the peak clock
    promoted_slowdown: float = 1.15
    left_reread: float = 16.0  # wgmma columns that take as long as reading its left operand
    load_per_mb: float = 12.0
    load_latency: float = 0.8
    step: float = 0.02
    unit: float = 0.2
    store_per_mb: float = 20.0
    # The chip
    power_tensor: float = 1.1  # over the peak rate, with every SM busy
    power_padding: float = 0.3  # what multiplying the zeros past an edge costs, of the real thing
    power_l2_per_mb: float = 0.02
    power_memory_per_mb: float = 0.05
    memory_slowdown: float = 1.1
    l2_per_mb: float = 0.15
    l2_in_step: float = 0.5  # the share of L2 at which half the reuse between waves is lost
    l2_out_of_step: float = 0.5  # likewise for reuse between workers at different places in K
    corner: float = 4.0  # the norm that joins limits: the higher, the closer to their maximum
    # Reduction
    level: float = 1.2
    publish_per_mb: float = 15.0
    gather_per_mb: float = 15.0
    partials_per_mb: float = 0.15


FITTED = Constants()


class Estimate(NamedTuple):
    total: float
    compute: float  # the busiest SM, or the power budget
    memory: float
    reduction: float


class Model:
    """Prices the deals of one problem at one kernel shape."""

    def __init__(
        self,
        problem: Problem,
        gpu: Gpu,
        shape: KernelShape,
        workers: int,
        constants: Constants = FITTED,
    ) -> None:
        # An empty problem has no steps, and is priced like the smallest.
        self.space = space = IterationSpace(problem.m or 1, problem.n or 1, problem.k or 1, shape.tile)
        self._gpu, self._workers, self._c = gpu, workers, constants
        self._tiles, self._depth = space.tiles, space.steps_per_tile
        tile_m, tile_n, tile_k = shape.tile
        itemsize = problem.a.dtype.itemsize
        # TMA loads nothing past an edge, so the average tile is what counts.
        sides = space.m / space.tiles_m, space.n / space.tiles_n
        panels = [side * space.k * itemsize / 1e6 for side in sides]
        self._across_mb, self._along_mb = panels[::-1] if space.short_axis else panels
        self._tile_mb = tile_m * tile_n * 4 / 1e6
        self._result_mb = sides[0] * sides[1] * problem.out.dtype.itemsize / 1e6
        self._step_mb = sum(panels) / self._depth

        peak = tile_m * tile_n * tile_k * itemsize / gpu.sm_rate
        tensor = peak * _reread_factor(shape, constants) * constants.tensor_slowdown
        if problem.is_fp8:
            tensor *= constants.promoted_slowdown
        stages = getattr(shape, "stages", 4)
        load = self._step_mb * constants.load_per_mb
        self._step = constants.step + self._join(tensor, load, constants.load_latency / (stages - 1))
        filled = sides[0] * sides[1] / (tile_m * tile_n)
        self._step_energy = (
            tensor / constants.tensor_slowdown * constants.power_tensor / gpu.sms
        ) * (filled + (1 - filled) * constants.power_padding)

    def floor(self) -> float:
        """No deal is faster than this."""
        return self._c.launch + self._tiles * self._depth * self._step / self._gpu.sms

    def estimate(self, deal: Deal) -> Estimate:
        c, workers, depth = self._c, self._workers, self._depth
        band = min(deal.band(self.space, workers), self.space.tiles_across)
        whole = self._tiles - deal.streamed
        phases, reduction = [], 0.0
        if whole:
            waves = self._waves(whole, workers)
            memory_mb = self._in_step_mb(whole, band, waves)
            phases.append(self._phase(whole, waves * depth, waves, memory_mb))
        if deal.streamed:
            waves = self._waves(deal.shares * deal.gang, deal.lanes(workers) * deal.gang)
            share = ceil_div(deal.groups * depth, deal.shares)
            if deal.is_aligned:
                memory_mb = self._in_step_mb(deal.streamed, band, waves)
                units, parts = 1.0, deal.shares // deal.groups
            else:
                memory_mb = self._out_of_step_mb(deal, band)
                units, parts = share / depth + 1, min(ceil_div(depth - 1, share) + 1, deal.shares)
            phases.append(self._phase(deal.streamed, waves * share, waves * units, memory_mb))
            reduction = waves * self._reduction(parts) + self._partials_time(deal)
        time, compute, memory = map(sum, zip(*phases, strict=True))
        return Estimate(c.launch + time + reduction, compute, memory, reduction)

    def _waves(self, jobs: int, workers: int) -> int:
        """Workers past the SMs take turns on them."""
        return ceil_div(jobs, workers) * ceil_div(min(jobs, workers), self._gpu.sms)

    def _phase(self, tiles: int, steps: int, units: float, memory_mb: float) -> tuple[float, ...]:
        """(time, compute, memory) for `tiles`, of which the busiest SM runs `steps` in `units`."""
        c, all_steps = self._c, tiles * self._depth
        sm = steps * self._step + units * (c.unit + self._result_mb * c.store_per_mb)
        l2_mb = all_steps * self._step_mb
        memory_mb += tiles * self._result_mb * self._lost(self._tiles * self._result_mb, 1)
        power = (
            all_steps * self._step_energy
            + l2_mb * c.power_l2_per_mb
            + memory_mb * c.power_memory_per_mb
        )
        compute = self._join(sm, power)
        memory = self._join(memory_mb * 1e6 / self._gpu.bandwidth * c.memory_slowdown, l2_mb * c.l2_per_mb)
        return self._join(compute, memory), compute, memory

    def _footprint(self, tiles: float, band: int) -> tuple[float, float]:
        """The panels that consecutive tiles touch, in MB: across their bands, and along them."""
        length = self._tiles / self.space.tiles_across
        return max(min(band, tiles), tiles / length) * self._across_mb, tiles / band * self._along_mb

    def _in_step_mb(self, tiles: int, band: int, waves: int) -> float:
        """A wave reads its panels once. The next may find the band's, and the next band the rest."""
        across, along = self._footprint(tiles, band)
        wave_across, wave_along = self._footprint(tiles / waves, band)
        share = self._c.l2_in_step
        again = max(waves * wave_across - across, 0) * self._lost(wave_across + wave_along, share)
        once = min(along, self._tiles / self.space.tiles_across * self._along_mb)
        return across + again + once + (along - once) * self._lost(once + wave_across, share)

    def _out_of_step_mb(self, deal: Deal, band: int) -> float:
        """Only a gang reads a panel at once. The others find it if L2 has kept it."""
        across, along = self._footprint(deal.streamed, band)
        share = self._c.l2_out_of_step
        across_again = max(deal.streamed * self._across_mb - across, 0)
        along_again = max(deal.groups * self._along_mb - along, 0)
        between = across + along * min(1, deal.groups / deal.shares) / math.sqrt(deal.groups)
        return (
            across
            + along
            + across_again * self._lost(between, share)
            + along_again * self._lost(across + along, share)
        )

    def _lost(self, megabytes: float, share: float) -> float:
        """The part of its reuse that a working set of this size loses."""
        pressure = (megabytes * 1e6 / (share * self._gpu.l2_bytes)) ** 2
        return pressure / (1 + pressure)

    def _reduction(self, parts: int) -> float:
        """The path from a tile's deepest partial to its finisher."""
        c, tile = self._c, self.space.tile
        levels = summation.levels(parts, tile)
        gathered = min(parts - 1, levels * summation.fan_in(tile))
        publish = c.level + self._tile_mb * c.publish_per_mb
        return levels * publish + gathered * self._tile_mb * c.gather_per_mb

    def _partials_time(self, deal: Deal) -> float:
        return deal.most_partials * self._tile_mb * self._c.partials_per_mb

    def _join(self, first: float, second: float, third: float = 0.0) -> float:
        power = self._c.corner
        return float((first**power + second**power + third**power) ** (1 / power))


def _reread_factor(shape: KernelShape, constants: Constants) -> float:
    """Every wgmma reads the left operand from shared memory, which a narrow one cannot hide."""
    widths = shape.widths if isinstance(shape, HopperShape) else shape.tile[1:2]
    return sum(max(width, (width + 4 * constants.left_reread) / 2) for width in widths) / sum(widths)
