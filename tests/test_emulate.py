"""The emulator on the CPU, against arithmetic that is written out here or comes from gfloat."""

import io
import itertools
import json
import math
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import numpy as np
import pytest
import recordings
import tensor_core
import torch
from operands import (
    BF16,
    E4M3,
    E5M2,
    FNUZ,
    FP16,
    FP32,
    PAIRS,
    assert_exact,
    assert_same_bits,
    pair,
    scaled_pair,
    widespread,
)
from test_schedulers import scattered

import streamk
from streamk import Accumulator, TensorCore, emulate, reference, rounding, schedulers
from streamk.emulation import call

WHOLE = {"policy": "data_parallel", "out_dtype": FP32}
ROUNDINGS = ["nearest", "toward_zero"]


def dot(a, b, model, dtype=FP32, **options):
    left, right = torch.tensor([a]).to(dtype), torch.tensor([b]).to(dtype).T
    return emulate(left, right, model, **{**WHOLE, **options}).item()


@pytest.mark.parametrize("gpu", ["hopper", "ada"])
@pytest.mark.parametrize("dtypes", ["fp16", "bf16", "fp8", "bf8"])
def test_a_whole_tile_follows_the_tensor_core(dtypes, gpu):
    a, b = map(widespread, [(20, 300), (300, 24)], PAIRS[dtypes])
    for fast_accum in False, True:
        c = emulate(a, b, gpu, fast_accum=fast_accum, **WHOLE)
        assert_same_bits(c, tensor_core.product(a, b, gpu, fast_accum))
        assert not torch.equal(c, streamk.matmul(a, b, **WHOLE))


@pytest.mark.skipif(not recordings.PATH.exists(), reason="run tests/recordings.py on an H100")
def test_results_recorded_on_an_h100_are_reproduced():
    for case in json.loads(recordings.PATH.read_text()):
        space = schedulers.IterationSpace(*recordings.SHAPE, tuple(case["tile"]))
        schedule = schedulers.Schedule(space, case["workers"], case["policy"], case["units"])
        options = {"schedule": schedule, "fast_accum": case["fast_accum"]}
        c = recordings.product(emulate, case["dtypes"], "cpu", **options)
        assert recordings.digest(c) == case["sha256"], (case["dtypes"], options)


@pytest.mark.parametrize(
    ("model", "dtypes", "widened", "like"),
    [
        ("hopper", (BF16, E5M2), BF16, "hopper"),
        ("hopper", (E4M3, FP16), FP16, "hopper"),
        ("hopper", FNUZ, FP16, "hopper"),
        ("ampere", (E4M3, E5M2), FP16, "ada"),
    ],
)
def test_fp8_is_widened_where_the_kernels_widen_it(model, dtypes, widened, like):
    a, b = map(widespread, [(20, 128), (128, 24)], dtypes)
    wanted = tensor_core.product(a.to(widened), b.to(widened), like)
    assert_same_bits(emulate(a, b, model, **WHOLE), wanted)


def sum_of_tile(a, b, schedule, tile, join, linear=False):
    """One tile's partials, from the plain model, joined in the table's order or in a line."""
    (height, width, depth), units = schedule.tile, schedule.units
    a, b = a[tile[0] * height :][:height], b[:, tile[1] * width :][:, :width]
    own = np.flatnonzero((units["tile_m"] == tile[0]) & (units["tile_n"] == tile[1]))
    own = own[np.argsort(units["rank"][own])].tolist()

    def total(index):
        steps = slice(units["k_begin"][index] * depth, units["depth_end"][index])
        value = tensor_core.product(a[:, steps], b[steps], "hopper").to(join)
        children = own[own.index(index) + 1 :][:1] if linear else own
        for child in children:
            if linear or units["parent"][child] == index:
                value = value + total(child)
        return value

    return total(own[0]).float()


