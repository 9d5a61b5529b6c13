"""The backward pass, held against autograd on the same formula in FP64."""

import pytest
import torch
from operands import BF16, E4M3, FP16, FP32, GRANULARITIES, integers, pair, scales, whole_numbers
from torch.autograd import forward_ad
from torch.nn import functional

import streamk

ACTIVATIONS = {
    None: lambda x: x,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "silu": functional.silu,
    "swiglu": lambda x: functional.silu(x[..., :8]) * x[..., 8:],
    "custom": lambda x: x.relu().square(),
}


def assert_same_gradients(ours, formula, leaves, tolerance=0.0):
    leaves = [each.requires_grad_() for each in leaves]
    doubles = [each.detach().double().requires_grad_() for each in leaves]
    result = ours(*leaves)
    grad = whole_numbers(result.shape, result.dtype, result.device)
    found = torch.autograd.grad(result, leaves, grad)
    wanted = torch.autograd.grad(formula(*doubles), doubles, grad.double())
    for got, exact, leaf in zip(found, wanted, leaves, strict=True):
        atol = tolerance and tolerance * float(exact.abs().max())
        torch.testing.assert_close(got, exact.to(leaf.dtype), rtol=0, atol=atol)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_the_whole_epilogue(executor, name):
    activation = name
    if name == "custom":
        jitted = pytest.importorskip("custom_activations").squared_relu
        activation = streamk.Activation(jitted, ACTIVATIONS[name])
    shapes = (2, 5, 32), (32, 16), (16,), (2, 5, 8 if name == "swiglu" else 16)
    numbers = {"alpha": 0.25, "scale_a": 0.5, "beta": 3, "scale_out": 0.5}
    assert_same_gradients(
        lambda a, b, bias, residual: executor.matmul(
            a, b, bias=bias, residual=residual, activation=activation, **numbers
        ),
        lambda a, b, bias, residual: (ACTIVATIONS[name](a @ b / 8 + bias) + 3 * residual) / 2,
        [whole_numbers(shape, FP16, executor.device) for shape in shapes],
        tolerance=2e-3,
    )


@pytest.mark.parametrize(
    "shapes",
    [[(9,), (9,)], [(9,), (9, 4)], [(2, 3, 9), (9,)], [(3, 9), (1, 9, 4)], [(2, 0, 9), (9, 4)]],
    ids=str,
)
def test_folded_shapes(executor, shapes):
    leaves = [whole_numbers(shape, device=executor.device) for shape in shapes]
    assert_same_gradients(executor.matmul, torch.matmul, leaves)


@pytest.mark.parametrize("granularity", GRANULARITIES[1:])
def test_through_scales(granularity):
    a, b = pair(130, 140, 150, (FP32, FP32))
    (scale_a, each_a), (scale_b, each_b) = (scales(granularity, n, 150) for n in (130, 140))
    options = {"scale_a": scale_a, "scale_b": scale_b.T, "scale_out": torch.full((1, 1), 2.0)}
    assert_same_gradients(
        lambda a, b: streamk.matmul(a, b, **options),
        lambda a, b: 2 * (a * each_a) @ (b * each_b.T),
        [a.clone(), b.clone()],
    )


@pytest.mark.parametrize("granularity", ["tensor", "128x128"])
def test_past_a_frozen_fp8_weight(executor, granularity):
    a, b = pair(4, 130, 144, (BF16, E4M3), device=executor.device)
    scale, each = scales(granularity, 130, 144, executor.device)
    assert_same_gradients(
        lambda a: executor.matmul(a, b, scale_b=scale.T, out_dtype=FP32),
        lambda a: a @ (b.double() * each.T),
        [a.clone()],
    )


def test_options_that_pin_the_forward_shape():
    schedule = streamk.schedulers.schedule(5, 8, 32, tile=(4, 4, 8), workers=3)
    assert_same_gradients(
        lambda a, b: streamk.matmul(a, b, schedule=schedule, activation="swiglu"),
        lambda a, b: ACTIVATIONS["swiglu"](a @ b),
        [torch.randn(5, 32), torch.randn(32, 16)],
        tolerance=1e-5,
    )


