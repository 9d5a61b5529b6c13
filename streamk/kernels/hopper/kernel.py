"""The kernel: its warp roles, and the life of a unit in a consumer."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from ..epilogue import read_scale
from ..reduction import gather, open_slot, publish
from ..units import read_unit
from .dialect import let_next_kernel_start, wait_for_previous_kernel
from .fragments import flatten, slot_offsets, unflatten
from .main_loop import multiply, zeros
from .output import write_tile
from .pipeline import Cursor, allocate_blocks, make_pipeline, produce


@gluon.jit
def streamk_hopper(left, rights, maps, out, scales, workspace, table, variant: gl.constexpr):
    let_next_kernel_start()
    pipeline = make_pipeline(left, rights, variant)
    staging = ()
    for kind in gl.static_range(len(maps)):
        staging += (allocate_blocks(maps[kind], variant.staging_blocks(kind)),)
    common = (pipeline, out, maps, staging, scales, workspace, table)
    # Gluon cannot hold functions in a variable, so each list of roles is spelled out. The first
    # runs on the kernel's own warps; the numbers are the others' warps, and registers a thread.
    if variant.shape.consumers == 1:
        gl.warp_specialize(
            [(_consume, (common, 0, variant)), (produce, (left, rights, pipeline, table, variant))],
            [1],
            [40],
        )
    elif variant.shape.consumers == 2:
        gl.warp_specialize(
            [
                (_consume, (common, 0, variant)),
                (_consume, (common, 1, variant)),
                (produce, (left, rights, pipeline, table, variant)),
            ],
            [4, 1],
            [232, 40],
        )
    else:
        gl.warp_specialize(
            [
                (_consume, (common, 0, variant)),
                (_consume, (common, 1, variant)),
                (_consume, (common, 2, variant)),
                (produce, (left, rights, pipeline, table, variant)),
            ],
            [4, 4, 1],
            [160, 160, 32],
        )


@gluon.jit
def _consume(common, lane: gl.constexpr, variant: gl.constexpr):
    pipeline, out, maps, staging, scales, workspace, table = common
    offsets = slot_offsets([flatten(piece) for piece in zeros(variant)], lane, variant)
    unit = read_unit(table, gl.program_id(0))
    wait_for_previous_kernel()
    scale = read_scale(scales)
    cursor = Cursor(gl.to_tensor(0), gl.to_tensor(0))
    while unit.row_end > 0:
        open_slot(unit, workspace, offsets, lane, variant)
        pieces, cursor = multiply(unit, pipeline, cursor, lane, variant)
        following = read_unit(table, unit.next_row)
        flats = gather(
            [flatten(piece) for piece in pieces], unit, workspace, offsets, lane, variant
        )
        if unit.slot >= 0:
            publish(flats, unit, workspace, offsets, lane, variant)
        else:
            sums = ()
            for i in gl.static_range(len(pieces)):
                sums += (unflatten(flats[i], pieces[i]),)
            write_tile(sums, scale, unit, out, maps, staging, lane, variant)
        unit = following
    if variant.tma_store:
        tma.store_wait(0)
