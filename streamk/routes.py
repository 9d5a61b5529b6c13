"""Which parts of PyTorch a call must pass through. A plain eager call passes through none."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import is_grad_enabled
from torch._C import (
    _are_functorch_transforms_active,
    _is_any_autocast_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from .arguments import is_wrapper

WIDE_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def is_direct(arguments: Sequence[Any]) -> bool:
    """Whether torch has no part in the call, unless a tensor turns out to be a wrapper."""
    return not (
        is_dynamo_compiling()
        or needs_gradient(arguments)
        or _is_any_autocast_enabled()
        or _len_torch_dispatch_stack()
        or _is_tracing()
        or _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


def needs_gradient(arguments: Sequence[Any]) -> bool:
    if is_grad_enabled():
        for each in arguments:
            if each is not None and getattr(each, "requires_grad", False):
                return True
    return False


def needs_dispatcher(arguments: Sequence[Any]) -> bool:
    """Whether a tracer, a mode or a tensor subclass has to see the call as an operator."""
    if is_dynamo_compiling() or _len_torch_dispatch_stack() or _is_tracing():
        return True
    return any(map(is_wrapper, arguments))


def is_dtensor(tensor: object) -> bool:
    return hasattr(tensor, "device_mesh")


def register_sharding_if_needed(*operands: torch.Tensor) -> None:
    if any(is_dtensor(each) for each in operands):
        from . import sharding  # noqa: F401 (DTensor is slow to import, and may not be built)


def check_transforms(name: str, arguments: Sequence[Any]) -> None:
    """Refuse the derivatives that would otherwise be lost without a word."""
    if not is_dynamo_compiling() and _are_functorch_transforms_active():
        raise NotImplementedError(f"streamk.{name} does not run under torch.func's transforms")
    if forward_ad._current_level >= 0:
        _refuse_tangents(name, arguments)


@torch._disable_dynamo
def _refuse_tangents(name: str, arguments: Sequence[Any]) -> None:
    """Compiled, it would be given tensors that had lost their tangents."""
    for each in arguments:
        is_dense = isinstance(each, torch.Tensor) and each.layout == torch.strided
        if is_dense and forward_ad.unpack_dual(each).tangent is not None:
            raise NotImplementedError(f"streamk.{name} has no forward-mode derivative")


def autocast_dtype(tensor: object) -> torch.dtype | None:
    """What autocast would make of an operand, or None if it leaves it alone."""
    if not isinstance(tensor, torch.Tensor) or tensor.dtype not in WIDE_DTYPES:
        return None
    device = tensor.device.type
    is_on = device in ("cpu", "cuda") and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_on else None


def autocast(a: torch.Tensor, b: torch.Tensor, out: object) -> tuple[torch.Tensor, torch.Tensor]:
    """The operands to multiply. As in torch, a call with `out` is not cast."""
    if out is None:
        return _cast(a), _cast(b)
    return a, b


def _cast(operand: torch.Tensor) -> torch.Tensor:
    dtype = autocast_dtype(operand)
    return operand.to(dtype) if dtype else operand
