"""Gluon under one set of names for Triton 3.6 to 3.9."""

import inspect
from typing import Any

from triton.backends.nvidia import driver
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma

tma_load = getattr(tma, "async_load", tma.async_copy_global_to_shared)
tma_store = getattr(tma, "async_store", tma.async_copy_shared_to_global)
copy_async = getattr(async_copy, "async_load", async_copy.async_copy_global_to_shared)
barrier = getattr(gl, "barrier", None) or gl.thread_barrier
_SHARED = gl.shared_memory_descriptor
reinterpret = getattr(_SHARED, "reinterpret", None) or _SHARED._reinterpret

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
