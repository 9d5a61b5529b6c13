"""Plans from sizes and names alone, with no tensors and so without torch."""

from typing import Any

from streamk import dtypes, gpus
from streamk.dtypes import Dtype, dtype_named
from streamk.options import Options
from streamk.planner import make_plan
from streamk.plans import Plan
from streamk.problem import Matrix, Problem
from streamk.schedulers.space import MAX_DIMENSION, whole_number


def linear_problem(m: int, n: int, k: int, a: Dtype, b: Dtype) -> Problem:
    """`x @ w.T` on contiguous tensors, with `matmul`'s default output, and TF32 allowed."""
    out = next((each for each in (a, b) if not each.is_fp8), dtypes.BF16)
    matrices = Matrix(a, (m, k), (k, 1)), Matrix(b, (k, n), (1, k)), Matrix(out, (m, n), (n, 1))
    return Problem(*matrices, tf32=a == dtypes.FP32)


def plan_for(
    m: int,
    n: int,
    k: int,
    dtype: str = "bf16",
    gpu: str = "h100",
    any_tile: bool = True,
    **options: Any,
) -> Plan:
    """What `matmul` would run on the named `gpu`. With `any_tile`, no kernel need have the tile."""
    m, n, k = (whole_number(*pair, 1, MAX_DIMENSION) for pair in (("m", m), ("n", n), ("k", k)))
    element = dtype_named(dtype)
    problem = linear_problem(m, n, k, element, element)
    return make_plan(problem, gpus.named(gpu), Options(**options), emulated=any_tile)
