"""A batch of products, against `torch.bmm`."""

import torch

from ..calls import matmul, plan
from . import timing
from .checks import check_last_rows, check_near
from .draws import Batch
from .limits import product_limit_us
from .operands import random_matrices
from .results import Result


def time_batch(shape: Batch, device: torch.device) -> Result:
    m, n, k, batch, layout = shape

    def operands() -> timing.Operands:
        return tuple(
            random_matrices((batch, *sides), device, layout=order)
            for sides, order in zip(((m, k), (k, n)), layout, strict=True)
        )

    a, b = first = operands()
    chosen, c = plan(a, b), matmul(a, b)
    check_last_rows(c[-1], a[-1], b[-1], chosen.tile)
    check_near(c, torch.bmm(a, b))
    ours = timing.Contender("streamk", matmul, first, operands)
    peer = ours._replace(name="torch.bmm", call=torch.bmm)
    ours_us, peer_us = timing.compare([ours, peer])
    described = m, n, k, "bf16", layout, chosen.tile, chosen.policy
    limit = product_limit_us(m, n, k, batch)
    return Result(*described, limit, peer.name, ours_us, peer_us, {"batch": batch})
