"""The host's side of the Hopper kernel: what a variant fixes, and the arguments of a launch."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import triton.language as tl
from triton.experimental.gluon.language import NVMMASharedLayout

from ...dtypes import PROMOTION_INTERVAL, Dtype
from ...kernel_shapes import HopperShape
from ...plans import Plan
from ...problem import Matrix
from ..build import Aligned, Loaded, Source
from ..epilogue import SCALES_TYPES
from ..reduction import WORKSPACE_TYPES
from ..strided import strided_arguments, strided_types
from .dialect import encode_descriptor
from .kernel import streamk_hopper

_SWIZZLE_BYTES = 128
_WARP_GROUP_THREADS = 128
# Up to this width a tile leaves sooner through pointers than through shared memory and TMA.
_NARROW = 32
# By number of consumers: the registers of a thread at launch, which the roles then share out.
_LAUNCH_REGISTERS = {1: 128, 2: 168, 3: 128}


@dataclass(frozen=True)
class Variant:
    shape: HopperShape
    left: Dtype
    right: Dtype
    out: Dtype
    left_k_major: bool
    right_k_major: bool
    left_inner: bool  # the output's inner axis is the left operand's
    tma_store: bool
    atomic: bool
    promote: bool

    @classmethod
    def of(cls, plan: Plan) -> "Variant":
        shape, (a, b, out) = plan.kernel_shape, plan.matrices
        assert isinstance(shape, HopperShape)
        assert not plan.promotes or shape.depth == PROMOTION_INTERVAL
        operands = [(a.dtype, a.tma_axis(1) == 1), (b.dtype, b.tma_axis(0) == 0)]
        (left, left_k_major), (right, right_k_major) = operands[::-1] if shape.swapped else operands
        return cls(
            shape,
            left,
            right,
            out.dtype,
            left_k_major,
            right_k_major,
            left_inner=shape.swapped == (out.inner_axis == 1),
            tma_store=out.vector_axis is not None and sum(shape.widths) > _NARROW,
            atomic=plan.reduction == "atomic",
            promote=plan.promotes,
        )

    @property
    def mma_depth(self) -> int:
        return 32 // self.left.itemsize

    @property
    def stage_bytes(self) -> int:
        m, n, k = self.shape.tile
        return (m + n) * k * self.left.itemsize

    def piece_start(self, piece: int) -> int:
        return sum(self.shape.widths[:piece])

    @property
    def lane_size(self) -> int:
        return self.shape.rows * sum(self.shape.widths)

    @property
    def slot_size(self) -> int:
        return self.shape.consumers * self.lane_size

    @property
    def gather_batch(self) -> int:
        """The partials that fit in about 96 registers."""
        return max(1, 96 * _WARP_GROUP_THREADS // self.lane_size)

    @property
    def chunk_width(self) -> int:
        """The widest chunk, up to one swizzle span, whose buffers fit beside the pipeline."""
        width = min(_SWIZZLE_BYTES // self.out.itemsize, self.shape.widths[0])
        while sum(self._chunk_widths(width)) > self._spare_columns:
            width //= 2
        return width

    def chunk_kind(self, width: int) -> int:
        """Each width of chunk has its own descriptor and buffers. Kind 0 is the full width."""
        return self._chunk_widths(self.chunk_width).index(width)

    def staging_blocks(self, kind: int) -> int:
        """Full chunks alternate between two buffers if there is room. The others occur once."""
        width = self.chunk_width
        room = sum(self._chunk_widths(width)) + width <= self._spare_columns
        double = kind == 0 and room and sum(self.shape.widths) >= 2 * width
        return self.shape.consumers * (2 if double else 1)

    def _chunk_widths(self, full: int) -> list[int]:
        return [full, *(width for width in self.shape.widths if width < full)]

    @property
    def _spare_columns(self) -> int:
        shape = self.shape
        column_bytes = shape.consumers * shape.rows * self.out.itemsize
        return shape.spare_bytes(self.left.itemsize) // column_bytes

    def source(self) -> Source:
        shape = self.shape
        left = _descriptor(self.left, shape.rows, shape.depth, self.left_k_major)
        rights = [_descriptor(self.right, w, shape.depth, self.right_k_major) for w in shape.widths]
        widths = self._chunk_widths(self.chunk_width) if self.tma_store else []
        maps = [_descriptor(self.out, shape.rows, w, not self.left_inner) for w in widths]
        out = strided_types(self.out.triton, aligned=False)
        return Source(
            streamk_hopper,
            (left, tuple(rights), tuple(maps), out, SCALES_TYPES, WORKSPACE_TYPES, Aligned("*i32")),
            {"num_warps": 4, "maxnreg": _LAUNCH_REGISTERS[shape.consumers], "launch_pdl": True},
        )


def _descriptor(dtype: Dtype, first: int, second: int, second_is_inner: bool) -> str:
    block = [first, second] if second_is_inner else [second, first]
    layout = NVMMASharedLayout.get_default_for(block, tl.dtype(dtype.triton))
    return f"tensordesc<{dtype.triton}[{block[0]}, {block[1]}],{layout!r}>"


class Arguments:
    """The kernel's arguments for a, b and out, from their addresses."""

    def __init__(self, plan: Plan, variant: Variant, loaded: Loaded) -> None:
        a, b, out = plan.matrices
        self._swapped = variant.shape.swapped
        self._strided_out = strided_arguments(out)
        operands = [(a, a.tma_axis(1)), (b, b.tma_axis(0))]
        left, right = operands[::-1] if self._swapped else operands
        maps, first_out = loaded.tensor_maps, 1 + len(variant.shape.widths)
        self._left = _encoder(*left, maps[:1])
        self._right = _encoder(*right, maps[1:first_out])
        self._out = _encoder(out, out.inner_axis, maps[first_out:])

    def __call__(self, a: int, b: int, out: int) -> tuple[object, ...]:
        left, right = (b, a) if self._swapped else (a, b)
        maps = _encoded(self._left, left) + _encoded(self._right, right) + _encoded(self._out, out)
        return (*maps, out, *self._strided_out)


_Encoder = Callable[[int], tuple[object, ...]]


def _encoder(matrix: Matrix, axis: int | None, tensor_maps: list[dict[str, Any]]) -> _Encoder:
    assert axis is not None
    shape, strides = [matrix.shape[1 - axis], matrix.shape[axis]], [matrix.pitch(axis), 1]

    def encode(address: int) -> tuple[object, ...]:
        base = SimpleNamespace(data_ptr=lambda: address)
        descriptor = SimpleNamespace(
            base=base, shape=shape, strides=strides, padding="zero", round_f32_to_tf32=False
        )
        return sum((encode_descriptor(descriptor, each) for each in tensor_maps), ())

    return encode


@functools.lru_cache(maxsize=16384)
def _encoded(encoder: _Encoder, address: int) -> tuple[object, ...]:
    """A descriptor holds only an address and a layout, and torch's allocator repeats addresses."""
    return encoder(address)
