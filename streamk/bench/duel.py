"""One case of the benchmark: checked, and then timed beside its peer."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from .backward import time_backward
from .batches import time_batch
from .classes import AnySetup, Backward, Batched, Emulating, Grouped, Model, Quantizing
from .emulating import time_emulate
from .groups import time_groups
from .models import time_model
from .products import Product, time_product
from .quantizing import time_quantize
from .results import Result


def run_case(shape: Any, setup: AnySetup, device: torch.device) -> Result:
    """`shape` is (M, N, K), or a `Batch`, `Routed` or `Step` for the setup that takes one."""
    if isinstance(setup, Emulating):
        with allowing_tf32(False):
            return time_emulate(shape, setup, device)
    if isinstance(setup, Quantizing):
        return time_quantize(shape, setup, device)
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


@contextlib.contextmanager
def allowing_tf32(allowed: bool = True) -> Iterator[None]:
    settings = torch.backends.cuda.matmul
    before, settings.fp32_precision = settings.fp32_precision, "tf32" if allowed else "ieee"
    try:
        yield
    finally:
        settings.fp32_precision = before
