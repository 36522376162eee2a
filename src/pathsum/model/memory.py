"""How much memory runs take, and so how much of each layer they keep.

A run that would take over a third of the free memory is *lean*. It holds each layer's input, and
works one layer at a time out again from that. The answers are the same.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from enum import Enum, auto
from typing import Any, TypeVar

from pathsum.budget import free_memory
from pathsum.model.transformer import Block, Transformer

Found = TypeVar("Found")

# Of the free memory. The question that is asked needs room too.
_SHARE_FOR_ALL, _SHARE_FOR_MIXED = 1 / 3, 1 / 4
_ALWAYS_FITS = 1 << 24


class Keeping(Enum):
    ALL = auto()
    MIXED = auto()  # Beside the inputs: in a long prompt, mixing is most of a layer's work.
    INPUTS = auto()


def keeping_for(weights: Transformer, tokens: int) -> Keeping:
    """For so many tokens in all the runs that are held at once."""
    whole = _held_bytes(weights, tokens, Keeping.ALL)
    if whole < _ALWAYS_FITS or whole < _SHARE_FOR_ALL * (free := free_memory(weights.device)):
        return Keeping.ALL
    fits = _held_bytes(weights, tokens, Keeping.MIXED) < _SHARE_FOR_MIXED * free
    return Keeping.MIXED if fits else Keeping.INPUTS


def run_bytes(weights: Transformer, length: int, runs: int = 1, stacked: int = 0) -> int:
    """The peak of a question about so many runs. Those that are `stacked` are copies of the others."""
    keeping = keeping_for(weights, length * runs)
    held = runs if keeping == Keeping.ALL else runs - stacked
    layer = max((_numbers(weights, block) for block in weights.blocks), default=0)
    working = (2 * runs - stacked) * layer * length * weights.dtype.itemsize
    return _held_bytes(weights, length * held, keeping) + working


def _held_bytes(weights: Transformer, tokens: int, keeping: Keeping) -> int:
    numbers = 0
    for block in weights.blocks:
        mixed = block.mixer.output.shape[0] if keeping == Keeping.MIXED else 0
        numbers += _numbers(weights, block) if keeping == Keeping.ALL else weights.width + mixed
    return numbers * tokens * weights.dtype.itemsize


def _numbers(weights: Transformer, block: Block) -> int:
    """For one token of one run: what a layer leaves behind, and what makes it linear."""
    neurons = block.mlp.neurons.size // weights.width if block.mlp else 0
    return 4 * block.mixer.output.shape[0] + 4 * weights.width + neurons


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
