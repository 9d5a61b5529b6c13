"""Operands for batches and groups, and their exact products."""

import itertools
import math

import torch
from operands import BF16, FP32, among_nans, integers, scales


def stack_among_nans(count, shape, dtype, layout, device):
    """As `among_nans`, with NaN between the matrices too."""
    one, storage = among_nans(shape, dtype, layout, device)
    storage = storage.repeat(count)
    strides = (len(storage) // count, *one.stride())
    return storage.as_strided((count, *shape), strides, one.storage_offset()), storage


def integer_stack(count, shape, dtype=BF16, layout="R", device="cpu"):
    view, _ = stack_among_nans(count, shape, dtype, layout, device)
    return view.copy_(torch.randint(-2, 3, view.shape, device=device).to(dtype))


def stacked_scales(count, granularity, lines, k, device):
    """As `scales`, for each matrix of a stack."""
    if granularity == "none":
        return None, 1
    pairs = [scales(granularity, lines, k, device) for _ in range(count)]
    return tuple(torch.stack(each) for each in zip(*pairs, strict=True))


def offsets(sizes, device="cpu"):
    return torch.tensor(list(itertools.accumulate(sizes)), dtype=torch.int32, device=device)


def groups(sizes, n, k, dtypes=(BF16, BF16), layouts="RC", device="cpu", spare=0):
    """a, b and offs. The rows past the groups, and the weights of empty ones, are NaN."""
    a = integers((sum(sizes) + spare, k), dtypes[0], layouts[0], device)
    b = integer_stack(len(sizes), (k, n), dtypes[1], layouts[1], device)
    nan = torch.tensor(math.nan, device=device)
    a[sum(sizes) :] = nan.to(a.dtype)
    for number in (i for i, size in enumerate(sizes) if not size):
        b[number] = nan.to(b.dtype)
    return a, b, offsets(sizes, device)


def by_group(a, b, offs, finish=lambda product, number, rows: product):
    """In FP64, with zeros past the last group."""
    spans = itertools.starmap(slice, itertools.pairwise([0, *offs.tolist()]))
    parts = [finish(a[rows].double() @ b[i].double(), i, rows) for i, rows in enumerate(spans)]
    rows = torch.cat(parts)
    return torch.cat([rows, rows.new_zeros(len(a) - len(rows), rows.shape[1])])


def assert_equal(c, wanted, note=None):
    wanted = wanted.to(FP32).to(c.dtype)
    torch.testing.assert_close(c, wanted, rtol=0, atol=0, msg=lambda m: f"{note}: {m}")
