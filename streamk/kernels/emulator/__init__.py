"""The emulator's sums on a GPU, in ordinary FP32 and FP64: no tensor core and no FP8 hardware."""

from .variant import Variant, multiply

__all__ = ["Variant", "multiply"]
