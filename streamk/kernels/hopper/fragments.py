"""Views of a consumer's sum and left operand. None moves data between threads."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...kernel_shapes import WIDTH_GRAIN

GRAIN = gl.constexpr(WIDTH_GRAIN)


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
        columns = (lines + GRAIN - 1) // GRAIN * GRAIN - variant.piece_start(i) % variant.width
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
def deinterleave(tensor, ways: gl.constexpr):
    """Its rows in order, if they are interleaved in so many ways."""
    if ways > 1:
        split = tensor.reshape([tensor.shape[0] // (8 * ways), ways, 8, tensor.shape[1]])
        tensor = split.permute(0, 2, 1, 3).reshape(tensor.shape)
    return tensor


@gluon.jit
def interleaved_rows(places, ways: gl.constexpr):
    """The rows at `places`, if each 8 places in turn hold rows that are `ways` apart."""
    return places & -8 * ways | (places & 7) * ways | places >> 3 & ways - 1


@gluon.constexpr_function
def sum_layout(warps: int, width: int, depth: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, width, depth])


@gluon.constexpr_function
def operand_layout(warps: int, run: int, width: int = 8) -> gl.DotOperandLayout:
    """Of a left operand with `run` elements a register. The width only changes its name."""
    return gl.DotOperandLayout(0, sum_layout(warps, width, 8 * run), run)


@gluon.jit
def places_of(length: gl.constexpr, layout: gl.constexpr, variant: gl.constexpr):
    """The rows of a lane's tensor, and the places along them."""
    rows = gl.arange(0, variant.lane_rows, layout=gl.SliceLayout(1, layout))
    return rows[:, None], gl.arange(0, length, layout=gl.SliceLayout(0, layout))[None, :]


@gluon.jit
def word_places(variant: gl.constexpr):
    """Likewise of the registers that hold a step's left operand."""
    length: gl.constexpr = variant.left.line_bytes // 4
    return places_of(length, operand_layout(variant.lane_warps, 1), variant)


@gluon.jit
def exchange(words, apart: gl.constexpr, where):
    """Columns that are so far apart change places, in the threads for which `where` holds."""
    split = words.reshape([words.shape[0], words.shape[1] // (2 * apart), 2, apart])
    low, high = split.permute(0, 1, 3, 2).split()
    other = gl.join(high, low).permute(0, 1, 3, 2).reshape(words.shape)
    return gl.where(where, gl.convert_layout(other, words.type.layout, True), words)


@gluon.jit
def as_elements(words, dtype: gl.constexpr):
    """Each word as two 16-bit elements."""
    twice = gl.join(words, words).reshape([words.shape[0], 2 * words.shape[1]])
    twice = gl.convert_layout(twice, operand_layout(words.shape[0] // 16, 2), True)
    halves = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [twice], gl.int16, True, pack=2)
    return halves.to(dtype, bitcast=True)


@gluon.jit
def line_by_line(count: gl.constexpr, length: gl.constexpr, run: gl.constexpr, warps: gl.constexpr):
    """The lines and places of a block, dealt so that a warp takes neighbouring runs of places."""
    along: gl.constexpr = length // run if length < 32 * run else 32
    layout: gl.constexpr = gl.BlockedLayout([1, run], [32 // along, along], [warps, 1], [1, 0])
    lines = gl.arange(0, count, layout=gl.SliceLayout(1, layout))
    return lines[:, None], gl.arange(0, length, layout=gl.SliceLayout(0, layout))[None, :]
