"""The fused epilogue, against formulas written out here."""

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
    PAIRS,
    POLICIES,
    REDUCTIONS,
    exact,
    integers,
    pair,
    scaled_pair,
)
from torch.nn import functional

import streamk
from streamk import testing

FUNCTIONS = {
    "relu": torch.relu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "silu": functional.silu,
    "swiglu": lambda x: functional.silu(x.chunk(2, 1)[0]) * x.chunk(2, 1)[1],
}


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize(
    ("shape", "workers", "policies"),
    [((40, 200, 640), 5, POLICIES), ((128, 384, 8448), 16, ["stream_k"])],
    ids=["few parts", "many parts"],
)
def test_it_runs_once_on_the_whole_sum(executor, shape, workers, policies, reduction):
    a, b = pair(*shape, device=executor.device)
    bias = torch.arange(float(shape[1]), device=a.device) - 100
    residual = integers(shape[:2], FP16, "c", a.device)
    fused = {"alpha": 0.5, "bias": bias, "activation": "relu", "beta": -2, "residual": residual}
    wanted = ((exact(a, b) * 0.5 + bias).relu() - 2 * residual) * 4
    options = {"reduction": reduction, "workers": workers, "tile": (128, 128, 64)}
    for policy in policies:
        c = executor.matmul(a, b, policy=policy, scale_out=4, out_dtype=FP32, **fused, **options)
        assert torch.equal(c, wanted), policy


@pytest.mark.parametrize("activation", FUNCTIONS)
def test_named_activations(executor, activation):
    a, b = pair(70, 144, 200, PAIRS["fp8"], device=executor.device)
    options, product = scaled_pair(a, b, ("line", "line"))
    bias = torch.randn(288, device=a.device, dtype=BF16)[::2]
    options.update(alpha=1 / 8, bias=bias, activation=activation, splits=2, out_dtype=FP32)
    c = executor.matmul(a, b, **options)
    wanted = FUNCTIONS[activation](product / 8 + bias)
    torch.testing.assert_close(c.double(), wanted, rtol=4e-6, atol=4e-6)
    testing.assert_close(c, a, b, executor=executor.name, **options)
    with pytest.raises(AssertionError, match="wrong"):
        testing.assert_close(c, a, b, executor=executor.name, **{**options, "bias": bias.roll(1)})


def test_gelu_is_accurate_everywhere(executor):
    far = torch.logspace(1, 38, 500)
    x = torch.cat([torch.linspace(-10, 10, 3001), far, -far, 1 / far]).to(executor.device)
    a, b = pair(1, len(x), 16, device=executor.device)
    c = executor.matmul(a, b, alpha=0, bias=x, activation="gelu", out_dtype=FP32)[0]
    assert ((c - functional.gelu(x.double())).abs() <= 2.0**-21 * x.abs()).all()


@pytest.mark.parametrize("activation", FUNCTIONS)
def test_activations_keep_nan_and_do_not_overflow(executor, activation):
    a, b = pair(4, 8, 16, device=executor.device)
    bias = torch.tensor([math.nan, 1e30, -1e30, -200, 1, 1, 1, 1], device=a.device)
    c = executor.matmul(a, b, alpha=0, bias=bias, activation=activation, out_dtype=FP32)
    wanted = FUNCTIONS[activation](bias.double().expand(4, 8))
    torch.testing.assert_close(c, wanted.float(), equal_nan=True)


@pytest.mark.parametrize(
    ("dtypes", "layouts", "half"),
    [("bf16", "RR", 136), ("bf16", "RR", 67), ("fp8", "RR", 144), ("bf16xfp8", "RC", 200)],
)
@pytest.mark.parametrize("of_b", ["none", "128x128"])
def test_swiglu_finds_the_second_half_anywhere(executor, dtypes, layouts, half, of_b):
    a, b = pair(20, 2 * half, 260, PAIRS[dtypes], layouts, executor.device)
    options, product = scaled_pair(a, b, ("none", of_b))
    c = executor.matmul(a, b, activation="swiglu", splits=2, out_dtype=FP32, **options)
    torch.testing.assert_close(c.double(), FUNCTIONS["swiglu"](product), rtol=2e-5, atol=1e-6)


def test_the_users_own_activation(executor):
    triton_fn = None
    if executor.name != "reference":
        from custom_activations import squared_relu as triton_fn
    activation = streamk.Activation(triton_fn, lambda x: x.relu_().square())
    a, b = pair(40, 72, 128, device=executor.device)
    options = {"activation": activation, "splits": 2, "out_dtype": FP32}
    c = executor.matmul(a, b, **options)
    assert torch.equal(c, exact(a, b).relu().square())
    testing.assert_close(c, a, b, **options)
    with pytest.raises(TypeError, match=r"@triton\.jit function"):
        streamk.Activation(torch.relu, torch.relu)


def test_out_accumulates_as_its_own_residual(executor):
    a, b = pair(136, 200, 200, device=executor.device)
    out = torch.zeros(136, 200, device=a.device)
    for _ in range(3):
        executor.matmul(a, b, residual=out, out=out, splits=2)
    assert torch.equal(out, 3 * exact(a, b))
    with pytest.raises(ValueError, match="pass a copy"):
        testing.assert_close(out, a, b, residual=out, out=out)
    executor.matmul(a, b, residual=out.fill_(math.nan), beta=0, out=out)
    assert torch.equal(out, exact(a, b))


@pytest.mark.parametrize("dtype", [E4M3, E5M2, *FNUZ])
def test_fp8_output_rounds_saturates_and_keeps_nan(executor, dtype):
    if executor.name == "hopper" and dtype in FNUZ:
        executor = executor._replace(name=None)
    codes = torch.arange(256, dtype=torch.uint8).view(dtype).float()
    values = codes[codes.isfinite()].sort().values
    halfway = (values[1:] + values[:-1]) / 2
    beyond = torch.tensor([1e9, -1e9, math.inf, math.nan, 1e-30])
    row = torch.cat([values, halfway, halfway * 1.001, halfway * 0.999, beyond])
    a, b = pair(3, len(row), 16, device=executor.device)
    options = {"alpha": 0, "bias": row.to(a.device) / 2, "out_dtype": dtype}
    options["scale_out"] = torch.full((1,), 2.0, device=a.device)
    c = executor.matmul(a, b, **options)
    wanted = row.clamp(values[0], values[-1]).to(dtype).float().expand(3, -1)
    torch.testing.assert_close(c.float().cpu(), wanted, rtol=0, atol=0, equal_nan=True)
    testing.assert_close(c, a, b, **options)


def test_with_no_k_there_is_only_the_epilogue(executor):
    a, b = pair(5, 8, 0, device=executor.device)
    bias = torch.arange(8.0, device=a.device) - 4
    c = executor.matmul(a, b, bias=bias, activation="relu", out_dtype=FP32)
    assert torch.equal(c, bias.relu().expand(5, 8))


@pytest.mark.parametrize("function", [torch.sqrt, torch.nn.PReLU()], ids=["sqrt", "prelu"])
def test_the_check_takes_any_fp32_function(function):
    a, b = torch.rand(64, 512).to(E4M3), torch.randn(512, 64).to(E4M3)
    options = {"activation": streamk.Activation(None, function), "out_dtype": FP32}
    with torch.no_grad():
        c = streamk.matmul(a, b, **options)
    testing.assert_close(c, a, b, **options)
    with pytest.raises(AssertionError, match="wrong"):
        testing.assert_close(c + 1, a, b, **options)
