"""Single instructions that Gluon lacks."""

import math

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from .dialect import reinterpret


@gluon.jit
def set_register(name: gl.constexpr, value):
    """For the rewritten PTX to read."""
    ptx: gl.constexpr = _setting(name)
    gl.inline_asm_elementwise(ptx, "=r,r", [gl.to_tensor(value)], gl.int32, is_pure=False, pack=1)


@gluon.jit
def leave():
    """End the warp. Every role must, or none: Triton would have them meet once more."""
    gl.inline_asm_elementwise("exit; // $0", "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def opaque(value):
    """So that the compiler cannot work out ahead what follows from it."""
    return gl.inline_asm_elementwise(
        "mov.b32 $0, $1;", "=r,r", [gl.to_tensor(value)], gl.int32, is_pure=False, pack=1
    )


@gluon.jit
def address_of(memory):
    """In shared memory. The only instruction that shows it is rewritten to do nothing else."""
    count: gl.constexpr = _count_words(memory.shape, memory.dtype.primitive_bitwidth)
    mbarrier.invalidate(
        reinterpret(memory, gl.int64, [count, 1], mbarrier.MBarrierLayout()).index(0)
    )
    return gl.inline_asm_elementwise("mov.b32 $0, streamk_address;", "=r", [], gl.int32, False, 1)


@gluon.jit
def load_word(address, where):
    """From shared memory. Elsewhere the result is undefined."""
    ptx: gl.constexpr = "{ .reg .pred own; setp.ne.u32 own, $2, 0; @own ld.shared.b32 $0, [$1]; }"
    arguments = address, gl.to_tensor(where).to(gl.int32)
    return gl.inline_asm_elementwise(ptx, "=r,r,r", arguments, gl.int32, is_pure=False, pack=1)


@gluon.jit
def pick_bytes(low, high, selector):
    """Of two words' eight. Each hexadecimal digit of the selector names one."""
    ptx: gl.constexpr = "prmt.b32 $0, $1, $2, $3;"
    return gl.inline_asm_elementwise(ptx, "=r,r,r,r", [low, high, selector], gl.int32, True, pack=1)


@gluon.constexpr_function
def _count_words(shape: list[int], bits: int) -> int:
    return math.prod(shape) * bits // 64


@gluon.constexpr_function
def _setting(name: str) -> str:
    return f"mov.b32 streamk_{name}, $1; // $0"
