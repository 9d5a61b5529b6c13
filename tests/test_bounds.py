"""No kernel writes outside its tensors, or reads outside their storage.

Each tensor here fills its allocation. In the interpreter, each load and store is checked. On a GPU
that takes compute-sanitizer (see docs/reliability.md), which is slow, so torch only copies there.
"""

import itertools
from unittest import mock

import numpy as np
import pytest
import torch
from operands import BF16, E4M3, FP32, scaled_pair, whole_numbers
from stacked import assert_equal, by_group, offsets

import streamk
from streamk import dtypes, gpus, resident
from streamk.problem import Matrix


@pytest.fixture
def run(executor):
    """Calls a function on the executor's device, with CPU tensors and for a CPU result."""
    if executor.name == "reference":
        pytest.skip("torch checks its own bounds")
    allocations = []

    def noted(tensor):
        allocations.append(tensor)
        return tensor

    def placed(value):
        if not isinstance(value, torch.Tensor):
            return value
        return noted(value.to(executor.device, copy=True))

    def run(function, *operands, **options):
        options = {name: placed(value) for name, value in options.items()}
        return function(*map(placed, operands), executor=executor.name, **options).cpu()

    if executor.device == "cuda":
        yield run
        return
    from triton.runtime.interpreter import _interpreter as native

    def check(addresses, mask, dtype):
        firsts = addresses[np.broadcast_to(mask, addresses.shape).astype(bool)]
        outside = np.concatenate([firsts, firsts + np.uint64(np.dtype(dtype).itemsize - 1)])
        for tensor in allocations:  # An address below a tensor wraps round to a large offset.
            outside = outside[outside - np.uint64(tensor.data_ptr()) >= tensor.nbytes]
        assert not outside.size, "an address lies in no tensor"

    def load(addresses, mask, other, dtype, unchecked=native.load):
        check(addresses, mask, dtype)
        return unchecked(addresses, mask, other, dtype)

    def store(addresses, values, mask, unchecked=native.store):
        check(addresses, mask, values.dtype)
        return unchecked(addresses, values, mask)

    def noting(function):
        return lambda *arguments: noted(function(*arguments))

    sources = {name: noting(getattr(resident, name)) for name in ("empty", "upload", "counters")}
    with (
        mock.patch.multiple(native, load=load, store=store),
        mock.patch.multiple(resident, **sources),
    ):
        yield run


def operands(m, n, k, dtype=BF16):
    return whole_numbers((m, k), dtype), whole_numbers((n, k), dtype).T


@pytest.mark.parametrize(
    ("shape", "workers"),
    [((1, 1, 1), 1), ((97, 97, 1), 2), ((130, 33, 34), 2), ((129, 129, 449), 7), ((3, 5, 8449), 9)],
    ids=str,
)
def test_odd_edges_with_an_epilogue(run, shape, workers):
    a, b = operands(*shape)
    bias, residual = whole_numbers(shape[1:2]), whole_numbers(shape[:2])
    options = {"policy": "stream_k", "workers": workers, "tile": (128, 128, 64), "out_dtype": FP32}
    c = run(streamk.matmul, a, b, bias=bias, residual=residual, **options)
    assert_equal(c, a.double() @ b.double() + bias + residual)


@pytest.mark.parametrize(
    ("shape", "granularities"),
    [
        ((8352, 48, 128), ("line", "line")),
        ((1, 48, 128), ("line", "line")),
        ((131, 144, 400), ("1x128", "128x128")),
        ((1, 144, 400), ("1x128", "128x128")),
    ],
    ids=str,
)
def test_scales_at_the_edges(run, shape, granularities):
    a, b = operands(*shape, E4M3)
    scales, exact = scaled_pair(a, b, granularities)
    assert_equal(run(streamk.matmul, a, b, workers=5, out_dtype=FP32, **scales), exact)


@pytest.mark.parametrize("sizes", [[0, 70, 1, 0], [5, 0, 0, 70]], ids=str)
def test_groups_with_atomics(run, sizes):
    a, b, offs = whole_numbers((75, 4104)), whole_numbers((4, 40, 4104)).mT, offsets(sizes)
    options = {"reduction": "atomic", "workers": 9, "tile": (128, 128, 64), "out_dtype": FP32}
    assert_equal(run(streamk.grouped_matmul, a, b, offs, **options), by_group(a, b, offs))


@pytest.mark.parametrize("dtype", [torch.int8, torch.int16, torch.int32], ids=str)
def test_a_copy_of_unaligned_rows_ends_with_their_storage(run, dtype):
    from streamk.kernels.repack import Repack

    def copied(storage, blank, start, shape, pitch, executor):
        element = {1: dtypes.FP8, 2: dtypes.BF16, 4: dtypes.FP32}[dtype.itemsize]
        matrix = Matrix(element, shape, (pitch, 1), aligned_start=False)
        copying = Repack([matrix], [1], gpus.H100, storage.device)
        copying.bind(0, [storage[start:].data_ptr()], [blank.data_ptr()])()
        return blank[:, : shape[1]]

    sizes = [((1, 3), 3), ((9, 9), 9), ((3, 513), 515), ((3, 510), 511), ((4, 3), 3), ((4, 21), 0)]
    for start, (shape, pitch) in itertools.product(range(8 // dtype.itemsize), sizes):
        storage = torch.randint(-99, 99, (start + (shape[0] - 1) * pitch + shape[1],), dtype=dtype)
        blank = torch.zeros(shape[0], shape[1] + -shape[1] % (128 // dtype.itemsize), dtype=dtype)
        copy = run(copied, storage, blank, start, shape, pitch)
        assert torch.equal(copy, storage.as_strided(shape, (pitch, 1), start))
