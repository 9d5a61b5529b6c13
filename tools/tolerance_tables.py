"""Print the tables of docs/numerics.md: `python -m tools.tolerance_tables`, from the root."""

import math

import torch

from streamk import emulate, testing
from tests.distributions import operands

FP16, BF16, FP32, E4M3 = torch.float16, torch.bfloat16, torch.float32, torch.float8_e4m3fn
SIDE, STEP, DEEPEST = 256, 64, 2**18
NAMES = {FP16: "FP16", BF16: "BF16", FP32: "FP32", E4M3: "e4m3"}


def composable_kernel(
    k: int, workers: int, dtype: torch.dtype, out_dtype: torch.dtype, exact: torch.Tensor
) -> torch.Tensor:
    """The error that its GEMM examples allow."""
    of_input, of_output, of_sum = (torch.finfo(each).eps / 2 for each in (dtype, out_dtype, FP32))
    of_worker = max(of_input, of_output, math.ceil(k / workers) * of_sum)
    of_partials = workers * of_output
    atol = exact.max() * max(of_worker / workers, of_partials)
    return max(of_worker, of_partials) * exact.abs() + atol


def compared(
    dtype: torch.dtype, out_dtype: torch.dtype, k: int, workers: int, kind: str
) -> list[str]:
    a, b = operands(kind, SIDE, SIDE, k, dtype)
    exact, sizes = a.double() @ b.double(), testing.magnitudes(a, b)
    error = (emulate(a, b, splits=workers, out_dtype=out_dtype) - exact).abs().max()

    def ours(**options: object) -> torch.Tensor:
        rtol, atol = testing.tolerance(
            k, dtype, out_dtype, workers_per_tile=workers, longest_unit=k // workers, **options
        )
        return rtol * exact.abs() + atol

    allowed = [
        ours(magnitude=sizes),
        ours(magnitude=sizes.total),
        ours(magnitude=sizes.total, worst_case=True),
        composable_kernel(k, workers, dtype, out_dtype, exact),
    ]
    figures = [float(each.median()) for each in (error, *allowed)]
    rounded = [f"{float(f'{figure:.2g}'):,g}" for figure in figures]
    label = f"{NAMES[dtype]} to {NAMES[out_dtype]}"
    return [label, kind, f"{k:,}", str(workers), *rounded, f"{figures[-1] / figures[1]:.1f}"]


def deepest_catch(dtype: torch.dtype, out_dtype: torch.dtype, fast: bool, kind: str) -> str:
    """K doubles until a lost or a doubled step passes in a tile of 16 x 32."""
    options = {"policy": "data_parallel", "fast_accum": fast}
    k = 2 * STEP
    while k <= DEEPEST:
        a, b = operands(kind, 16, 32, k, dtype)
        lost, doubled = torch.arange(STEP, k), torch.cat([torch.arange(STEP), torch.arange(k)])
        for depth in lost, doubled:
            left, right = a.float()[:, depth].to(dtype), b.float()[depth].to(dtype)
            c = emulate(left, right, out_dtype=out_dtype, **options)
            try:
                testing.assert_close(c, a, b, **options)
            except AssertionError:
                continue
            return f"{k // 2:,}"
        k *= 2
    return f"{DEEPEST:,} or more"


def show(headings: list[str], rows: list[list[str]]) -> None:
    lines = ["| " + " | ".join(row) + " |" for row in [headings, *rows]]
    print(lines[0], "|---" * len(headings) + "|", *lines[1:], "", sep="\n")


def main() -> None:
    torch.manual_seed(0)
    cases = [
        (E4M3, FP32, k, workers) for k, workers in [(1024, 1), (4096, 1), (16384, 1), (4096, 4)]
    ]
    cases += [(FP16, FP32, 4096, 4), (BF16, FP32, 4096, 4)]
    bounds = ["Ours", "Magnitude only", "Worst case", "CK", "CK / ours"]
    show(
        ["Dtypes", "Data", "K", "Workers", "Error", *bounds],
        [compared(*case, kind) for case in cases for kind in ("normal", "positive")],
    )
    kinds = ["normal", "positive", "cancelling"]
    sums = [(FP16, FP32), (FP16, FP16), (BF16, BF16), (E4M3, FP32), (E4M3, BF16)]
    show(
        ["Dtypes", *map(str.capitalize, kinds)],
        [
            [f"{NAMES[dtype]} to {NAMES[out]}" + ", `fast_accum`" * fast]
            + [deepest_catch(dtype, out, fast, kind) for kind in kinds]
            for dtype, out, fast in [(*each, False) for each in sums] + [(E4M3, FP32, True)]
        ],
    )


if __name__ == "__main__":
    main()
