"""The tiles that each kernel is built for, and how it spends registers and shared memory on them."""

import functools
from dataclasses import dataclass

from .schedulers.space import Tile

HOPPER_SHARED_BYTES = 227 * 1024
_BARRIER_BYTES = 512


@dataclass(frozen=True)
class HopperShape:
    """A tile as wgmma sees it: `consumers` x `rows` of the left operand by `widths` of the right.

    wgmma takes left rows in 64s but narrow right operands, so a `swapped` shape computes the
    transposed product, with B on the left, to fit M closely. Gluon's tensors have power-of-two
    sides, so other widths are a sum of pieces with one wgmma each.
    """

    consumers: int
    rows: int
    widths: tuple[int, ...]
    depth: int
    stages: int
    swapped: bool = False

    @property
    def tile(self) -> Tile:
        left, right = self.consumers * self.rows, sum(self.widths)
        return (right, left, self.depth) if self.swapped else (left, right, self.depth)

    def spare_bytes(self, itemsize: int) -> int:
        """The shared memory that the pipeline leaves to the epilogue."""
        m, n, k = self.tile
        return HOPPER_SHARED_BYTES - _BARRIER_BYTES - self.stages * (m + n) * k * itemsize


@dataclass(frozen=True)
class PortableShape:
    tile: Tile
    warps: int
    stages: int


@dataclass(frozen=True)
class ReferenceShape:
    """The reference executor runs any tile."""

    tile: Tile


KernelShape = HopperShape | PortableShape | ReferenceShape


def hopper_shape(
    consumers: int, rows: int, width: int, step_bytes: int, itemsize: int, swapped: bool, kib: int
) -> HopperShape:
    """The shape with as many stages as fit in `kib` KiB of shared memory."""
    widths = tuple(1 << bit for bit in reversed(range(9)) if width >> bit & 1)
    stages = kib * 1024 // ((consumers * rows + width) * step_bytes)
    return HopperShape(consumers, rows, widths, step_bytes // itemsize, stages, swapped)


@functools.cache
def hopper_shapes(itemsize: int) -> tuple[HopperShape, ...]:
    if itemsize == 1:
        return tuple(hopper_shape(*r[:3], 128, 1, *r[3:]) for r in [(1,64,16,True,100),(1,64,64,True,200),(2,64,128,False,208),(2,64,144,True,208),(3,64,96,False,200)]) + (HopperShape(2,64,(128,128),128,4),)
    return tuple(hopper_shape(*r[:4], 2, *r[4:]) for r in [(1,64,16,256,True,100),(1,64,32,256,True,100),(1,64,64,256,True,200),(2,64,128,128,False,208),(2,64,144,128,True,208),(2,64,112,128,True,208),(2,64,256,128,False,208),(3,64,192,128,False,200),(2,128,160,128,False,208)])


def portable_shapes(itemsize: int) -> tuple[PortableShape, ...]:
    """Each fits the 99 KiB of shared memory that a GeForce card gives a program."""
    depth = 128 // itemsize
    return (
        PortableShape((16, 64, depth), 4, 6),
        PortableShape((32, 64, depth), 4, 6),
        PortableShape((64, 64, depth), 4, 5),
        PortableShape((64, 128, depth), 4, 4),
        PortableShape((128, 128, depth), 8, 3),
    )
