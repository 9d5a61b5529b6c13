"""Scheduled GEMM for PyTorch: Stream-K, data-parallel and hybrid work units on Triton kernels."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from . import nn, plots, schedulers, testing
    from .activations import Activation
    from .calls import grouped_matmul, matmul, plan
    from .emulation.call import emulate
    from .emulation.models import Accumulator, TensorCore
    from .plans import Plan
    from .quantization import quantize
    from .tracing import trace
    from .warming import warmup

__all__ = [
    "Accumulator",
    "Activation",
    "Plan",
    "TensorCore",
    "emulate",
    "grouped_matmul",
    "matmul",
    "nn",
    "plan",
    "plots",
    "quantize",
    "schedulers",
    "testing",
    "trace",
    "warmup",
]

# Names load on first use, so that scheduling does not import torch.
_HOMES = {
    "matmul": "calls",
    "grouped_matmul": "calls",
    "plan": "calls",
    "Plan": "plans",
    "Activation": "activations",
    "quantize": "quantization",
    "trace": "tracing",
    "warmup": "warming",
    "emulate": "emulation.call",
    "TensorCore": "emulation.models",
    "Accumulator": "emulation.models",
}


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(f".{_HOMES.get(name, name)}", __name__)
    globals()[name] = getattr(module, name) if name in _HOMES else module
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
