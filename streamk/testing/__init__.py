"""Tolerances that know how a product was scheduled, and an assertion that uses them."""

from .bounds import tolerance
from .compare import assert_close
from .sizes import magnitudes

__all__ = ["assert_close", "magnitudes", "tolerance"]
