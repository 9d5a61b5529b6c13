"""What a plan depends on: the shapes, formats and layouts of a call, and none of its data."""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from .activations import Activation
from .dtypes import PROMOTION_INTERVAL, Dtype
from .schedulers.space import IterationSpace, Tile, ceil_div

# TMA and vector loads need addresses and pitches that are multiples of this many bytes.
ALIGNMENT = 16
SECTOR, CACHE_LINE = 32, 128
# Up to this pitch, the lines of any block lie within 32 bits of each other.
_MOST_PITCH = 2**22
MAX_GROUPS = 4096
# The descriptors that clip a block at its group's end reach this far.
MAX_GROUPED_ROWS = 2**30


class Matrix(NamedTuple):
    """Or a stack of `matrices`, one for each problem."""

    dtype: Dtype
    shape: tuple[int, int]
    strides: tuple[int, int]  # in elements
    aligned_start: bool = True  # of every matrix
    matrices: int = 1
    problem_stride: int = 0
    ragged_axis: int | None = None  # along which groups begin and end anywhere

    @classmethod
    def packed(cls, dtype: Dtype, shape: tuple[int, int], axis: int) -> "Matrix":
        """A matrix that is contiguous along `axis`, with every line starting a cache line."""
        pitch = ceil_div(shape[axis] * dtype.itemsize, CACHE_LINE) * CACHE_LINE // dtype.itemsize
        return cls(dtype, shape, (pitch, 1) if axis else (1, pitch))

    def repacked(self, axis: int) -> "Matrix":
        strides = self.packed(self.dtype, self.shape, axis).strides
        apart = max(strides) * self.shape[1 - axis] if self.matrices > 1 else 0
        return self._replace(strides=strides, aligned_start=True, problem_stride=apart)

    @property
    def transposed(self) -> "Matrix":
        ragged = None if self.ragged_axis is None else 1 - self.ragged_axis
        return self._replace(shape=self.shape[::-1], strides=self.strides[::-1], ragged_axis=ragged)

    @property
    def nbytes(self) -> int:
        return self.matrices * self.shape[0] * self.shape[1] * self.dtype.itemsize

    @property
    def inner_axis(self) -> int:
        """The axis along which neighbours lie closest in memory: 1 if row-major, else 0."""
        if self.ragged_axis is not None:
            return 1 - self.ragged_axis  # the only one along which vectors can be aligned
        if 1 in self.shape:
            return int(self.shape[0] == 1)
        return int(self.strides[1] == 1 or self.strides[0] > self.strides[1] > 0)

    def pitch(self, axis: int) -> int | None:
        """The stride between lines that run along `axis`, if they are contiguous and aligned."""
        if axis == self.ragged_axis:
            return None
        if not self.aligned_start or (self.strides[axis] != 1 and self.shape[axis] > 1):
            return None
        lines = self.packed(self.dtype, self.shape, axis) if self.shape[1 - axis] == 1 else self
        pitch = lines.strides[1 - axis]
        fits = pitch >= self.shape[axis] and pitch * self.dtype.itemsize % ALIGNMENT == 0
        return pitch if fits else None

    @property
    def line_axis(self) -> int | None:
        """The axis along which it is contiguous, if any, whether or not its lines are aligned."""
        axis = self.inner_axis
        is_contiguous = self.strides[axis] == 1 or self.shape[axis] == 1
        is_short = max(self.strides[1 - axis], self.shape[axis]) <= _MOST_PITCH
        return axis if is_contiguous and is_short else None

    @property
    def vector_axis(self) -> int | None:
        """The axis along which the matrix is made of whole, aligned 16-byte vectors, if any."""
        axis = self.inner_axis
        whole = self.shape[axis] * self.dtype.itemsize % ALIGNMENT == 0
        return axis if whole and self.pitch(axis) else None

    @property
    def line_alignment(self) -> int:
        """Of the lines that TMA reads: a cache line, a sector or a vector. A copy has the first."""
        pitch = (self.pitch(self.inner_axis) or 0) * self.dtype.itemsize
        return next(each for each in (CACHE_LINE, SECTOR, ALIGNMENT) if pitch % each == 0)

    @property
    def sample(self) -> "Matrix":
        """A small, aligned one that lies the same way round, with the same `line_alignment`."""
        pitch = (CACHE_LINE + self.line_alignment) // self.dtype.itemsize
        strides = (pitch, 1) if self.inner_axis else (1, pitch)
        return Matrix(self.dtype, (2, 2), strides, ragged_axis=self.ragged_axis)

    @property
    def run(self) -> int:
        """The elements that one aligned access takes along its lines: a vector, a word or one."""
        if self.vector_axis is not None:
            return ALIGNMENT // self.dtype.itemsize
        axis, word = self.inner_axis, 4 // self.dtype.itemsize
        is_in_words = self.strides[1 - axis] % word == self.shape[axis] % word == 0
        return word if self.aligned_start and is_in_words else 1


