"""Batches of b: one launch, and one schedule over all their tiles."""

import pytest
import torch
from operands import (
    BF16,
    E4M3,
    FP32,
    LAYOUTS,
    PAIRS,
    POLICIES,
    REDUCTIONS,
    assert_exact,
    assert_same_bits,
    exact,
    whole_numbers,
)
from stacked import assert_equal, integer_stack, stack_among_nans, stacked_scales
from test_gradients import assert_same_gradients

import streamk
from streamk import schedulers

SHAPES = [
    ((3, 5, 16), (3, 16, 8)),
    ((5, 16), (3, 16, 8)),
    ((16,), (3, 16, 8)),
    ((1, 5, 16), (2, 3, 16, 8)),
    ((2, 1, 5, 16), (3, 16, 8)),
    ((2, 3, 5, 16), (2, 1, 16, 8)),
    ((3, 1, 16), (3, 16, 1)),
    ((0, 5, 16), (0, 16, 8)),
    ((3, 0, 16), (3, 16, 8)),
    ((3, 5, 0), (3, 0, 8)),
]


@pytest.mark.parametrize("shapes", SHAPES, ids=str)
def test_the_shapes_of_torch_matmul(executor, shapes):
    a, b = (whole_numbers(shape, device=executor.device) for shape in shapes)
    assert_exact(executor.matmul(a, b, out_dtype=FP32), a, b)
    assert streamk.matmul(a.to("meta"), b.to("meta")).shape == exact(a, b).shape
    assert_same_gradients(executor.matmul, torch.matmul, [a, b])


@pytest.mark.parametrize("layouts", [*LAYOUTS, "rc", "SS"])
@pytest.mark.parametrize("names", ["bf16", "fp8"])
def test_layouts_among_nans(executor, names, layouts):
    shapes = (40, 80), (80, 48)
    a, b = map(integer_stack, [3, 3], shapes, PAIRS[names], layouts, [executor.device] * 2)
    out, storage = stack_among_nans(3, (40, 48), FP32, layouts[1], executor.device)
    assert_exact(executor.matmul(a, b, out=out), a, b)
    assert int(storage.isnan().sum()) == storage.numel() - out.numel()


def test_heads_that_share_their_storage(executor):
    """Attention's operands: no single stride leads from one matrix to the next."""
    q, k = (whole_numbers((2, 20, 3, 16), device=executor.device).transpose(1, 2) for _ in "qk")
    out = torch.empty(2, 20, 3, 20, device=executor.device).transpose(1, 2)
    assert_exact(executor.matmul(q, k.mT, out=out), q, k.mT)
    assert_exact(executor.matmul(q[0], k[0].mT, out=out[0]), q[0], k[0].mT)
    shared = k[0, :1].mT.expand(3, 16, 20)
    assert_exact(executor.matmul(q[0], shared, out_dtype=FP32), q[0], shared)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("policy", POLICIES)
def test_one_schedule_spans_the_batch(executor, policy, reduction):
    a, b = (integer_stack(3, shape, device=executor.device) for shape in [(70, 600), (600, 72)])
    options = {"policy": policy, "reduction": reduction, "workers": 5, "out_dtype": FP32}
    assert_exact(executor.matmul(a, b, **options), a, b)
    units = streamk.plan(a, b, executor=executor.name, **options).schedule.units
    assert set(units["problem"]) == {0, 1, 2}
    assert units["row_end"].max() == 70


@pytest.mark.parametrize(
    "granularities",
    [("tensor", "tensor"), ("line", "line"), ("1x128", "128x128"), ("128x128", "1x128")],
    ids=str,
)
def test_each_matrix_has_its_own_scales_bias_and_residual(executor, granularities):
    (count, m, n, k), device = (2, 130, 136, 256), executor.device
    a, b = (
        integer_stack(count, (m, k), E4M3, "R", device),
        integer_stack(count, (k, n), E4M3, "C", device),
    )
    scale_a, each_a = stacked_scales(count, granularities[0], m, k, device)
    scale_b, each_b = stacked_scales(count, granularities[1], n, k, device)
    bias, residual = (integer_stack(count, (rows, n), device=device) for rows in (1, m))
    options = {"scale_a": scale_a, "scale_b": scale_b.mT, "bias": bias, "residual": residual}
    c = executor.matmul(a, b, **options, activation="relu", out_dtype=FP32)
    product = (a.double() * each_a) @ (b.double() * each_b.mT)
    assert_equal(c, (product + bias).relu() + residual)


