"""Tensor-core arithmetic written plainly in NumPy, for the emulator to be held against."""

import numpy as np
import torch

# Products in an instruction, fraction bits kept when they are aligned, and bits kept in the sum.
MODELS = {
    ("hopper", 1): (32, 13, 13),
    ("ada", 1): (16, 13, 13),
    ("hopper", 2): (16, 25, 23),
    ("ada", 2): (8, 24, 23),
}


def exponents(values, lowest):
    return np.where(values == 0, -1000, np.maximum(np.frexp(values)[1] - 1, lowest))


def truncate(values, exponent):
    return np.ldexp(np.trunc(np.ldexp(values, -exponent)), exponent)


def product(a, b, gpu, fast_accum=False):
    """a @ b in FP32 as one worker sums it, promoted every 128 elements for FP8."""
    count, aligned_bits, sum_bits = MODELS[gpu, a.element_size()]
    lowest = int(np.log2(torch.finfo(a.dtype).smallest_normal))
    promote = a.element_size() == 1 and not fast_accum
    x, y = a.double().numpy()[:, None], b.double().numpy().T[None]
    ex, ey = exponents(x, lowest), exponents(y, lowest)
    total = np.zeros((a.shape[0], b.shape[1]), np.float32)
    chain = np.zeros(total.shape)
    for start in range(0, a.shape[1], count):
        part = np.s_[..., start : start + count]
        largest = np.maximum((ex[part] + ey[part]).max(-1), exponents(chain, -126))
        terms = np.concatenate([x[part] * y[part], chain[..., None]], -1)
        chain = truncate(terms, largest[..., None] - aligned_bits).sum(-1)
        chain = truncate(chain, exponents(chain, -126) - sum_bits)
        if promote and (start + count) % 128 == 0:
            total, chain = total + chain.astype(np.float32), np.zeros_like(chain)
    return torch.from_numpy(total + chain.astype(np.float32))
