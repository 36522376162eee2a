"""One path of a contrast, with the measured attention that says what each of its steps did."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise, starmap
from typing import NamedTuple

import torch

from pathsum.draw.blocks import Block, Line, heading
from pathsum.linear.margins import attention_from
from pathsum.linear.run import LinearRun
from pathsum.model.units import INPUT, TOKEN, Node, Path, Unit
from pathsum.questions.about import AboutTarget, place
from pathsum.text import quote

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


def frozen_sentence(result: AboutTarget, path: Path, value: float) -> str:
    """Such as: head 7 of layer 10 moves " Mary" to " to", and that lowers the target by 1.557."""
    words, (source, here), *steps = result._words, *path
    carried = words[here]
    if source.kind == "mlp":
        carried = f"what {_in_words(source)} wrote at {words[here]}"
    elif source.layer >= 0:
        carried = f"{_in_words(source)} at {words[here]}"
    if not steps:
        return f"with no head on the way, {carried} {_effect(value, 'the target')}"
    clauses = []
    for step, position in steps:
        does = f"reads {carried}" if position == here else f"moves {carried} to {words[position]}"
        clauses.append(f"{_in_words(step)} {does}")
        carried, here = "that", position
    return f"{', '.join(clauses)}, and that {_effect(value, 'the target')}"


def _effect(value: float, target: str) -> str:
    return f"{'raises' if value > 0 else 'lowers'} {target} by {abs(value):.3f}"


def _in_words(unit: Unit) -> str:
    if unit.kind == "mlp":
        return f"the MLP of layer {unit.layer}"
    if unit.number < 0:
        return f"the {unit.kind} of layer {unit.layer}'s dictionary"
    return f"{unit.kind} {unit.number} of layer {unit.layer}"


def story_blocks(result: AboutTarget, story: Story, title: str) -> Iterator[Block]:
    yield heading(f"{title}, in words (in brackets, attention on the prompt | on the contrast)")
    sentences = [_start(result, story.path[0]), *(_step(result, step) for step in story.steps)]
    target = "the target"
    if attending := result._attending:
        side = "query" if attending.head.port == "Q" else "keys"
        target = f"the log-odds of that attention, by way of the {side} of {attending.head.whole},"
    sentences.append(f"That {_effect(story.value, target)}.")
    for number, sentence in enumerate(sentences, 1):
        yield Line(f"{number}. {sentence}")
    yield Line("")


def _start(result: AboutTarget, source: Node) -> str:
    unit, position = source
    if unit in (INPUT, TOKEN) and result.contrast:
        tokens = quote(result.tokens[position]), quote(result.contrast[position])
        return (
            f"At position {position} the prompt has {tokens[0]} where the contrast has {tokens[1]}."
        )
    if unit.kind in ("mlp", "neuron"):
        return f"At {place(result, position)} {_in_words(unit)} writes something else."
    if unit.layer >= 0:
        return f"At {place(result, position)} {_in_words(unit)} differs between the runs."
    return (
        f"At {place(result, position)} the two runs share the work differently among the experts."
    )


def _step(result: AboutTarget, step: Step) -> str:
    def weights(each: Weights) -> str:
        return f"{place(result, each.position)} ({each.prompt:.2f} | {each.contrast:.2f})"

    (unit, position), at = step.node, place(result, step.node.position)
    if unit.kind != "head":
        return f"That changes what {_in_words(unit)} writes at {at}."
    head = f"head {unit.number} of layer {unit.layer}"
    if unit.port == "Q":
        shifts = [
            f"{'more' if each.prompt > each.contrast else 'less'} at {weights(each)}"
            for each in step.weights
        ]
        return f"That changes where {head} looks from {at}: {' and '.join(shifts)}."
    read = step.weights[0]
    if unit.port == "K":
        return f"That changes how strongly {head}, at {at}, looks at {weights(read)}."
    if read.position == position:
        return f"{head.capitalize()} reads that at {weights(read)} and keeps it at that position."
    return f"{head.capitalize()} moves that from {weights(read)} to {at}."