def test_an_ignored_residual_has_a_gradient_of_zero():
    assert_same_gradients(
        lambda a, residual: streamk.matmul(a, a.T, residual=residual, beta=0),
        lambda a, residual: a @ a.T + 0 * residual,
        [whole_numbers((4, 8)), whole_numbers((4, 4))],
    )


def test_second_derivatives():
    def penalty(product):
        def of(a, b):
            (grad,) = torch.autograd.grad(product(a, b).sum(), a, create_graph=True)
            return grad

        return of

    assert_same_gradients(
        penalty(lambda a, b: streamk.matmul(a, b, activation="silu")),
        penalty(lambda a, b: functional.silu(a @ b)),
        [torch.randn(5, 12), torch.randn(12, 7)],
        tolerance=1e-5,
    )


def test_no_product_goes_to_torch(kernel_device):
    a, b = (each.requires_grad_() for each in pair(8, 16, 16, device=kernel_device))
    with torch.autograd.profiler.profile() as profile:
        streamk.matmul(a, b, activation="gelu", executor="portable").sum().backward()
    names = {event.name for event in profile.function_events}
    assert "aten::gelu_backward" in names
    assert not names & {"aten::mm", "aten::addmm", "aten::matmul"}


@pytest.mark.parametrize("layout", "RC")
def test_a_gradient_is_laid_out_like_its_operand(layout):
    a, b = (integers((8, 8), layout=layout).clone().requires_grad_() for _ in range(2))
    for grad in torch.autograd.grad(streamk.matmul(a, b).sum(), (a, b)):
        assert grad.stride() == a.stride()


def test_only_what_the_backward_pass_reads_is_kept():
    a, b = torch.ones(4, 8, requires_grad=True), torch.ones(8, 6)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each.shape), id):
        streamk.matmul(a, b, bias=torch.ones(6), residual=torch.ones(4, 6))
    assert kept == [b.shape]


@pytest.mark.parametrize(("alpha", "incoming"), [(2.0**-12, 32.0), (2.0**12, 2.0**-14)])
def test_an_fp16_gradient_is_scaled_before_it_is_rounded(alpha, incoming):
    a, b = torch.ones(4, 8).half().requires_grad_(), torch.ones(8, 2).half()
    c = streamk.matmul(a, b, alpha=alpha, scale_out=1 / alpha)
    c.backward(torch.full_like(c, incoming))
    assert (a.grad == 2 * incoming).all()


def leaf(*shape, dtype=BF16):
    return torch.ones(shape).to(dtype).requires_grad_()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scale_b": leaf(1, 8, dtype=FP32)}, "with respect to scale_b"),
        ({"scale_out": leaf(dtype=FP32)}, "with respect to scale_out"),
        ({"b": leaf(8, 8, dtype=E4M3)}, "b, which is FP8"),
        ({"out_dtype": E4M3}, "its result is FP8"),
        ({"activation": streamk.Activation(None, torch.Tensor.detach)}, "does not follow"),
        ({"activation": streamk.Activation(None, leaf().mul)}, "torch_fn holds"),
    ],
)
def test_a_gradient_is_never_dropped_silently(change, message):
    c = streamk.matmul(**{"a": leaf(4, 8), "b": leaf(8, 8), **change})
    with pytest.raises(NotImplementedError, match=f"cannot be differentiated.*{message}"):
        c.float().sum().backward()


@pytest.mark.parametrize("result", [0, 1])
def test_quantize_refuses_a_backward_pass(result):
    value = streamk.quantize(leaf(4, 8))[result]
    with pytest.raises(NotImplementedError, match="quantize cannot be differentiated"):
        value.float().sum().backward()


@pytest.mark.parametrize("call", [lambda x: streamk.matmul(x, x), streamk.quantize])
def test_other_kinds_of_derivative_say_so(call):
    x = torch.ones(4, 4)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        call(forward_ad.make_dual(x, x))

    @torch.compile(backend="eager")
    def tangent(x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(call(forward_ad.make_dual(x, x))[0]).tangent

    with pytest.raises(NotImplementedError, match="forward-mode"):
        tangent(x)
    with pytest.raises(NotImplementedError, match=r"torch\.func"):
        torch.func.grad(lambda y: call(x)[0].sum() * y)(torch.ones(()))
    with pytest.raises(NotImplementedError, match=r"torch\.func"):
        torch.func.grad(lambda x: call(x)[0].sum())(x)
