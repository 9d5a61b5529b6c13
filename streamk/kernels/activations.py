"""The named activations, on FP32."""

import triton
import triton.language as tl

_LOG2_E = tl.constexpr(1.4426950408889634)
# A polynomial, highest power first, fitted to log2 of the normal distribution's tail beyond |x|.
# It gives the tail to within 6e-8, and falls without end.
_LOG2_TAIL = tl.constexpr(
    (
        *(-7.961723e-07, 1.473312e-05, -7.1663446e-05, -0.00039906593),
        *(0.0073768753, -0.052686557, -0.45915622, -1.1511097, -1.0),
    )
)


@triton.jit
def relu(x):
    return tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def gelu(x):
    # erf branches, and an unrolled epilogue then takes several times as long.
    size, exponent = tl.abs(x), _LOG2_TAIL[0]
    for i in tl.static_range(1, len(_LOG2_TAIL.value)):
        exponent = tl.fma(exponent, size, _LOG2_TAIL[i])
    tail = tl.exp2(exponent)
    return x * tl.where(x < 0, tail, 1.0 - tail)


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
