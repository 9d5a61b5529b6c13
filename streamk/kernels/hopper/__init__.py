"""The Hopper kernel, in Gluon: one TMA producer and up to three wgmma consumers."""

from .variant import Arguments, Variant

__all__ = ["Arguments", "Variant"]
