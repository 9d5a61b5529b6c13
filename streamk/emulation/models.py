"""What can sum products: tensor cores, and accumulators of a narrow format."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from .. import dtypes
from ..schedulers.space import whole_number

_ROUNDINGS = ("nearest", "toward_zero")


@dataclass(frozen=True)
class TensorCore:
    """An instruction that adds `products` exact products to a running sum.

    All its terms are aligned to the largest exponent among them, rounded at `fraction_bits`, and
    added exactly. The sum is rounded to `sum_bits` of fraction, by default as many as FP32 can keep
    of them. `rounding` is "toward_zero" or "nearest".
    """

    products: int
    fraction_bits: int
    sum_bits: int | None = None
    rounding: str = "toward_zero"

    def __post_init__(self) -> None:
        # Within these limits FP64 holds an instruction's exact sum.
        products = whole_number("products", self.products, 1, 256)
        aligned = whole_number("fraction_bits", self.fraction_bits, 1, 40)
        kept = min(aligned, 23) if self.sum_bits is None else self.sum_bits
        kept = whole_number("sum_bits", kept, 1, 23)
        _check_rounding(self.rounding)
        vars(self).update(products=products, fraction_bits=aligned, sum_bits=kept)


@dataclass(frozen=True)
class Accumulator:
    """A sum kept in `dtype`, to which products are added one by one.

    `rounding` is "nearest" or "toward_zero". A product is rounded to `dtype` before it is added,
    unless the two steps are `fused`.
    """

    dtype: torch.dtype
    rounding: str = "nearest"
    fused: bool = False

    def __post_init__(self) -> None:
        dtypes.from_torch("an Accumulator's dtype", self.dtype)
        _check_rounding(self.rounding)
        if not isinstance(self.fused, bool):
            raise TypeError(f"fused must be True or False, not {self.fused!r}")


def _check_rounding(rounding: object) -> None:
    if rounding not in _ROUNDINGS:
        raise ValueError(f"unknown rounding {rounding!r}; choose {' or '.join(_ROUNDINGS)}")


class Generation(NamedTuple):
    arch: int
    card: str  # that stands for it
    cores: dict[int, TensorCore]  # by the bytes of an operand


# From the published models of Khattak and Mikaitis, and of MMA-Sim.
_AMPERE = {2: TensorCore(8, 24), 4: TensorCore(4, 24)}
GENERATIONS = {
    "hopper": Generation(
        90, "h100", {1: TensorCore(32, 13), 2: TensorCore(16, 25), 4: TensorCore(8, 25)}
    ),
    "ada": Generation(89, "l40s", {1: TensorCore(16, 13), **_AMPERE}),
    "ampere": Generation(80, "a100", _AMPERE),
}
FP32 = Accumulator(torch.float32, fused=True)

Model = str | TensorCore | Accumulator


def check_model(model: object) -> None:
    names = (*GENERATIONS, "fp32")
    if not isinstance(model, TensorCore | Accumulator) and model not in names:
        error = ValueError if isinstance(model, str) else TypeError
        raise error(
            f"unknown model {model!r}; give a TensorCore, an Accumulator or one of "
            + ", ".join(names)
        )
