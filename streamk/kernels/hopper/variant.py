"""What a variant of the Hopper kernel fixes when it compiles, and what follows from that."""

import math
from dataclasses import dataclass

import triton.language as tl
from triton.experimental.gluon.language import NVMMASharedLayout

from ... import fitting
from ...dtypes import BF16, Dtype
from ...kernel_shapes import SLICE_LINES, HopperShape
from ...plans import Plan
from ...schedulers.summation import flat_counts
from ..build import Aligned, Source
from ..formats import Element
from ..fusion import Fusion, Scaling
from ..reduction import workspace_types
from ..strided import strided_types
from .addressing import Addressing
from .kernel import streamk_hopper
from .pipeline import Loading
from .stores import Stores

# With more, the consumers start too late.
_FIRST_STEPS = 2
# Gluon's blocks have sides that are powers of two, so it is told of these 128 unswizzled bytes.
_NOMINAL_STRAND = 8, 8
# By number of consumers: the registers of a thread at launch, which the roles then share out.
_LAUNCH_REGISTERS = {1: 128, 2: 168, 3: 128}


@dataclass(frozen=True)
class Side:
    """The left or the right operand."""

    element: Element
    k_major: bool
    halves: int
    scaling: Scaling
    one_scale: bool  # whether the lines of each block share their block scale
    stops_at_edge: bool  # whether a block loads only the lines that the matrix has
    addressing: Addressing
    line_bytes: int  # in a step
    in_strands: bool
    is_rearranged: bool  # whether it is transposed or shifted on its way into registers

    @classmethod
    def of(cls, side: fitting.Side, axis: int | None, shape: HopperShape, is_left: bool) -> "Side":
        assert axis is not None
        matrix, k_axis = side.matrix, side.k_axis
        k_major, in_strands = axis == k_axis, is_left and shape.in_strands
        return cls(
            Element(matrix.dtype),
            k_major,
            side.halves,
            Scaling.of(side.scale),
            side.one_scale,
            # A group begins anywhere, so the host does not know how many lines its last block has.
            k_major and matrix.ragged_axis is None and not in_strands,
            Addressing.of(matrix, axis, k_axis if matrix.ragged_axis == k_axis else None),
            shape.depth * matrix.dtype.itemsize,
            in_strands,
            in_strands or (is_left and shape.in_registers and not k_major),
        )

    @property
    def interleaving(self) -> int:
        """How far apart the rows are that wgmma takes for neighbours."""
        if self.in_strands:
            return fitting.STRANDS if self.k_major else 1
        return 2 if self.is_rearranged and self.element.dtype.is_fp8 else 1


