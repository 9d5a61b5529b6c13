"""What a plan depends on: the shapes, formats and layouts of a call, and none of its data."""

from dataclasses import dataclass
from typing import NamedTuple

from .dtypes import Dtype
from .schedulers.space import ceil_div

# TMA and vector loads need addresses and pitches that are multiples of this many bytes.
ALIGNMENT = 16
CACHE_LINE = 128


class Matrix(NamedTuple):
    dtype: Dtype
    shape: tuple[int, int]
    strides: tuple[int, int]  # in elements
    aligned_start: bool = True

    @classmethod
    def packed(cls, dtype: Dtype, shape: tuple[int, int], axis: int) -> "Matrix":
        """A matrix that is contiguous along `axis`, with every line starting a cache line."""
        pitch = ceil_div(shape[axis] * dtype.itemsize, CACHE_LINE) * CACHE_LINE // dtype.itemsize
        return cls(dtype, shape, (pitch, 1) if axis else (1, pitch))

    @property
    def nbytes(self) -> int:
        return self.shape[0] * self.shape[1] * self.dtype.itemsize

    @property
    def inner_axis(self) -> int:
        """The axis along which neighbours lie closest in memory: 1 if row-major, else 0."""
        if 1 in self.shape:
            return int(self.shape[0] == 1)
        return int(self.strides[1] == 1 or self.strides[0] > self.strides[1] > 0)

    def pitch(self, axis: int) -> int | None:
        """The stride between lines that run along `axis`, if they are contiguous and aligned."""
        if not self.aligned_start or (self.strides[axis] != 1 and self.shape[axis] > 1):
            return None
        lines = self.packed(self.dtype, self.shape, axis) if self.shape[1 - axis] == 1 else self
        pitch = lines.strides[1 - axis]
        fits = pitch >= self.shape[axis] and pitch * self.dtype.itemsize % ALIGNMENT == 0
        return pitch if fits else None

    def tma_axis(self, k_axis: int) -> int | None:
        """The inner axis by which TMA can feed this operand to wgmma. For FP8 it must be K."""
        axes = (k_axis, 1 - k_axis) if self.dtype.itemsize == 2 else (k_axis,)
        return next((axis for axis in axes if self.pitch(axis)), None)

    def repack_axis(self, k_axis: int) -> int | None:
        """The inner axis of the copy that the Hopper kernel needs of this operand, if it does."""
        if self.tma_axis(k_axis) is not None:
            return None
        return self.inner_axis if self.dtype.itemsize == 2 else k_axis

    @property
    def vector_axis(self) -> int | None:
        """The axis along which the matrix is made of whole, aligned 16-byte vectors, if any."""
        axis = self.inner_axis
        whole = self.shape[axis] * self.dtype.itemsize % ALIGNMENT == 0
        return axis if whole and self.pitch(axis) else None


@dataclass(frozen=True)
class Problem:
    a: Matrix
    b: Matrix
    out: Matrix

    @property
    def m(self) -> int:
        return self.a.shape[0]

    @property
    def n(self) -> int:
        return self.b.shape[1]

    @property
    def k(self) -> int:
        return self.a.shape[1]

    @property
    def is_fp8(self) -> bool:
        return self.a.dtype.itemsize == 1
