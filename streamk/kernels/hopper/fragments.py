"""Views of a consumer's sum. None moves data: they only renumber each thread's registers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def flatten(piece):
    """A piece in register order, so that a thread's four neighbours make one 16-byte access.

    Columns come first, so that any 16 of them lie together.
    """
    rows: gl.constexpr = piece.shape[0]
    width: gl.constexpr = piece.shape[1]
    split = piece.reshape([rows // 16, 2, 8, width // 8, 4, 2])
    return split.permute(3, 0, 2, 4, 1, 5).reshape([rows * width])


@gluon.jit
def unflatten(flat, like):
    rows: gl.constexpr = like.shape[0]
    width: gl.constexpr = like.shape[1]
    split = flat.reshape([width // 8, rows // 16, 8, 4, 2, 2])
    piece = split.permute(1, 4, 2, 0, 3, 5).reshape([rows, width])
    return gl.convert_layout(piece, like.type.layout, assert_trivial=True)


@gluon.jit
def slot_offsets(flats, lane: gl.constexpr, variant: gl.constexpr):
    """Where each element of a consumer's flattened pieces lies in a slot."""
    offsets = ()
    for i in gl.static_range(len(flats)):
        start = lane * variant.lane_size + variant.shape.rows * variant.piece_start(i)
        offsets += (start + gl.arange(0, flats[i].shape[0], layout=flats[i].type.layout),)
    return offsets


@gluon.jit
def slice_offsets(flats, column, lane: gl.constexpr, variant: gl.constexpr):
    """Likewise for the flattened slice that begins at `column`, in each half."""
    offsets = ()
    for half in gl.static_range(len(flats)):
        start = lane * variant.lane_size + variant.shape.rows * (half * variant.width + column)
        offsets += (start + gl.arange(0, flats[half].shape[0], layout=flats[half].type.layout),)
    return offsets


@gluon.jit
def chunks(piece, width: gl.constexpr):
    """The piece's columns, `width` at a time."""
    if piece.shape[1] <= width:
        parts = (piece,)
    else:
        halves = piece.reshape([piece.shape[0], 2, piece.shape[1] // 2]).permute(0, 2, 1).split()
        parts = chunks(halves[0], width) + chunks(halves[1], width)
    return parts


@gluon.jit
def interleave(tensor):
    """Of each 16 rows, the even ones and then the odd ones."""
    split = tensor.reshape([tensor.shape[0] // 16, 8, 2, tensor.shape[1]])
    return split.permute(0, 2, 1, 3).reshape(tensor.shape)


@gluon.jit
def deinterleave(tensor):
    split = tensor.reshape([tensor.shape[0] // 16, 2, 8, tensor.shape[1]])
    return split.permute(0, 2, 1, 3).reshape(tensor.shape)


@gluon.jit
def interleaved_rows(places):
    """The rows that `interleave` puts at `places`."""
    return places // 16 * 16 + places % 8 * 2 + places // 8 % 2