@dataclass(frozen=True)
class Variant:
    shape: HopperShape
    left: Side
    right: Side
    fusion: Fusion
    stores: Stores
    atomic: bool
    promote: bool
    traced: bool = False

    @classmethod
    def of(cls, plan: Plan) -> "Variant":
        shape, problem = plan.kernel_shape, plan.repacked
        assert isinstance(shape, HopperShape)
        shape = shape.widest
        axes = fitting.oriented(shape, *fitting.tma_axes(problem, shape))
        sides = fitting.sides(problem, shape)
        left, right = map(Side.of, sides, axes, (shape, shape), (True, False))
        stores, atomic = Stores.of(problem, shape), plan.reduction == "atomic"
        return cls(shape, left, right, Fusion.of(plan), stores, atomic, plan.promotes)

    @property
    def ring_bytes(self) -> int:
        """Of an elastic shape. TMA stages the output in what a launch's stages leave of them."""
        return fitting.USABLE_SHARED_BYTES - (0 if self.stores.by_tma else self.stores.spare_bytes)

    @property
    def can_cluster(self) -> bool:
        return self.shape.can_cluster and not self.fusion.grouped

    @property
    def width(self) -> int:
        return self.shape.width

    @property
    def run(self) -> int:
        """The pieces that share a ring, and a wgmma."""
        return len(self.shape.widths) if self.shape.elastic else 1

    @property
    def loads(self) -> tuple[int, int]:
        """The most copies that bring a half of the left operand, and of the right."""
        return self.shape.consumers, len(self.shape.widths) // (
            self.run if self.right.k_major else 1
        )

    @property
    def piece_bytes(self) -> int:
        return 0 if self.right.k_major else self.shape.widths[0] * self.right.line_bytes

    @property
    def strand_box(self) -> tuple[int, int]:
        """The lines and places of a strand, in a step."""
        lines, places = (self.shape.height, self.shape.depth)[:: 1 if self.left.k_major else -1]
        return lines // fitting.STRANDS, places + fitting.STRANDS

    @property
    def strand_bytes(self) -> int:
        """From one strand to the next."""
        return self.operand_bytes[0] // (self.left.halves * fitting.STRANDS)

    @property
    def strands_loaded(self) -> int:
        """The bytes of all of them."""
        elements = self.left.halves * fitting.STRANDS * math.prod(self.strand_box)
        return elements * self.left.element.dtype.itemsize

    @property
    def prefetched(self) -> int:
        """0 for the left operand, or 1 for the right."""
        return int(not self.shape.swapped)

    @property
    def lane_warps(self) -> int:
        return 4 * self.shape.consumers // self.shape.lanes

    @property
    def lane_rows(self) -> int:
        return self.shape.height // self.shape.lanes

    @property
    def lane_block(self) -> tuple[int, int]:
        rows, depth = self.lane_rows, self.shape.depth
        return (rows, depth) if self.left.k_major else (depth, rows)

    @property
    def sum_registers(self) -> int:
        return self.lane_size // (32 * self.lane_warps)

    @property
    def is_sliced(self) -> bool:
        """Whether its tiles can be flat."""
        return bool(flat_counts(self.shape.tile)) and not self.atomic

    @property
    def slice_batch(self) -> int:
        """The slots whose slices fit in registers together."""
        registers = 96 if self.shape.consumers == 3 else 128
        words = self.shape.rows * SLICE_LINES * self.fusion.halves
        return registers * fitting.WARP_GROUP_THREADS // words

    @property
    def mma_depth(self) -> int:
        return 32 // self.right.element.dtype.itemsize

    @property
    def operand_bytes(self) -> tuple[int, int]:
        """Of the left and the right operand, in a step."""
        shape, left, right = self.shape, self.left, self.right
        left_bytes = shape.height * left.line_bytes + fitting.margin_bytes(shape)
        return left_bytes * left.halves, shape.width * right.halves * right.line_bytes

    @property
    def first_right(self) -> int:
        """In an elastic shape's stage, counted in right blocks."""
        return self.operand_bytes[0] // (self.shape.widths[0] * self.right.line_bytes)

    @property
    def right_lead(self) -> int:
        """The bytes that are left over."""
        return self.operand_bytes[0] % (self.shape.widths[0] * self.right.line_bytes)

    @property
    def first_steps(self) -> int:
        """That load before the roles are handed out. None, if a step needs more than TMA."""
        return 0 if self.fusion.has_block_scales else _FIRST_STEPS

    @property
    def arrivals(self) -> int:
        """That fill a stage: one for each operand, and each thread that fetches scales."""
        return 2 + 32 * self.fusion.has_block_scales

    @property
    def sum_widths(self) -> tuple[int, ...]:
        return self.shape.widths * self.fusion.halves

    def piece_start(self, piece: int) -> int:
        return sum(self.sum_widths[:piece])

    @property
    def lane_size(self) -> int:
        return self.lane_rows * sum(self.sum_widths)

    @property
    def slot_size(self) -> int:
        return self.shape.lanes * self.lane_size

    @property
    def gather_batch(self) -> int:
        """The partials that fit in about 96 registers."""
        return max(1, 96 // self.sum_registers)

    @property
    def is_mixed(self) -> bool:
        return self.left.element.dtype.itemsize < self.right.element.dtype.itemsize

    @property
    def reads_ahead(self) -> bool:
        return self.left.in_strands or (self.is_mixed and self.right.element.dtype == BF16)

    @property
    def is_short_of_registers(self) -> bool:
        return self.fusion.has_block_scales and self.sum_registers >= 96

    def staging_blocks(self, kind: int) -> int:
        return self.shape.lanes * (self.stores.buffers if kind == 0 else 1)

    def source(self) -> Source:
        shape, left, right = self.shape, self.left, self.right
        out, stores = self.fusion.out.dtype, self.stores

        def blocks(side: Side, lines: int) -> tuple[str, ...]:
            """The descriptor of whole blocks, and that of one at the edge."""
            whole = _descriptor(
                side.element.dtype, lines, shape.depth, side.k_major, side.addressing
            )
            return (whole,) * (1 + side.stops_at_edge)

        strand = _descriptor(left.element.dtype, *_NOMINAL_STRAND, True, left.addressing)
        types = (
            (*[strand] * fitting.STRANDS, "i32") if left.in_strands else blocks(left, shape.rows),
            tuple(blocks(right, width) for width in shape.widths[:: self.run]),
            tuple(
                _descriptor(out, self.lane_rows, width, not stores.left_inner, stores.addressing)
                for width in stores.kinds
            ),
            Loading(*["i32"] * len(Loading._fields)),
            strided_types(out.triton, False, self.fusion.stacked),
            self.fusion.types,
            workspace_types(self.traced),
            Aligned("*i32"),
        )
        options = {"num_warps": self.lane_warps, "maxnreg": _LAUNCH_REGISTERS[shape.consumers]}
        return Source(streamk_hopper, types, options, dependent=True)


def _descriptor(
    dtype: Dtype, first: int, second: int, second_is_inner: bool, addressing: Addressing | None
) -> str:
    assert addressing is not None
    block = [first, second] if second_is_inner else [second, first]
    layout = NVMMASharedLayout.get_default_for(block, tl.dtype(dtype.triton))
    return f"tensordesc<{dtype.triton}{[1] * (addressing.rank - 2) + block},{layout!r}>"
