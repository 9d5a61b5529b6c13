"""The scales and the epilogue of a call: what a variant fixes of them, and their arguments."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..activations import Activation
from ..inputs import Addresses
from ..plans import Plan
from ..problem import Problem, Scale
from . import activations
from .formats import Element
from .strided import strided_arguments, strided_types

_SCALE_OUT: dict[type | None, str | None] = {None: None, float: "fp32", Scale: "*fp32"}


class Lines(NamedTuple):
    """Values for the rows of A or the columns of B."""

    start: Any
    stride: Any
    depth_stride: Any  # between blocks of K
    problem_stride: Any  # an empty tuple, unless the kernel runs a stack of problems


class Fused(NamedTuple):
    """What a call does not use is an empty tuple, and costs its launch nothing."""

    factor: Any
    scale_a: Any
    scale_b: Any
    bias: Any
    beta: Any
    residual: Any
    scale_out: Any


@dataclass(frozen=True)
class Scaling:
    """Where an operand's scales apply. At most one of the three holds."""

    per_tensor: bool = False
    per_line: bool = False
    per_block: bool = False
    shift: int = 0  # from a line to its scale

    @classmethod
    def of(cls, scale: Scale | None) -> "Scaling":
        if scale is None or not scale.lines:
            return cls(per_tensor=scale is not None)
        return cls(False, not scale.blocked, scale.blocked, scale.lines.bit_length() - 1)

    @property
    def is_given(self) -> bool:
        return self.per_tensor or self.per_line or self.per_block


@dataclass(frozen=True)
class Fusion:
    a: Scaling
    b: Scaling
    bias: str | None  # Triton's name for its dtype
    activation: Any = field(repr=False)
    activation_key: str | None  # stands for its source in Triton's cache
    halves: int
    residual: str | None
    residual_axis: int | None  # its vector axis
    scale_out: str | None  # Triton's name for a number or a pointer
    out: Element
    stacked: bool  # whether each unit's problem has its own tensors
    grouped: bool  # whether a kernel wrote the table, whose units begin anywhere

    @classmethod
    def of(cls, plan: Plan) -> "Fusion":
        problem = plan.problem
        named, residual = problem.activation, problem.residual
        if isinstance(named, Activation):
            activation = named.triton_fn
        else:
            activation = activations.NAMED[named] if named else None
        return cls(
            Scaling.of(problem.scale_a),
            Scaling.of(problem.scale_b),
            problem.bias.dtype.triton if problem.bias else None,
            activation,
            activation.cache_key if activation else None,
            problem.halves,
            residual.dtype.triton if residual else None,
            residual.vector_axis if residual else None,
            _SCALE_OUT[problem.scale_out],
            Element.on(plan.gpu, problem.out.dtype),
            problem.is_stack,
            problem.is_grouped,
        )

    @property
    def has_block_scales(self) -> bool:
        return self.a.per_block or self.b.per_block

    @property
    def has_lone_factor(self) -> bool:
        """Whether applying the product's factor takes a multiplication of its own."""
        return not (self.a.per_line or self.b.per_line or self.bias)

    @property
    def types(self) -> Fused:
        def lines(element: str) -> Lines:
            return Lines(f"*{element}", "i64", "i64", "i64" if self.stacked else ())

        def scales(scaling: Scaling) -> Any:
            return lines("fp32") if scaling.is_given else ()

        is_aligned = self.residual_axis is not None
        residual = self.residual and strided_types(self.residual, is_aligned, self.stacked)
        return Fused(
            "fp32",
            scales(self.a),
            scales(self.b),
            lines(self.bias) if self.bias else (),
            "fp32" if residual else (),
            residual or (),
            self.scale_out or (),
        )


class FusedArguments:
    """The leaves of `Fused`, for each call of one problem."""

    def __init__(self, problem: Problem) -> None:
        stacked, bias = problem.is_stack, problem.bias
        self._scale_a, self._scale_b = (
            (*scale.strides, *[scale.problem_stride] * stacked) if scale else ()
            for scale in (problem.scale_a, problem.scale_b)
        )
        self._bias = (*bias.strides[::-1], *[bias.problem_stride] * stacked) if bias else ()
        self._residual = strided_arguments(problem.residual, stacked) if problem.residual else ()
        self._scale_out = problem.scale_out

    def of(self, given: Addresses) -> tuple[object, ...]:
        leaves: tuple[object, ...] = (given.factor,)
        if self._scale_a:
            leaves += (given.scale_a, *self._scale_a)
        if self._scale_b:
            leaves += (given.scale_b, *self._scale_b)
        if self._bias:
            leaves += (given.bias, *self._bias)
        if self._residual:
            leaves += (given.beta, given.residual, *self._residual)
        if self._scale_out:
            leaves += (given.out_factor if self._scale_out is float else given.scale_out,)
        return leaves
