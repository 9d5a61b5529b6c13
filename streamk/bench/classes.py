"""The classes of shapes, and what is timed on each."""

import math
import random
from collections.abc import Callable
from typing import NamedTuple

from ..dtypes import BF8, BF16, FP8, FP32, Dtype
from .layers import LAYERS

Shape = tuple[int, int, int]
Draw = Callable[[random.Random], Shape]


class Setup(NamedTuple):
    a: Dtype = BF16
    b: Dtype = BF16
    layout: str = "RC"  # of a and then b: row- or column-major. RC is a @ w.T
    scales: str = "tensor"  # of FP8 operands: "tensor", "row" or "block"
    activation: str | None = None  # with a bias
    quantizes: bool = False  # a is BF16, and each call quantises it first
    peer: str = "stock"  # or "bf16": torch.mm on BF16; or "plain": ours with one scale, unfused
    eager: bool = False  # timed as wall time a call, and not in a graph


class Quantizing(NamedTuple):
    """`quantize` alone, on an M x K matrix, against a copy that moves as many bytes."""

    block: tuple[int, int] | None


class Emulating(NamedTuple):
    """`emulate` against FP32 `torch.mm`, in wall time."""

    dtype: Dtype
    truncating: bool = False  # an accumulator of that dtype, in place of the Hopper model


class ShapeClass(NamedTuple):
    draw: Draw
    setup: Setup | Quantizing | Emulating = Setup()
    share: float = 1  # of the shapes asked for

    def shapes(self, name: str, seed: int, count: int) -> list[Shape]:
        generator = random.Random(f"{name} {seed}")
        draws = range(math.ceil(count * self.share))
        return list(dict.fromkeys(self.draw(generator) for _ in draws))


def _size(generator: random.Random, low: int, high: int, multiple: int = 1) -> int:
    return multiple * round(math.exp(generator.uniform(math.log(low), math.log(high))) / multiple)


def _cube(low: int, high: int, multiple: int) -> Draw:
    def draw(generator: random.Random) -> Shape:
        m, n, k = (_size(generator, low, high, multiple) for _ in range(3))
        return m, n, k

    return draw


def _layer(low: int, high: int, multiple: int = 1) -> Draw:
    return lambda generator: (_size(generator, low, high, multiple), *generator.choice(LAYERS))


def _deep(generator: random.Random) -> Shape:
    m, n = (_size(generator, 128, 1024, 16) for _ in range(2))
    return m, n, _size(generator, 16384, 131072, 16)


def _ragged(generator: random.Random) -> Shape:
    while True:
        m, n, k = _cube(128, 8192, 1)(generator)
        if n % 8 or k % 8:
            return m, n, k


def _matrix(generator: random.Random) -> Shape:
    return _size(generator, 4096, 16384, 128), 0, _size(generator, 4096, 16384, 128)


_LARGE = _cube(3072, 8192, 128)
# torch._scaled_mm takes block scales only if M is a multiple of 4.
_SCALED = _layer(4, 1024, 4)
_FP8 = Setup(FP8, FP8)
_BLOCKS = {"block": (1, 128), "tile": (128, 128), "row": (1, -1), "tensor": None}
_EMULATED = {"fp8": Emulating(FP8), "bf16": Emulating(BF16), "e5m2": Emulating(BF8, True)}

CLASSES = {
    "large": ShapeClass(_LARGE),
    "decode": ShapeClass(_layer(1, 64)),
    "waves": ShapeClass(_layer(128, 2048)),
    "deep": ShapeClass(_deep),
    "corpus": ShapeClass(_cube(128, 8192, 16)),
    "ragged": ShapeClass(_ragged),
    "host": ShapeClass(lambda _: (16, 256, 512), Setup(eager=True)),
    "fp8-large": ShapeClass(_LARGE, _FP8),
    "fp8-decode": ShapeClass(_layer(1, 64), _FP8),
    "fp8-row": ShapeClass(_SCALED, _FP8._replace(scales="row")),
    "fp8-block": ShapeClass(_SCALED, _FP8._replace(scales="block")),
    "fp8-layout": ShapeClass(_layer(1, 4096), _FP8._replace(layout="RR")),
    "fp8-weight": ShapeClass(_layer(1, 64), Setup(BF16, FP8, scales="row", peer="bf16")),
    "fp8-quantized": ShapeClass(
        _SCALED, _FP8._replace(scales="block", quantizes=True, peer="bf16"), 1 / 2
    ),
    **{
        f"cost-{scales}": ShapeClass(_SCALED, _FP8._replace(scales=scales, peer="plain"), 1 / 2)
        for scales in ("row", "block")
    },
    **{
        f"cost-{name}": ShapeClass(_layer(1, 2048), Setup(activation=name, peer="plain"), 1 / 2)
        for name in ("relu", "gelu")
    },
    **{
        f"tf32-{layout.lower()}": ShapeClass(_LARGE, Setup(FP32, FP32, layout), 1 / 4)
        for layout in ("RC", "RR", "CC", "CR")
    },
    **{
        f"quantize-{name}": ShapeClass(_matrix, Quantizing(block), 1 / 6)
        for name, block in _BLOCKS.items()
    },
    **{
        f"emulate-{name}": ShapeClass(lambda _: (4096, 4096, 4096), setup)
        for name, setup in _EMULATED.items()
    },
}
