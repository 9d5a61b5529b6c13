"""The kernel that quantises: each block's largest finite magnitude, then its scale and values.

It works on row-major data. A program holds a tile of (blocks down, rows, blocks across, columns).
Blocks that fit a tile are done in one launch. Larger ones are cut into parts, and take one launch
to measure and one to convert.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from ..dtypes import Dtype
from ..gpus import Gpu
from ..problem import Matrix
from ..schedulers.space import ceil_div
from . import build
from .dependent import let_next_kernel_start, wait_for_previous_kernel
from .formats import Element, narrow
from .strided import locate, strided_arguments, strided_types

_SMALLEST_NORMAL = tl.constexpr(2.0**-126)
_TILE, _LARGEST_TILE, _PART = 4096, 32768, (32, 256)


@triton.jit
def streamk_quantize(x, q, scales, peaks, across, variant: tl.constexpr):
    if variant.dependent:
        let_next_kernel_start()
        wait_for_previous_kernel()
    # Converting runs backward, to begin with what measuring left in L2.
    program = tl.program_id(0) if variant.measures else tl.num_programs(0) - 1 - tl.program_id(0)
    block_row, rows, rows_in = _lines(program // across, 0, variant)
    block_column, columns, columns_in = _lines(program % across, 1, variant)
    block_row, block_column = block_row[:, :, None, None], block_column[None, None, :, :]
    rows, columns = rows[:, :, None, None], columns[None, None, :, :]
    in_block = rows_in[:, :, None, None] & columns_in[None, None, :, :]
    at, inside = locate(x, rows, columns, x.rows, x.columns, variant.x_axis)
    values = tl.load(at, mask=inside & in_block, other=0.0).to(tl.float32)
    # Times zero, an infinity or a NaN is NaN. Adding that makes every such value NaN.
    values = tl.fma(values, 0.0, values)

    scale_at, exists = locate(scales, block_row, block_column, scales.rows, scales.columns, None)
    peak_at = peaks + block_row.to(tl.int64) * scales.columns + block_column
    if variant.measures:
        # A maximum passes over NaN.
        peak = tl.max(tl.max(tl.abs(values), 3, keep_dims=True), 1, keep_dims=True)
        peak = tl.where(peak > 0, peak, 0.0)
    else:
        peak = tl.load(peak_at, mask=exists, other=0).to(tl.float32, bitcast=True)
    if variant.converts:
        scale = tl.maximum(tl.div_rn(peak, variant.q.largest), _SMALLEST_NORMAL)
        scale = tl.where(peak == 0, 1.0, scale)
        tl.store(scale_at, scale, mask=exists)
        at, inside = locate(q, rows, columns, q.rows, q.columns, variant.q_axis)
        codes = narrow(values * tl.div_rn(1.0, scale), variant.q, q.start.dtype.element_ty)
        tl.store(at, codes, mask=inside & in_block)
    else:
        # Magnitudes are ordered like their bits.
        tl.atomic_max(peak_at, peak.to(tl.int32, bitcast=True), mask=exists, sem="relaxed")


@triton.jit
def _lines(program, axis: tl.constexpr, variant: tl.constexpr):
    """Along one axis: a program's blocks, its lines in each, and which of those the block has."""
    size: tl.constexpr = variant.block[axis]
    count: tl.constexpr = variant.blocks[axis]
    length: tl.constexpr = variant.part[axis]
    if size == 0:
        block = tl.zeros([1, 1], tl.int32)
        within = program * length + tl.arange(0, length)[None, :]
    else:
        parts: tl.constexpr = (size + length - 1) // length
        block = program // parts * count + tl.arange(0, count)[:, None]
        within = program % parts * length + tl.arange(0, length)[None, :]
    return block, block * size + within, within >= 0 if size % length == 0 else within < size


@dataclass(frozen=True)
class Variant:
    x: Dtype
    q: Element
    x_axis: int | None
    q_axis: int | None
    block: tuple[int, ...]  # 0 spans the dimension
    blocks: tuple[int, int]  # in a tile
    part: tuple[int, ...]  # of a block, in a tile
    dependent: bool
    measures: bool
    converts: bool

    def source(self) -> build.Source:
        types = (
            strided_types(self.x.triton, self.x_axis is not None),
            strided_types(self.q.triton, self.q_axis is not None),
            strided_types("fp32", aligned=False),
            "*i32",
            "i32",
        )
        elements = self.blocks[0] * self.blocks[1] * self.part[0] * self.part[1]
        options = {"num_warps": min(max(elements // 1024, 4), 16)}
        return build.Source(streamk_quantize, types, options, self.dependent)


def variants(x: Matrix, q: Matrix, block: tuple[int, ...], gpu: Gpu) -> list[Variant]:
    """One for each launch. None depends on the number of rows."""
    rows, columns = block[0], block[1] or x.shape[1]
    whole = triton.next_power_of_2(rows), triton.next_power_of_2(columns)
    fits = 0 < whole[0] * whole[1] <= _LARGEST_TILE
    part = whole if fits else tuple(min(w or p, p) for w, p in zip(whole, _PART, strict=True))
    # Short blocks stand side by side until a row of the tile is long, and then one below another.
    room = max(_TILE // (part[0] * part[1]), 1)
    across = min(max(_PART[1] // part[1], 1), room if block[0] else _PART[1]) if block[1] else 1
    down = max(room // across, 1) if part[0] >= rows > 0 else 1
    common = x.dtype, Element.on(gpu, q.dtype), x.vector_axis, q.vector_axis, block
    phases = [(True, True)] if fits else [(True, False), (False, True)]
    return [
        Variant(*common, (down, across), part, gpu.has_dependent_launch, *each) for each in phases
    ]


class Quantizer:
    """The launches for one layout of x, q and the scales."""

    def __init__(
        self,
        x: Matrix,
        q: Matrix,
        scales: Matrix,
        block: tuple[int, ...],
        gpu: Gpu,
        device: torch.device,
    ) -> None:
        phases = variants(x, q, block, gpu)
        self._launches = [build.load(variant, device).launch for variant in phases]
        self._x, self._q, self._scales = map(strided_arguments, (x, q, scales))
        down, self._across = (
            ceil_div(count, blocks) * ceil_div(size or length, part)
            for count, blocks, size, length, part in zip(
                scales.shape, phases[0].blocks, block, x.shape, phases[0].part, strict=True
            )
        )
        self._programs = down * self._across

    def __call__(self, x: torch.Tensor, q: torch.Tensor, scales: torch.Tensor, stream: int) -> None:
        peaks = scales.new_zeros(scales.numel()) if len(self._launches) > 1 else scales
        matrices = x.data_ptr(), *self._x, q.data_ptr(), *self._q, scales.data_ptr(), *self._scales
        for launch in self._launches:
            launch(self._programs, stream, *matrices, peaks.data_ptr(), self._across)
