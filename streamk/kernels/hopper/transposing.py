"""An FP8 or TF32 left block that lies across K, read into registers without bank conflicts.

TMA has swizzled it: the 16-byte chunks of a line change places, by the line's number.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .fragments import exchange, operand_layout, places_of, word_places
from .instructions import load_word

# Four matrices of 8 lines by 8 pairs of bytes, and two selectors for each two of them. Triton
# passes an address and the selectors with each of the 16 elements, and the first ones serve.
_TRANSPOSE = gl.constexpr(
    """{ .reg .b32 m<4>;
ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {m0, m1, m2, m3}, [$4];
prmt.b32 $0, m0, m1, $20; prmt.b32 $1, m0, m1, $36;
prmt.b32 $2, m2, m3, $20; prmt.b32 $3, m2, m3, $36; }"""
)
_OPERANDS = gl.constexpr(",".join(["=r"] * 4 + ["r"] * 48))


@gluon.jit
def read_transposed(address, dtype: gl.constexpr, variant: gl.constexpr):
    is_fp8: gl.constexpr = dtype.primitive_bitwidth == 8
    bits = _read_bytes(address, variant) if is_fp8 else _read_words(address, variant)
    return bits.to(dtype, bitcast=True)


@gluon.jit
def _read_bytes(address, variant: gl.constexpr):
    """ldmatrix moves pairs of bytes, so a thread gets neighbouring rows: they are interleaved."""
    run: gl.constexpr = variant.mma_depth // 8
    rows, k = places_of(variant.shape.depth, operand_layout(variant.lane_warps, run), variant)
    column = k // run & 3
    thread = (rows & 7) * 4 + column
    if variant.is_mixed:
        line, first, second = thread, 0x3120, 0x7564
    else:
        # A thread needs 4 lines in a row, from two matrices. Lines 8 apart share their banks, so
        # the last two threads of every four take the matrices in the other order.
        pair = thread >> 1 & 3
        line = thread & 17 | pair << 2 | (thread >> 3 ^ pair >> 1) << 1 & 2
        first = gl.where(column < 2, 0x6420, 0x2064)
        second = first + 0x1111
    chunk = rows >> 4 ^ line >> 1 & 3
    at = address + (line * 64 + chunk * 16) + (k >> 5) * (32 * 64)
    arguments = at, gl.to_tensor(first), gl.to_tensor(second)
    return gl.inline_asm_elementwise(_TRANSPOSE, _OPERANDS, arguments, gl.int8, False, pack=16)


@gluon.jit
def _read_words(address, variant: gl.constexpr):
    """Rows 4 apart would share their banks, so they take K's runs of 4 in opposite orders."""
    rows, k = word_places(variant)
    line = (k ^ rows & 4) & 7
    own = (rows >> 5) * variant.shape.depth * 128 + line * 128
    own += ((rows >> 2 ^ line) & 7) * 16 + (rows & 3) * 4
    return exchange(load_word(address + own + (k >> 3) * (8 * 128), True), 4, rows & 4 != 0)
