"""One case of the benchmark: checked, and then timed beside its peer."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from ..emulation.call import emulate
from ..emulation.models import Accumulator
from ..quantization import quantize
from ..torch_dtypes import to_torch
from . import timing
from .backward import time_backward
from .batches import time_batch
from .classes import AnySetup, Backward, Batched, Emulating, Grouped, Model, Quantizing
from .draws import Shape
from .groups import time_groups
from .limits import FP32_RATE, TENSOR_RATES, limit_us
from .models import time_model
from .products import Product
from .results import Result


def run_case(shape: Any, setup: AnySetup, device: torch.device) -> Result:
    """`shape` is (M, N, K), or a `Batch`, `Routed` or `Step` for the setup that takes one."""
    if isinstance(setup, Emulating):
        return _time_emulate(shape, setup, device)
    if isinstance(setup, Quantizing):
        return _time_quantize(shape, setup, device)
    if isinstance(setup, Batched):
        return time_batch(shape, device)
    if isinstance(setup, Backward):
        return time_backward(shape, device)
    if isinstance(setup, Grouped):
        return time_groups(shape, setup.dtype, device)
    if isinstance(setup, Model):
        return time_model(shape, setup, device)
    with allowing_tf32():
        product = Product(shape, setup, device)
        product.check()
        return time_product(product)


def time_product(product: Product) -> Result:
    peer, plan, setup = product.peer(), product.plan, product.setup
    problem = plan.problem
    moved = problem.a.nbytes + problem.b.nbytes + problem.out.nbytes
    limit = limit_us(2 * problem.m * problem.n * problem.k, moved, TENSOR_RATES[problem.itemsize])
    dtype = setup.a.name if setup.a == setup.b else f"{setup.a.name} x {setup.b.name}"
    described = *product.shape, dtype, setup.layout, plan.tile, plan.policy
    ours_us, peer_us = timing.compare([product.ours, peer], setup.eager)
    return Result(*described, limit, peer.name, ours_us, peer_us)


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
    limit = limit_us(moved=3 * m * k)
    ours_us, copy_us = timing.compare([ours, copy])
    return Result(*shape, "bf16", "R", None, None, limit, copy.name, ours_us, copy_us)


def _time_emulate(shape: Shape, setup: Emulating, device: torch.device) -> Result:
    (m, n, k), dtype = shape, to_torch(setup.dtype)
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
        ours_us, peer_us = timing.compare([ours, peer], eager=True)
    limit = limit_us(2 * m * n * k, rate=FP32_RATE)
    return Result(*shape, setup.dtype.name, "RC", None, None, limit, peer.name, ours_us, peer_us)
