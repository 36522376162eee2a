"""How much memory runs take, and so how much of each layer they keep.

A run that would take over a third of the free memory is *lean*. It holds each layer's input, and
works one layer at a time out again from that. The answers are the same.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from pathsum.budget import free_memory
from pathsum.model.transformer import Block, Transformer

Found = TypeVar("Found")

_SHARE_OF_MEMORY = 1 / 3  # The question that is asked needs room too.
_ALWAYS_FITS = 1 << 24


def is_lean(weights: Transformer, tokens: int) -> bool:
    """For so many tokens in all the runs that are held at once."""
    numbers = sum(_numbers(weights, block) for block in weights.blocks)
    whole = numbers * tokens * weights.dtype.itemsize
    return whole > _ALWAYS_FITS and whole > _SHARE_OF_MEMORY * free_memory(weights.device)


def run_bytes(weights: Transformer, length: int, runs: int = 1, stacked: int = 0) -> int:
    """The peak of a question about so many runs. Those that are `stacked` are copies of the others."""
    by_layer = [_numbers(weights, block) for block in weights.blocks]
    held = runs * sum(by_layer)
    if is_lean(weights, length * runs):
        held = (runs - stacked) * len(by_layer) * weights.width
    working = (2 * runs - stacked) * max(by_layer, default=0)
    return (held + working) * length * weights.dtype.itemsize


def _numbers(weights: Transformer, block: Block) -> int:
    """For one token of one run: what a layer leaves behind, and what makes it linear."""
    neurons = block.mlp.neurons.size // weights.width if block.mlp else 0
    return block.mixer.numbers + 4 * weights.width + neurons


class Memo:
    """What has been worked out about each layer. A lean one holds only the latest layer's.

    Nothing in it may refer to its owner, or a run would outlive its last use.
    """

    def __init__(self, *, lean: bool) -> None:
        self.lean = lean
        self._found: dict[int, dict[Hashable, Any]] = {}

    def __call__(self, layer: int, key: Hashable, find: Callable[[], Found]) -> Found:
        if self.lean and layer not in self._found:
            self._found.clear()
        known = self._found.setdefault(layer, {})
        if key not in known:
            known[key] = find()
        return known[key]


class ByLayer(Mapping[int, Found]):
    """Each value is found when it is read."""

    def __init__(self, layers: Sequence[int], find: Callable[[int], Found]) -> None:
        self._layers, self._find = layers, find

    def __getitem__(self, layer: int) -> Found:
        if layer not in self._layers:
            raise KeyError(layer)
        return self._find(layer)

    def __contains__(self, layer: object) -> bool:
        return layer in self._layers

    def __iter__(self) -> Iterator[int]:
        return iter(self._layers)

    def __len__(self) -> int:
        return len(self._layers)
