"""Where the difference between two models starts: by kind of weight, and by layer."""

from collections import defaultdict
from collections.abc import Iterator
from typing import TypedDict

import torch

from pathsum.draw.blocks import Cell, TextBlock, TextTable, heading
from pathsum.model.units import OWN_WEIGHTS, TOKEN, WEIGHTS
from pathsum.paths.sets import PathSet
from pathsum.paths.through import through_each_unit
from pathsum.questions.result import Row
from pathsum.text import shows_beside

_MLP = "MLP"
# Each kind's words, and the pattern of its paths.
_KINDS = {
    TOKEN.kind: ("the embeddings", "input > ..."),
    "Q": ("the heads' queries", "weights > head:Q > ..."),
    "K": ("the heads' keys", "weights > head:K > ..."),
    "V": ("the heads' values", "weights > head:V > ..."),
    "W": ("the heads' write strengths", "weights > head:W > ..."),
    "D": ("the heads' decays", "weights > head:D > ..."),
    "G": ("the heads' gates", "weights > head:G > ..."),
    "O": ("the heads' outputs", "weights > head:O > ..."),
    _MLP: ("the MLPs", "weights > mlp > ..."),
    WEIGHTS.kind: ("the last norm and the unembedding", "weights"),
}


class StartRow(Row):
    """Its name is its pattern."""

    kind: str
    layer: int | None


class Starts(TypedDict):
    """Only what differs between the models has a row."""

    kinds: list[StartRow]
    layers: list[StartRow]


def starts_of(paths: PathSet) -> Starts:
    found = list(through_each_unit(paths, [TOKEN.kind, WEIGHTS.kind, *OWN_WEIGHTS]))
    values = torch.stack([each.values.sum() for each in found]).tolist() if found else []
    sums = defaultdict[tuple[int, str], float](float)
    for each, value in zip(found, values, strict=True):
        sums[each.layer, each.port or (_MLP if each.layer >= 0 else each.kind)] += value
    kinds = [
        StartRow(pattern, sum(own), kind=words, layer=None)
        for kind, (words, pattern) in _KINDS.items()
        if (own := [value for (_, other), value in sums.items() if other == kind])
    ]
    layers = []
    for layer, kind in sorted(sums, key=lambda key: (key[0], list(_KINDS).index(key[1]))):
        if layer >= 0:
            owner = f"M{layer}" if kind == _MLP else f"L{layer}H*:{kind}"
            layers.append(
                StartRow(f"weights > {owner} > ...", sums[layer, kind], kind=kind, layer=layer)
            )
    return Starts(kinds=kinds, layers=layers)


def starts_blocks(starts: Starts, whole: float) -> Iterator[TextBlock]:
    """`whole` is the sum of all paths, some of which may start at an MLP, an expert or a feature."""
    lines: list[list[Cell]] = [[row.value, row.kind, row.name] for row in starts["kinds"]]
    values = [row.value for row in starts["kinds"]]
    if shows_beside(others := whole - sum(values), whole, *values):
        lines.append([others, "other sources"])
    yield heading("Where the change starts: all paths from each kind of weight")
    yield TextTable(["value", "weights of", "pattern"], lines)
    if not starts["layers"]:
        return
    cells = {(row.layer, row.kind): row.value for row in starts["layers"]}
    kinds = [kind for kind in _KINDS if any(kind == other for _, other in cells)]
    lines = []
    for layer in dict.fromkeys(layer for layer, _ in cells):
        own = [cells.get((layer, kind)) for kind in kinds]
        lines.append([layer, *own, sum(filter(None, own), 0.0)])
    yield heading("The same for the heads and the MLP of each layer")
    yield TextTable(["layer", *kinds, "all"], lines)
