"""Operands whose product is exact in every executor, laid out in every way."""

import math

import torch

HAS_GPU = torch.cuda.is_available()
HAS_HOPPER = HAS_GPU and torch.cuda.get_device_capability() == (9, 0)

FP16, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
FNUZ = torch.float8_e4m3fnuz, torch.float8_e5m2fnuz
PAIRS = {
    "fp16": (FP16, FP16),
    "bf16": (BF16, BF16),
    "fp8": (E4M3, E4M3),
    "bf8": (E5M2, E5M2),
    "fp8xbf8": (E4M3, E5M2),
    "bf8xfp8": (E5M2, E4M3),
    "bf16xfp8": (BF16, E4M3),
    "bf8xfp16": (E5M2, FP16),
    "fp32": (FP32, FP32),
}
LAYOUTS = ["RR", "RC", "CR", "CC"]
POLICIES = ["auto", "data_parallel", "split_k", "stream_k", "hybrid", "hybrid_one_tile", "gang"]
REDUCTIONS = ["fixup", "atomic"]


def among_nans(shape, dtype, layout, device):
    """A view, and the NaN-filled storage around it.

    R and C are row- and column-major with aligned lines; r and c have an odd pitch and start; S has
    no unit stride.
    """
    lines, length = shape[::-1] if layout in "Cc" else shape
    step = 2 if layout == "S" else 1
    pitch = (length * step // 16 + 2) * 16 + layout.islower()
    storage = torch.full(((lines + 2) * pitch,), math.nan, device=device).to(dtype)
    view = storage.as_strided((lines, length), (pitch, step), pitch)
    return (view.T if layout in "Cc" else view), storage


def integers(shape, dtype=BF16, layout="R", device="cpu"):
    view, _ = among_nans(shape, dtype, layout, device)
    return view.copy_(torch.randint(-2, 3, shape, device=device).to(dtype))


def whole_numbers(shape, dtype=BF16, device="cpu"):
    return torch.randint(-2, 3, shape, device=device).to(dtype)


def pair(m, n, k, dtypes=(BF16, BF16), layouts="RC", device="cpu"):
    return tuple(map(integers, [(m, k), (k, n)], dtypes, layouts, [device] * 2))


def exact(a, b, dtype=FP32):
    return (a.double() @ b.double()).to(dtype)


def assert_exact(c, a, b, note=None):
    torch.testing.assert_close(
        c, exact(a, b, c.dtype), rtol=0, atol=0, msg=lambda m: f"{note}: {m}"
    )


def assert_same_bits(c, wanted, note=None):
    """Any NaN stands for any other."""
    assert c.dtype == wanted.dtype
    c, wanted = c.cpu().float(), wanted.cpu().float()
    torch.testing.assert_close(
        c, wanted, rtol=0, atol=0, equal_nan=True, msg=lambda m: f"{note}: {m}"
    )
    assert (c.signbit() == wanted.signbit())[c == 0].all(), f"{note}: a zero has the wrong sign"


def widespread(shape, dtype, generator=None):
    """Finite values over many binades, with zeros and the subnormals of FP16 and FP8 among them."""
    scale = 2.0 ** torch.randint(-18, 4, shape, generator=generator)
    values = torch.randint(-(2**24), 2**24, shape, generator=generator) * 2.0**-24 * scale
    return (values * (torch.randint(8, shape, generator=generator) > 0)).to(dtype)


GRANULARITIES = ["none", "tensor", "line", "1x128", "128x128"]


def scales(granularity, lines, k, device="cpu", layout="R"):
    """Powers of two for a (lines, k) operand, among NaNs, and each element's own."""
    if granularity == "none":
        return None, 1
    height = {"tensor": lines, "128x128": 128}.get(granularity, 1)
    width = 128 if "x128" in granularity else k
    shape = math.ceil(lines / height), math.ceil(k / width)
    view, _ = among_nans(shape, FP32, layout, device)
    view.copy_(2.0 ** torch.randint(-1, 2, shape, device=device))
    return view, view.repeat_interleave(height, 0).repeat_interleave(width, 1)[:lines, :k].double()


def scaled_pair(a, b, granularities, layouts="RR"):
    """Options that scale a and b, and the exact product under them."""
    (m, k), n = a.shape, b.shape[1]
    scale_a, each_a = scales(granularities[0], m, k, a.device, layouts[0])
    scale_b, each_b = scales(granularities[1], n, k, a.device, layouts[1])
    options = {"scale_a": scale_a, "scale_b": None if scale_b is None else scale_b.T}
    return options, (a.double() * each_a) @ (b.double().T * each_b).T
