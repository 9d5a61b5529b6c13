"""Bad input is named before anything is written."""

import contextlib
import dataclasses

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from operands import BF16, E4M3, FP16, HAS_GPU, assert_exact, pair
from test_schedulers import scattered
from torch.autograd import forward_ad

import streamk
from streamk import schedulers

A, B = pair(8, 24, 16)
SCHEDULE = schedulers.schedule(8, 24, 16, workers=2)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"a": A.tolist()}, TypeError, "a must be a torch.Tensor"),
        ({"a": A.to_sparse()}, TypeError, "dense"),
        ({"a": A[0, 0]}, ValueError, "a must have at least 1 dimension"),
        ({"a": A[0]}, ValueError, r"out must have shape \(24,\)"),
        ({"b": B.expand(2, 16, 24)}, ValueError, r"out must have shape \(2, 8, 24\)"),
        ({"a": A.expand(3, 8, 16), "b": B.expand(2, 16, 24)}, ValueError, "do not broadcast"),
        ({"scale_b": torch.ones(2, 1, 24)}, ValueError, "do not broadcast"),
        ({"a": A._neg_view()}, TypeError, "does not hold its values"),
        ({"b": B[:15]}, ValueError, r"do not fit.*\(8, 16\).*\(15, 24\)"),
        ({"a": A.double(), "b": B.double()}, TypeError, "a's dtype must be one of.*float64"),
        ({"b": B.int()}, TypeError, "b's dtype"),
        ({"b": B.half()}, TypeError, "one dtype"),
        ({"a": A.float(), "b": B.to(E4M3)}, TypeError, "one dtype"),
        ({"b": B.to("meta")}, ValueError, "one device"),
        ({"a": A[:1].expand(2**31, 16), "out": None}, ValueError, "past the limit"),
        ({"policy": "streamk"}, ValueError, "unknown policy 'streamk'.*auto.*stream_k"),
        ({"policy": ["gang"]}, TypeError, "unknown policy"),
        ({"policy": lambda space, workers: []}, ValueError, "never run"),
        ({"reduction": "sum"}, ValueError, "unknown reduction 'sum'"),
        ({"executor": "cublas"}, ValueError, "unknown executor"),
        ({"executor": "hopper"}, ValueError, "does not run on the CPU"),
        ({"executor": "portable"}, ValueError, "does not run on the CPU"),
        ({"tile": 128}, TypeError, "tile"),
        ({"workers": 0}, ValueError, "workers"),
        ({"workers": True}, TypeError, "workers"),
        ({"splits": 2, "policy": "stream_k"}, ValueError, "splits"),
        ({"fast_accum": "yes"}, TypeError, "fast_accum"),
        ({"schedule": "stream_k"}, TypeError, "must be a Schedule"),
        ({"schedule": schedulers.schedule(8, 24, 17)}, ValueError, "does not fit"),
        ({"schedule": SCHEDULE, "workers": 3}, ValueError, "workers=3 conflicts"),
        ({"schedule": SCHEDULE, "policy": "gang"}, ValueError, "conflicts"),
        ({"scale_a": "2"}, TypeError, "scale_a"),
        ({"scale_a": torch.ones(8)}, ValueError, r"scale_a has shape \(8,\).*\(8, 1\).*\(1, 1\)"),
        ({"scale_b": torch.ones(24, 1)}, ValueError, r"one element; or \(1, 24\), for each column"),
        ({"bias": torch.ones(8)}, ValueError, r"bias must have shape \(24,\) or \(1, 24\)"),
        ({"bias": torch.ones(24).long()}, TypeError, "bias's dtype"),
        ({"bias": torch.ones(24, device="meta")}, ValueError, "one device"),
        ({"bias": 1.0}, TypeError, "bias must be a torch.Tensor"),
        ({"residual": torch.ones(24)}, ValueError, r"residual must have shape \(8, 24\)"),
        ({"activation": "tanh"}, ValueError, "unknown activation 'tanh'.*swiglu"),
        ({"activation": torch.relu}, TypeError, "give an Activation"),
        ({"activation": "swiglu"}, ValueError, r"out must have shape \(8, 12\)"),
        ({"activation": "swiglu", "b": B[:, :23]}, ValueError, "N must be even"),
        ({"activation": streamk.Activation(None, torch.sum)}, TypeError, "shaped like"),
        ({"alpha": torch.ones(())}, TypeError, "alpha must be a number"),
        ({"beta": None}, TypeError, "beta must be a number"),
        ({"scale_out": torch.ones(2)}, ValueError, "scale_out.*one element"),
        ({"scale_b": torch.ones((), dtype=FP16)}, TypeError, "scale_b must be torch.float32"),
        ({"scale_b": torch.ones((), device="meta")}, ValueError, "one device"),
        ({"out_dtype": torch.int8, "out": None}, TypeError, "out_dtype"),
        ({"out_dtype": "torch.float32", "out": None}, TypeError, "out_dtype"),
        ({"out_dtype": FP16}, TypeError, "out_dtype"),
        ({"out": torch.empty(24, 8)}, ValueError, r"out must have shape \(8, 24\)"),
        ({"out": torch.empty(8, 24).double()}, TypeError, "out's dtype"),
        ({"out": torch.empty(8, 24, device="meta")}, ValueError, "one device"),
        ({"out": torch.empty(24).expand(8, 24)}, ValueError, "overlap each other"),
        ({"out": B[:8]}, ValueError, "out overlaps b"),
        ({"a": A.clone().requires_grad_()}, ValueError, "require gradients"),
    ],
)
@pytest.mark.parametrize("route", [contextlib.nullcontext, forward_ad.dual_level])
def test_bad_input(change, error, message, route):
    """Within a dual level, a call takes the longer route that autograd and autocast do."""
    out = torch.full((8, 24), 7.0)
    with route(), pytest.raises(error, match=message):
        streamk.matmul(**{"a": A, "b": B, "out": out, **change})
    assert (out == 7).all()


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
def test_a_gpus_product_never_goes_to_torch():
    with pytest.raises(ValueError, match="executor 'reference' does not run"):
        streamk.matmul(A.cuda(), B.cuda(), executor="reference")
    with pytest.raises(ValueError, match="one device"):
        streamk.matmul(A.cuda(), B)


