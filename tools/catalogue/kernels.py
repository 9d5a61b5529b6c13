"""The kernels that the catalogue lists, and how to run one of them whatever the planner prefers."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from streamk import fitting, planner
from streamk.arguments import read_call
from streamk.bench.classes import Setup
from streamk.bench.draws import Shape
from streamk.bench.duel import allowing_tf32
from streamk.bench.products import Product
from streamk.bench.timing import Operands
from streamk.dtypes import BF16, FP8, FP32
from streamk.kernel_shapes import KernelShape
from streamk.launch import KERNELS, Launch
from streamk.options import Options
from streamk.plans import Plan
from streamk.schedulers.clusters import ALONE
from streamk.schedulers.schedules import dealt

META = torch.device("meta")
_TYPICAL = 4096, 4096, 4096
_LAYOUTS = "RC", "RR", "CR", "CC"


class Kind(NamedTuple):
    title: str
    setup: Setup
    executor: str = "hopper"
    unaligned: int | None = None  # 0 if the lines of A are, and 1 for B


# Main loops that load from shared memory into registers, and so can have conflicts, come last.
KINDS = (
    Kind("BF16 and FP16", Setup()),
    Kind("TF32", Setup(FP32, FP32)),
    Kind("FP8 with row scales", Setup(FP8, FP8, scales="row")),
    Kind("The portable kernel, in BF16", Setup(), "portable"),
    Kind("FP8 with block scales", Setup(FP8, FP8, scales="block")),
    Kind("TF32 with a row-major B", Setup(FP32, FP32, "RR")),
    Kind("FP8 with a row-major B", Setup(FP8, FP8, "RR")),
    Kind("BF16 or FP16 with FP8 weights", Setup(BF16, FP8, scales="row")),
    Kind("BF16 and FP16 with an unaligned A", Setup(), unaligned=0),
    Kind("BF16 and FP16 with an unaligned B", Setup(), unaligned=1),
    Kind("BF16 and FP16 with an unaligned, row-major B", Setup(layout="RR"), unaligned=1),
)


class _Product(Product):
    def __init__(self, kind: Kind, shape: Shape, device: torch.device) -> None:
        self._unaligned = kind.unaligned
        super().__init__(shape, kind.setup, device)

    def _operands(self) -> Operands:
        operands = list(super()._operands())
        if self._unaligned is not None:
            given = operands[self._unaligned]
            strides = [stride + (stride > 1) for stride in given.stride()]
            operands[self._unaligned] = given.new_empty_strided(given.shape, strides).copy_(given)
        return tuple(operands)


class Kernel(NamedTuple):
    kind: Kind
    shapes: tuple[KernelShape, ...]  # all that compile to one variant, the widest last

    @property
    def shape(self) -> KernelShape:
        return self.shapes[-1]

    @property
    def variant(self) -> Any:
        return variant_of(replace(_typical_plan(self.kind), kernel_shape=self.shape))

    @property
    def layouts(self) -> list[str]:
        """Those in which its shape reads both operands without a copy."""
        setup = self.kind.setup
        kinds = {each: self.kind._replace(setup=setup._replace(layout=each)) for each in _LAYOUTS}
        return [layout for layout, kind in kinds.items() if self.shape in _shapes(kind)]

    def plan(self, product: Product, workers: int) -> Plan:
        """Of whole tiles, and in no cluster."""
        plan, shape = product.plan, self.shape
        schedule = dealt(plan.problem.space(shape.tile), workers, "data_parallel", None)
        executor = self.kind.executor
        return replace(
            plan, executor=executor, kernel_shape=shape, schedule=schedule, cluster=ALONE
        )

    def call(self, product: Product, workers: int, device: torch.device) -> Callable[..., Any]:
        """It takes a set of the product's operands."""
        launch = Launch(self.plan(product, workers), device, shape=product.shape[:2])

        def run(*operands: Any) -> torch.Tensor:
            a, b, options = product.arguments(*operands)
            return launch.run(read_call(a, b, **options)[1], None)

        return run


def kernels() -> list[Kernel]:
    found = []
    for kind in KINDS:
        served = defaultdict(list)
        for shape in sorted(_shapes(kind), key=lambda each: math.prod(each.tile[:2])):
            served[Kernel(kind, (shape,)).variant].append(shape)
        own = [Kernel(kind, tuple(shapes)) for shapes in served.values()]
        found += sorted(own, key=lambda kernel: kernel.shape.tile)
    return found


def product_of(kind: Kind, shape: Shape, device: torch.device) -> Product:
    with allowing_tf32():
        return _Product(kind, shape, device)


def variant_of(plan: Plan) -> Any:
    return KERNELS[plan.executor].Variant.of(plan)


@functools.cache
def _typical_plan(kind: Kind) -> Plan:
    return replace(product_of(kind, _TYPICAL, META).plan, executor=kind.executor)


@functools.cache
def _shapes(kind: Kind) -> list[KernelShape]:
    """A shape that needs a copy of an operand runs the kernel of another layout."""
    plan = _typical_plan(kind)
    shapes = planner.kernel_shapes(plan.problem, plan.gpu, kind.executor, Options())
    in_place = (shape for shape in shapes if fitting.repacks(plan.problem, shape) == (None, None))
    return fitting.served(plan.problem, in_place)
