"""`emulate` against FP32 `torch.mm`, in wall time."""

from typing import Any

import torch

from ..emulation.call import emulate
from ..emulation.models import Accumulator
from ..torch_dtypes import to_torch
from . import timing
from .classes import Emulating
from .draws import Shape
from .limits import FP32_RATE, limit_us
from .results import Result


def time_emulate(shape: Shape, setup: Emulating, device: torch.device) -> Result:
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
    ours_us, peer_us = timing.compare([ours, peer], eager=True)
    limit = limit_us(2 * m * n * k, rate=FP32_RATE)
    return Result(*shape, setup.dtype.name, "RC", None, None, limit, peer.name, ours_us, peer_us)
