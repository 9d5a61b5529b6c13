"""Other GPUs: their kernels compile, and the FP8 conversions that they do on bits are right."""

import pytest
import torch
from operands import BF16, E4M3, E5M2, FNUZ, FP16, FP32, pair, scaled_pair

import streamk
from streamk import devices, direct, dtypes, gpus, planner
from streamk.problem import Matrix

pytest.importorskip("triton")
from triton.backends.compiler import GPUTarget

from streamk.kernels import build, portable, quantizer

# For each target: the instruction that multiplies FP8, and the shared memory of a program in KiB.
TARGETS = {
    80: ("f32.f16.f16.f32", 163),
    89: ("f32.e4m3.e4m3.f32", 99),
    100: ("f8f6f4", 227),
    120: ("e4m3.e4m3", 99),
    "gfx942": ("fp8_fp8", 64),
    "gfx950": ("f8f6f4", 160),
}


@pytest.mark.parametrize("arch", TARGETS)
def test_the_kernels_compile(arch, monkeypatch):
    gpu = gpus.H100._replace(arch=arch)
    monkeypatch.setitem(gpus.NAMED, "target", gpu)
    target = GPUTarget("hip", arch, 64) if gpu.is_amd else GPUTarget("cuda", arch, 32)
    instruction, kibibytes = TARGETS[arch]
    fp8 = FNUZ[0] if arch == "gfx942" else E4M3

    def assembly(variant):
        kernel = build.compile_variant(variant, target)
        assert kernel.metadata.shared <= kibibytes * 1024
        return kernel.asm["amdgcn" if gpu.is_amd else "ptx"]

    def product(dtypes, granularities, **options):
        a, b = pair(256, 256, 512, dtypes)
        options.update(scaled_pair(a, b, granularities)[0])
        return assembly(portable.Variant.of(streamk.plan(a, b, "target", **options)))

    scaled = product((fp8, fp8), ("1x128", "128x128"), tile=(128, 128, 128), out_dtype=fp8)
    assert instruction in scaled
    fused = {"activation": "swiglu", "bias": torch.ones(256), "reduction": "atomic"}
    product((BF16, FNUZ[1]), ("none", "line"), tile=(64, 64, 64), **fused)
    product((FP32, FP32), ("none", "none"), tile=(32, 64, 32))
    x = Matrix(dtypes.BF16, (64, 512), (512, 1))
    q = x._replace(dtype=dtypes.from_torch("fp8", fp8))
    assembly(*quantizer.variants(x, q, (1, 128), gpu))


@pytest.fixture
def without_fp8(kernel_device, monkeypatch):
    """Whatever runs the kernels is taken for an A100, which has no FP8."""
    monkeypatch.setattr(devices, "gpu_of", lambda device: gpus.NAMED["a100"])
    monkeypatch.setattr(planner, "executors", lambda gpu: ("portable",))
    direct.prepare_once.cache_clear()
    yield kernel_device
    direct.prepare_once.cache_clear()


@pytest.mark.parametrize("partner", [FP16, BF16, E4M3])
@pytest.mark.parametrize("dtype", [E4M3, E5M2, *FNUZ])
def test_all_256_codes_are_decoded(without_fp8, dtype, partner):
    codes = torch.arange(256, dtype=torch.uint8, device=without_fp8).view(dtype)[:, None]
    one = torch.ones(1, 1, device=without_fp8).to(partner)
    assert portable.Variant.of(streamk.plan(codes, one)).a.as_bits
    c = streamk.matmul(codes, one, out_dtype=FP32)
    torch.testing.assert_close(c, codes.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_every_bf16_value_is_encoded(without_fp8, dtype):
    values = torch.arange(-(2**15), 2**15, 1 if without_fp8 == "cuda" else 8).short().view(BF16)
    residual = values.view(-1, 128).to(without_fp8)
    a, b = pair(len(residual), 128, 16, device=without_fp8)
    c = streamk.matmul(a, b, alpha=0, residual=residual, out_dtype=dtype)
    largest = torch.finfo(dtype).max
    wanted = residual.float().clamp(-largest, largest).to(dtype)
    torch.testing.assert_close(c.float(), wanted.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("partner", [FP16, BF16])
@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_all_256_codes_of_a_weight_are_widened(executor, dtype, partner):
    codes = torch.arange(256, dtype=torch.uint8, device=executor.device).view(dtype)[None]
    one = torch.ones(1, 1, dtype=partner, device=executor.device)
    c = executor.matmul(one, codes, out_dtype=FP32)
    torch.testing.assert_close(c, codes.float(), rtol=0, atol=0, equal_nan=True)
