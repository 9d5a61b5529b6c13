"""A 16-bit left operand whose lines are not aligned, read where it lies.

Lines that are 8 apart are a multiple of 16 bytes apart. So they form a strand, which TMA can copy
if it starts up to 7 elements early: the strand's shift. A stage holds 8 strands, unswizzled, with
lines 8 elements longer than the tile needs. Consumers drop the shift as they fill their registers.

Every strand starts at the first bank, and each of its lines 4 banks after the last. So the threads
of one load take different lines of their strands. Along K the rows are dealt that way. Across K
each thread takes the groups of 16 lines in an order of its own.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...fitting import STRANDS
from .dialect import tma_load
from .fragments import as_elements, exchange, interleaved_rows, word_places
from .instructions import load_word, pick_bytes
from .pipeline import left_address, left_block

_STRANDS = gl.constexpr(STRANDS)


@gluon.jit
def fetch_strands(
    descriptors, line, k, half: gl.constexpr, pipeline, cursor, variant: gl.constexpr
):
    """The tile's lines from `line` on, at `k`."""
    at = (line >> 3, k) if variant.left.k_major else (k >> 3, line)
    blocks: gl.constexpr = variant.strand_bytes // descriptors[0].block_type.nbytes
    for strand in gl.static_range(_STRANDS):
        block = left_block(pipeline.left, cursor, half, strand * blocks, _STRANDS * blocks, variant)
        tma_load(descriptors[strand], at, pipeline.full.index(cursor.stage), block)


@gluon.jit
def read_strands(pipeline, cursor, lane: gl.constexpr, half: gl.constexpr, variant: gl.constexpr):
    """For each of a consumer's registers, the words that hold its two elements."""
    start = left_address(pipeline, cursor, variant) + half * _STRANDS * variant.strand_bytes
    first, second, is_apart, _ = _locate(pipeline.shifts, lane, variant)
    return (
        load_word(start + first[0] + first[1], True),
        load_word(start + second[0] + second[1], is_apart),
    )


@gluon.jit
def unshift(words, pipeline, dtype: gl.constexpr, lane: gl.constexpr, variant: gl.constexpr):
    """What `read_strands` gave, as the operand."""
    selector = _locate(pipeline.shifts, lane, variant)[-1]
    joined = pick_bytes(*words, selector)
    if not variant.left.k_major:
        _, places = word_places(variant)
        joined = exchange(exchange(joined, 8, places & 1 != 0), 16, places & 2 != 0)
    return as_elements(joined, dtype)


@gluon.jit
def _locate(shifts, lane: gl.constexpr, variant: gl.constexpr):
    """The offsets of both words, whether they differ, and a selector of the elements' bytes."""
    rows, places = word_places(variant)
    rows += lane * variant.lane_rows
    first, low = _locate_element(shifts, rows, places, 0, variant)
    second, high = _locate_element(shifts, rows, places, 1, variant)
    is_apart = low == 1 if variant.left.k_major else True
    return first, second, is_apart, 0x1010 + 0x22 * low + 0x2200 * (high + gl.where(is_apart, 2, 0))


@gluon.jit
def _locate_element(shifts, rows, places, element: gl.constexpr, variant: gl.constexpr):
    """Its word's offset, as a thread's own part and a constant; and its half of the word."""
    pitch: gl.constexpr = 2 * variant.strand_box[1]
    if variant.left.k_major:
        line, place = interleaved_rows(rows, _STRANDS), 2 * (places & 3) + element
        constant = (places >> 2) * 16
    else:
        line, place = 2 * (places & 27 ^ (places & 3) << 3) + element, rows & ~8
        constant = ((places & ~27) >> 2) * pitch + (rows & 8) * 2
    strand = line & 7
    place += shifts >> 4 * strand & 7
    own = strand * variant.strand_bytes + (line >> 3) * pitch + (place >> 1) * 4
    return (own, constant), place & 1
