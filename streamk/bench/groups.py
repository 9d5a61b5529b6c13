"""A mixture-of-experts layer's grouped product, on tokens routed at random."""

import itertools
from typing import Any

import torch

from ..calls import grouped_matmul, plan
from ..dtypes import BF16, PROMOTION_INTERVAL, Dtype
from ..schedulers.space import ceil_div
from . import timing
from .checks import check_last_rows, check_near
from .draws import Routed
from .limits import TENSOR_RATES, limit_us
from .operands import random_matrices, random_scales
from .results import Result

# Elsewhere torch._grouped_mm reads the offsets on the host, which a graph cannot capture.
_CAPTURABLE_GENERATIONS = (9, 10)


def time_groups(shape: Routed, dtype: Dtype, device: torch.device) -> Result:
    """BF16 against `torch._grouped_mm`, and FP8 with block scales against our own BF16."""
    groups, eager = _Groups(shape, dtype, device), False
    groups.check()
    ours = groups.contender("streamk")
    if dtype.is_fp8:
        peer = _Groups(shape, BF16, device).contender("our BF16 call")
    else:
        peer = ours._replace(name="torch._grouped_mm", call=_stock)
        check_near(_multiply(*peer.operands), _stock(*peer.operands))
        if device.type == "cuda":
            eager = torch.cuda.get_device_capability(device)[0] not in _CAPTURABLE_GENERATIONS
    ours_us, peer_us = timing.compare([ours, peer], eager)
    m, n, k, experts, routing = shape
    limit = limit_us(2 * m * n * k, groups.read_bytes + 2 * m * n, TENSOR_RATES[dtype.itemsize])
    described = m, n, k, dtype.name, "RC", groups.plan.tile, groups.plan.policy
    details = {"experts": experts, "active_experts": len(groups.rows), "routing": routing}
    return Result(*described, limit, peer.name, ours_us, peer_us, details)


class _Groups:
    """Operands are (a, b, offs, scale_a, scale_b), with None for the scales of BF16."""

    def __init__(self, shape: Routed, dtype: Dtype, device: torch.device) -> None:
        self._shape, self._dtype, self._device = shape, dtype, device
        ends = list(itertools.accumulate(shape.counts()))
        spans = enumerate(itertools.pairwise([0, *ends]))
        self.rows = {expert: slice(start, end) for expert, (start, end) in spans if end > start}
        self._offs = torch.tensor(ends, dtype=torch.int32, device=device)
        weight_bytes = len(self.rows) * shape.n * shape.k * dtype.itemsize
        self.read_bytes = weight_bytes + shape.m * shape.k * dtype.itemsize
        # Weights that flush L2 by themselves can serve every set.
        self._shared = self._weights() if weight_bytes >= timing.ROTATED_BYTES else None
        a, b, offs, scale_a, scale_b = self._first = self._operands()
        self.plan = plan(a, b, offs=offs, scale_a=scale_a, scale_b=scale_b)

    def contender(self, name: str) -> timing.Contender:
        """Made on demand: kept here, it would form a cycle that holds gigabytes until collected."""
        return timing.Contender(name, _multiply, self._first, self._operands, self.read_bytes)

    def check(self) -> None:
        """The first, the last and the busiest of the experts that have tokens."""
        a, b, _, scale_a, scale_b = self._first
        c = _multiply(*self._first)
        busiest = max(self.rows, key=lambda expert: len(c[self.rows[expert]]))
        for expert in {min(self.rows), max(self.rows), busiest}:
            rows = self.rows[expert]
            scales = (scale_a[rows], scale_b[expert]) if self._dtype.is_fp8 else ()
            check_last_rows(c[rows], a[rows], b[expert], self.plan.tile, *scales)

    def _weights(self) -> torch.Tensor:
        _, n, k, experts, _ = self._shape
        return random_matrices((experts, k, n), self._device, self._dtype, "C")

    def _operands(self) -> timing.Operands:
        m, n, k, experts, _ = self._shape
        a = random_matrices((m, k), self._device, self._dtype)
        b = self._weights() if self._shared is None else self._shared
        down, across = (ceil_div(size, PROMOTION_INTERVAL) for size in (k, n))
        scales = [
            random_scales(shape, self._device) if self._dtype.is_fp8 else None
            for shape in ((m, down), (experts, down, across))
        ]
        return a, b, self._offs, *scales


def _multiply(a: Any, b: Any, offs: Any, scale_a: Any, scale_b: Any) -> torch.Tensor:
    return grouped_matmul(a, b, offs, scale_a=scale_a, scale_b=scale_b)


def _stock(a: Any, b: Any, offs: Any, *_: Any) -> torch.Tensor:
    return torch._grouped_mm(a, b, offs)
