"""A linear layer's backward pass alone, against that of `F.linear`."""

import functools

import torch
from torch import Tensor

from ..calls import matmul, plan
from . import timing
from .checks import check_last_rows, check_near
from .draws import Shape
from .limits import product_limit_us
from .operands import random_matrices
from .results import Result


def time_backward(shape: Shape, device: torch.device) -> Result:
    """The forward passes run once, as the operands are made, and their graphs are retained."""
    m, n, k = shape

    @torch.enable_grad()
    def operands() -> timing.Operands:
        x, w = (random_matrices((rows, k), device).requires_grad_() for rows in (m, n))
        grad = random_matrices((m, n), device)
        return x, w, grad, matmul(x, w.T), torch.nn.functional.linear(x, w)

    # Autograd runs a node on the stream of its forward pass, and a capture records only its own.
    with timing.on_capture_stream(device):
        first = operands()
        _check(first)
        read = sum(each.nbytes for each in first[:3])
        ours = timing.Contender("streamk", _ours, first, operands, read)
        peer = ours._replace(name="F.linear's backward", call=_stock)
        ours_us, peer_us = timing.compare([ours, peer])
    limit = product_limit_us(m, k, n) + product_limit_us(n, k, m)
    return Result(*shape, "bf16", "RC", None, None, limit, peer.name, ours_us, peer_us)


def _gradients(which: int, x: Tensor, w: Tensor, grad: Tensor, *ys: Tensor) -> tuple[Tensor, ...]:
    return torch.autograd.grad(ys[which], (x, w), grad, retain_graph=True)


_ours, _stock = (functools.partial(_gradients, which) for which in range(2))


def _check(operands: timing.Operands) -> None:
    x, w, grad = (each.detach() for each in operands[:3])
    factors = (grad, w), (grad.T, x)
    for ours, stock, (a, b) in zip(_ours(*operands), _stock(*operands), factors, strict=True):
        check_last_rows(ours, a, b, plan(a, b).tile)
        check_near(ours, stock)
