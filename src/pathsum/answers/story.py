"""One path of a contrast, with the measured attention that says what each of its steps did."""

from collections.abc import Iterable, Sequence
from itertools import pairwise, starmap
from typing import NamedTuple

import torch

from pathsum.circuits.margins import attention_from
from pathsum.linearised.run import LinearRun
from pathsum.linearised.units import Node, Path

_LEAST_SHIFT = 0.01


class Weights(NamedTuple):
    """The attention that a head gives to one position, in each run."""

    position: int
    prompt: float
    contrast: float


class Step(NamedTuple):
    """For a query, `weights` are those that differ most. Otherwise they are of the position read."""

    node: Node
    weights: list[Weights]


class Story(NamedTuple):
    path: Path
    value: float
    steps: list[Step]


def story_of(run: LinearRun, path: Path, value: float) -> Story:
    return stories_of(run, [(path, value)])[0]


def stories_of(run: LinearRun, paths: Sequence[tuple[Path, float]]) -> list[Story]:
    """For some paths, each with its value."""
    attention = _attention_of(run, (node for path, _ in paths for node in path))

    def step(before: Node, node: Node) -> Step:
        if node.unit.kind != "head":
            return Step(node, [])
        weights = attention[node]
        if node.unit.port != "Q":
            return Step(node, [weights[before.position]])
        skips_bos = run.case.has_bos and len(weights) > 1
        return Step(node, largest_shifts(weights[1:] if skips_bos else weights))

    return [Story(path, value, list(starmap(step, pairwise(path)))) for path, value in paths]


def _attention_of(run: LinearRun, nodes: Iterable[Node]) -> dict[Node, list[Weights]]:
    """Where each head among some nodes looks. It all leaves the device at once."""
    heads = list(dict.fromkeys(node for node in nodes if node.unit.kind == "head"))
    if not heads:
        return {}
    rows = [attention_from(run, *head).T for head in heads]
    on_host = torch.cat(rows).cpu().split([len(row) for row in rows])
    return {
        head: [Weights(position, *both) for position, both in enumerate(row.tolist())]
        for head, row in zip(heads, on_host, strict=True)
    }


def largest_shifts(weights: list[Weights]) -> list[Weights]:
    """The position that gains most and the one that loses most, unless one of them barely moves."""

    def gain(each: Weights) -> float:
        return each.prompt - each.contrast

    extremes = dict.fromkeys([max(weights, key=gain), min(weights, key=gain)])
    first, *other = sorted(extremes, key=lambda each: -abs(gain(each)))
    opposite = [each for each in other if gain(each) * gain(first) < 0]
    noticed = [
        each for each in opposite if abs(gain(each)) >= max(_LEAST_SHIFT, abs(gain(first)) / 5)
    ]
    return sorted([first, *noticed], key=gain, reverse=True)
