"""torch.matmul's shapes, and the matrices or stacks of them that one launch multiplies.

Sizes may be symbolic, so nothing here branches on the number of rows.
"""

import math
from collections.abc import Mapping, Sequence

from .dtypes import PROMOTION_INTERVAL

Shape = Sequence[int]

_SCALES_AND_BIAS = "scale_a", "scale_b", "bias"


def result_shape(
    a: Shape, b: Shape, activation: object = None, offs: Shape | None = None
) -> tuple[int, ...]:
    """The shape of the result, from those of the operands."""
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
    if offs is not None:
        return (a[0], n) if len(b) == 3 else (offs[0], a[0], n)
    return (*_broadcast(a, b), *a[-2:-1], n) if len(b) > 1 else a[:-1]


def batch_shape(a: Shape, b: Shape) -> tuple[int, ...]:
    """The leading dimensions of the result, if b is a batch. Otherwise a's fold into its rows."""
    return _broadcast(a, b) if any(size != 1 for size in b[:-2]) else ()


def check_groups(a: Shape, b: Shape, offs: Shape) -> None:
    if len(a) != 2 or len(b) != 3:
        raise ValueError(f"a and b must be (T, K) and (G, K, N), not {tuple(a)} and {tuple(b)}")
    check_shape("offs", offs, b[:1])


def matrix_shapes(shapes: Mapping[str, Shape], activation: object) -> dict[str, Shape]:
    """What to reshape the tensors to, by name. The result's shape is under "out".

    Those of a batch keep their leading dimensions.
    """
    a, b = shapes["a"], shapes["b"]
    result = result_shape(a, b, activation, shapes.get("offs"))
    for name in ("out", "residual"):
        check_shape(name, shapes.get(name, result), result)
    if "offs" in shapes:
        return _of_groups(shapes, result)
    if batch := batch_shape(a, b):
        return _of_batch(shapes, batch, result)
    out = math.prod(a[:-1]), result[-1] if len(b) > 1 else 1
    matrices = {**shapes, "a": (out[0], a[-1]), "b": _matrix_of_b(b), "out": out, "residual": out}
    if len(a) != 2 and "scale_a" in shapes:
        matrices["scale_a"] = _matrix_of_scale_a(shapes["scale_a"], a)
    if len(b) == len(scale_b := shapes.get("scale_b", ())) == 1:
        matrices["scale_b"] = _matrix_of_b(scale_b)
    _check_leading(matrices, (), _SCALES_AND_BIAS)
    return matrices


def _of_batch(shapes: Mapping[str, Shape], batch: Shape, result: Shape) -> dict[str, Shape]:
    matrices = {**shapes}
    if len(shapes["a"]) == 1:
        result = (*batch, 1, result[-1])
        vectors = [name for name in ("a", "scale_a") if len(shapes.get(name, ())) == 1]
        matrices |= {name: (1, *shapes[name]) for name in vectors}
    _check_leading(shapes, batch, _SCALES_AND_BIAS)
    return matrices | {"out": result, "residual": result}


def _of_groups(shapes: Mapping[str, Shape], result: Shape) -> dict[str, Shape]:
    matrices = {**shapes, "out": result, "residual": result}
    for name in ("scale_b", "bias"):
        # Rows are groups even if there are K/128 of them, so block scales have three dimensions.
        if len(shape := shapes.get(name, ())) == 2 and len(shapes["b"]) == 3:
            wanted = shapes["offs"][0], shapes["b"][2]
            if shape[0] not in (1, wanted[0]) or shape[1] not in (1, wanted[1]):
                raise ValueError(
                    f"{name} has shape {tuple(shape)}. With 2 dimensions it must be {wanted}, "
                    "a row for each group, or broadcast to that"
                )
            matrices[name] = shape[0], 1, shape[1]
    _check_leading(matrices, shapes["offs"], ("scale_b", "bias"))
    _check_leading(matrices, (), ("scale_a",))
    return matrices


def _check_leading(shapes: Mapping[str, Shape], batch: Shape, names: Sequence[str]) -> None:
    for name in names:
        leading = shapes.get(name, ())[:-2]
        pairs = zip(leading[::-1], (*batch[::-1], *[1] * len(leading)), strict=False)
        if any(size != 1 and size != wanted for size, wanted in pairs):
            raise ValueError(
                f"{name} has shape {tuple(shapes[name])}, whose leading dimensions do not "
                f"broadcast to {tuple(batch)}"
            )


def _broadcast(a: Shape, b: Shape) -> tuple[int, ...]:
    rank = max(len(a), len(b))
    left, right = ((1,) * (rank - max(len(each), 2)) + tuple(each[:-2]) for each in (a, b))
    pairs = list(zip(left, right, strict=True))
    if any(y != 1 and x != y and x != 1 for x, y in pairs):
        raise ValueError(
            f"the batches do not fit: a is {tuple(a)} and b is {tuple(b)}, "
            "whose leading dimensions do not broadcast"
        )
    return tuple(x if y == 1 else y for x, y in pairs)


def check_shape(name: str, shape: Shape, wanted: Shape) -> None:
    if tuple(shape) != tuple(wanted):
        raise ValueError(f"{name} must have shape {tuple(wanted)}, not {tuple(shape)}")


def _matrix_of_b(b: Shape) -> tuple[int, int]:
    return (b[-2], b[-1]) if len(b) > 1 else (b[0], 1)


def _matrix_of_scale_a(scale: Shape, a: Shape) -> Shape:
    if all(size == 1 for size in scale):
        return scale
    if len(scale) == 2 and math.prod(a[:-2]) == 1 and len(a) > 2:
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
