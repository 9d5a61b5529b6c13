"""One case of the benchmark: checked, and then timed beside its peer."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ..quantization import quantize
from . import timing
from .classes import Quantizing, Setup, Shape
from .products import Product

# An H100's measured ceilings: a launch in us, then operations by operand size, and bytes, a us.
_LAUNCH, _OPERATIONS, _BYTES = 2.0, {4: 410e6, 2: 800e6, 1: 1550e6}, 3.0e6


class Result(NamedTuple):
    m: int
    n: int
    k: int
    dtype: str
    layout: str
    tile: tuple[int, ...] | None
    policy: str | None
    h100_limit_us: float
    peer: str
    ours_us: float
    peer_us: float

    @property
    def speedup(self) -> float:
        return self.peer_us / self.ours_us


def run_case(shape: Shape, setup: Setup | Quantizing, device: torch.device) -> Result:
    if isinstance(setup, Quantizing):
        return _time_quantize(shape, setup, device)
    with allowing_tf32():
        product = Product(shape, setup, device)
        product.check()
        return time_product(product)


def time_product(product: Product) -> Result:
    peer, plan, setup = product.peer(), product.plan, product.setup
    problem = plan.problem
    computing = 2 * problem.m * problem.n * problem.k / _OPERATIONS[problem.itemsize]
    moving = (problem.a.nbytes + problem.b.nbytes + problem.out.nbytes) / _BYTES
    dtype = setup.a.name if setup.a == setup.b else f"{setup.a.name} x {setup.b.name}"
    described = *product.shape, dtype, setup.layout, plan.tile, plan.policy
    ours_us, peer_us = timing.compare([product.ours, peer], setup.eager)
    return Result(*described, _LAUNCH + max(computing, moving), peer.name, ours_us, peer_us)


@contextlib.contextmanager
def allowing_tf32() -> Iterator[None]:
    settings = torch.backends.cuda.matmul
    before, settings.fp32_precision = settings.fp32_precision, "tf32"
    try:
        yield
    finally:
        settings.fp32_precision = before


def _time_quantize(shape: Shape, setup: Quantizing, device: torch.device) -> Result:
    m, _, k = shape

    def matrix() -> timing.Operands:
        return (torch.randn(m, k, dtype=torch.bfloat16, device=device),)

    def raw() -> timing.Operands:
        return (torch.randint(256, (3 * m * k // 2,), dtype=torch.uint8, device=device),)

    def call(x: Any) -> Any:
        return quantize(x, block=setup.block)

    (x,) = first = matrix()
    q, scale = call(x)
    for axis, side in enumerate(setup.block or ()):
        scale = scale.repeat_interleave(max(side, 1), axis)
    torch.testing.assert_close(q.float() * scale, x.float(), rtol=2**-4 * 1.01, atol=1e-4)
    ours = timing.Contender("streamk", call, first, matrix)
    copy = timing.Contender("a copy", torch.clone, raw(), raw)
    limit = _LAUNCH + 3 * m * k / _BYTES
    return Result(*shape, "bf16", "R", None, None, limit, copy.name, *timing.compare([ours, copy]))
