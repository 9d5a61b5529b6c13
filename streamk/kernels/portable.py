"""The portable kernel: plain Triton, strides and masks."""

from dataclasses import dataclass

import triton
import triton.language as tl

from ..dtypes import PROMOTION_INTERVAL, Dtype
from ..kernel_shapes import PortableShape
from ..plans import Plan
from .build import Aligned, Loaded, Source
from .epilogue import SCALES_TYPES, finish, read_scale
from .reduction import WORKSPACE_TYPES, gather, open_slot, publish
from .strided import locate, strided_arguments, strided_types
from .units import read_unit


@triton.jit
def streamk_portable(a, b, out, scales, workspace, table, variant: tl.constexpr):
    tile_m: tl.constexpr = variant.shape.tile[0]
    tile_n: tl.constexpr = variant.shape.tile[1]
    offsets = (tl.arange(0, tile_m)[:, None] * tile_n + tl.arange(0, tile_n)[None, :],)
    scale = read_scale(scales)
    unit = read_unit(table, tl.program_id(0))
    while unit.row_end > 0:
        rows = unit.row_begin // tile_m * tile_m + tl.arange(0, tile_m)[:, None]
        columns = unit.column_begin // tile_n * tile_n + tl.arange(0, tile_n)[None, :]
        open_slot(unit, workspace, offsets, 0, variant)
        sums = (_main_loop(a, b, rows, columns, unit, variant),)
        sums = gather(sums, unit, workspace, offsets, 0, variant)
        if unit.slot >= 0:
            publish(sums, unit, workspace, offsets, 0, variant)
        else:
            at, inside = locate(out, rows, columns, unit.row_end, out.columns, variant.axes[2])
            tl.store(at, finish(sums[0], scale, out), mask=inside)
        unit = read_unit(table, unit.next_row)


@triton.jit
def _main_loop(a, b, rows, columns, unit, variant: tl.constexpr):
    tile_k: tl.constexpr = variant.shape.tile[2]
    total = tl.zeros([rows.shape[0], columns.shape[1]], tl.float32)
    for step in range(unit.depth_begin // tile_k, tl.cdiv(unit.depth_end, tile_k)):
        depth = step * tile_k + tl.arange(0, tile_k)
        a_at, a_in = locate(a, rows, depth[None, :], unit.row_end, unit.depth_end, variant.axes[0])
        b_at, b_in = locate(b, depth[:, None], columns, unit.depth_end, b.columns, variant.axes[1])
        left, right = tl.load(a_at, mask=a_in, other=0.0), tl.load(b_at, mask=b_in, other=0.0)
        if variant.promote:
            total += tl.dot(left, right, max_num_imprecise_acc=tile_k)
        else:
            total = tl.dot(left, right, total)
    return total


@dataclass(frozen=True)
class Variant:
    shape: PortableShape
    dtypes: tuple[Dtype, ...]  # of a, b and out
    axes: tuple[int | None, ...]  # their vector axes
    atomic: bool
    promote: bool

    gather_batch = 1

    @classmethod
    def of(cls, plan: Plan) -> "Variant":
        assert isinstance(plan.kernel_shape, PortableShape)
        assert not plan.promotes or plan.tile[2] == PROMOTION_INTERVAL
        dtypes = tuple(matrix.dtype for matrix in plan.matrices)
        axes = tuple(matrix.vector_axis for matrix in plan.matrices)
        return cls(plan.kernel_shape, dtypes, axes, plan.reduction == "atomic", plan.promotes)

    @property
    def slot_size(self) -> int:
        return self.shape.tile[0] * self.shape.tile[1]

    def source(self) -> Source:
        pairs = zip(self.dtypes, self.axes, strict=True)
        matrices = [strided_types(dtype.triton, axis is not None) for dtype, axis in pairs]
        return Source(
            streamk_portable,
            (*matrices, SCALES_TYPES, WORKSPACE_TYPES, Aligned("*i32")),
            {"num_warps": self.shape.warps, "num_stages": self.shape.stages},
        )


class Arguments:
    """The kernel's arguments for a, b and out, from their addresses."""

    def __init__(self, plan: Plan, variant: Variant, loaded: Loaded) -> None:
        self._a, self._b, self._out = map(strided_arguments, plan.matrices)

    def __call__(self, a: int, b: int, out: int) -> tuple[object, ...]:
        return (a, *self._a, b, *self._b, out, *self._out)
