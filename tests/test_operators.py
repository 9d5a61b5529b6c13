"""The registered operators, torch.compile, autocast, and torch's global settings."""

import pytest
import torch
from operands import BF16, E4M3, FP16, FP32, assert_exact, exact, pair, whole_numbers
from test_schedulers import scattered
from torch.fx.experimental.proxy_tensor import make_fx

import streamk
from streamk.operations import Operation

no_recompile = torch._dynamo.config.patch(error_on_recompile=True)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def test_opcheck_of_matmul(executor):
    shapes = {"a": (2, 3, 16), "b": (16, 8), "bias": (8,), "residual": (2, 3, 4)}
    tensors = {
        name: whole_numbers(shape, device=executor.device).requires_grad_()
        for name, shape in shapes.items()
    }
    op = Operation(**tensors, activation="swiglu", alpha=0.125, executor=executor.name)
    torch.library.opcheck(torch.ops.streamk.matmul.default, op[:-1])


@pytest.mark.parametrize(("block", "transposed"), [((1, 128), False), ((-1, -1), True)])
def test_opcheck_of_quantize(kernel_device, block, transposed):
    x = torch.randn(6, 256, device=kernel_device)
    torch.library.opcheck(
        torch.ops.streamk.quantize.default, (x.T if transposed else x, *block, E4M3)
    )


@no_recompile
def test_one_graph_trains_at_every_m(executor):
    def layer(x, weight, bias):
        return executor.matmul(x, weight.T, bias=bias, activation="relu", residual=x, alpha=0.5)

    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    for m in 3, 40:
        shapes = (2, m, 16), (16, 16), (16,)
        leaves = [whole_numbers(each, device=executor.device).requires_grad_() for each in shapes]
        results = [each(*leaves) for each in (compiled, layer)]
        gradients = [torch.autograd.grad(each.sum(), leaves) for each in results]
        torch.testing.assert_close(*results, rtol=0, atol=0)
        torch.testing.assert_close(*gradients, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("mark", "sizes"),
    [("mark_dynamic", (2, 129, 1100)), ("mark_unbacked", (2, 1, 0, 129))],
)
@no_recompile
def test_one_graph_quantizes_at_every_m(mark, sizes):
    layer = streamk.nn.Linear(256, 8, dtype=E4M3, block=(128, 128), activations=True)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    for m in sizes:
        x = torch.randn(m, 256)
        getattr(torch._dynamo.decorators, mark)(x, 0)
        with torch.no_grad():
            assert torch.equal(compiled(x), layer(x))


@no_recompile
def test_inductor_keeps_the_layouts_that_the_operators_give():
    def chain(x, weight):
        q, scale = streamk.quantize(x, block=(1, 128))
        return streamk.matmul(q, weight.T, scale_a=scale, policy="stream_k", tile=(4, 8, 128))

    compiled = torch.compile(chain, fullgraph=True, dynamic=True)
    weight = torch.randn(8, 256).to(E4M3)
    for x in torch.randn(3, 256), torch.randn(9, 256):
        assert torch.equal(compiled(x, weight), chain(x, weight))


def test_a_custom_activation_compiles_and_trains():
    activation = streamk.Activation(None, lambda x: x.relu().square())

    def layer(a, b):
        return streamk.matmul(a, b, activation=activation, residual=a, beta=2, scale_out=0.5)

    leaves = [whole_numbers(shape, FP32).requires_grad_() for shape in [(5, 8), (8, 8)]]
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    results = [each(*leaves) for each in (compiled, layer)]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), leaves) for each in results))


def test_out_is_written_by_a_compiled_call():
    a, b = pair(4, 8, 16)
    out = torch.ones(4, 8)
    accumulate = torch.compile(streamk.matmul, backend="aot_eager", fullgraph=True)
    assert accumulate(a, b, residual=out, out=out) is out
    assert torch.equal(out, exact(a, b) + 1)


