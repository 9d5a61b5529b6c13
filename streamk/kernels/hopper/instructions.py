"""Single instructions that Gluon lacks."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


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


@gluon.constexpr_function
def _setting(name: str) -> str:
    return f"mov.b32 streamk_{name}, $1; // $0"
