"""`quantize` alone, against a copy that moves as many bytes."""

from typing import Any

import torch

from ..quantization import quantize
from . import timing
from .classes import Quantizing
from .draws import Shape
from .limits import limit_us
from .results import Result


def time_quantize(shape: Shape, setup: Quantizing, device: torch.device) -> Result:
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
