"""The emulator against kernels: its own, the portable one, and the Hopper one on an H100."""

import math

import pytest
import torch
from operands import (
    BF16,
    E4M3,
    E5M2,
    FNUZ,
    FP16,
    FP32,
    HAS_HOPPER,
    LAYOUTS,
    PAIRS,
    POLICIES,
    among_nans,
    assert_same_bits,
    pair,
    scaled_pair,
    widespread,
)

import streamk
from streamk import Accumulator, TensorCore, emulate
from streamk.emulation import call
from streamk.emulation.arithmetic import Arithmetic

pytest.importorskip("triton")
from triton.backends.compiler import GPUTarget

from streamk.kernels import build, emulator
from streamk.kernels.emulator.variant import Masking

MODELS = {
    "hopper-fp8": ("hopper", E4M3),
    "hopper-bf16": ("hopper", BF16),
    "ampere-tf32": ("ampere", FP32),
    "own-core": (TensorCore(5, 9, 12, "nearest"), FP16),
    "own-wide-core": (TensorCore(16, 25, rounding="nearest"), BF16),
    "own-coarse-core": (TensorCore(32, 13, 1), E5M2),
    "fp32": ("fp32", FP32),
    "e5m2-truncated": (Accumulator(E5M2, "toward_zero"), E5M2),
    "e4m3-truncated": (Accumulator(E4M3, "toward_zero"), BF16),
    "fnuz-truncated": (Accumulator(FNUZ[1], "toward_zero"), FP16),
    "bf16-truncated-fused": (Accumulator(BF16, "toward_zero", True), FP32),
    "e4m3-nearest": (Accumulator(E4M3), E4M3),
    "fp16-nearest-fused": (Accumulator(FP16, fused=True), FP16),
}
needs_hopper = pytest.mark.skipif(not HAS_HOPPER, reason="needs an H100")


@pytest.fixture
def through_kernel(kernel_device, monkeypatch):
    """Like `emulate`, but it also gives the variants of the kernel that ran."""

    def run(a, b, model, **options):
        variants, load = [], build.load
        moved = {k: v.to(kernel_device) if torch.is_tensor(v) else v for k, v in options.items()}
        with monkeypatch.context() as patch:
            patch.setattr(call, "multiplier", lambda device: emulator.multiply)
            patch.setattr(build, "load", lambda *given: variants.append(given[0]) or load(*given))
            return emulate(a.to(kernel_device), b.to(kernel_device), model, **moved), variants

    return run


@pytest.mark.parametrize("data", ["tame", "wild"])
@pytest.mark.parametrize("name", MODELS)
def test_the_kernel_gives_the_cpu_s_bits(through_kernel, name, data):
    model, dtype = MODELS[name]
    a, b = widespread((19, 45), FP32) / 8, widespread((45, 70), FP32)
    if data == "wild":
        a[0, 3], a[1, 3], a[2, 3] = math.inf, -math.inf, math.nan
        a[3], b[:, 3] = torch.finfo(dtype).max, -torch.finfo(dtype).max
        a[4], b[:, 4] = a[4] * 2.0**-66, b[:, 4] * 2.0**-66
    a, b = a.to(dtype), b.to(dtype)
    options = {"tile": (19, 70, 24), "splits": 2, "out_dtype": FP32}
    c, (variant,) = through_kernel(a, b, model, **options)
    assert_same_bits(c, emulate(a, b, model, **options))
    assert variant.masks == ("truncated" in name and data == "tame")


@pytest.mark.parametrize("name", ["hopper-fp8", "e5m2-truncated"])
def test_the_kernel_promotes_and_scales(through_kernel, name):
    model, dtype = MODELS[name]
    a, b = widespread((5, 150), dtype), widespread((150, 7), dtype)
    options = {"tile": (3, 7, 100), "workers": 3, "policy": "stream_k", "out_dtype": FP32}
    for more in {"promotion_interval": 48}, {"scale_a": torch.rand(5, 2)}:
        c, _ = through_kernel(a, b, model, **options, **more)
        assert_same_bits(c, emulate(a, b, model, **options, **more))


def test_masking_declines_operands_that_its_scaling_would_spoil(through_kernel):
    a, b = torch.tensor([[1, -(2.0**-100)]]).to(BF16), torch.ones(2, 1, dtype=BF16)
    c, _ = through_kernel(a, b, Accumulator(FP16, "toward_zero", fused=True), out_dtype=FP32)
    assert c == 1 - 2**-11


def test_the_kernel_covers_a_piece_of_several_patches(through_kernel):
    a, b = widespread((70, 3), E4M3), widespread((3, 150), E4M3)
    for model in "hopper", "fp32":
        options = {"tile": (69, 140, 4), "out_dtype": FP32}
        assert_same_bits(through_kernel(a, b, model, **options)[0], emulate(a, b, model, **options))


