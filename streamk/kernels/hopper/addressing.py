"""How TMA finds a block: the dimensions of a descriptor, and a block's coordinates in them.

A descriptor's rank says which of three kinds it is.

2: a matrix.
3: a stack of matrices, by problem.
4: a matrix whose lines end with the unit's group, so that TMA itself clips a block there. It sees
   `_FAR` lines that stop at the group's end. One extra dimension moves them to that end, and the
   other takes away the `_FAR` lines again, with a stride that wraps round 64 bits.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...problem import MAX_GROUPED_ROWS, Matrix

_FAR = gl.constexpr(MAX_GROUPED_ROWS)


def rank_of(matrix: Matrix, is_clipped: bool) -> int:
    """`is_clipped`: whether a block may not reach into the next group."""
    if is_clipped and matrix.ragged_axis is not None:
        return 4
    return 3 if matrix.matrices > 1 else 2


def dimensions(matrix: Matrix, axis: int, rank: int) -> tuple[list[int], list[int]]:
    """A descriptor's shape and strides, for a matrix whose lines run along `axis`."""
    lines, length, pitch = matrix.shape[1 - axis], matrix.shape[axis], matrix.pitch(axis)
    assert pitch is not None
    if rank == 4:
        far = MAX_GROUPED_ROWS
        return [far + 1, lines + 1, far, length], [2**64 // far - pitch, pitch, pitch, 1]
    return [matrix.matrices, lines, length][-rank:], [matrix.problem_stride, pitch, 1][-rank:]


@gluon.jit
def coordinates(descriptor, line, place, problem, group_end):
    rank: gl.constexpr = len(descriptor.block_type.shape)
    if rank == 4:
        at = (_FAR, group_end, _FAR - group_end + line, place)
    elif rank == 3:
        at = (problem, line, place)
    else:
        at = (line, place)
    return at
