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
from .strided import locate, matrix_of, strided_arguments, strided_types

_WORD, _ROW_BYTES, _WARPS = 8, 1024, 4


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
    top, left = block // across * copy.block[0], block % across * copy.block[1]
    if copy.unaligned:
        _shift_words(source, target, top, left, copy)
    else:
        rows = top + tl.arange(0, copy.block[0])[:, None]
        columns = left + tl.arange(0, copy.block[1])[None, :]
        at, inside = locate(source, rows, columns, source.rows, source.columns, copy.source_axis)
        to, kept = locate(target, rows, columns, target.rows, target.columns, 1)
        tl.store(to, _read(at, inside), mask=kept)


@triton.jit
def _shift_words(source, target, top, left, copy: tl.constexpr):
    """Each word of the target is made of two aligned ones of the source. A warp takes one row."""
    rows = top + tl.arange(0, copy.block[0])[:, None, None]
    rounds = tl.arange(0, copy.block[1] * copy.itemsize // 256)[None, :, None]
    words = 32 * rounds + tl.arange(0, 32)[None, None, :]
    starts = (source.start + left + rows * source.row_stride).to(tl.int64)
    early = starts.to(tl.int32) & 7
    at = (starts - early).to(tl.pointer_type(tl.uint64)) + words
    to = (target.start + left + rows * target.row_stride).to(at.dtype) + words
    length = tl.minimum(source.columns - left, 2 * copy.block[1]) * copy.itemsize
    length = tl.where(rows < source.rows, length, -8)
    # The last row's last word may pass the end of the storage, so it is read by elements.
    count = (early + length + tl.where(rows == source.rows - 1, 0, 7)) >> 3
    low, high = _read(at, words < count), _read(at + 1, words + 1 < count)
    if top + copy.block[0] >= source.rows:
        last = _read_last_word(source, copy)
        low, high = tl.where(words < count, low, last), tl.where(words + 1 < count, high, last)
    bits = (8 * early).to(tl.uint64)
    tl.store(to, low >> bits | high << 1 << 63 - bits, mask=8 * words < length)


@triton.jit
def _read_last_word(source, copy: tl.constexpr):
    end = source.start + (source.rows - 1) * source.row_stride + source.columns
    count = (end.to(tl.int64).to(tl.int32) & 7) // copy.itemsize
    word = tl.zeros([], tl.uint64)
    for i in tl.static_range(8 // copy.itemsize - 1):
        element = _read(end - count + i, i < count).to(tl.uint64) & (1 << 8 * copy.itemsize) - 1
        word |= element << 8 * copy.itemsize * i
    return word


@triton.jit
def _read(at, mask):
    """L2 had better keep the copy than the source."""
    return tl.load(at, mask=mask, other=0, eviction_policy="evict_first")


@dataclass(frozen=True)
class Copy:
    itemsize: int
    block: tuple[int, int]
    source_axis: int | None  # its vector axis
    unaligned: bool  # whether its rows are contiguous and apart, but not made of vectors
    stacked: bool

    @classmethod
    def of(cls, source: Matrix) -> "Copy":
        side, (rows, columns) = 128 if source.dtype.is_fp8 else 64, source.shape
        block = (8, 512) if source.inner_axis == 1 else (side, side)
        are_apart = rows == 1 or source.strides[0] >= max(columns, _WORD)
        is_unaligned = source.line_axis == 1 and source.vector_axis is None and are_apart
        block = (_WARPS, _ROW_BYTES // source.dtype.itemsize) if is_unaligned else block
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
        return build.Source(streamk_repack, (jobs, "i32"), {"num_warps": _WARPS}, self.dependent)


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
            # Nothing reads the padding. It counts as part of the target, so that stores are whole.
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