@pytest.mark.parametrize("dtype", [E5M2, E4M3])
def test_masking_truncates_every_pair_that_it_serves(through_kernel, dtype):
    model, codes = Accumulator(dtype, "toward_zero"), torch.arange(256).byte().view(dtype).float()
    x = codes[codes.abs() <= math.sqrt(torch.finfo(dtype).max / 32)][:, None]
    for a, b in (x, x), (torch.cat([x, x**0], 1), torch.cat([x**0, x], 1)):
        a, b = a.to(dtype), b.to(dtype).T
        c, variants = through_kernel(a, b, model, out_dtype=FP32, tile=(256, 256, 2))
        assert_same_bits(c, emulate(a, b, model, out_dtype=FP32))
        assert all(variant.masks for variant in variants)


@pytest.mark.parametrize("arch", [75, 80])
@pytest.mark.parametrize(
    "name", ["hopper-fp8", "hopper-bf16", "e5m2-truncated", "fp16-nearest-fused"]
)
def test_the_kernel_compiles_for_cards_without_fp8(name, arch):
    model, dtype = MODELS[name]
    a = torch.empty(16, 16, dtype=dtype)
    arithmetic = Arithmetic.of(model, streamk.plan(a, a, "h100"), None)
    masking = Masking(arithmetic.rounding) if "truncated" in name else None
    variant = emulator.Variant(arithmetic, name == "hopper-fp8", masking)
    ptx = build.compile_variant(variant, GPUTarget("cuda", arch, 32)).asm["ptx"]
    assert f".target sm_{arch}" in ptx
    assert not [word for word in ("mma", "e4m3", "e5m2", "mul.ftz") if word in ptx]


def inexact_epilogue(a, b, granularities):
    """Scales and terms that are not powers of two, so that every rounding shows."""
    options, _ = scaled_pair(a, b, granularities)
    for scales in options.values():
        if scales is not None:
            scales.uniform_(-1, 2)
    m, n = len(a), b.shape[1]
    terms = {"bias": torch.randn(n).to(a.device), "residual": torch.randn(m, n).half().to(a.device)}
    return {**options, **terms, "alpha": 0.3, "beta": 0.7, "scale_out": 1.1}


@pytest.mark.parametrize(
    ("dtypes", "granularities", "out_dtype"),
    [
        ("fp8", ("tensor", "tensor"), FP32),
        ("fp8", ("line", "line"), FP32),
        ("fp8", ("1x128", "128x128"), FP32),
        ("bf16xfp8", ("tensor", "1x128"), FP32),
        ("bf16", ("line", "none"), E4M3),
    ],
)
def test_scales_reduction_and_epilogue_round_as_in_the_kernels(
    executor, dtypes, granularities, out_dtype
):
    a, b = pair(20, 64, 1500, PAIRS[dtypes], device=executor.device)
    options = inexact_epilogue(a, b, granularities)
    options.update(splits=11, activation="relu", out_dtype=out_dtype)
    schedule = streamk.plan(a, b, executor=executor.name, **options).schedule
    c = executor.matmul(a, b, **options)
    del options["splits"]
    wanted = emulate(a, b, schedule=schedule, **options)
    if executor.name == "reference" and "x128" in granularities[1]:
        torch.testing.assert_close(c, wanted, rtol=0, atol=1e-4)  # it applies them in FP64
    else:
        assert_same_bits(c, wanted)


def on_gpu(values, layout):
    return among_nans(values.shape, values.dtype, layout, "cuda")[0].copy_(values)


@needs_hopper
@pytest.mark.parametrize("fast_accum", [False, True])
@pytest.mark.parametrize("dtypes", PAIRS)
def test_an_h100_gives_the_emulator_s_bits(dtypes, fast_accum):
    for number, policy in enumerate(POLICIES):
        draw = widespread if number % 2 else lambda shape, dtype: torch.randn(shape).to(dtype)
        m = (300, 20)[number % 3 == 1]
        values = map(draw, [(m, 2000), (2000, 1200)], PAIRS[dtypes])
        a, b = map(on_gpu, values, LAYOUTS[(number + 1) % 4])
        options = {"policy": policy, "fast_accum": fast_accum, "out_dtype": FP32}
        options["workers"] = 7 if "hybrid" in policy or policy == "gang" else None
        assert_same_bits(streamk.matmul(a, b, **options), emulate(a, b, **options), policy)


@needs_hopper
@pytest.mark.parametrize("dtypes", ["fp8", "bf16xfp8", "fp16"])
@pytest.mark.parametrize("granularities", [("line", "line"), ("1x128", "128x128")])
def test_an_h100_gives_the_emulator_s_bits_with_scales(dtypes, granularities):
    a, b = map(on_gpu, map(widespread, [(200, 3000), (3000, 400)], PAIRS[dtypes]), "RC")
    options = {**inexact_epilogue(a, b, granularities), "policy": "stream_k", "out_dtype": FP32}
    assert_same_bits(streamk.matmul(a, b, **options), emulate(a, b, **options))


@needs_hopper
@pytest.mark.parametrize("scale", [2.0**-66, 2.0**-70, 2.0**61])
def test_an_h100_gives_the_emulator_s_bits_at_the_ends_of_the_range(scale):
    a, b = (on_gpu(widespread((128, 128), BF16) * scale, layout) for layout in "RC")
    assert_same_bits(streamk.matmul(a, b, out_dtype=FP32), emulate(a, b, out_dtype=FP32))