@pytest.mark.parametrize(
    ("dtype", "tile", "workers", "policy", "options"),
    [
        (E4M3, (16, 32, 128), 7, "stream_k", {}),
        (BF16, (16, 32, 24), 5, scattered, {}),
        (FP16, (256, 256, 32), 30, "stream_k", {}),
        (FP16, (256, 256, 32), 30, "stream_k", {"reduction": "atomic"}),
        (FP16, (16, 32, 64), 40, "stream_k", {"reduction": "atomic", "partial_dtype": BF16}),
    ],
)
def test_cuts_and_the_order_of_summation(dtype, tile, workers, policy, options, monkeypatch):
    a, b = widespread((20, 1000), dtype), widespread((1000, 40), dtype)
    schedule = schedulers.schedule(20, 40, 1000, tile, workers, policy)
    how = options.get("partial_dtype", FP32), "reduction" in options
    rows = [
        [sum_of_tile(a, b, schedule, (i, j), *how) for j in range(schedule.space.tiles_n)]
        for i in range(schedule.space.tiles_m)
    ]
    wanted = torch.cat([torch.cat(row, 1) for row in rows])
    assert_same_bits(emulate(a, b, schedule=schedule, out_dtype=FP32, **options), wanted)
    # With so little memory, the output is made in blocks that are smaller than a tile.
    monkeypatch.setitem(reference._MOST_SUMS, "cpu", 4000)
    assert_same_bits(emulate(a, b, schedule=schedule, out_dtype=FP32, **options), wanted)


def test_the_plan_is_that_of_the_model_s_card():
    a, b = widespread((8, 2048), BF16), widespread((2048, 8), BF16)
    for model, gpu in ("hopper", "h100"), ("ampere", "a100"), ("ada", "l40s"):
        schedule = streamk.plan(a, b, gpu, out_dtype=FP32).schedule
        assert schedule.max_workers_per_tile > 1
        c = emulate(a, b, model, out_dtype=FP32)
        assert_same_bits(c, emulate(a, b, model, schedule=schedule, out_dtype=FP32))
        assert not torch.equal(c, emulate(a, b, model, **WHOLE))


def test_promotion_falls_on_multiples_of_the_interval_wherever_a_unit_begins():
    a, b = torch.rand(4, 400).to(E4M3), torch.rand(400, 4).to(E4M3)

    def chains(*ends):
        parts = (slice(*each) for each in itertools.pairwise(ends))
        return sum(tensor_core.product(a[:, each], b[each], "hopper", True) for each in parts)

    halves = {"tile": (4, 4, 200), "splits": 2, "out_dtype": FP32}
    assert_same_bits(emulate(a, b, **halves), chains(200, 256, 384, 400) + chains(0, 128, 200))
    assert_same_bits(emulate(a, b, promotion_interval=160, **WHOLE), chains(0, 160, 320, 400))


@pytest.mark.parametrize("model", ["hopper", "ampere", "fp32", Accumulator(FP16, "toward_zero")])
@pytest.mark.parametrize("granularities", [("1x128", "128x128"), ("line", "1x128")])
def test_scales_and_swiglu(model, granularities):
    a, b = pair(20, 272, 300, PAIRS["fp8"])
    options, product = scaled_pair(a, b, granularities)
    options.update(tile=(16, 48, 96), workers=5, policy="stream_k", out_dtype=FP32)
    assert torch.equal(emulate(a, b, model, **options), product.float())
    gated = emulate(a, b, model, activation="swiglu", **options)
    gate, up = product.float().chunk(2, 1)
    torch.testing.assert_close(gated, torch.nn.functional.silu(gate) * up)


def test_a_tensor_core_of_one_s_own():
    a, b = widespread((8, 200), E4M3), widespread((200, 8), E4M3)
    assert_same_bits(emulate(a, b, TensorCore(32, 13)), emulate(a, b, "hopper"))
    terms, ones = [16, 1.75, 1.75, -0.75], [1] * 4
    for core, wanted in [
        (TensorCore(4, 4), 18),
        (TensorCore(4, 4, rounding="nearest"), 19),
        (TensorCore(4, 6, sum_bits=4), 18),
        (TensorCore(4, 6, sum_bits=3, rounding="nearest"), 18),
        (TensorCore(2, 6, sum_bits=4, rounding="nearest"), 19),
        (TensorCore(4, 6), 18.75),
    ]:
        assert dot(terms, ones, core, FP16) == wanted, core


@pytest.mark.parametrize(
    ("a", "b", "wanted"),
    [
        ([math.inf, 1], [1, 1], math.inf),
        ([math.inf, 1], [0, 1], math.nan),
        ([math.inf, -math.inf], [1, 1], math.nan),
        ([math.nan, 1], [0, 1], math.nan),
        ([2.0**100, 0], [-(2.0**100), 0], -math.inf),
        ([2.0**100, -(2.0**100)], [2.0**100, 2.0**100], 0),
        ([2.0**-70, 2.0**-75], [2.0**-70, 2.0**-75], 2.0**-140),
        ([2.0**100, 1], [0, 2.0**-20], 2.0**-20),
    ],
)
def test_the_ends_of_a_tensor_core_s_range(a, b, wanted):
    np.testing.assert_equal(dot(a, b, "hopper", BF16), float(wanted))


