"""Gluon under one set of names for Triton 3.6 to 3.9, and the PTX that it lacks."""

import inspect
from typing import Any

from triton.backends.nvidia import driver
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

tma_load = getattr(tma, "async_load", tma.async_copy_global_to_shared)
tma_store = getattr(tma, "async_store", tma.async_copy_shared_to_global)
barrier = getattr(gl, "barrier", None) or gl.thread_barrier

_UNUSED = (None,) * (len(inspect.signature(driver.make_tensordesc_arg).parameters) - 2)


def encode_descriptor(descriptor: object, tensor_map: dict[str, Any]) -> tuple[object, ...]:
    return tuple(driver.make_tensordesc_arg(descriptor, tensor_map, *_UNUSED))


@gluon.jit
def wait_for_mma(pending: gl.constexpr, tokens):
    """Gluon's wait, returning a tuple even for one token."""
    if len(tokens) == 1:
        values = (hopper.warpgroup_mma_wait(pending, tokens),)
    else:
        values = hopper.warpgroup_mma_wait(pending, tokens)
    return values


@gluon.jit
def let_next_kernel_start():
    _statement("griddepcontrol.launch_dependents; // $0")


@gluon.jit
def wait_for_previous_kernel():
    """Until this returns, nothing but the table may be read, and nothing written."""
    _statement("griddepcontrol.wait; // $0")


@gluon.jit
def _statement(ptx: gl.constexpr):
    gl.inline_asm_elementwise(ptx, "=r", [], dtype=gl.int32, is_pure=False, pack=1)
