"""The kernel: its warp roles, and the life of a unit in a consumer."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from ..dependent import let_next_kernel_start, wait_for_previous_kernel
from ..epilogue import fused_of, read_factors
from ..reduction import SLICE, claim_slices, depart, gather, open_slot, publish, sum_slice
from ..stamps import BEGIN, END, GATHERED, MULTIPLIED, stamp
from ..units import read_unit
from .allocation import make_pipeline, make_staging
from .clustering import await_barriers
from .fragments import flatten, slice_places, slot_places, unflatten
from .instructions import leave, opaque
from .main_loop import multiply, zero_piece, zeros
from .output import read_terms, write_slice, write_tile
from .pipeline import Cursor, Shared, extent
from .producers import produce, start_loading


@gluon.jit
def streamk_hopper(
    left, rights, maps, loading, out, fused, workspace, table, variant: gl.constexpr
):
    # Prefetches gain only once this kernel's loads have ended, so then a producer gives the word.
    if loading.steps_ahead == 0:
        let_next_kernel_start()
    pipeline = make_pipeline(left, rights, loading, variant)
    # A table that the host wrote can be read while the kernel before this one ends.
    if variant.fusion.grouped:
        wait_for_previous_kernel()
    unit = read_unit(table, gl.program_id(0))
    await_barriers(variant)
    shared, operands = Shared(pipeline, out, fused, table), (left, rights)
    started = start_loading(unit, operands, shared, variant)
    staging = make_staging(maps, pipeline, variant)
    # Gluon cannot hold functions in a variable, so each list of roles is spelled out. The first
    # runs on the kernel's own warps; the numbers are the others' warps, and registers a thread.
    if variant.shape.lanes == 1:
        gl.warp_specialize(
            [
                (_consume, (unit, shared, maps, staging, workspace, 0, variant)),
                (produce, (started, operands, shared, 0, variant)),
                (produce, (started, operands, shared, 1, variant)),
                (produce, (started, operands, shared, 2, variant)),
                (produce, (started, operands, shared, 3, variant)),
            ],
            [1, 1, 1, 1],
            [40, 40, 40, 40],
        )
    elif variant.shape.lanes == 2:
        gl.warp_specialize(
            [
                (_consume, (unit, shared, maps, staging, workspace, 0, variant)),
                (_consume, (unit, shared, maps, staging, workspace, 1, variant)),
                (produce, (started, operands, shared, 0, variant)),
                (produce, (started, operands, shared, 1, variant)),
                (produce, (started, operands, shared, 2, variant)),
                (produce, (started, operands, shared, 3, variant)),
            ],
            [4, 1, 1, 1, 1],
            [232, 40, 40, 40, 40],
        )
    else:
        gl.warp_specialize(
            [
                (_consume, (unit, shared, maps, staging, workspace, 0, variant)),
                (_consume, (unit, shared, maps, staging, workspace, 1, variant)),
                (_consume, (unit, shared, maps, staging, workspace, 2, variant)),
                (produce, (started, operands, shared, 0, variant)),
                (produce, (started, operands, shared, 1, variant)),
                (produce, (started, operands, shared, 2, variant)),
                (produce, (started, operands, shared, 3, variant)),
            ],
            [4, 4, 1, 1, 1, 1],
            [160, 160, 32, 32, 32, 32],
        )


@gluon.jit
def _consume(unit, shared, maps, staging, workspace, lane: gl.constexpr, variant: gl.constexpr):
    pipeline, out, fused, table = shared
    place = gl.program_id(0)
    wait_for_previous_kernel()
    factors = read_factors(fused, variant.fusion)
    cursor = Cursor(gl.to_tensor(0), gl.to_tensor(0))
    while unit.row_end > 0:
        stamp(BEGIN, place, workspace, lane, variant)
        lines = extent(unit, shared, variant).lines
        open_slot(unit, workspace, _places(lines, lane, variant), lane, variant)
        if variant.fusion.stacked:
            factors = read_factors(fused_of(unit.problem, fused, variant.fusion), variant.fusion)
        terms = read_terms(unit, out, fused, lane, variant)
        # Groups end anywhere. If their last tiles ran faster, workers would leave step and miss L2.
        multiplied = pipeline.loading.width if variant.fusion.grouped else lines
        sums, cursor = multiply(unit, multiplied, pipeline, cursor, lane, variant)
        stamp(MULTIPLIED, place, workspace, lane, variant)
        # A whole tile skips all the code of the reduction in one jump, and so never fetches it.
        if (unit.gathers > 0) | (unit.slot >= 0):
            sums = _join(sums, opaque(lines), unit, place, workspace, lane, variant)
        else:
            stamp(GATHERED, place, workspace, lane, variant)
        if unit.slot < 0:
            count = pipeline.loading.buffers if variant.shape.elastic else variant.stores.buffers
            write_tile(sums, factors, terms, unit, shared, (maps, staging, count), lane, variant)
        elif variant.is_sliced:  # noqa: SIM102 (the outer test is made at compile time)
            if unit.gathers < 0:
                is_last = read_unit(table, unit.next_row).row_end == 0
                _finish_slices(unit, is_last, factors, shared, workspace, lane, variant)
        stamp(END, place, workspace, lane, variant)
        place, unit = unit.next_row, read_unit(table, unit.next_row)
    if variant.stores.by_tma:
        tma.store_wait(0)
    leave()


@gluon.jit
def _join(sums, lines, unit, place, workspace, lane: gl.constexpr, variant: gl.constexpr):
    """The sums with what the unit gathers, which it publishes unless it finishes the tile."""
    places = _places(lines, lane, variant)
    flats = gather([flatten(each) for each in sums], unit, workspace, places, lane, variant)
    stamp(GATHERED, place, workspace, lane, variant)
    if unit.slot >= 0:
        publish(flats, unit, workspace, places, lane, variant)
    joined = ()
    for i in gl.static_range(len(sums)):
        joined += (unflatten(flats[i], sums[i]),)
    return joined


@gluon.jit
def _places(lines, lane: gl.constexpr, variant: gl.constexpr):
    return slot_places([flatten(zero) for zero in zeros(variant)], lines, lane, variant)


@gluon.jit
def _finish_slices(
    unit, is_last, factors, shared, workspace, lane: gl.constexpr, variant: gl.constexpr
):
    zero = zero_piece(SLICE, variant)
    slices = (extent(unit, shared, variant).lines + SLICE - 1) // SLICE
    mine = claim_slices(unit, slices, is_last, workspace, lane)
    flats = (flatten(zero), flatten(zero)) if variant.fusion.halves == 2 else (flatten(zero),)
    for number in range(slices):
        if mine >> number & 1:
            column = number * zero.shape[1]
            places = slice_places(flats, column, lane, variant)
            sums = [
                unflatten(each, zero) for each in sum_slice(flats, unit, workspace, places, variant)
            ]
            write_slice(sums, column, factors, unit, shared, lane, variant)
    depart(unit, workspace, lane)
