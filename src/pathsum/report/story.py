"""A path in words."""

from collections.abc import Iterator

from pathsum.answers.about import AboutTarget
from pathsum.answers.story import Step, Story, Weights
from pathsum.linearised.units import INPUT, TOKEN, Node, Path, Unit
from pathsum.report.blocks import Block, Line, heading
from pathsum.report.lines import place
from pathsum.text import quote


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
