"""Products of ever new shapes, and the memory that the process holds meanwhile."""

import gc
import itertools
import random
import resource
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

import streamk
from streamk.kernel_shapes import WIDTH_GRAIN

_ROWS, _WIDTHS, _DEPTHS = 256, range(8, 513, 8), range(128, 641, 8)
# The Ms that share a ranking.
_BANDS = [range(first, first + WIDTH_GRAIN) for first in range(WIDTH_GRAIN + 1, _ROWS, WIDTH_GRAIN)]
MOST_SHAPES = sum(map(len, _BANDS)) * len(_WIDTHS) * len(_DEPTHS)
# Pinned, because pricing every tile and policy takes ten times as long as the rest of a first call.
_OPTIONS: dict[str, Any] = {"tile": (128, 128, 64), "policy": "stream_k", "workers": 5}


class Held(NamedTuple):
    objects: float  # Python's
    host_mb: float
    device_mb: float

    @classmethod
    def now(cls) -> "Held":
        gc.collect()
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        host, device = pages * resource.getpagesize(), torch.cuda.memory_allocated()
        return cls(sys.getallocatedblocks(), host / 1e6, device / 1e6)

    def __str__(self) -> str:
        return f"{self.objects:>12,.0f}{self.host_mb:>10.1f}{self.device_mb:>11.2f}"

    @classmethod
    def most(cls, samples: Iterable["Held"]) -> "Held":
        return cls(*map(max, zip(*samples, strict=True)))


class Shapes:
    """Corners of one pair of operands, whose exact products are worked out ahead."""

    def __init__(self, device: str) -> None:
        self._a, self._weight = (
            torch.randint(-2, 3, (lines, _DEPTHS[-1]), dtype=torch.bfloat16, device=device)
            for lines in (_ROWS, _WIDTHS[-1])
        )
        self._expected = {
            k: self._a[:, :k].float() @ self._weight[:, :k].T.float() for k in _DEPTHS
        }
        self._shapes = _shuffled()
        self.wrong = torch.zeros((), dtype=torch.int64, device=device)

    def run(self, count: int) -> None:
        for m, n, k in itertools.islice(self._shapes, count):
            a, b = self._a[:m, :k], self._weight[:n, :k].T
            c = streamk.matmul(a, b, out_dtype=torch.float32, **_OPTIONS)
            self.wrong += (c != self._expected[k][:m, :n]).any()


def _shuffled() -> Iterator[tuple[int, int, int]]:
    """So that early shapes are as large as late ones. The planner prices a band of M only once."""
    bands = list(itertools.product(_BANDS, _WIDTHS, _DEPTHS))
    random.Random(0).shuffle(bands)
    return ((m, n, k) for band, n, k in bands for m in band)
