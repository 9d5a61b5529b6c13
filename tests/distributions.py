"""Operands that strain a tolerance in different ways. Each kind gives FP32 (M, K) and (K, N)."""

import torch
from torch import rand, randn


def _half_negated(a, b):
    a = a.clone()
    a[:, a.shape[1] // 2 :] *= -1
    return a, b


def _with_outlier(a, b):
    a[:, 0] *= 80
    b[0] *= 20
    return a, b


def _two_constants(m, n, k):
    half = (torch.arange(k) >= k // 2).long()
    return _half_negated((1 + rand(m, 2))[:, half], (1 + rand(2, n))[half])


def _peaked(m, n, k):
    weights = (3 * randn(m, k)).softmax(1)
    return 400 * weights / weights.amax(1, keepdim=True), rand(k, n)


def _with_sink(m, n, k):
    logits = 0.1 * randn(m, k)
    logits[:, 0] += 9
    weights = logits.softmax(1)
    return 256 * weights / weights.amax(1, keepdim=True), 1 + 0.1 * randn(k, n)


KINDS = {
    "normal": lambda m, n, k: (randn(m, k), randn(k, n)),
    "positive": lambda m, n, k: (rand(m, k), rand(k, n)),
    "cancelling": lambda m, n, k: _half_negated(rand(m, k), rand(k, n)),
    "outlier": lambda m, n, k: _with_outlier(randn(m, k), randn(k, n)),
    "positive outlier": lambda m, n, k: _with_outlier(rand(m, k), rand(k, n)),
    "heavy-tailed": lambda m, n, k: (randn(m, k).exp(), randn(k, n).exp()),
    "skewed": lambda m, n, k: (randn(m, k).exp() - 1.65, rand(k, n)),
    "sparse": lambda m, n, k: (randn(m, k) * (rand(m, k) < 0.02), randn(k, n)),
    "constant": lambda m, n, k: ((1 + rand(m, 1)).repeat(1, k), (1 + rand(1, n)).repeat(k, 1)),
    "two constants": _two_constants,
    "softmax": _peaked,
    "attention sink": _with_sink,
    "subnormal": lambda m, n, k: (rand(m, k), randn(k, n).exp()),
}


def operands(kind, m, n, k, dtype):
    a, b = KINDS[kind](m, n, k)
    if kind == "subnormal":
        a *= 4 * torch.finfo(dtype).eps * torch.finfo(dtype).smallest_normal
    return a.clamp(-448, 448).to(dtype), b.clamp(-448, 448).to(dtype)