def test_a_policy_function_runs_outside_the_graph():
    a, b = pair(8, 24, 16)

    def layer(a):
        return streamk.matmul(a * 2, b, policy=scattered, tile=(4, 8, 2)) / 2

    assert_exact(torch.compile(layer, backend="eager")(a), a, b)
    with pytest.raises(TypeError, match="takes a policy's name"):
        make_fx(layer)(a)


def test_a_compiled_refusal_waits_for_the_backward_pass():
    layer = streamk.nn.Linear(16, 8, dtype=E4M3, activations=True)
    x = torch.randn(4, 16, requires_grad=True)
    y = torch.compile(layer, backend="aot_eager", fullgraph=True)(x)
    assert torch.equal(y, layer(x))
    with pytest.raises(NotImplementedError, match="cannot be differentiated"):
        y.sum().backward()


@pytest.mark.parametrize(
    "trace",
    [
        lambda layer, x: make_fx(layer)(x),
        lambda layer, x: torch.export.export(layer, (x,)).module(),
    ],
    ids=["make_fx", "export"],
)
def test_tracers_see_the_operator(trace):
    layer = streamk.nn.Linear(16, 8).requires_grad_(False)
    traced = trace(layer, torch.zeros(4, 16))
    assert "streamk.matmul" in traced.code
    x = torch.randn(4, 16)
    assert torch.equal(traced(x), layer(x))


def test_an_eager_call_does_not_enter_the_dispatcher():
    a, b = pair(4, 8, 16)
    with torch.autograd.profiler.profile() as profile:
        streamk.quantize(streamk.matmul(a, b))
        streamk.matmul(a, b.requires_grad_()).sum().backward()
        torch.ops.streamk.quantize(a, 1, -1, E4M3)
    names = [event.name for event in profile.function_events]
    assert [name for name in names if name.startswith("streamk::")] == ["streamk::quantize"]


@pytest.mark.parametrize("dtype", [FP16, BF16])
def test_autocast(executor, dtype):
    a, b = pair(4, 8, 16, (FP32, FP32), device=executor.device)
    weight = torch.nn.Parameter(b)
    with torch.autocast(executor.device, dtype):
        c = executor.matmul(a + 2**-13 * (a != 0), weight, out_dtype=FP32)
        assert executor.matmul(a, b.to(E4M3)).dtype == dtype
        assert streamk.plan(a, b).problem.itemsize == 2
        assert streamk.plan(a, b, out=torch.empty_like(c)).problem.itemsize == 4
    assert_exact(c.detach(), a, b)
    c.sum().backward()
    assert_exact(weight.grad, a.T, torch.ones_like(c))


def test_a_compiled_call_follows_autocast():
    compiled = torch.compile(streamk.matmul, backend="aot_eager", fullgraph=True)
    a, b = pair(4, 8, 16, (FP32, FP32))
    assert compiled(a, b).dtype == FP32
    with torch.autocast("cpu", BF16):
        assert compiled(a, b).dtype == BF16


@pytest.fixture
def plans(monkeypatch):
    """Those that the CPU's calls have run."""
    seen = []
    monkeypatch.setattr(streamk.reference, "run", lambda plan, *data: seen.append(plan))
    streamk.direct.prepare_once.cache_clear()
    yield seen
    streamk.direct.prepare_once.cache_clear()
    torch.use_deterministic_algorithms(False)
    torch._C._set_sm_carveout_experimental(None)


def test_deterministic_mode_replaces_atomics(plans):
    a, b = pair(8, 8, 4096)
    for mode in False, True, False:
        torch.use_deterministic_algorithms(mode)
        streamk.matmul(a, b, reduction="atomic")
        assert streamk.plan(a, b, reduction="atomic").reduction == plans[-1].reduction
    assert [plan.reduction for plan in plans] == ["atomic", "fixup", "atomic"]


def test_carved_out_sms_get_no_worker(plans):
    a, b = pair(8, 8, 4096)
    for carveout, workers in (None, None), (32, None), (32, 120), (500, None), (None, None):
        torch._C._set_sm_carveout_experimental(carveout)
        streamk.matmul(a, b, workers=workers)
    assert [plan.workers for plan in plans] == [132, 100, 120, 1, 132]
