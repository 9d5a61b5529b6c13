import triton
import triton.language as tl


@triton.jit
def squared_relu(x):
    return tl.where(x > 0, x * x, 0.0)
