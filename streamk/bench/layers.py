"""The (N, K) of open models' linear layers, from the sizes in their configurations."""

from collections.abc import Iterator
from typing import NamedTuple


class Layer(NamedTuple):
    n: int
    k: int
    sharded: str = ""  # the dimension that tensor parallelism divides, if any


def _attention(hidden: int, key_value: int) -> list[Layer]:
    return [Layer(hidden + 2 * key_value, hidden, "n"), Layer(hidden, hidden, "k")]


def _mlp(hidden: int, inner: int, gated: bool = True) -> list[Layer]:
    return [Layer((1 + gated) * inner, hidden, "n"), Layer(hidden, inner, "k")]


def _decoder(hidden: int, inner: int, vocabulary: int) -> list[Layer]:
    return [*_attention(hidden, 1024), *_mlp(hidden, inner), Layer(vocabulary, hidden, "n")]


def _classic(hidden: int) -> list[Layer]:
    return [*_attention(hidden, hidden), *_mlp(hidden, 4 * hidden, gated=False)]


_MODELS = {
    "Llama-3-8B": _decoder(4096, 14336, 128256),
    "Llama-3-70B": _decoder(8192, 28672, 128256),
    "Llama-3.1-405B": _decoder(16384, 53248, 128256),
    "Mixtral-8x7B": _decoder(4096, 14336, 32000),
    "Mixtral-8x22B": _decoder(6144, 16384, 32768),
    "DeepSeek-V3": [
        Layer(1536, 7168),
        Layer(24576, 1536, "n"),
        Layer(32768, 512, "n"),
        Layer(7168, 16384, "k"),
        Layer(256, 7168),
        *_mlp(7168, 18432),
        *_mlp(7168, 2048),
        Layer(129280, 7168, "n"),
    ],
    "BERT-base": _classic(768),
    "ViT-L/16": _classic(1024),
    "ViT-H/14": _classic(1280),
}


def _shards() -> Iterator[tuple[int, int]]:
    for layers in _MODELS.values():
        for n, k, sharded in layers:
            for ranks in (1, 2, 4, 8):
                yield (n // ranks if sharded == "n" else n), (k // ranks if sharded == "k" else k)


LAYERS = sorted({(n, k) for n, k in _shards() if n % 128 == 0 and k % 512 == 0})

# The hidden size, an expert's inner size, and the routed experts of a layer.
_MIXTURES = {
    "Mixtral-8x7B": (4096, 14336, 8),
    "DeepSeek-V3": (7168, 2048, 256),
    "Qwen3-30B-A3B": (2048, 768, 128),
    "Mixtral-8x22B": (6144, 16384, 8),
    "Qwen3-235B-A22B": (4096, 1536, 128),
    "Llama-4-Scout": (5120, 8192, 16),
}
EXPERT_LAYERS = [
    (n, k, experts)
    for hidden, inner, experts in _MIXTURES.values()
    for n, k, _ in _mlp(hidden, inner)
]
