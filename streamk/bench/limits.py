"""The least time that an H100 could take, from its measured ceilings."""

_LAUNCH_US = 2.0
_BYTES_A_US = 3.0e6
# Operations a us: on the tensor cores by operand size, and in FP32 without them.
TENSOR_RATES = {4: 410e6, 2: 800e6, 1: 1550e6}
FP32_RATE = 67e6


def limit_us(operations: int = 0, moved: int = 0, rate: float = TENSOR_RATES[2]) -> float:
    """For one launch, which reads and writes `moved` bytes."""
    return _LAUNCH_US + max(operations / rate, moved / _BYTES_A_US)


def product_limit_us(m: int, n: int, k: int, batch: int = 1, b_itemsize: int = 2) -> float:
    """For BF16 products, whose b may be stored narrower."""
    return limit_us(2 * batch * m * n * k, batch * (2 * m * (k + n) + b_itemsize * k * n))
