"""A step of a converted model, against the stock model's."""

import copy
import functools
from collections.abc import Callable

import torch

from ..dtypes import Dtype
from ..nn import convert
from ..torch_dtypes import to_torch
from . import timing
from .checks import check_near
from .classes import Dimensions, Model
from .draws import Step
from .limits import limit_us, product_limit_us
from .llama import Context, Decoder
from .operands import random_matrices
from .results import Result

# Small, as embeddings are, so that the output is the layers' work and not the residual input.
_INPUT_SCALE = 0.02
# By the weights' itemsize. An FP8 weight is off by about 3%, and each layer passes that on.
_TOLERANCES = {2: 0.05, 1: 0.25}


@torch.no_grad()
def time_model(step: Step, setup: Model, device: torch.device) -> Result:
    sizes, rows = setup.dimensions, step.batch * step.tokens
    stock = _stock(sizes, device)
    converted = _converted(stock, setup.weights)
    context = Context.random(sizes, step, device)

    def operands() -> timing.Operands:
        widths = (sizes.hidden, sizes.inner) if setup.only_linear else (sizes.hidden,)
        return tuple(random_matrices((*step, width), device) * _INPUT_SCALE for width in widths)

    def call(model: Decoder) -> Callable[..., object]:
        return _linear_pass(model) if setup.only_linear else lambda x: model(x, *context)

    x, *_ = first = operands()
    check_near(converted(x, *context), stock(x, *context), _TOLERANCES[setup.weights.itemsize])
    read = sum(layer.weight.nbytes for layer in _linear_layers(converted))
    ours = timing.Contender("streamk", call(converted), first, operands, read)
    name = "the stock layers" if setup.only_linear else "the stock model"
    peer = ours._replace(name=name, call=call(stock))
    ours_us, peer_us = timing.compare([ours, peer], setup.eager)

    limit = sum(
        product_limit_us(rows, layer.out_features, layer.in_features, 1, setup.weights.itemsize)
        for layer in _linear_layers(stock)
    )
    if not setup.only_linear:
        limit += limit_us(moved=context.cache.nbytes)
    dtype = f"bf16 x {setup.weights.name}" if setup.weights.is_fp8 else "bf16"
    described = rows, 0, sizes.hidden, dtype, "RC", None, None
    return Result(*described, limit, name, ours_us, peer_us, step._asdict())


@functools.lru_cache(maxsize=1)
def _stock(sizes: Dimensions, device: torch.device) -> Decoder:
    return Decoder(sizes, device)


def _converted(stock: Decoder, weights: Dtype) -> Decoder:
    """A copy of the modules around the same parameters, since `convert` works in place."""
    twin = copy.deepcopy(stock, {id(each): each for each in stock.parameters()})
    return convert(twin, to_torch(weights) if weights.is_fp8 else None)


def _linear_layers(model: Decoder) -> list[torch.nn.Linear]:
    return [each for each in model.modules() if isinstance(each, torch.nn.Linear)]


def _linear_pass(model: Decoder) -> Callable[..., None]:
    """Calls each linear layer in the model's order, on the input that has its width."""
    layers = _linear_layers(model)

    def call(*inputs: torch.Tensor) -> None:
        by_width = {x.shape[-1]: x for x in inputs}
        for layer in layers:
            layer(by_width[layer.in_features])

    return call
