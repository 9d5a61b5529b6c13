"""The named activations, on FP32."""

import triton
import triton.language as tl

_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def relu(x):
    return tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def gelu(x):
    half = 0.5 * x
    return tl.fma(half, tl.erf(x * 0.7071067811865476), half)


@triton.jit
def gelu_tanh(x):
    # (1 + tanh(u)) / 2 is the sigmoid of 2u, which keeps its precision in the negative tail.
    slope: tl.constexpr = -2 * 0.7978845608028654 * _LOG2_E
    return x / (1.0 + tl.exp2(x * tl.fma(x * x, slope * 0.044715, slope)))


@triton.jit
def silu(x):
    return x / (1.0 + tl.exp2(x * -_LOG2_E))


# SwiGLU applies its function to the gate. The epilogue multiplies by the other half.
NAMED = {"relu": relu, "gelu": gelu, "gelu_tanh": gelu_tanh, "silu": silu, "swiglu": silu}