def test_out_may_interleave_with_an_input_but_not_touch_it():
    both = torch.zeros(8, 40, dtype=BF16)
    a = both[:, :16].copy_(A)
    assert_exact(streamk.matmul(a, B, out=both[:, 16:]), A, B)
    with pytest.raises(ValueError, match="out overlaps a"):
        streamk.matmul(a, B, out=both[:, 15:39])
    out = torch.ones(8, 24)
    with pytest.raises(ValueError, match="out overlaps scale_a"):
        streamk.matmul(A, B, scale_a=out[3, 3], out=out)
    with pytest.raises(ValueError, match="out overlaps residual"):
        streamk.matmul(A, B, residual=out[:1].expand(8, 24), out=out)


@given(st.tuples(*[st.integers(1, 5)] * 2), st.tuples(*[st.integers(0, 8)] * 2))
def test_out_is_refused_exactly_when_it_overlaps_itself(shape, strides):
    a, b = pair(*shape, 4)
    out = torch.empty(100).as_strided(shape, strides)
    if len(torch.arange(100).as_strided(shape, strides).unique()) < out.numel():
        with pytest.raises(ValueError, match="overlap each other"):
            streamk.matmul(a, b, out=out)
    else:
        assert_exact(streamk.matmul(a, b, out=out), a, b)


def test_a_policy_need_not_be_hashable():
    @dataclasses.dataclass
    class Scatter:
        def __call__(self, space, workers):
            return scattered(space, workers)

    assert_exact(streamk.matmul(A, B, policy=Scatter(), tile=[4, 8, 2]), A, B)


def test_autograd_notices_that_out_was_overwritten(executor):
    a, b = pair(8, 24, 16, device=executor.device)
    out = torch.ones(8, 24, device=executor.device)
    loss = (out * torch.ones_like(out, requires_grad=True)).sum()
    executor.matmul(a, b, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
