"""How a variant's output leaves: in which chunks of columns, and through what."""

from dataclasses import dataclass

from ... import fitting
from ...kernel_shapes import HopperShape
from ...problem import Problem
from .addressing import Addressing

# Up to this width a tile leaves sooner through pointers than through shared memory and TMA.
_NARROW = 32
_MOST_BUFFERS = 4


@dataclass(frozen=True)
class Stores:
    widths: tuple[int, ...]  # of each chunk of the tile, in order
    column_bytes: int  # of the tile
    spare_bytes: int  # the shared memory that the ring's stages leave at the least
    axis: int  # the output's inner one
    left_inner: bool  # whether that is the left operand's
    addressing: Addressing | None  # None if the output leaves through pointers
    clips_columns: bool  # whether TMA clips a block at its tile's last column, or its last row
    run: int  # the elements of one store along lines that TMA cannot reach, or 0

    @classmethod
    def of(cls, problem: Problem, shape: HopperShape) -> "Stores":
        out, axis = problem.out, problem.out.inner_axis
        column_bytes = shape.height * out.dtype.itemsize
        spare_bytes = fitting.USABLE_SHARED_BYTES - fitting.ring_bytes(problem, shape)
        # The widest chunk, up to 128 bytes or 64 columns, whose buffers fit.
        full = min(128 // out.dtype.itemsize, 64, shape.widths[0])
        while (full + sum(w for w in shape.widths if w < full)) * column_bytes > spare_bytes:
            full //= 2
        by_tma = out.vector_axis is not None and shape.width > _NARROW
        by_lines = out.vector_axis is None and shape.width > _NARROW and full >= _NARROW
        # A block may reach neither into the next group nor into the next tile.
        clipped = int(not shape.swapped) if shape.elastic else None
        clipped = clipped if out.ragged_axis is None else out.ragged_axis
        return cls(
            tuple(min(w, full) for w in shape.widths for _ in range(0, w, full)),
            column_bytes,
            spare_bytes,
            axis,
            shape.swapped == (axis == 1),
            Addressing.of(out, axis, clipped) if by_tma else None,
            clipped == 1,
            out.run if by_lines and out.line_axis is not None else 0,
        )

    @property
    def by_tma(self) -> bool:
        return self.addressing is not None

    @property
    def kinds(self) -> tuple[int, ...]:
        """The widths that have a descriptor and buffers. Only the first occurs more than once."""
        return tuple(dict.fromkeys(self.widths)) if self.by_tma else ()

    def kind(self, chunk: int) -> int:
        return self.kinds.index(self.widths[chunk])

    def start(self, chunk: int) -> int:
        return sum(self.widths[:chunk])

    def buffers_within(self, spare_bytes: int) -> int:
        """For chunks of the first kind. With one for each, none waits for another to leave."""
        room = spare_bytes // self.column_bytes - sum(self.kinds[1:])
        return min(room // self.widths[0], self.most_buffers)

    @property
    def buffers(self) -> int:
        return self.buffers_within(self.spare_bytes)

    @property
    def most_buffers(self) -> int:
        return min(self.widths.count(self.widths[0]), _MOST_BUFFERS)
