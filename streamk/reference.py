"""The executor for CPU tensors: the schedule run unit by unit in PyTorch."""

import torch

from .schedulers import Schedule


def run(
    schedule: Schedule,
    a: torch.Tensor,
    b: torch.Tensor,
    out: torch.Tensor,
    scale_a: float | torch.Tensor,
    scale_b: float | torch.Tensor,
) -> None:
    """Partials are summed in the fixup order, which is also one that atomics could take."""
    tile_m, tile_n, tile_k = schedule.tile
    scale = _as_fp32(scale_a) * _as_fp32(scale_b)
    fields = ["tile_m", "tile_n", "k_begin", "row_end", "depth_end", "parent"]
    # What a unit gathers comes before it in the table, highest rank first.
    published: dict[int, list[torch.Tensor]] = {}
    for index, unit in enumerate(schedule.units[fields].tolist()):
        row, column, step, row_end, depth_end, parent = unit
        rows, columns = slice(row * tile_m, row_end), slice(column * tile_n, (column + 1) * tile_n)
        depth = slice(step * tile_k, depth_end)
        # FP64 is out of reach of autocast and of torch's matmul precision setting.
        total = (a[rows, depth].double() @ b[depth, columns].double()).float()
        for partial in reversed(published.pop(index, [])):
            total += partial
        if parent >= 0:
            published.setdefault(parent, []).append(total)
        else:
            out[rows, columns] = total * scale


def _as_fp32(scale: float | torch.Tensor) -> torch.Tensor:
    return torch.as_tensor(scale, dtype=torch.float32, device="cpu").reshape(())
