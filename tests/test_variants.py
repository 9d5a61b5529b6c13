"""Kernel variants that cover every pair of settings: compiled for sm_90, and run on one."""

import itertools
import random

import pytest
import torch
from operands import (
    BF16,
    FP16,
    FP32,
    HAS_HOPPER,
    LAYOUTS,
    PAIRS,
    REDUCTIONS,
    among_nans,
    assert_exact,
    pair,
)

import streamk
from streamk.kernel_shapes import HOPPER_SHARED_BYTES, hopper_shapes, portable_shapes
from streamk.problem import Matrix

pytest.importorskip("triton")
from triton.backends.compiler import GPUTarget

from streamk import dtypes
from streamk.kernels import build, hopper, portable, repack

SM_90 = GPUTarget("cuda", 90, 32)
FP8_PAIRS = ["fp8", "bf8", "fp8xbf8", "bf8xfp8"]


def pairwise(**factors):
    """Greedily, few combinations in which every two values of different factors meet."""
    rows = [tuple(zip(factors, row, strict=True)) for row in itertools.product(*factors.values())]
    random.Random(0).shuffle(rows)
    pairs = {row: set(itertools.combinations(row, 2)) for row in rows}
    unmet = set().union(*pairs.values())
    while unmet:
        best = max(rows, key=lambda row: len(pairs[row] & unmet))
        unmet -= pairs[best]
        yield dict(best)


def variants(executor, shapes, layouts):
    for itemsize in (2, 1):
        for case in pairwise(
            tile=[shape.tile for shape in shapes(itemsize)],
            dtypes=["fp16", "bf16"] if itemsize == 2 else FP8_PAIRS,
            layouts=layouts[itemsize],
            out_dtype=[FP16, BF16, FP32],
            out_layout="RCr",
            reduction=REDUCTIONS,
            fast_accum=[False] if itemsize == 2 else [False, True],
        ):
            name = "-".join(map(str, case.values())).replace("torch.", "").replace(" ", "")
            yield pytest.param(executor, case, id=f"{executor}-{name}")


@pytest.mark.parametrize(
    ("name", "case"),
    [
        *variants("hopper", hopper_shapes, {2: LAYOUTS, 1: ["RC"]}),
        *variants("portable", portable_shapes, dict.fromkeys((1, 2), (*LAYOUTS, "rc"))),
    ],
)
def test_variant(name, case):
    device = "cuda" if HAS_HOPPER else "cpu"
    options = {key: case[key] for key in ("tile", "reduction", "fast_accum")}
    a, b = pair(464, 592, 1104, PAIRS[case["dtypes"]], case["layouts"], device)
    out, storage = among_nans((464, 592), case["out_dtype"], case["out_layout"], device)
    plan = streamk.plan(a, b, "h100", executor=name, out=out, **options)
    assert plan.repacks == (None, None)
    kernel = build.compile_variant(
        {"hopper": hopper, "portable": portable}[name].Variant.of(plan), SM_90
    )
    assert kernel.metadata.shared <= HOPPER_SHARED_BYTES
    if name == "hopper":
        assert "wgmma.mma_async" in kernel.asm["ptx"]
        assert "cp.async.bulk.tensor" in kernel.asm["ptx"]
    else:
        assert "mma" in kernel.asm["ptx"]
    if HAS_HOPPER:
        for policy, workers in ("data_parallel", 3), ("hybrid", 5), ("stream_k", None):
            out.fill_(torch.nan)
            streamk.matmul(a, b, executor=name, out=out, policy=policy, workers=workers, **options)
            assert_exact(out, a, b, policy)
        assert int(storage.isnan().sum()) == storage.numel() - out.numel()


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("layout", "RCrcS")
@pytest.mark.parametrize("dtype", [dtypes.BF16, dtypes.FP8], ids=["bf16", "fp8"])
def test_repack(kernel_device, dtype, layout, axis):
    shape = (80, 304) if layout in "RC" else (77, 301)
    element = getattr(torch, dtype.torch)
    source, _ = among_nans(shape, element, layout, kernel_device)
    source.copy_(torch.randn(shape).to(element))
    matrix = Matrix(dtype, shape, source.stride(), source.data_ptr() % 16 == 0)
    copier = repack.Repack(matrix, axis, source.device)
    copy = copier(source, 0).as_strided(shape, Matrix.packed(dtype, shape, axis).strides)
    assert torch.equal(copy.float(), source.float())


@pytest.mark.parametrize("layouts", LAYOUTS)
def test_every_m_is_served_by_at_most_16_kernels(layouts):
    def operand(shape, layout):
        blank = torch.empty(shape if layout == "R" else shape[::-1], dtype=BF16, device="meta")
        return blank if layout == "R" else blank.T

    b = operand((4096, 6144), layouts[1])
    sizes = [*range(1, 130), *range(130, 8192, 37)]
    plans = [streamk.plan(operand((m, 4096), layouts[0]), b, "h100") for m in sizes]
    assert len({hopper.Variant.of(plan) for plan in plans}) <= 16
