"""Views of a consumer's sum. None moves data: they only renumber each thread's registers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...kernel_shapes import WIDTH_GRAIN

_GRAIN = gl.constexpr(WIDTH_GRAIN)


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
def slot_places(flats, lines, lane: gl.constexpr, variant: gl.constexpr):
    """Where the first `lines` columns of a consumer's flattened pieces lie in a slot."""
    places = ()
    for i in gl.static_range(len(flats)):
        start = lane * variant.lane_size + variant.lane_rows * variant.piece_start(i)
        index = gl.arange(0, flats[i].shape[0], layout=flats[i].type.layout)
        columns = (lines + _GRAIN - 1) // _GRAIN * _GRAIN - variant.piece_start(i) % variant.width
        places += ((start + index, index < columns * variant.lane_rows),)
    return places


@gluon.jit
def slice_places(flats, column, lane: gl.constexpr, variant: gl.constexpr):
    """Likewise for the flattened slice that begins at `column`, in each half."""
    places = ()
    for half in gl.static_range(len(flats)):
        start = lane * variant.lane_size + variant.lane_rows * (half * variant.width + column)
        index = gl.arange(0, flats[half].shape[0], layout=flats[half].type.layout)
        places += ((start + index, True),)
    return places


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


@gluon.jit
def line_by_line(count: gl.constexpr, length: gl.constexpr, run: gl.constexpr, warps: gl.constexpr):
    """The lines and places of a block, dealt so that a warp takes neighbouring runs of places."""
    along: gl.constexpr = length // run if length < 32 * run else 32
    layout: gl.constexpr = gl.BlockedLayout([1, run], [32 // along, along], [warps, 1], [1, 0])
    lines = gl.arange(0, count, layout=gl.SliceLayout(1, layout))
    return lines[:, None], gl.arange(0, length, layout=gl.SliceLayout(0, layout))[None, :]
