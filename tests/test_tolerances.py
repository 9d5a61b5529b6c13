"""Tolerances accept what tensor cores really compute, and reject a lost or doubled step."""

import math
import re

import pytest
import tensor_core
import torch
from operands import BF16, E4M3, E5M2, FP16, FP32, exact

import streamk
from streamk.testing import assert_close, tolerance

KINDS = ["normal", "positive", "cancelling"]
DTYPES = [FP16, BF16, E4M3, E5M2]


def operands(kind, m, n, k, dtype):
    draw = torch.randn if kind in ("normal", "outlier") else torch.rand
    a, b = draw(m, k), draw(k, n)
    if kind == "cancelling":
        a[:, k // 2 :] *= -1
    elif kind == "outlier":
        a[:, 0] *= 80
    elif kind == "heavy-tailed":
        a, b = torch.randn(m, k).exp(), torch.randn(k, n).exp()
    return a.to(dtype), b.to(dtype)


@pytest.mark.parametrize("gpu", ["hopper", "ada"])
@pytest.mark.parametrize("kind", [*KINDS, "outlier", "heavy-tailed"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_tensor_core_results_are_accepted(dtype, kind, gpu):
    for k in (5, 128, 1000, 8192):
        a, b = operands(kind, 16, 16, k, dtype)
        for fast_accum in {False, dtype.itemsize == 1}:
            c = tensor_core.product(a, b, gpu, fast_accum)
            for out_dtype in (FP32, FP16, BF16):
                assert_close(c.to(out_dtype), a, b, policy="data_parallel", fast_accum=fast_accum)


def test_fast_accumulation_does_not_pass_for_promoted():
    a, b = operands("positive", 16, 16, 8192, E4M3)
    with pytest.raises(AssertionError):
        assert_close(tensor_core.product(a, b, "hopper", fast_accum=True), a, b)


@pytest.mark.parametrize("sign", [-1, 1], ids=["lost", "doubled"])
@pytest.mark.parametrize("out_dtype", [FP16, FP32])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_64_elements_of_k_are_missed_in_one_tile(dtype, kind, out_dtype, sign):
    options = {"tile": (16, 32, 64), "workers": 7, "policy": "stream_k"}
    for k in (128, 1024, 8192):
        a, b = operands(kind, 48, 64, k, dtype)
        c = exact(a, b)
        assert_close(c.to(out_dtype), a, b, **options)
        c[16:32, 32:] += sign * exact(a[16:32, 64:128], b[64:128, 32:])
        with pytest.raises(AssertionError, match=r"(?s)in 1 of 6 tiles.*tile \(1, 1\)") as caught:
            assert_close(c.to(out_dtype), a, b, **options)
        units = streamk.plan(a, b, **options).schedule.units
        sharing = units["worker"][(units["tile_m"] == 1) & (units["tile_n"] == 1)]
        assert re.findall(r"worker (\d+) \(", str(caught.value)) == [str(w) for w in sharing]


def test_nan_and_infinity_pass_only_where_they_are_due():
    a, b = operands("positive", 8, 8, 64, FP16)
    a[1, 0], a[2, 0], a[3] = math.nan, math.inf, 60000
    right = streamk.matmul(a, b)
    assert right[3].isinf().all()
    assert_close(right, a, b)
    for row, value in [
        (0, math.nan),
        (0, math.inf),
        (1, 1),
        (2, 1),
        (2, -math.inf),
        (3, -math.inf),
    ]:
        c = right.clone()
        c[row, 0] = value
        with pytest.raises(AssertionError, match=rf"c\[{row}, 0\]"):
            assert_close(c, a, b)


def test_scales_shape_and_dtype_are_checked():
    a, b = operands("normal", 8, 8, 64, E4M3)
    c = streamk.matmul(a, b, scale_a=-0.5, scale_b=torch.tensor(3.0))
    assert_close(c, a, b, scale_a=-0.5, scale_b=torch.tensor(3.0))
    with pytest.raises(AssertionError, match="wrong"):
        assert_close(c, a, b, scale_a=-0.5)
    with pytest.raises(AssertionError, match="shape"):
        assert_close(c[:1], a, b)
    with pytest.raises(AssertionError, match="bfloat16"):
        assert_close(c, a, b, out_dtype=FP32)


def test_the_tolerance_follows_its_inputs():
    def atol(k=4096, dtype=BF16, magnitude=1.0, **options):
        return tolerance(k, dtype, FP32, magnitude=magnitude, **options)[1]

    assert atol(magnitude=10.0) == pytest.approx(10 * atol())
    assert atol(k=64) < atol(longest_unit=512) < atol() < atol(workers_per_tile=8)
    assert atol(workers_per_tile=8) < atol(workers_per_tile=8, partial_dtype=BF16)
    assert atol() < atol(dtype=E4M3) < atol(dtype=E4M3, fast_accum=True)
    with pytest.raises(ValueError, match="magnitude"):
        atol(magnitude=-1.0)
    with pytest.raises(ValueError, match="workers_per_tile"):
        atol(workers_per_tile=0)
