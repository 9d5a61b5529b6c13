"""Tolerances accept what tensor cores really compute, and reject a lost or doubled step."""

import math
import re

import pytest
import torch
from distributions import KINDS, operands
from hypothesis import given, settings
from hypothesis import strategies as st
from operands import BF16, E4M3, E5M2, FP16, FP32, POLICIES, REDUCTIONS, exact

import streamk
from streamk import emulate
from streamk.testing import assert_close, magnitudes, tolerance

PLAIN_KINDS = ["normal", "positive", "cancelling"]
DTYPES = [FP16, BF16, E4M3, E5M2]


def is_within(c, a, b, **options):
    """Whether `tolerance`, given only |A| @ |B| unless told more, accepts every element."""
    options.setdefault("magnitude", a.double().abs() @ b.double().abs())
    rtol, atol = tolerance(a.shape[1], a.dtype, c.dtype, **options)
    wanted = exact(a, b, torch.float64)
    return bool(((c - wanted).abs() <= rtol * wanted.abs() + atol).all())


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=16)
@given(
    dtype=st.sampled_from([*DTYPES, E4M3, FP32]),
    model=st.sampled_from(["hopper", "ada", "ampere"]),
    k=st.sampled_from([1, 5, 31, 128, 200, 1000, 4096]),
    policy=st.sampled_from(POLICIES[1:]),
    workers=st.sampled_from([1, 3, 7, 40]),
    reduction=st.sampled_from(REDUCTIONS),
    fast_accum=st.booleans(),
    partial_dtype=st.sampled_from([FP32, FP32, BF16]),
    out_dtype=st.sampled_from([FP32, FP32, BF16]),
)
def test_no_right_result_is_refused(kind, dtype, model, k, policy, workers, out_dtype, **options):
    torch.manual_seed(k + workers)
    a, b = operands(kind, 24, 24, k, dtype)
    schedule = streamk.schedulers.schedule(24, 24, k, (16, 16, 128), workers, policy)
    c = emulate(a, b, model, schedule=schedule, out_dtype=out_dtype, **options)
    assert_close(c, a, b, schedule=schedule, **options)
    del options["reduction"]
    options.update(workers_per_tile=schedule.units["rank"].max() + 1, tf32=dtype == FP32)
    assert is_within(c, a, b, magnitude=magnitudes(a, b), **options)
    # The magnitude alone does not show a product that dominates one of many chains.
    if kind != "attention sink" or dtype.itemsize > 1 or options["fast_accum"]:
        assert is_within(c, a, b, magnitude=magnitudes(a, b).total, **options)
    assert is_within(c, a, b, magnitude=magnitudes(a, b).total, worst_case=True, **options)


@pytest.mark.parametrize("kind", KINDS)
def test_promoted_fp8_is_accepted_at_great_depth(kind):
    a, b = operands(kind, 6, 6, 2**17, E4M3)
    for model in "hopper", "ada":
        assert_close(emulate(a, b, model, out_dtype=FP32), a, b)


def test_only_the_worst_case_holds_when_every_product_is_dropped():
    a, b = torch.full((1, 4096), 1.875), torch.ones(4096, 1)
    a[:, ::128], b[::128] = 128, 128
    a, b = a.to(E4M3), b.to(E4M3)
    c = emulate(a, b, out_dtype=FP32)
    assert c == 32 * 2**14
    assert not is_within(c, a, b, magnitude=magnitudes(a, b))
    assert_close(c, a, b, worst_case=True)


@pytest.mark.parametrize("fast_accum", [False, True])
def test_one_dominant_product_is_allowed_for(fast_accum):
    a, b = operands("attention sink", 24, 24, 256, E4M3)
    options = {"policy": "data_parallel", "fast_accum": fast_accum, "out_dtype": FP32}
    assert_close(emulate(a, b, **options), a, b, **options)


def test_fast_accumulation_does_not_pass_for_promoted():
    a, b = operands("positive", 16, 16, 8192, E4M3)
    with pytest.raises(AssertionError):
        assert_close(emulate(a, b, policy="data_parallel", fast_accum=True), a, b)


@pytest.mark.parametrize("kind", PLAIN_KINDS)
def test_another_library_s_kernel_is_checked_by_its_own_partials(kind):
    a, b = operands(kind, 32, 32, 4096, FP16)
    c = emulate(a, b, splits=4, reduction="atomic", partial_dtype=FP16)
    theirs = {"workers_per_tile": 4, "partial_dtype": FP16}
    assert_close(c, a, b, **theirs)
    if kind != "normal":  # where the partials are small, and so is their rounding
        with pytest.raises(AssertionError):
            assert_close(c, a, b, workers_per_tile=4)
    with pytest.raises(AssertionError, match=r"elements are wrong\.\nThe worst is .*\d\.$"):
        assert_close(c - exact(a[:, :64], b[:64], FP16), a, b, **theirs)


@pytest.mark.parametrize("kind", PLAIN_KINDS[:2])
@pytest.mark.parametrize("k", [128, 1024, 4096])
def test_promoted_fp8_is_held_ten_times_tighter_than_by_its_roundoff(kind, k):
    a, b = operands(kind, 256, 256, k, E4M3)
    wanted = exact(a, b)
    rtol, atol = tolerance(k, E4M3, FP32, magnitude=magnitudes(a, b))
    theirs = (wanted.abs() + wanted.max()) / 16
    assert (theirs / (rtol * wanted.abs() + atol)).median() > 10


@pytest.mark.parametrize(
    ("dtype", "out_dtype", "k", "fast_accum"),
    [(BF16, BF16, 2**16, False), (E4M3, FP32, 2**15, False), (E4M3, FP32, 2**12, True)],
)
def test_where_a_lost_step_hides(dtype, out_dtype, k, fast_accum):
    a, b = operands("positive", 16, 16, k, dtype)
    options = {"policy": "data_parallel", "fast_accum": fast_accum}
    c = emulate(a[:, 64:], b[64:], out_dtype=out_dtype, **options)
    assert_close(c, a, b, **options)
    with pytest.raises(AssertionError):
        assert_close(c * 0.7, a, b, **options)


@pytest.mark.parametrize("sign", [-1, 1], ids=["lost", "doubled"])
@pytest.mark.parametrize("out_dtype", [FP16, FP32])
@pytest.mark.parametrize("kind", PLAIN_KINDS)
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
    assert atol(magnitude=torch.ones(2, dtype=FP16)).tolist() == [atol()] * 2
    for wrong in -1.0, math.nan, torch.tensor([1, math.inf]), None:
        with pytest.raises((ValueError, TypeError), match="magnitude"):
            atol(magnitude=wrong)
    with pytest.raises(ValueError, match="workers_per_tile"):
        atol(workers_per_tile=0)
