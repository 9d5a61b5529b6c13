"""What one step of a kernel shape costs an SM, in microseconds. Sizes play no part in it."""

import math
from typing import NamedTuple

from . import fitting
from .constants import Constants
from .gpus import Gpu
from .kernel_shapes import HopperShape, KernelShape
from .problem import ALIGNMENT, CACHE_LINE, SECTOR, Problem
from .schedulers.clusters import Cluster
from .schedulers.space import ceil_div


class Step(NamedTuple):
    tensor: float  # the tensor cores' part, at the peak clock
    time: float
    first: float  # more, for a worker's first
    store: float  # a tile's epilogue
    megabytes: tuple[float, float]  # that it loads of a, and of b
    l2_costs: tuple[float, float]  # of each of those, against a plain load's


class _Lines(NamedTuple):
    """What an operand's bytes cost, against those of whole cache lines."""

    tma: float = 1
    l2: float = 1


def price_step(
    problem: Problem, gpu: Gpu, shape: KernelShape, cluster: Cluster, c: Constants
) -> Step:
    tile_m, tile_n, tile_k = shape.tile
    columns = tile_n * problem.halves
    a_mb = tile_m * tile_k * problem.a.dtype.itemsize / 1e6
    b_mb = columns * tile_k * problem.b.dtype.itemsize / 1e6
    tensor = tile_m * columns * tile_k * problem.itemsize / gpu.sm_rate * _reread_factor(shape, c)
    tensor *= c.promoted_slowdown if problem.promotes(fast_accum=False) else 1
    threads = issuing = shared = 0.0
    stages, is_clustered = shape.stages, cluster.size > 1
    first = (a_mb + b_mb) * c.first_per_mb + c.cluster_start * is_clustered
    a, b = (_price_lines(each.line_alignment, c) for each in (problem.a, problem.b))
    if isinstance(shape, HopperShape):
        _, right = fitting.sides(problem, shape)
        stages = fitting.count_stages(problem, shape, cluster)
        shared = (_read_bytes(problem, shape) / 1e6 + a_mb + b_mb) * c.shared_per_mb
        first += (shape.consumers - 1) * c.consumer_start + shape.in_strands * c.strands_start
        issuing = c.load_step + c.cluster_step * is_clustered
        issuing += c.further_box * (tile_k * problem.itemsize // CACHE_LINE - 1)
        if right.is_blocked and not right.one_scale:
            tensor += tile_m * columns * 4 / 1e6 * c.scaling_per_mb
        threads = _price_threads(problem, shape, tensor / shape.consumers, c)
        a, b = _as_loaded(problem, shape, a, b, c)
    down, across = map(math.log2, cluster)
    loaded = a_mb * a.tma * c.shared_load**across + b_mb * b.tma * c.shared_load**down
    latency = c.load_latency / (stages - 1)
    limits = tensor * c.tensor_slowdown, threads, loaded * c.load_per_mb, latency, issuing, shared
    time = norm(c.sm_corner, *limits) * c.cluster_slowdown ** (down + across)
    a_cost, b_cost = (c.multicast_l2 if side > 1 else 1 for side in (cluster.across, cluster.down))
    store = _price_store(problem, shape, c)
    return Step(tensor, time, first, store, (a_mb, b_mb), (a_cost * a.l2, b_cost * b.l2))


def _price_threads(problem: Problem, shape: HopperShape, tensor: float, c: Constants) -> float:
    """A consumer's step, if it waits for each wgmma. They take `tensor`."""
    left, right = fitting.sides(problem, shape)
    time = 0.0
    if problem.has_block_scales:
        time += c.scaled_step + tensor
        time += c.scaled_rows * (left.is_blocked and not left.one_scale)
        time += c.scaled_column * shape.width * (right.is_blocked and not right.one_scale)
    elif problem.promotes(fast_accum=False):
        time += c.promoted_step + tensor * c.promoted_alone
    if shape.in_strands:
        time += c.strands_step + tensor * c.strands_alone
    elif shape.in_registers:
        left_mb = shape.rows * left.halves * shape.depth * problem.itemsize / 1e6
        time += c.registers_step + left_mb * c.registers_per_mb + tensor * c.registers_alone
    return time


def _price_lines(alignment: int, c: Constants) -> _Lines:
    """TMA moves a line that does not start a sector at a quarter of its speed."""
    if alignment % CACHE_LINE == 0:
        return _Lines()
    return _Lines(c.vector_lines if alignment % SECTOR else c.sector_lines, c.straddling)


def _as_loaded(
    problem: Problem, shape: HopperShape, a: _Lines, b: _Lines, c: Constants
) -> tuple[_Lines, _Lines]:
    """Strands are never aligned. Across K, a tile's width decides where its lines start."""
    left, right = fitting.oriented(shape, a, b)
    if shape.in_strands:
        left = _Lines(c.strands_tma, c.strands_l2)
    if fitting.is_right_across(problem, shape):
        own = _price_lines(shape.width * problem.itemsize, c)
        more = fitting.loaded_width(problem, shape) / shape.width
        more *= c.narrow_pieces if shape.widths[0] * problem.itemsize < CACHE_LINE else 1
        right = _Lines(max(right.tma, own.tma) * more * c.across_k, max(right.l2, own.l2) * more)
    return fitting.oriented(shape, left, right)


def _price_store(problem: Problem, shape: KernelShape, c: Constants) -> float:
    """As if the output were row-major."""
    (tile_m, tile_n, _), itemsize = shape.tile, problem.out.dtype.itemsize
    time = tile_m * tile_n * itemsize / 1e6 * c.store_per_mb
    run_bytes = problem.out.run * itemsize
    if isinstance(shape, HopperShape):
        chunk = min(shape.widths[0], 64)
        time += ceil_div(shape.width, chunk) * c.chunk
        if run_bytes < ALIGNMENT:
            time *= c.short_lines ** (0 if shape.swapped else math.log2(128 / chunk))
            time *= c.crowded_store if shape.consumers == 3 else 1
    if run_bytes == ALIGNMENT:
        return time * (c.half_sectors if tile_n * itemsize % SECTOR else 1)
    return time * (c.word_store if run_bytes == 4 else c.unaligned_store)


def norm(power: float, *limits: float) -> float:
    """Their maximum, with soft corners."""
    total = 0.0
    for limit in limits:
        total += limit**power
    return math.pow(total, 1 / power)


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