@pytest.mark.parametrize("model", ["hopper", TensorCore(32, 13, 1), TensorCore(2, 2)])
def test_zero_and_infinity_pass_through_any_core(model):
    assert dot([0, 0], [0, 0], model, E4M3) == 0
    for partner in 2.0**-16, 1, 8192, 57344:
        assert dot([math.inf, -4, 0], [partner, 4, 0], model, E5M2) == math.inf


def test_an_activation_needs_only_its_torch_function():
    a, b = pair(4, 5, 32)
    options = {"activation": streamk.Activation(None, torch.tanh), "alpha": 0.1}
    assert_same_bits(emulate(a, b, **options), streamk.matmul(a, b, **options))


def test_fp32_operands_follow_torch_s_precision(matmul_precision):
    ties = [1 + 2.0**-11, 1 + 3 * 2.0**-11]
    assert [dot([x], [1], "hopper") for x in ties] == [1, 1 + 2.0**-9]
    assert [dot([x], [1], "fp32") for x in ties] == ties
    matmul_precision.fp32_precision = "ieee"
    assert [dot([x], [1], "hopper") for x in ties] == ties


def test_a_multiply_add_is_rounded_once():
    # The product lies a hair from a tie of the sum: nearer than FP64 can tell.
    x, y = torch.tensor([1 + 2.0**-23, 1 + 2.0**-23]), torch.tensor([1 - 2.0**-23, 2.0**-23 - 1])
    z = torch.tensor([2.0**24 + 2, 2.0**24 + 2])
    assert (x.double() * y + z).float().tolist() == [2**24 + 4, 2**24]
    assert torch.equal(rounding.fma(x, y, z), z)
    assert dot([z[0], x[0]], [1, y[0]], "fp32") == z[0]


@pytest.fixture
def oracle():
    """gfloat's rounding of FP64 values to a torch dtype."""
    gfloat = pytest.importorskip("gfloat")
    from gfloat import formats

    named = {
        E5M2: formats.format_info_ocp_e5m2,
        E4M3: formats.format_info_ocp_e4m3,
        FP16: formats.format_info_binary16,
        BF16: formats.format_info_bfloat16,
    }
    modes = {"nearest": gfloat.RoundMode.TiesToEven, "toward_zero": gfloat.RoundMode.TowardZero}

    def rounded(values, dtype, mode):
        with np.errstate(all="ignore"):
            return torch.from_numpy(gfloat.round_ndarray(named[dtype], values.numpy(), modes[mode]))

    return rounded


@pytest.mark.parametrize("mode", ROUNDINGS)
@pytest.mark.parametrize("kept", [E5M2, E4M3, FP16, BF16])
@pytest.mark.parametrize("dtype", [E5M2, E4M3])
def test_all_65536_pairs_are_multiplied_and_added(oracle, dtype, kept, mode):
    codes = torch.arange(256, dtype=torch.uint8).view(dtype)[:, None]
    x, model = codes.double(), Accumulator(kept, mode)
    products = emulate(codes, codes.T, model, out_dtype=FP32)
    assert_same_bits(products, oracle(x * x.T, kept, mode).float() + 0)
    a, b = (torch.cat(each, 1).to(dtype) for each in [(x, x**0), (x**0, x)])
    term = oracle(x, kept, mode)
    sums = emulate(a, b.T, model, out_dtype=FP32)
    assert_same_bits(sums, oracle(term + term.T, kept, mode).float() + 0)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("mode", ROUNDINGS)
def test_a_bf16_accumulator_feels_terms_far_below_its_last_place(mode, fused):
    def rounded(x):
        unit = Fraction(2) ** (math.frexp(x)[1] - 9)
        unit *= 2 if abs(x) >= 256 * unit else 1
        return (round if mode == "nearest" else math.trunc)(x / unit) * unit

    a = (torch.randn(24, 6) * 2.0 ** torch.randint(-50, 50, (24, 6))).to(BF16)
    b = torch.randn(6, 1).to(BF16)
    c = emulate(a, b, Accumulator(BF16, mode, fused))
    for row, got in zip(a.tolist(), c.ravel().tolist(), strict=True):
        total = Fraction(0)
        for x, y in zip(row, b.ravel().tolist(), strict=True):
            total = rounded(total + (Fraction(x * y) if fused else rounded(Fraction(x * y))))
        assert got == total


