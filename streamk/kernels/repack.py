"""The pass that copies one operand or both into a layout that the main loop can read at speed."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from ..gpus import Gpu
from ..problem import Matrix
from ..schedulers.space import ceil_div
from . import build
from .dependent import let_next_kernel_start, wait_for_previous_kernel
from .strided import locate, locate_along, matrix_of, strided_arguments, strided_types


@triton.jit
def streamk_repack(jobs, first_blocks, variant: tl.constexpr):
    """A job is a source and a target. Programs past `first_blocks` belong to the second."""
    if variant.dependent:
        let_next_kernel_start()
        wait_for_previous_kernel()
    if len(jobs) == 1 or tl.program_id(0) < first_blocks:
        _copy_block(*jobs[0], tl.program_id(0), variant.copies[0])
    else:
        _copy_block(*jobs[1], tl.program_id(0) - first_blocks, variant.copies[1])


@triton.jit
def _copy_block(source, target, block, copy: tl.constexpr):
    """The host has turned both so that the target is row-major."""
    across = tl.cdiv(target.columns, copy.block[1])
    if copy.stacked:
        blocks = across * tl.cdiv(target.rows, copy.block[0])
        source = matrix_of(block // blocks, source, copy.source_axis, True)
        target = matrix_of(block // blocks, target, 1, True)
        block %= blocks
    corner = block // across * copy.block[0], block % across * copy.block[1]
    rows, columns = tl.arange(0, copy.block[0])[:, None], tl.arange(0, copy.block[1])[None, :]
    given, made = (source.rows, source.columns), (target.rows, target.columns)
    if copy.unaligned:
        at, inside = locate_along(source, 1, corner, given, rows, columns, 1)
        # With longer runs, each narrow load of a warp would span several cache lines.
        to, kept = locate_along(target, 1, corner, made, rows, columns, 4)
    else:
        rows, columns = corner[0] + rows, corner[1] + columns
        at, inside = locate(source, rows, columns, *given, copy.source_axis)
        to, kept = locate(target, rows, columns, *made, 1)
    # L2 had better keep the copy than the source.
    tl.store(to, tl.load(at, mask=inside, other=0, eviction_policy="evict_first"), mask=kept)


@dataclass(frozen=True)
class Copy:
    itemsize: int
    block: tuple[int, int]
    source_axis: int | None  # its vector axis
    unaligned: bool  # whether its rows are contiguous, but not made of vectors
    stacked: bool

    @classmethod
    def of(cls, source: Matrix) -> "Copy":
        side = 128 if source.dtype.is_fp8 else 64
        block = (8, 512) if source.inner_axis == 1 else (side, side)
        is_unaligned = source.line_axis == 1 and source.vector_axis is None
        return cls(
            source.dtype.itemsize, block, source.vector_axis, is_unaligned, source.matrices > 1
        )


@dataclass(frozen=True)
class Variant:
    copies: tuple[Copy, ...]
    dependent: bool

    def source(self) -> build.Source:
        jobs = tuple(
            tuple(
                strided_types(f"i{8 * copy.itemsize}", aligned, copy.stacked)
                for aligned in (copy.source_axis is not None, True)
            )
            for copy in self.copies
        )
        return build.Source(streamk_repack, (jobs, "i32"), {"num_warps": 4}, self.dependent)


class Repack:
    """Copies operands laid out like `sources`, each so that it is contiguous along its axis.

    One whose axis is None is left as it is.
    """

    def __init__(
        self, sources: Sequence[Matrix], axes: Sequence[int | None], gpu: Gpu, device: torch.device
    ) -> None:
        self._jobs: list[tuple[int, tuple[int, ...], tuple[int, ...]]] = []
        self._blocks, copies = [], []
        self.copy_bytes = [0] * len(sources)
        for number, (source, axis) in enumerate(zip(sources, axes, strict=True)):
            if axis is None:
                continue
            source = source if axis else source.transposed
            # The padding counts as part of the target, so that every store is a whole vector.
            target, copy = source.repacked(1), Copy.of(source)
            rows, columns = source.shape[0], max(target.strides)
            padded = target._replace(shape=(rows, columns))
            given, made = (strided_arguments(each, copy.stacked) for each in (source, padded))
            self._jobs.append((number, given, made))
            self.copy_bytes[number] = padded.nbytes
            down, across = map(ceil_div, padded.shape, copy.block)
            self._blocks.append(source.matrices * down * across)
            copies.append(copy)
        self._bind = build.load(Variant(tuple(copies), gpu.has_dependent_launch), device).bind

    def bind(self, stream: int, operands: Sequence[int], copies: Sequence[int]) -> build.Bound:
        """From addresses."""
        arguments: list[int] = []
        for number, source, target in self._jobs:
            arguments += operands[number], *source, copies[number], *target
        return self._bind(1, sum(self._blocks), stream, *arguments, self._blocks[0])
