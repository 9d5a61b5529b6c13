"""`convert`: a model's linear layers become streamk's, in place."""

import fnmatch
import functools
import re
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.nn import Module

from .. import dtypes, routes
from ..quantization import Block
from . import readers, weights
from .linear import Linear, checked_settings

Skip = str | Iterable[str] | Callable[[str, Module], bool] | None

_HEADS = ("head", "output", "classifier", "score")
# What torch.compile and DistributedDataParallel put before a model's names.
_WRAPPERS = re.compile(r"^((_orig_mod|module)\.)+")


def convert[Model: Module](
    model: Model,
    dtype: torch.dtype | None = None,
    skip: Skip = None,
    *,
    block: Block = weights.ROWS,
    activations: bool = False,
    **options: Any,
) -> Model:
    """Make each `torch.nn.Linear` in `model` a `streamk.nn.Linear`, and return the model.

    A layer stays the same object, with its hooks and, unless quantised, its parameters. Subclasses
    and layers that are already quantised are left alone. If this raises, nothing has changed.

    Args:
        dtype: an FP8 format to quantise the weights to, for inference.
        skip: the modules to leave as they are, with all that they hold. Names or glob patterns,
            each matching a whole name or its last parts; or a function of a name and its module.
            By default the output head is converted but not quantised.
        block, activations, options: as for `Linear`.
    """
    if not isinstance(model, Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    block = checked_settings(dtype, block, activations, options)
    modules = dict(model.named_modules(remove_duplicate=False))
    skipped = {inner for outer in _skipped(modules, skip) for inner in outer.modules()}
    layers: dict[Any, str] = {
        module: name
        for name, module in modules.items()
        if _is_convertible(module) and module not in skipped
    }
    if not layers:
        warnings.warn("the model has no plain torch.nn.Linear left to convert", stacklevel=2)
    for layer, name in layers.items():
        dtypes.from_torch(f"the dtype of {name or 'the layer'}", layer.weight.dtype, dtypes.WIDE)

    quantized = {}
    if dtype is not None:
        kept = _heads(model, modules) if skip is None else set()
        if exposed := (readers.exposed(modules.values()) - kept) & set(layers):
            names = [name for layer, name in layers.items() if layer in exposed]
            warnings.warn(
                f"{len(names)} layers are left unquantised because other code reads or computes "
                f"their weights: {', '.join(names[:3])}{', ...' * (len(names) > 3)}",
                stacklevel=2,
            )
        kept |= exposed
        chosen = [layer for layer in layers if layer not in kept]
        if sharded := [layers[layer] for layer in chosen if routes.is_dtensor(layer.weight)]:
            raise ValueError(
                f"the weight of {sharded[0] or 'the layer'} is a DTensor; "
                "quantise a model before you parallelise it"
            )
        once = functools.cache(lambda weight: weights.from_wide(weight, dtype, block))
        quantized = {layer: once(layer.weight) for layer in chosen}

    for layer in layers:
        layer.__class__ = Linear
        layer._adopt(quantized.get(layer), activations, options)
    return model


def _is_convertible(module: Module) -> bool:
    """A subclass, or a layer given a forward or FP8 settings of its own, may compute anything."""
    if "forward" in vars(module):
        return False
    if type(module) is Linear:
        return module.weight_scale is None
    is_plain = type(module) is torch.nn.Linear
    return is_plain and not any(hasattr(module, name) for name in Linear.__annotations__)


def _skipped(modules: dict[str, Module], skip: Skip) -> list[Module]:
    if callable(skip):
        return [module for name, module in modules.items() if skip(name, module)]
    patterns = [] if skip is None else [skip] if isinstance(skip, str) else skip
    if not isinstance(patterns, Iterable):
        raise TypeError(f"skip must be names or a function, not {skip!r}")
    skipped = []
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"skip must hold names, not {type(pattern).__name__}")
        names = [name for name in modules if fnmatch.fnmatchcase(f".{name}", f"*.{pattern}")]
        if not names:
            raise ValueError(f"skip names {pattern!r}, which matches no module")
        skipped += [modules[name] for name in names]
    return skipped


def _heads(model: Module, modules: dict[str, Module]) -> set[Module]:
    """Those that the model names as its output head, or that share an embedding's weight."""
    embeddings = {each.weight for each in modules.values() if isinstance(each, torch.nn.Embedding)}
    heads = [
        module
        for name, module in modules.items()
        if _WRAPPERS.sub("", name) in _HEADS
        or name.rpartition(".")[2] == "lm_head"
        or module._parameters.get("weight") in embeddings
    ]
    if callable(declared := getattr(model, "get_output_embeddings", None)):
        heads.append(declared())
    return {inner for head in heads if isinstance(head, Module) for inner in head.modules()}
