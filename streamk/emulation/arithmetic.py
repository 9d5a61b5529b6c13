"""A model applied to one plan: what is multiplied, what is rounded, and when it is promoted."""

import math
from dataclasses import dataclass, replace

import torch

from .. import dtypes, gpus
from ..dtypes import PROMOTION_INTERVAL, Dtype
from ..plans import Plan
from ..rounding import Rounding
from ..schedulers.space import MAX_DIMENSION, whole_number
from .models import FP32, GENERATIONS, Accumulator, Model, TensorCore

_TF32 = dtypes.FP32._replace(fraction_bits=10, largest=(2 - 2**-10) * 2.0**127)


@dataclass(frozen=True)
class Arithmetic:
    """How a chain is summed: the part of a unit's K from one promotion to the next."""

    products: int  # in an instruction
    aligned_bits: int | None  # of a tensor core; None for an accumulator
    rounding: Rounding  # of the running sum
    fused: bool  # whether products are added as they are
    formats: tuple[Dtype, Dtype]  # of a and b, as they are multiplied
    interval: int  # a chain ends at each multiple of this

    @classmethod
    def of(cls, model: Model, plan: Plan, promotion_interval: int | None) -> "Arithmetic":
        core, formats = _resolve(model, plan)
        interval = _interval(model, plan, promotion_interval)
        if isinstance(core, Accumulator):
            kept = dtypes.from_torch("dtype", core.dtype)
            rounding = Rounding.to(kept, core.rounding == "nearest")
            return cls(1, None, rounding, core.fused, formats, interval)
        assert core.sum_bits
        rounding = Rounding.to(dtypes.FP32, core.rounding == "nearest")
        # A tensor core overflows to infinity even though it truncates.
        rounding = replace(rounding, fraction_bits=core.sum_bits, overflow=math.inf)
        return cls(core.products, core.fraction_bits, rounding, True, formats, interval)

    @property
    def rounds_to_tf32(self) -> bool:
        return self.formats[0] == _TF32

    @property
    def is_plain_fp32(self) -> bool:
        """Whether an instruction is FP32's own fused multiply-add."""
        is_fused_accumulator = self.aligned_bits is None and self.fused
        return is_fused_accumulator and self.rounding == Rounding.to(dtypes.FP32, nearest=True)

    @property
    def working_dtype(self) -> torch.dtype:
        """FP32 where it gives the same bits as FP64."""
        if self.aligned_bits is not None:
            # A term is below 4, in units of the largest exponent.
            holds_sum = 4 * (self.products + 1) << self.aligned_bits <= 2**24
        else:
            # Rounding to nearest twice is harmless if the first keeps over twice the bits.
            rounding = self.rounding
            holds_sum = rounding.nearest and not self.fused and _is_small(rounding.largest)
        holds_products = all(_is_small(each.largest) for each in self.formats)
        return torch.float32 if holds_sum and holds_products else torch.float64

    @property
    def adds_to_odd(self) -> bool:
        """Whether an accumulator's sum can be rounded wrongly by way of the working dtype."""
        spans_few_bits = _is_small(self.rounding.largest)
        return self.fused or not (spans_few_bits or self.rounding.nearest)

    @property
    def lowest_alignment(self) -> int:
        """Terms are never aligned to a lower exponent. Only BF16 and TF32 can reach it."""
        if self.working_dtype == torch.float32:
            return -100
        return min(-108 - (self.aligned_bits or 0), -132)


def _is_small(largest: float) -> bool:
    """Whether a format is FP16 or FP8, with at most 11 bits of precision and 40 of range."""
    return largest <= dtypes.FP16.largest


def _resolve(model: Model, plan: Plan) -> tuple[TensorCore | Accumulator, tuple[Dtype, Dtype]]:
    problem = plan.problem
    formats = problem.a.dtype, problem.b.dtype
    wider = max(formats, key=lambda dtype: dtype.itemsize)
    if isinstance(model, Accumulator):
        return model, formats
    if model == "fp32" or (isinstance(model, str) and wider == dtypes.FP32 and not problem.tf32):
        return FP32, formats
    if not problem.is_fp8:
        formats = (_TF32, _TF32) if problem.tf32 else (wider, wider)
    if isinstance(model, TensorCore):
        return model, formats
    generation = GENERATIONS[model]
    if problem.is_fp8 and not set(formats) <= set(gpus.named(generation.card).native_fp8):
        formats = dtypes.FP16, dtypes.FP16
    return generation.cores[formats[0].itemsize], formats


def _interval(model: Model, plan: Plan, wanted: int | None) -> int:
    blocked = plan.problem.has_block_scales
    if wanted is not None:
        wanted = whole_number("promotion_interval", wanted, 1, MAX_DIMENSION)
        if plan.fast_accum:
            raise ValueError("fast_accum skips the promotion that promotion_interval asks for")
        if blocked and PROMOTION_INTERVAL % wanted:
            raise ValueError(
                f"beside block scales promotion_interval must divide 128, not {wanted}"
            )
        return wanted
    if isinstance(model, Accumulator):
        return PROMOTION_INTERVAL if blocked else MAX_DIMENSION
    # The kernels apply block scales at each step, which for wide operands is less than a block.
    if blocked and PROMOTION_INTERVAL % plan.tile[2] == 0:
        return plan.tile[2]
    return PROMOTION_INTERVAL if plan.promotes else MAX_DIMENSION


def to_tf32(x: torch.Tensor) -> torch.Tensor:
    return Rounding.to(_TF32, nearest=True)(x)
