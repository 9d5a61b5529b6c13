"""The classes of shapes, and the stock call that each is timed against."""

import math
import random
from collections.abc import Callable
from typing import NamedTuple

from ..dtypes import BF16, FP8, Dtype
from .layers import LAYERS

Shape = tuple[int, int, int]


class ShapeClass(NamedTuple):
    draw: Callable[[random.Random], Shape]
    dtype: Dtype = BF16
    b_row_major: bool = False  # otherwise the product is a @ w.T
    eager: bool = False  # timed as wall time a call, and not in a graph

    def shapes(self, name: str, seed: int, count: int) -> list[Shape]:
        generator = random.Random(f"{name} {seed}")
        return list(dict.fromkeys(self.draw(generator) for _ in range(count)))


def _size(generator: random.Random, low: int, high: int, multiple: int = 1) -> int:
    return multiple * round(math.exp(generator.uniform(math.log(low), math.log(high))) / multiple)


def _cube(low: int, high: int, multiple: int) -> Callable[[random.Random], Shape]:
    def draw(generator: random.Random) -> Shape:
        m, n, k = (_size(generator, low, high, multiple) for _ in range(3))
        return m, n, k

    return draw


def _layer(low: int, high: int) -> Callable[[random.Random], Shape]:
    return lambda generator: (_size(generator, low, high), *generator.choice(LAYERS))


def _deep(generator: random.Random) -> Shape:
    m, n = (_size(generator, 128, 1024, 16) for _ in range(2))
    return m, n, _size(generator, 16384, 131072, 16)


def _ragged(generator: random.Random) -> Shape:
    while True:
        m, n, k = _cube(128, 8192, 1)(generator)
        if n % 8 or k % 8:
            return m, n, k


CLASSES = {
    "large": ShapeClass(_cube(3072, 8192, 128)),
    "decode": ShapeClass(_layer(1, 64)),
    "waves": ShapeClass(_layer(128, 2048)),
    "deep": ShapeClass(_deep),
    "corpus": ShapeClass(_cube(128, 8192, 16)),
    "ragged": ShapeClass(_ragged),
    "fp8-large": ShapeClass(_cube(3072, 8192, 128), FP8),
    "fp8-decode": ShapeClass(_layer(1, 64), FP8),
    "fp8-layout": ShapeClass(_layer(1, 4096), FP8, b_row_major=True),
    "host": ShapeClass(lambda _: (16, 256, 512), eager=True),
}
