"""torch.matmul's shapes, and the matrices that they fold into for one launch.

Sizes may be symbolic, so nothing here branches on the number of rows.
"""

import math
from collections.abc import Mapping, Sequence

from .dtypes import PROMOTION_INTERVAL

Shape = Sequence[int]


def result_shape(a: Shape, b: Shape, activation: object = None) -> tuple[int, ...]:
    """The shape of `matmul`'s result, from those of its operands."""
    a, b = tuple(a), tuple(b)
    if not a or not b:
        raise ValueError(f"{'b' if a else 'a'} must have at least 1 dimension, and has none")
    k, n = _matrix_of_b(b)
    if a[-1] != k:
        raise ValueError(
            f"the shapes do not fit: a is {a} and b is {b}, "
            f"and K is {a[-1]} in one and {k} in the other"
        )
    if activation == "swiglu":
        if n % 2:
            raise ValueError(
                f"swiglu takes b as [gate, up] side by side, so N must be even, not {n}"
            )
        n //= 2
    broadcast = (1,) * (len(b) - max(len(a), 2))
    return (*broadcast, *a[:-1], n) if len(b) > 1 else a[:-1]


def matrix_shapes(shapes: Mapping[str, Shape], activation: object) -> dict[str, Shape]:
    """What to reshape `matmul`'s tensors to, by name. The result's shape is under "out"."""
    a, b = shapes["a"], shapes["b"]
    result = result_shape(a, b, activation)
    for name in ("out", "residual"):
        check_shape(name, shapes.get(name, result), result)
    out = math.prod(a[:-1]), result[-1] if len(b) > 1 else 1
    matrices = {**shapes, "a": (out[0], a[-1]), "b": _matrix_of_b(b), "out": out, "residual": out}
    if len(a) != 2 and "scale_a" in shapes:
        matrices["scale_a"] = _matrix_of_scale_a(shapes["scale_a"], a)
    scale_b = shapes.get("scale_b", ())
    if len(b) != 2 and len(scale_b) == len(b) and math.prod(scale_b[:-2]) == 1:
        matrices["scale_b"] = _matrix_of_b(scale_b)
    return matrices


def check_shape(name: str, shape: Shape, wanted: Shape) -> None:
    if tuple(shape) != tuple(wanted):
        raise ValueError(f"{name} must have shape {tuple(wanted)}, not {tuple(shape)}")


def _matrix_of_b(b: Shape) -> tuple[int, int]:
    if any(size != 1 for size in b[:-2]):
        raise ValueError(
            f"b has shape {tuple(b)}, a batch of matrices, which streamk does not multiply; "
            "only a may have leading dimensions above 1"
        )
    return (b[-2], b[-1]) if len(b) > 1 else (b[0], 1)


def _matrix_of_scale_a(scale: Shape, a: Shape) -> Shape:
    if all(size == 1 for size in scale):
        return scale
    if tuple(scale[:-1]) != tuple(a[:-1]) and not _has_whole_blocks(scale, a):
        raise ValueError(
            f"scale_a has shape {tuple(scale)}. It must have one element, or begin with a's "
            f"{tuple(a[:-1])}. Blocks of 128 rows need 128 to divide the rows of each matrix in a"
        )
    return math.prod(scale[:-1]), scale[-1]


def _has_whole_blocks(scale: Shape, a: Shape) -> bool:
    """Whether `scale` is for blocks of 128 rows, none of which would span two matrices."""
    if len(a) < 2 or len(scale) != len(a) or tuple(scale[:-2]) != tuple(a[:-2]):
        return False
    return math.prod(a[:-2]) == 1 or scale[-2] * PROMOTION_INTERVAL == a[-2]
