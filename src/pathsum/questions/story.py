"""A path in words. In a contrast, the measured attention says what each of its steps did."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch

from pathsum.draw.blocks import Line, TextBlock, heading
from pathsum.linear.margins import attention_from
from pathsum.linear.run import LinearRun
from pathsum.model.cases import GHOST, Case
from pathsum.model.units import Node, Path, Unit
from pathsum.questions.two_runs import Difference, start_sentence
from pathsum.text import unsigned

_LEAST_SHIFT = 0.01
# What a path changes by each port of a Gated DeltaNet head. Any head's gate is told the same way.
_IN_A_MEMORY = {
    "Q": "what {head} looks up in its memory at {at}",
    "K": "the key under which {head} stores {read}, and so what it recalls at {at}",
    "V": "what {head} stores at {read}, and recalls at {at}",
    "W": "how strongly {head} writes {read} to its memory, and so what it recalls at {at}",
    "D": "how much {head} forgets at {read}, and so what it recalls at {at}",
    "G": "how much {head} lets through its gate at {at}",
}


class Weights(NamedTuple):
    """The attention that a head gives to one position, in each run."""

    position: int
    prompt: float
    contrast: float


def stories_of(run: LinearRun, paths: Sequence[tuple[Path, float]]) -> list[list[str]]:
    """Numbered sentences for each of some paths of a contrast, which come with their values."""
    attention = _attention_of(run, (node for path, _ in paths for node in path))
    target, total = "the target", float(run.target.totals)
    if attending := run.target.attending:
        side = "query" if attending.head.port == "Q" else "keys"
        target = f"the log-odds of that attention, by way of the {side} of {attending.head.whole},"
    stories = []
    for path, value in paths:
        sentences = [_start(run, path[0])]
        for before, node in pairwise(path):
            sentences.append(_step(run.case, before, node, attention.get(node, [])))
        sentences.append(f"That {_effect(value, total, target)}.")
        stories.append([f"{number}. {sentence}" for number, sentence in enumerate(sentences, 1)])
    return stories


def story_blocks(story: Sequence[str], title: str, difference: Difference) -> Iterator[TextBlock]:
    yield heading(f"{title}, in words (in brackets, attention {' | '.join(difference.names)})")
    yield from map(Line, story)
    yield Line("")


def _attention_of(run: LinearRun, nodes: Iterable[Node]) -> dict[Node, list[Weights]]:
    """Where each head among some nodes looks. It all leaves the device at once."""
    heads = list(dict.fromkeys(node for node in nodes if attends(run, node.unit)))
    if not heads:
        return {}
    rows = [attention_from(run, *head).T for head in heads]
    on_host = torch.cat(rows).cpu().split([len(row) for row in rows])
    return {
        head: [
            Weights(position, *both)
            for position, both in zip(run.case.every_position, row.tolist(), strict=True)
        ]
        for head, row in zip(heads, on_host, strict=True)
    }


def attends(run: LinearRun, unit: Unit) -> bool:
    """Whether it is a head that has a pattern."""
    return unit.kind == "head" and unit.layer in run.model.weights.attention_layers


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


def frozen_sentence(words: Sequence[str], path: Path, value: float, total: float = 0.0) -> str:
    """Such as: head 7 of layer 10 moves " Mary" to " to", and that lowers the target by 1.557."""
    (source, here), *steps = path
    carried = words[here]
    if source.kind == "mlp":
        carried = f"what {_in_words(source)} wrote at {words[here]}"
    elif source.layer >= 0:
        carried = f"{_in_words(source)} at {words[here]}"
    if not steps:
        return f"with no head on the way, {carried} {_effect(value, total)}"
    clauses = []
    for step, position in steps:
        does = f"reads {carried}" if position == here else f"moves {carried} to {words[position]}"
        clauses.append(f"{_in_words(step)} {does}")
        carried, here = "that", position
    return f"{', '.join(clauses)}, and that {_effect(value, total)}"


def _effect(value: float, total: float, target: str = "the target") -> str:
    return f"{'raises' if value > 0 else 'lowers'} {target} by {unsigned(abs(value), total)}"


def _in_words(unit: Unit) -> str:
    if unit.kind == "mlp":
        return f"the MLP of layer {unit.layer}"
    if unit.number < 0:
        return f"the {unit.kind} of layer {unit.layer}'s dictionary"
    return f"{unit.kind} {unit.number} of layer {unit.layer}"


def _start(run: LinearRun, source: Node) -> str:
    unit, position = source
    at = f"{position}:{run.case.words[position]}"
    if sentence := start_sentence(run, unit, position, at):
        return sentence
    if unit.kind in ("mlp", "neuron"):
        return f"At {at} {_in_words(unit)} writes something else."
    return f"At {at} {_in_words(unit)} differs between the runs."


def _step(case: Case, before: Node, node: Node, attention: list[Weights]) -> str:
    def weights(each: Weights) -> str:
        sides = zip(each[1:], (case.filled, case.contrast or case.ids), strict=True)
        shown = ("no token" if ids[position] == GHOST else f"{weight:.2f}" for weight, ids in sides)
        return f"{each.position}:{case.words[each.position]} ({' | '.join(shown)})"

    unit, position = node
    at = f"{position}:{case.words[position]}"
    if unit.kind != "head":
        return f"That changes what {_in_words(unit)} writes at {at}."
    head = f"head {unit.number} of layer {unit.layer}"
    if unit.port == "G" or not attention:
        source = f"{before.position}:{case.words[before.position]}"
        return f"That changes {_IN_A_MEMORY[unit.port].format(head=head, read=source, at=at)}."
    if unit.port == "Q":
        seen = [each for each in attention[case.has_bos :] if each.prompt or each.contrast]
        shifts = [
            f"{'more' if each.prompt > each.contrast else 'less'} at {weights(each)}"
            for each in largest_shifts(seen or attention)
        ]
        return f"That changes where {head} looks from {at}: {' and '.join(shifts)}."
    read = attention[before.position]
    if unit.port == "K":
        return f"That changes how strongly {head}, at {at}, looks at {weights(read)}."
    if read.position == position:
        return f"{head.capitalize()} reads that at {weights(read)} and keeps it at that position."
    return f"{head.capitalize()} moves that from {weights(read)} to {at}."