def test_a_nan_stays_in_its_matrix(executor):
    a, b = (whole_numbers(shape, device=executor.device) for shape in [(3, 9, 700), (3, 700, 8)])
    b[1, 0] = torch.nan
    c = executor.matmul(a, b, policy="stream_k", workers=4, reduction="atomic", out_dtype=FP32)
    assert c[1].isnan().all()
    assert_exact(c[::2], a[::2], b[::2])


def test_gradients_through_the_epilogue(executor):
    shapes = (2, 1, 5, 32), (3, 32, 16), (3, 1, 16), (2, 3, 5, 16)
    scale = 2.0 ** torch.randint(-1, 2, (3, 1, 16), device=executor.device)
    assert_same_gradients(
        lambda a, b, bias, residual: executor.matmul(
            a, b, bias=bias, residual=residual, scale_b=scale, activation="relu"
        ),
        lambda a, b, bias, residual: (a @ b * scale + bias).relu() + residual,
        [whole_numbers(shape, FP32, executor.device) for shape in shapes],
    )


def test_a_batch_of_one_takes_what_a_batch_of_two_does():
    a, b, bias = (
        torch.randn(2, *shape, requires_grad=True) for shape in [(4, 256), (256, 64), (1, 64)]
    )
    options = {"scale_a": torch.rand(4, 1), "alpha": 0.3, "batch_invariant": True}
    scale = torch.rand(2, 1, 1)
    found = []
    for count in 1, 2:
        c = streamk.matmul(
            a[:count], b[:count], bias=bias[:count], scale_b=scale[:count], **options
        )
        found.append((c[0], *torch.autograd.grad(c[0].sum(), (a, bias))))
    assert torch.equal(found[0][0], found[1][0])
    torch.testing.assert_close(*found)


def test_the_plan_shows_what_is_copied():
    a, b = torch.ones(2, 3, 8, 8), torch.ones(3, 8, 8)
    assert "copy       b, whose" in repr(streamk.plan(a, b))
    assert "copy" not in repr(streamk.plan(a[0], b))


def test_one_graph_serves_every_batch(executor):
    torch.compiler.reset()
    compiled = torch.compile(executor.matmul, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for count, m in (2, 5), (7, 3):
            leaves = [
                whole_numbers((count, *s), device=executor.device) for s in [(m, 16), (16, 8)]
            ]
            assert_same_gradients(compiled, torch.matmul, leaves)


def test_the_check_names_the_matrix_and_its_tile():
    a, b = torch.randn(3, 70, 64).bfloat16(), torch.randn(3, 64, 8).bfloat16()
    options = {"tile": (64, 64, 64), "out_dtype": FP32}
    c = streamk.matmul(a, b, **options)
    streamk.testing.assert_close(c, a, b, **options)
    c[2, 65, 3] += 1
    with pytest.raises(AssertionError, match=r"(?s)c\[2, 65, 3\].*tile \(5, 0\)"):
        streamk.testing.assert_close(c, a, b, **options)


def test_the_emulator_follows_the_batch():
    a, b = torch.randn(2, 5, 300).to(BF16), torch.randn(2, 300, 8).to(BF16)
    options = {"policy": "data_parallel", "out_dtype": FP32}
    alone = torch.stack([streamk.emulate(x, y, **options) for x, y in zip(a, b, strict=True)])
    assert_same_bits(streamk.emulate(a, b, **options), alone)


def test_a_ready_schedule_must_span_the_batch():
    a, b = whole_numbers((3, 5, 16)), whole_numbers((3, 16, 8))
    ready = schedulers.schedule(5, 8, 16, (4, 4, 4), workers=5, batch=3)
    assert_exact(streamk.matmul(a, b, schedule=ready, out_dtype=FP32), a, b)
    with pytest.raises(ValueError, match="does not fit this 2 of 5x8x16"):
        streamk.matmul(a[:2], b[:2], schedule=ready)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bias": torch.ones(2, 1, 8)}, r"bias has shape \(2, 1, 8\).*broadcast to \(3,\)"),
        ({"bias": torch.ones(3, 8)}, r"bias must have shape \(8,\)"),
        ({"scale_a": torch.ones(3, 2, 1)}, "scale_a has shape"),
        ({"residual": torch.ones(5, 8)}, r"residual must have shape \(3, 5, 8\)"),
        ({"out": torch.ones(5, 8).expand(3, 5, 8)}, "overlap each other"),
    ],
)
def test_what_does_not_fit_the_batch(options, message):
    with pytest.raises(ValueError, match=message):
        streamk.matmul(torch.ones(3, 5, 16), torch.ones(3, 16, 8), **options)
