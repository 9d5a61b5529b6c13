"""Layers that run on `streamk.matmul`, and the conversion of a model to them."""

from .conversion import convert
from .linear import Linear

__all__ = ["Linear", "convert"]