class Scale(NamedTuple):
    """An operand's tensor of scales. A line is a row of A or a column of B."""

    lines: int  # that share a scale: 1, 128, or 0 for all
    blocked: bool  # whether it changes every 128 elements of K
    strides: tuple[int, int]  # between lines' scales, and along K
    problem_stride: int = 0


@dataclass(frozen=True)
class Problem:
    """One product, or a stack of `count`: a batch, or groups whose ends lie on the device.

    Groups divide M and each has its own B; or, for B's gradient, they divide K and each has its
    own output.
    """

    a: Matrix
    b: Matrix
    out: Matrix
    scale_a: Scale | None = None
    scale_b: Scale | None = None
    bias: Matrix | None = None  # one row
    activation: str | Activation | None = None
    residual: Matrix | None = None
    scale_out: type | None = None  # float, or Scale for a tensor
    tf32: bool = False
    count: int = 1
    offs_stride: int | None = None  # of the groups' ends, if it has groups

    @property
    def is_grouped(self) -> bool:
        return self.offs_stride is not None

    @property
    def groups_rows(self) -> bool:
        return self.a.ragged_axis == 0

    @property
    def is_stack(self) -> bool:
        return self.count != 1 or self.is_grouped

    @property
    def m(self) -> int:
        return self.a.shape[0]

    @property
    def n(self) -> int:
        """The output's columns, which the schedule covers."""
        return self.out.shape[1]

    @property
    def k(self) -> int:
        return self.a.shape[1]

    @property
    def out_shape(self) -> tuple[int, ...]:
        """Of the whole result, once folded."""
        is_one = self.groups_rows or self.count == 1
        return self.out.shape if is_one else (self.count, *self.out.shape)

    @property
    def halves(self) -> int:
        """The sums behind each output: with SwiGLU, one from each half of B."""
        return 2 if self.activation == "swiglu" else 1

    @property
    def is_fp8(self) -> bool:
        """Whether the tensor cores multiply in FP8."""
        return self.a.dtype.is_fp8 and self.b.dtype.is_fp8

    @property
    def itemsize(self) -> int:
        """Of the format that is multiplied. An FP8 operand is widened to match the other."""
        return max(self.a.dtype.itemsize, self.b.dtype.itemsize)

    @property
    def has_block_scales(self) -> bool:
        return any(scale and scale.blocked for scale in (self.scale_a, self.scale_b))

    @property
    def halves_are_aligned(self) -> bool:
        """Whether the second half of a row-major B starts a vector."""
        return self.halves == 1 or self.n * self.b.dtype.itemsize % ALIGNMENT == 0

    @property
    def may_copy(self) -> bool:
        """Whether any kernel shape needs an operand copied."""
        return not (self.a.pitch(1) and self.b.pitch(0))

    @functools.cached_property
    def formats(self) -> "Problem":
        """All that kernel shapes and their prices depend on, as a problem of fixed sizes."""
        second_half = self.n * (self.halves - 1) % PROMOTION_INTERVAL
        columns = PROMOTION_INTERVAL + second_half
        pitch = 2 * PROMOTION_INTERVAL + self.out.run
        strides = (pitch, 1) if self.out.inner_axis else (1, pitch)
        out = Matrix(self.out.dtype, (PROMOTION_INTERVAL, columns), strides)
        scale_a, scale_b = [
            each and Scale(each.lines, each.blocked, (0, 0))
            for each in (self.scale_a, self.scale_b)
        ]
        gating = "swiglu" if self.halves > 1 else None
        return Problem(self.a.sample, self.b.sample, out, scale_a, scale_b, activation=gating)

    def with_rows(self, rows: int) -> "Problem":
        """For pricing. It drops what the cost model ignores, so that many problems become one."""
        a, out = (each._replace(shape=(rows, each.shape[1])) for each in (self.a, self.out))
        scale_a = self.scale_a and self.scale_a._replace(strides=(0, 0))
        return replace(self, a=a, out=out, scale_a=scale_a, residual=None)

    def space(self, tile: Tile) -> IterationSpace:
        """Groups of rows get typical sizes, and groups of K are taken for a batch."""
        if self.groups_rows:
            return IterationSpace(self.m, self.n, self.k, tile, ends=self._typical_ends)
        return IterationSpace(self.m, self.n, self.k, tile, self.count)

    @functools.cached_property
    def _typical_ends(self) -> tuple[int, ...]:
        """Of exponentially distributed sizes: too small a tile costs more than too large a one."""
        sizes = np.cumsum(-np.log((np.arange(self.count) + 0.5) / self.count))
        return tuple(np.rint(sizes / sizes[-1] * self.m).astype(int).tolist())

    def promotes(self, fast_accum: bool) -> bool:
        """Whether the sum leaves the tensor core at every step."""
        return self.has_block_scales or (self.is_fp8 and not fast_accum)
