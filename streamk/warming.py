"""`warmup`: compile ahead the kernels that a range of M will need."""

import dataclasses
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from . import devices, direct, folding, planner, routes, views
from .arguments import Call, Signature, check_tensor, read_call, signature
from .calls import split_options
from .checks import checked_matrix
from .dtypes import PROMOTION_INTERVAL
from .nn import Linear
from .options import Options
from .plans import Plan
from .problem import ALIGNMENT
from .schedulers.space import MAX_DIMENSION, ceil_div, whole_number

# Each M up to this is planned. Past it, planning would cost more than the few kernels it rules out.
_PLANNED_ROWS = 256
_ALONG_M = ("a", "scale_a", "residual", "out")


def warmup(
    b: torch.Tensor | torch.nn.Module,
    max_m: int = 8192,
    *,
    a: torch.Tensor | torch.dtype | None = None,
    **options: Any,
) -> int:
    """Compile, in parallel, and load what `matmul(a, b, **options)` needs for each M up to `max_m`.

    Args:
        b: the (K, N) operand, or with `offs` the (G, K, N) one; or a model, for all of its
            `streamk.nn.Linear` layers.
        a: an example of the other operand, or its dtype. By default it is row-major, in b's dtype;
            or in BF16, if b is FP8 and there is no `scale_a`. For a model it is the dtype of the
            layers' input, by default that of the model's first parameter that is not FP8.
        options: `matmul`'s. `offs`, `scale_a`, `residual` and `out` are examples with any number
            of rows, and are neither read nor written. A `scale_a` that is a matrix has a row for
            each row of a, unless an example of a has more rows than it.

    Returns:
        The number of GEMM kernels that are ready for these calls. The CPU needs none.
    """
    max_m = whole_number("max_m", max_m, 1, MAX_DIMENSION)
    if isinstance(b, torch.nn.Module):
        examples = _examples_of_model(b, a, options)
    else:
        examples = [_example(a, b, options)]
    plans = [(each.b[3], plan) for each, how in examples for plan in _plans(each, how, max_m)]
    return _build(plans) if plans else 0


def _examples_of_model(
    model: torch.nn.Module, dtype: object, options: dict[str, Any]
) -> list[tuple[Call, Options]]:
    if options:
        raise TypeError(f"a model's layers have their own options, so {min(options)} is not taken")
    if dtype is None:
        wide = (each.dtype for each in model.parameters() if each.dtype in routes.WIDE_DTYPES)
        dtype = next(wide, torch.bfloat16)
    elif not isinstance(dtype, torch.dtype):
        raise TypeError(f"for a model, a must be a dtype, not {type(dtype).__name__}")
    examples: list[tuple[Call, Options]] = []
    for layer in model.modules():
        if isinstance(layer, Linear):
            signature("a layer's weight", layer.weight)
            own = dtype if layer.weight_scale is not None else layer.weight.dtype
            # A layer that quantises its input compiles that kernel here, for every M.
            x = torch.zeros(2, layer.in_features, dtype=own, device=layer.weight.device)
            if (example := _example(*layer.matmul_arguments(x))) not in examples:
                examples.append(example)
    if not examples:
        raise ValueError("the model has no streamk.nn.Linear layer; convert it first")
    return examples


def _example(a: Any, b: torch.Tensor, options: dict[str, Any]) -> tuple[Call, Options]:
    """A call whose tensors along M are matrices, which need not agree on their rows."""
    planning, data = split_options(options)
    if planning.schedule is not None:
        raise ValueError("a schedule is for one M, so warmup does not take one")
    if data.get("offs") is None:
        checked_matrix("b", signature("b", b))
    else:
        folding.check_groups((1, 1), signature("b", b)[1], signature("offs", data["offs"])[1])
    k = b.shape[-2]
    if a is None:
        a = torch.bfloat16 if b.dtype.itemsize == 1 and data.get("scale_a") is None else b.dtype
    if isinstance(a, torch.dtype):
        a = torch.empty(1, k, dtype=a, device=b.device)
    check_tensor("a", a)
    data["a"], data["b"] = routes.autocast(torch.atleast_2d(a), b, data.get("out"))
    for name in _ALONG_M:
        if isinstance(data.get(name), torch.Tensor) and data[name].ndim > 1:
            data[name] = data[name].flatten(0, -2)
    return Call(*read_call(**data)[0]), planning


def _plans(example: Call, options: Options, max_m: int) -> Iterator[Plan]:
    """Between them they have every kernel that the range needs."""
    gpu = devices.gpu_of(example.b[3])
    for m in range(1, min(max_m, _PLANNED_ROWS) + 1):
        plan = direct.planned(_with_rows(example, m), gpu, options)
        if plan.executor == "reference" or not plan.schedule.space.steps:
            return
        yield plan
    # Here M reaches a kernel only through the choice of its shape, and through the alignment of
    # column-major tensors.
    for m in range(_PLANNED_ROWS + 1, min(max_m, _PLANNED_ROWS + ALIGNMENT) + 1):
        plan = direct.planned(_with_rows(example, m), gpu, options)
        for shape in planner.kernel_shapes(plan.problem, plan.gpu, plan.executor, options):
            yield dataclasses.replace(plan, kernel_shape=shape)


def _with_rows(example: Call, m: int) -> Call:
    changed: dict[str, Any] = {}
    for name, tensor in example.tensors.items():
        if name in _ALONG_M and len(tensor[1]) == 2:
            changed[name] = _stretched(tensor, m)
    if example.scale_a and "scale_a" in changed and example.scale_a[1][0] < example.a[1][0]:
        is_single = example.scale_a[1].numel() == 1
        rows = 1 if is_single else ceil_div(m, PROMOTION_INTERVAL)
        changed["scale_a"] = _stretched(example.scale_a, rows)
    return views.folded(example._replace(**changed))


def _stretched(tensor: Signature, m: int) -> Signature:
    dtype, (rows, columns), strides, device, aligned = tensor
    if rows <= 1:
        strides = max(strides[0], columns * strides[1]), strides[1]
    elif strides == (1, rows):
        strides = 1, m
    return dtype, torch.Size((m, columns)), strides, device, aligned


def _build(plans: list[tuple[torch.device, Plan]]) -> int:
    """Threads compile into Triton's disk cache, and then this one loads from it."""
    from triton.backends.compiler import GPUTarget  # Triton is needed only here.

    from .kernels import build, dealer
    from .launch import KERNELS, repack_of

    kernels, builds = set(), set()
    for device, plan in plans:
        variant, gpu = KERNELS[plan.executor].Variant.of(plan), plan.gpu
        target = GPUTarget("hip", gpu.arch, 64) if gpu.is_amd else GPUTarget("cuda", gpu.arch, 32)
        kernels.add((variant, device))
        builds.add((variant, target))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
        list(threads.map(lambda job: build.compile_variant(*job), builds))
    for variant, device in kernels:
        build.load(variant, device)
    for device, plan in plans:
        if plan.problem.is_grouped:
            build.load(dealer.Variant.of(plan), device)
        repack_of(plan, device)
    return len(kernels)
