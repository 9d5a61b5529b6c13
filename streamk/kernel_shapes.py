"""The tiles that each kernel is built for, and how it lays them on warps and shared memory."""

import functools
from dataclasses import dataclass, replace

from .schedulers.space import Tile

# The columns, or the portable kernel's rows, of the slices in which a flat tile is finished.
SLICE_LINES = 16
# Of wgmma's widths.
WIDTH_GRAIN = 8


@dataclass(frozen=True)
class HopperShape:
    """A tile as wgmma sees it: `consumers` x `rows` of the left operand by `widths` of the right.

    wgmma takes left rows in 64s but narrow right operands, so a `swapped` shape computes the
    transposed product, with B on the left, to fit M closely. Gluon's tensors have power-of-two
    sides, so other widths are a sum of pieces with one wgmma each. Only the left operand can pass
    through registers, where it can be widened, transposed or shifted.

    An elastic shape runs its pieces as one wgmma, whose width is data. So one kernel serves every
    multiple of 8 down to its `narrowest`, and a launch leaves out the `trim`.
    """

    consumers: int
    rows: int
    widths: tuple[int, ...]
    depth: int
    stages: int
    swapped: bool = False
    in_registers: bool = False
    in_strands: bool = False  # whether the left operand's lines need not be aligned
    narrowest: int = 0
    trim: int = 0

    @property
    def elastic(self) -> bool:
        return self.narrowest > 0

    @property
    def height(self) -> int:
        return self.consumers * self.rows

    @functools.cached_property
    def width(self) -> int:
        return sum(self.widths) - self.trim

    @property
    def wgmmas(self) -> tuple[int, ...]:
        """The width of each."""
        return (self.width,) if self.elastic else self.widths

    @property
    def widest(self) -> "HopperShape":
        """The shape that its kernel is compiled for."""
        return replace(self, trim=0)

    def narrowed(self, width: int) -> "HopperShape":
        return replace(self, trim=sum(self.widths) - width)

    @functools.cached_property
    def tile(self) -> Tile:
        left, right = self.height, self.width
        return (right, left, self.depth) if self.swapped else (left, right, self.depth)

    @property
    def lanes(self) -> int:
        """The copies of the consumers' code. Each finishes its own rows.

        Code that runs once takes about 5 cycles an instruction, and more while an SM runs a second
        copy. So two consumers are one lane of eight warps, unless they gain by drifting apart or
        their blocks are too tall.
        """
        return 1 if self.elastic and (self.consumers, self.rows) == (2, 64) else self.consumers

    @property
    def can_cluster(self) -> bool:
        """Smaller tiles serve products that device memory binds, where sharing gains nothing."""
        return self.tile[0] * self.tile[1] >= 48 * 64 and (self.elastic or not self.in_registers)


@dataclass(frozen=True)
class PortableShape:
    tile: Tile
    warps: int
    stages: int


@dataclass(frozen=True)
class ReferenceShape:
    """The reference executor runs any tile. It is priced as a kernel of this many stages."""

    tile: Tile
    stages: int = 4


KernelShape = HopperShape | PortableShape | ReferenceShape

# Chosen by a sweep, to lose least against a far larger family. With 16 or fewer for a dtype, all M
# together need at most 16 kernels for aligned operands.
HOPPER_16_BIT = (
    HopperShape(1, 64, (16,), 256, stages=5, swapped=True),
    HopperShape(1, 64, (32,), 128, stages=8, swapped=True),
    HopperShape(1, 64, (32, 16), 128, stages=7, swapped=True),
    HopperShape(1, 64, (64,), 128, stages=6, swapped=True),
    *(
        HopperShape(consumers, rows, widths, 64, stages, swapped, narrowest=narrowest)
        for swapped in (False, True)
        for consumers, rows, widths, stages, narrowest in [
            (1, 64, (64,) * 2, 8, 32),
            (2, 64, (64,) * 2, 6, 32),
            (2, 64, (64,) * 3, 5, 136),
            (2, 64, (64,) * 4, 4, 200),
            (3, 64, (64,) * 3, 4, 96),
            (2, 128, (32,) * 5, 4, 96),
        ]
    ),
)
# For an unaligned 16-bit operand, which they take on the left and do not copy.
HOPPER_IN_STRANDS = tuple(
    replace(shape, in_registers=True, in_strands=True, depth=min(shape.depth, 128), stages=8)
    for shape in HOPPER_16_BIT
    if shape.rows == 64
)
# A step is one promotion interval, and registers must hold the sum and its widest piece again.
HOPPER_FP8 = (
    HopperShape(1, 64, (16,), 128, stages=10, swapped=True),
    HopperShape(1, 64, (32,), 128, stages=8, swapped=True),
    HopperShape(1, 64, (64,), 128, stages=12, swapped=True),
    HopperShape(2, 64, (16,), 128, stages=10, swapped=True),
    HopperShape(2, 64, (32,), 128, stages=10, swapped=True),
    HopperShape(2, 64, (64,), 128, stages=8, swapped=True),
    HopperShape(2, 64, (64, 16), 128, stages=8, swapped=True),
    HopperShape(2, 64, (64, 32), 128, stages=7, swapped=True),
    HopperShape(2, 64, (128, 32), 128, stages=5, swapped=True),
    HopperShape(3, 64, (128,), 128, stages=5, swapped=True),
    HopperShape(1, 64, (128,), 128, stages=8),
    HopperShape(2, 64, (64,), 128, stages=8),
    HopperShape(2, 64, (128,), 128, stages=6),
    HopperShape(2, 64, (128, 128), 128, stages=4),
    HopperShape(3, 64, (64,), 128, stages=6),
    HopperShape(3, 64, (128,), 128, stages=5),
)
# For a left operand that wgmma cannot read where it lies. Depths are for FP8.
HOPPER_IN_REGISTERS = tuple(
    HopperShape(consumers, 64, widths, 128, stages, swapped=True, in_registers=True)
    for consumers, widths, stages in [
        (1, (16,), 8),
        (1, (32,), 6),
        (1, (64,), 8),
        (2, (16,), 8),
        (2, (64,), 6),
        (2, (128,), 6),
        (2, (128, 64), 6),
        (2, (256,), 5),
    ]
)

# Depths are for FP8. Each fits the 99 KiB of shared memory that a GeForce card gives a program.
PORTABLE = (
    PortableShape((16, 64, 128), 4, 6),
    PortableShape((32, 64, 128), 4, 6),
    PortableShape((64, 64, 128), 4, 5),
    PortableShape((64, 128, 128), 4, 4),
    PortableShape((128, 128, 128), 8, 3),
)
