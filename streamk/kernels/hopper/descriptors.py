"""The Hopper kernel's arguments for a, b and out: TMA descriptors, encoded once for an address."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from ... import fitting
from ...kernel_shapes import HopperShape
from ...plans import Plan
from ...problem import ALIGNMENT, Matrix
from ...schedulers.space import ceil_div
from ..build import Loaded
from ..strided import strided_arguments
from .addressing import Addressing
from .dialect import encode_descriptor
from .pipeline import Loading
from .variant import Side, Variant

# CU_TENSOR_MAP_DATA_TYPE_TFLOAT32: TMA rounds to nearest, where wgmma would truncate.
_ROUND_TO_TF32 = {"elem_type": 11}
# What a launch keeps when it gives up stages for the output's buffers.
_FEWEST_STAGES = 4

_Operand = tuple[Matrix, int | None]  # and the axis along which its lines run
_Encoder = Callable[[int], tuple[object, ...]]


class Arguments:
    def __init__(self, plan: Plan, variant: Variant, loaded: Loaded) -> None:
        shape, problem = plan.kernel_shape, plan.repacked
        assert isinstance(shape, HopperShape)
        self._swapped = shape.swapped
        self._loading = _loading_of(plan, variant)
        self._strided_out = strided_arguments(problem.out, problem.is_stack)
        # The compiler lists the descriptors in the order of the kernel's parameters.
        maps = iter(loaded.tensor_maps)
        rounding = _ROUND_TO_TF32 if plan.uses_tf32 else {}
        a_axis, b_axis = fitting.tma_axes(problem, shape)
        left, right = fitting.oriented(shape, (problem.a, a_axis), (problem.b, b_axis))
        lefts, rights = fitting.oriented(shape, problem.m, problem.n)

        def encoder(operand: _Operand, side: Side, blocks: tuple[int, ...], lines: int) -> _Encoder:
            boxes = _boxes(blocks, lines, side)
            own = [next(maps) | rounding for _ in boxes]
            sized = list(map(_with_lines, own, boxes)) if side.k_major else own
            return _encoder(*operand, side.addressing, sized)

        if shape.in_strands:
            box = {"block_size": list(variant.strand_box)}
            self._left = _strands_encoder(*left, [next(maps) | box for _ in range(fitting.STRANDS)])
        else:
            self._left = encoder(left, variant.left, (shape.rows,), lefts)
        self._right = encoder(right, variant.right, shape.wgmmas, rights)
        stores = variant.stores
        self._out = _encoder(problem.out, stores.axis, stores.addressing, list(maps))

    def __call__(self, a: int, b: int, out: int) -> tuple[object, ...]:
        left, right = (b, a) if self._swapped else (a, b)
        return (
            *_encoded(self._left, left),
            *_encoded(self._right, right),
            *_encoded(self._out, out),
            *self._loading,
            out,
            *self._strided_out,
        )


def _loading_of(plan: Plan, variant: Variant) -> Loading:
    shape, problem, space = plan.kernel_shape, plan.repacked, plan.schedule.space
    assert isinstance(shape, HopperShape)
    pitch, stores = fitting.stage_pitch(problem, shape), variant.stores
    stages = fitting.count_stages(problem, shape, plan.cluster)
    if space.tiles > plan.workers and stores.by_tma:
        # A tile that is staged whole leaves during the next one's main loop.
        room = fitting.USABLE_SHARED_BYTES - shape.width * stores.column_bytes
        stages = min(stages, max(room // pitch, _FEWEST_STAGES))
    down, size = plan.cluster.down, plan.cluster.size
    return Loading(
        size,
        *fitting.oriented(shape, size - down, down - 1),
        fitting.steps_ahead(problem, shape),
        shape.width,
        stages,
        stores.buffers_within(fitting.USABLE_SHARED_BYTES - stages * pitch),
        unloaded=fitting.stage_bytes(problem, shape) - pitch,
    )


def _boxes(blocks: tuple[int, ...], lines: int, side: Side) -> list[int]:
    """The lines that each descriptor copies, if such blocks repeat along an operand's `lines`."""
    boxes, rest = [], lines % sum(blocks)
    for block in blocks:
        boxes += [block, rest if 0 < rest < block else block][: 1 + side.stops_at_edge]
        rest -= block
    return boxes


def _with_lines(tensor_map: dict[str, Any], lines: int) -> dict[str, Any]:
    """A block of more or fewer lines than the compiler knows of."""
    *stack, _, length = tensor_map["block_size"]
    return tensor_map | {"block_size": [*stack, lines, length]}


def _encoder(
    matrix: Matrix,
    axis: int | None,
    addressing: Addressing | None,
    tensor_maps: list[dict[str, Any]],
) -> _Encoder:
    if not tensor_maps:
        return lambda address: ()
    assert axis is not None
    assert addressing is not None
    shape, strides = addressing.dimensions(matrix, axis)

    def encode(address: int) -> tuple[object, ...]:
        return sum((_encode(address, shape, strides, each) for each in tensor_maps), ())

    return encode


def _strands_encoder(
    matrix: Matrix, axis: int | None, tensor_maps: list[dict[str, Any]]
) -> _Encoder:
    """Their descriptors, and then their shifts. Each ends where its lines do, so TMA adds zeros."""
    assert axis is not None
    lines, length, pitch = matrix.shape[1 - axis], matrix.shape[axis], matrix.strides[1 - axis]
    count, itemsize = len(tensor_maps), matrix.dtype.itemsize

    def encode(address: int) -> tuple[object, ...]:
        encoded: list[object] = []
        shifts = 0
        for strand, tensor_map in enumerate(tensor_maps):
            start = address + strand * pitch * itemsize
            early = start % ALIGNMENT
            shape = [ceil_div(lines - strand, count), early // itemsize + length]
            encoded += _encode(start - early, shape, [count * pitch, 1], tensor_map)
            shifts |= early // itemsize << 4 * strand
        return *encoded, shifts

    return encode


def _encode(
    address: int, shape: list[int], strides: list[int], tensor_map: dict[str, Any]
) -> tuple[object, ...]:
    base = SimpleNamespace(data_ptr=lambda: address)
    descriptor = SimpleNamespace(
        base=base, shape=shape, strides=strides, padding="zero", round_f32_to_tf32=False
    )
    return encode_descriptor(descriptor, tensor_map)


@functools.lru_cache(maxsize=16384)
def _encoded(encoder: _Encoder, address: int) -> tuple[object, ...]:
    """A descriptor holds only an address and a layout, and torch's allocator repeats addresses."""
    return encoder(address)
