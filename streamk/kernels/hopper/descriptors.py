"""The Hopper kernel's arguments for a, b and out: TMA descriptors, encoded once for an address."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from ... import fitting
from ...kernel_shapes import HopperShape
from ...plans import Plan
from ...problem import Matrix
from ..build import Loaded
from ..strided import strided_arguments
from . import pairing
from .addressing import dimensions
from .dialect import encode_descriptor
from .producers import Loading
from .variant import Variant

# CU_TENSOR_MAP_DATA_TYPE_TFLOAT32: TMA rounds to nearest, where wgmma would truncate.
_ROUND_TO_TF32 = {"elem_type": 11}

_Encoder = Callable[[int], tuple[object, ...]]


class Arguments:
    def __init__(self, plan: Plan, variant: Variant, loaded: Loaded) -> None:
        shape, problem = plan.kernel_shape, plan.repacked
        assert isinstance(shape, HopperShape)
        self._swapped = shape.swapped
        # Neighbours along M share B.
        by_axis = fitting.oriented(shape, pairing.RIGHT, pairing.LEFT)
        sharing = pairing.NOTHING if plan.pair_axis is None else by_axis[plan.pair_axis]
        self._loading = Loading(
            sharing, *fitting.oriented(shape, *fitting.steps_ahead(problem, shape))
        )
        self._strided_out = strided_arguments(problem.out, problem.is_stack)
        a_axis, b_axis = fitting.tma_axes(problem, shape)
        left, right = fitting.oriented(shape, (problem.a, a_axis), (problem.b, b_axis))
        count = 1 + len(shape.widths)
        first_out = count + bool(variant.left.strip_rows or variant.right.strip_rows)
        operands = [
            each | _ROUND_TO_TF32 if plan.uses_tf32 else each for each in loaded.tensor_maps
        ]
        self._left = _encoder(*left, operands[:1])
        self._right = _encoder(*right, operands[1:count])
        self._strips = _encoder(problem.a, a_axis, operands[count:first_out])
        self._out = _encoder(problem.out, problem.out.inner_axis, loaded.tensor_maps[first_out:])

    def __call__(self, a: int, b: int, out: int) -> tuple[object, ...]:
        left, right = (b, a) if self._swapped else (a, b)
        operands = _encoded(self._left, left) + _encoded(self._right, right)
        return (
            *operands,
            *_encoded(self._strips, a),
            *_encoded(self._out, out),
            *self._loading,
            out,
            *self._strided_out,
        )


def _encoder(matrix: Matrix, axis: int | None, tensor_maps: list[dict[str, Any]]) -> _Encoder:
    assert axis is not None
    if not tensor_maps:
        return lambda address: ()
    shape, strides = dimensions(matrix, axis, len(tensor_maps[0]["block_size"]))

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
