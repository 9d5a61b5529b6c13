"""What one step of a kernel shape costs an SM, in microseconds. Sizes play no part in it."""

import math
from typing import Any, NamedTuple

from . import fitting
from .constants import Constants
from .gpus import Gpu
from .kernel_shapes import HopperShape, KernelShape
from .problem import ALIGNMENT, Problem
from .schedulers.clusters import Cluster


class Step(NamedTuple):
    tensor: float  # the tensor cores' part, at the peak clock
    time: float
    first: float  # more, for a worker's first
    store: float  # a tile's epilogue
    megabytes: tuple[float, float]  # that it loads of a, and of b
    l2_costs: tuple[float, float]  # of each of those, against a plain load's


def price_step(
    problem: Problem, gpu: Gpu, shape: KernelShape, cluster: Cluster, c: Constants
) -> Step:
    tile_m, tile_n, tile_k = shape.tile
    columns, promotes = tile_n * problem.halves, problem.promotes(fast_accum=False)
    a_mb = tile_m * tile_k * problem.a.dtype.itemsize / 1e6
    b_mb = columns * tile_k * problem.b.dtype.itemsize / 1e6
    tensor = tile_m * columns * tile_k * problem.itemsize / gpu.sm_rate * _reread_factor(shape, c)
    tensor *= c.promoted_slowdown if promotes else 1
    threads = issuing = shared = 0.0
    stages = shape.stages
    first = (a_mb + b_mb) * c.first_per_mb + c.cluster_start * math.log2(cluster.size)
    if isinstance(shape, HopperShape):
        left, right = fitting.sides(problem, shape)
        stages = fitting.count_stages(problem, shape, cluster)
        shared = (_read_bytes(problem, shape) / 1e6 + a_mb + b_mb) * c.shared_per_mb
        first += (shape.consumers - 1) * c.consumer_start
        issuing = c.load_step
        if right.is_blocked and not right.one_scale:
            tensor += tile_m * columns * 4 / 1e6 * c.scaling_per_mb
        # Consumers work side by side, and those that wait for each wgmma feel its latency.
        if promotes:
            threads = c.promoted_step + tensor / shape.consumers * c.promoted_alone
        if shape.in_registers:
            left_mb = shape.rows * left.halves * tile_k * problem.itemsize / 1e6
            threads += c.registers_step + left_mb * c.registers_per_mb
            threads += tensor / shape.consumers * c.registers_alone
    down, across = map(math.log2, cluster)
    loaded = a_mb * c.shared_load**across + b_mb * c.shared_load**down
    straddling = 1 + c.straddling * (problem.a.straddles or problem.b.straddles)
    load = loaded * straddling * c.load_per_mb
    latency = c.load_latency / (stages - 1)
    limits = tensor * c.tensor_slowdown, threads, load, latency, issuing, shared
    time = (c.step + norm(c.sm_corner, *limits)) * c.cluster_slowdown ** (down + across)
    store = _price_store(problem, shape, c)
    a_cost, b_cost = (c.multicast_l2 if side > 1 else 1 for side in (cluster.across, cluster.down))
    return Step(
        tensor, time, first, store, (a_mb, b_mb), (a_cost * straddling, b_cost * straddling)
    )


def _price_store(problem: Problem, shape: KernelShape, c: Constants) -> float:
    """As if the output were row-major."""
    (tile_m, tile_n, _), itemsize = shape.tile, problem.out.dtype.itemsize
    time = c.unit + tile_m * tile_n * itemsize / 1e6 * c.store_per_mb
    time += c.clipped_store * (tile_n % 64 > 0)
    run_bytes = problem.out.run * itemsize
    if run_bytes == ALIGNMENT:
        return time * (c.half_sectors if tile_n * itemsize % 32 else 1)
    if isinstance(shape, HopperShape) and not shape.swapped and shape.widths[0] < 64:
        time *= c.short_lines
    return time * (c.word_store if run_bytes == 4 else c.unaligned_store)


def norm(power: float, *limits: Any) -> Any:
    """Their maximum, with soft corners. Of numbers, or of arrays."""
    total = 0.0
    for limit in limits:
        total = total + limit**power
    return total ** (1 / power)


def _read_bytes(problem: Problem, shape: HopperShape) -> float:
    """A wgmma reads its piece from shared memory, and 64 left rows unless they are in registers."""
    left, right = fitting.oriented(shape, problem.a.dtype.itemsize, problem.b.dtype.itemsize)
    rows = shape.consumers * shape.rows
    rereads = 1 if shape.in_registers else len(shape.wgmmas)
    return (rows * rereads * left + rows // 64 * shape.width * right) * shape.depth * problem.halves


def _reread_factor(shape: KernelShape, constants: Constants) -> float:
    """Every wgmma reads the left operand from shared memory, which a narrow one cannot hide."""
    widths = shape.wgmmas if isinstance(shape, HopperShape) else shape.tile[1:2]
    return sum(max(width, (width + constants.left_reread) / 2) for width in widths) / sum(widths)
