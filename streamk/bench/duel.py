"""One case of the benchmark: checked, and then timed beside its peer."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ..emulation.call import emulate
from ..emulation.models import Accumulator
from ..quantization import quantize
from . import timing
from .classes import Emulating, Quantizing, Setup, Shape
from .products import Product

# An H100's measured ceilings: a launch in us, then operations by operand size, and bytes, a us.
_LAUNCH, _OPERATIONS, _BYTES = 2.0, {4: 410e6, 2: 800e6, 1: 1550e6}, 3.0e6
_FP32_OPERATIONS = 67e6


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


def run_case(shape: Shape, setup: Setup | Quantizing | Emulating, device: torch.device) -> Result:
    if isinstance(setup, Emulating):
        return _time_emulate(shape, setup, device)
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
def allowing_tf32(allowed: bool = True) -> Iterator[None]:
    settings = torch.backends.cuda.matmul
    before, settings.fp32_precision = settings.fp32_precision, "tf32" if allowed else "ieee"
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


def _time_emulate(shape: Shape, setup: Emulating, device: torch.device) -> Result:
    (m, n, k), dtype = shape, getattr(torch, setup.dtype.torch)
    model = Accumulator(dtype, "toward_zero") if setup.truncating else "hopper"

    def wide() -> timing.Operands:
        return torch.randn(m, k, device=device), torch.randn(n, k, device=device).T

    def narrow() -> timing.Operands:
        return tuple(each.to(dtype) for each in wide())

    def call(a: Any, b: Any, **options: Any) -> Any:
        return emulate(a, b, model, policy="data_parallel", progress=False, **options)

    a, b = first = narrow()
    corner = call(a, b, out_dtype=torch.float32)[-16:, -16:].cpu()
    on_cpu = call(a[-16:].cpu(), b[:, -16:].cpu(), out_dtype=torch.float32)
    torch.testing.assert_close(corner, on_cpu, rtol=0, atol=0)
    ours = timing.Contender("streamk", call, first, narrow)
    peer = timing.Contender("FP32 torch.mm", torch.mm, wide(), wide)
    with allowing_tf32(False):
        times = timing.compare([ours, peer], eager=True)
    limit = _LAUNCH + 2 * m * n * k / _FP32_OPERATIONS
    return Result(*shape, setup.dtype.name, "RC", None, None, limit, peer.name, *times)
