"""torch.matmul's shapes, folded into one launch."""

import pytest
import torch
from operands import BF16, E4M3, FP32, assert_exact, exact, pair, scales, whole_numbers

import streamk
from streamk import calls, folding


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((16,), (16,)),
        ((16,), (16, 8)),
        ((5, 16), (16,)),
        ((2, 5, 16), (16,)),
        ((2, 3, 5, 16), (16, 8)),
        ((16,), (1, 1, 16, 8)),
        ((5, 16), (1, 16, 8)),
        ((2, 5, 16), (1, 1, 16, 8)),
        ((2, 0, 16), (16, 8)),
        ((2, 5, 0), (0, 8)),
    ],
    ids=str,
)
def test_the_shapes_of_torch_matmul(executor, a, b):
    a, b = (whole_numbers(shape, device=executor.device) for shape in (a, b))
    assert_exact(executor.matmul(a, b, out_dtype=FP32), a, b)
    on_meta = streamk.matmul(a.to("meta"), b.to("meta"))
    assert on_meta.shape == folding.result_shape(a.shape, b.shape) == exact(a, b).shape


STACKS = {
    "dense": lambda shape, **how: whole_numbers(shape, **how),
    "padded": lambda shape, **how: whole_numbers((*shape[:2], 41), **how)[..., 1 : shape[2] + 1],
    "sliced": lambda shape, **how: whole_numbers((2, 7, shape[2]), **how)[:, 1:6],
    "permuted": lambda shape, **how: whole_numbers(shape[::-1], **how).permute(2, 1, 0),
}


@pytest.mark.parametrize("layout", STACKS)
def test_every_tensor_follows_the_leading_dimensions(executor, layout):
    def stack(columns, dtype):
        return STACKS[layout]((2, 5, columns), dtype=dtype, device=executor.device)

    a, scale_a, out = stack(32, BF16), stack(1, FP32), stack(8, FP32)
    b = whole_numbers((32, 8), device=executor.device)
    wanted = exact(a, b) * scale_a + out
    assert executor.matmul(a, b, scale_a=scale_a, residual=out, out=out) is out
    assert torch.equal(out, wanted)


@pytest.mark.parametrize("granularity", ["1x128", "128x128"])
def test_block_scales_follow_the_leading_dimensions(executor, granularity):
    a, b = pair(256, 8, 256, (E4M3, E4M3), device=executor.device)
    scale, each = scales(granularity, 256, 256, executor.device)
    stacked = a.unflatten(0, (2, -1))
    c = executor.matmul(stacked, b, scale_a=scale.unflatten(0, (2, -1)), out_dtype=FP32)
    assert torch.equal(c, exact(a.double() * each, b).view(2, 128, 8))


def test_vectors_take_vectors_of_block_scales(executor):
    a, b = (whole_numbers((256,), device=executor.device) for _ in range(2))
    scale = torch.tensor([1.0, 4.0], device=executor.device)
    each = scale.repeat_interleave(128)
    c = executor.matmul(a, b, scale_a=scale, scale_b=scale, out_dtype=FP32)
    assert_exact(c, a * each, b * each)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scale_a": torch.ones(4, 1)}, r"begin with a's \(128, 4\)"),
        ({"scale_a": torch.ones(4, 128, 1)}, "begin with a's"),
        ({"scale_a": torch.ones(128, 1, 1)}, "128 to divide the rows"),
        ({"residual": torch.ones(512, 8)}, r"residual must have shape \(128, 4, 8\)"),
        ({"out": torch.ones(4, 8).expand(128, 4, 8)}, "overlap each other"),
        ({"out": torch.ones(4096).as_strided((128, 4, 8), (8, 8, 1))}, "overlap each other"),
    ],
)
def test_what_does_not_fold(options, message):
    with pytest.raises(ValueError, match=message):
        streamk.matmul(torch.ones(128, 4, 16), torch.ones(16, 8), **options)


def test_a_plan_is_of_the_folded_problem():
    a, b, residual = torch.randn(2, 5, 16), torch.randn(16, 8), torch.randn(2, 5, 4)
    plan, inputs = calls.plan_with_inputs(a, b, activation="swiglu", residual=residual)
    assert (plan.problem.m, plan.problem.n, plan.problem.k) == (10, 4, 16)
    assert torch.equal(inputs.a, a.view(10, 16))
    assert torch.equal(inputs.residual, residual.view(10, 4))


@pytest.mark.parametrize("block", [None, (1, -1), (1, 128), (2, 64)], ids=str)
def test_quantize_takes_leading_dimensions(block):
    x = torch.randn(3, 4, 256)
    q, scale = streamk.quantize(x, block=block)
    flat_q, flat_scale = streamk.quantize(x.view(12, 256), block=block)
    assert torch.equal(q.float(), flat_q.float().view(x.shape))
    assert torch.equal(scale, flat_scale.unflatten(0, (3, -1)) if block else flat_scale)


@pytest.mark.parametrize("block", [(3, 128), (-1, 1)], ids=str)
def test_a_block_may_not_span_matrices(block):
    with pytest.raises(ValueError, match="would span its matrices"):
        streamk.quantize(torch.ones(3, 4, 256), block=block)
