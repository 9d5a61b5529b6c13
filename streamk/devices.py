"""From a torch device to what the planner knows of it."""

import functools

import torch

from .gpus import Gpu

_OLDEST = 80


@functools.cache
def gpu_of(device: torch.device) -> Gpu | None:
    """None for the CPU."""
    if device.type == "cpu":
        return None
    if device.type != "cuda":
        raise ValueError(f"streamk runs on the CPU and on NVIDIA and AMD GPUs, not on {device}")
    gpu = described(device)
    if isinstance(gpu.arch, int) and gpu.arch < _OLDEST:
        raise ValueError(
            f"streamk needs compute capability 8.0, and {gpu.name} has {gpu.arch / 10}"
        )
    return gpu


def described(device: torch.device) -> Gpu:
    """Any GPU, even one too old for the GEMM kernels."""
    return Gpu.from_properties(torch.cuda.get_device_properties(device), bool(torch.version.hip))
