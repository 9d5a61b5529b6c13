"""The pass that copies an operand into a layout that the main loop can read at speed."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from .. import resident
from ..gpus import Gpu
from ..problem import Matrix
from ..schedulers.space import ceil_div
from . import build
from .dependent import let_next_kernel_start, wait_for_previous_kernel
from .strided import locate, matrix_of, strided_arguments, strided_types


@triton.jit
def streamk_repack(source, target, variant: tl.constexpr):
    if variant.dependent:
        let_next_kernel_start()
        wait_for_previous_kernel()
    across = tl.cdiv(source.columns, variant.block[1])
    block = tl.program_id(0)
    if variant.stacked:
        blocks = across * tl.cdiv(source.rows, variant.block[0])
        source = matrix_of(block // blocks, source, variant.source_axis, True)
        target = matrix_of(block // blocks, target, variant.target_axis, True)
        block %= blocks
    rows = block // across * variant.block[0] + tl.arange(0, variant.block[0])[:, None]
    columns = block % across * variant.block[1] + tl.arange(0, variant.block[1])[None, :]
    at, inside = locate(source, rows, columns, source.rows, source.columns, variant.source_axis)
    values = tl.load(at, mask=inside, other=0)
    at, inside = locate(target, rows, columns, target.rows, target.columns, variant.target_axis)
    tl.store(at, values, mask=inside)


@dataclass(frozen=True)
class Variant:
    itemsize: int
    block: tuple[int, int]
    source_axis: int | None
    target_axis: int
    stacked: bool
    dependent: bool

    def source(self) -> build.Source:
        bits = f"i{8 * self.itemsize}"
        aligned = self.source_axis is not None, True
        types = tuple(strided_types(bits, each, self.stacked) for each in aligned)
        return build.Source(streamk_repack, types, {"num_warps": 4}, self.dependent)


class Repack:
    """Copies operands laid out like `source` so that they are contiguous along `axis`."""

    def __init__(self, source: Matrix, axis: int, gpu: Gpu, device: torch.device) -> None:
        target = source.repacked(axis)
        # The padding counts as part of the target, so that every store is a whole vector.
        rows, columns = source.shape
        pitch = max(target.strides)
        padded = target._replace(shape=(rows, pitch) if axis else (pitch, columns))
        side = 128 if source.dtype.is_fp8 else 64
        block = (side, side) if source.inner_axis != axis else (8, 256) if axis else (256, 8)
        stacked = source.matrices > 1
        variant = Variant(
            source.dtype.itemsize,
            block,
            source.vector_axis,
            axis,
            stacked,
            gpu.has_dependent_launch,
        )
        self._launch = build.load(variant, device).launch
        self._programs = source.matrices * ceil_div(rows, block[0]) * ceil_div(columns, block[1])
        self._source, self._target = (strided_arguments(x, stacked) for x in (source, padded))
        self._elements = source.matrices * padded.shape[0] * padded.shape[1]

    def __call__(self, operand: torch.Tensor, stream: int) -> torch.Tensor:
        copy = resident.empty((self._elements,), (1,), operand.dtype)
        source, target = operand.data_ptr(), copy.data_ptr()
        self._launch(self._programs, stream, source, *self._source, target, *self._target)
        return copy