def test_an_accumulator_keeps_the_whole_sum_unless_told_otherwise():
    a, model = torch.ones(1, 4096).to(E5M2), Accumulator(E5M2, "toward_zero")
    assert emulate(a, a.T, model) == 8
    assert emulate(a, a.T, model, splits=4) == 32
    assert emulate(a[:, :256], a.T[:256], model, promotion_interval=16) == 128


def test_out_and_empty_sums():
    a, b = pair(5, 7, 40)
    out = torch.ones(7, 5).T
    assert emulate(a, b, out=out, residual=out) is out
    assert_exact(out - 1, a, b)
    assert emulate(a[:, :0], b[:0], bias=torch.ones(7)).eq(1).all()
    assert emulate(a[:0], b).shape == (0, 7)
    with pytest.raises(ValueError, match="overlaps a"):
        emulate(a, b, out=a[:, :7])


def test_leading_dimensions_and_vectors_fold_as_in_matmul():
    a, b = widespread((2, 3, 200), BF16), widespread((200, 5), BF16)
    flat = emulate(a.flatten(0, 1), b, **WHOLE)
    out = torch.ones(3, 2, 5).transpose(0, 1)
    emulate(a, b, out=out, residual=out, **WHOLE)
    assert_same_bits(out, flat.view(2, 3, 5) + 1)
    assert_same_bits(emulate(a[0, 0], b[:, 0], **WHOLE), flat[0, 0])
    streamk.testing.assert_close(flat.view(2, 3, 5), a, b, **WHOLE)


def test_an_interrupted_run_stops_and_leaves_torch_as_it_was(monkeypatch):
    instructions, threads = [], torch.get_num_threads()

    def interrupt(self, task, products):
        instructions.append(products)
        if len(instructions) == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(call.Progress, "advance", interrupt)
    a, b = pair(512, 512, 1600)
    torch.set_num_threads(2)
    with pytest.raises(KeyboardInterrupt):
        emulate(a, b, tile=(128, 256, 64), policy="data_parallel")
    with ThreadPoolExecutor(1) as later:
        assert torch.get_num_threads() == later.submit(torch.get_num_threads).result() == 2
    torch.set_num_threads(threads)
    assert len(instructions) < 400  # of 800


def test_only_a_long_run_shows_progress(monkeypatch):
    screen, console = io.StringIO(), call.Console
    monkeypatch.setattr(call, "Console", lambda **_: console(file=screen, force_terminal=True))
    monkeypatch.setenv("TERM", "xterm")
    a, b = pair(20, 40, 300, PAIRS["fp8"])
    monkeypatch.setattr(call, "_QUIET_SECONDS", math.inf)
    emulate(a, b)
    monkeypatch.setattr(call, "_QUIET_SECONDS", -1)
    emulate(a, b, progress=False)
    assert not screen.getvalue()
    emulate(a, b, tile=(16, 16, 32), policy="stream_k", workers=4)
    assert "100%" in screen.getvalue()


@pytest.mark.parametrize(
    ("make", "error", "cause"),
    [
        (lambda a: emulate(a, a, "volta"), ValueError, "hopper, ada, ampere, fp32"),
        (lambda a: emulate(a, a, E5M2), TypeError, "Accumulator"),
        (lambda a: emulate(a, a, gpu="h1"), ValueError, "unknown gpu"),
        (lambda a: emulate(a, a, partial_dtype=E4M3), TypeError, "partial_dtype"),
        (lambda a: emulate(a, a, promotion_interval=0), ValueError, "promotion_interval"),
        (lambda a: emulate(a, a, promotion_interval=8, fast_accum=True), ValueError, "fast_accum"),
        (
            lambda a: emulate(a, a, promotion_interval=96, scale_a=torch.ones(256, 2)),
            ValueError,
            "divide 128",
        ),
        (lambda a: emulate(a, a, polcy="gang"), TypeError, "polcy"),
        (lambda a: emulate(a.to("meta"), a.to("meta")), ValueError, "meta"),
        (lambda a: emulate(a, a, out=a.float().requires_grad_()), ValueError, "gradients"),
        (lambda a: TensorCore(0, 13), ValueError, "products"),
        (lambda a: TensorCore(32, 13, 24), ValueError, "sum_bits"),
        (lambda a: TensorCore(32, 13, rounding="up"), ValueError, "toward_zero"),
        (lambda a: Accumulator(torch.float64), TypeError, "dtype"),
    ],
)
def test_bad_input_is_named(make, error, cause):
    with pytest.raises(error, match=cause):
        make(torch.ones(256, 256).to(E4M3))
