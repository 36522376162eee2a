"""Neurons and features in a linear run: as steps, as sources, and as the target.

One map takes the stream to a part of a sublayer, and another takes that part to what it adds to the
stream. Neurons, dictionaries and covectors are all built from those two.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from pathsum.dictionaries.dictionary import Code, Dictionary, code_of
from pathsum.errors import PathsumError
from pathsum.linear.branches import Basis, Branch, InPlace
from pathsum.linear.building import Lineariser
from pathsum.linear.run import LinearRun
from pathsum.linear.secants import change
from pathsum.linear.stages import Linearised, Measured, Moment, Phase, Rules, Source, Stage
from pathsum.linear.targets import Target, exact
from pathsum.model.forward import activation
from pathsum.model.linear import Linear
from pathsum.model.maps import At, Chain, Map
from pathsum.model.transformer import Transformer
from pathsum.model.units import (
    ADDED,
    DIVIDED,
    MIDDLE,
    NEURONS,
    NORMED,
    UNNORMED,
    Unit,
    Units,
    in_words,
    neurons_of,
)


def moment_of(part: Unit, weights: Transformer) -> Moment:
    """The stage in which a part is written."""
    kind, layer, *_ = part
    if kind == "stream":
        return Moment(layer, Phase.ENTERING)
    if kind == MIDDLE:
        return Moment(layer, Phase.MIDDLE)
    beside_heads = kind == "head" or weights.blocks[layer].parallel
    return Moment(layer, Phase.HEADS if beside_heads else Phase.MLP)


def mlp_reader(rules: Rules, part: Unit) -> Map:
    """From the stream that an MLP reads to a part within it."""
    _, layer, _, port = part
    trace = rules.trace.mlps[layer]
    if port == DIVIDED:
        return rules.norm(trace.weights.norm.bare.freeze(trace.stream))
    norm = rules.norm(trace.norm)
    if port == NORMED:
        return norm
    hidden = Chain(norm, rules.activations(layer))
    if port == NEURONS:
        return hidden
    out_norm = None if port == UNNORMED else rules.norm(trace.out_norm)
    return Chain(hidden, rules.trace.weights.neurons(layer).output, out_norm)


def neuron_branch(rules: Rules, layer: int) -> Linearised:
    """An MLP whose units are its neurons. As with the whole MLP, its biases are on no step."""
    part = neurons_of(layer)
    reader = mlp_reader(rules, part)

    def brought(at: At) -> Tensor:
        hidden = rules.neurons(layer)[at]
        bias = rules.offset(reader, at)
        return (hidden if bias is None else hidden - bias).unsqueeze(-1)

    units = Units("neuron", layer, rules.trace.weights.neurons(layer).count)
    branch = Branch(units, 1, reader, InPlace(len(rules.positions)), rules.writer(part))
    return Linearised(branch, (), Measured(brought, brought))


class Detail(NamedTuple):
    """The layers whose MLPs leave the wire to be steps, and those that are taken neuron by neuron.

    `cuts` has, for neurons, features and heads, the numbers before which a basis is to be parted.
    """

    steps: Collection[int] = ()
    neurons: Collection[int] = ()
    cuts: Mapping[tuple[str, int], Collection[int]] = {}


def in_detail(run: LinearRun, detail: Detail) -> LinearRun:
    """The same run in finer detail: MLPs as steps, MLPs as neurons, or a basis as several sources.

    The sum of all paths stays the same. Only the ways to tell them apart grow, so detail is added
    just where a question names something, and costs nothing more elsewhere.
    """
    measured, linearise = dict(run.measured), Lineariser(run.rules)

    def finer(branch: Branch) -> Branch:
        if branch.units.kind != "mlp" or branch.units.layer not in detail.neurons:
            return branch
        neurons, _, measured[neurons] = linearise(
            partial(neuron_branch, run.rules), branch.units.layer
        )
        return neurons

    def open_stage(stage: Stage) -> Stage:
        steps, wire = tuple(map(finer, stage.steps)), stage.wire and finer(stage.wire)
        if wire and wire.units.kind != "stream" and stage.layer in detail.steps:
            steps, wire = (*steps, wire), None
        sources = tuple(
            piece
            for source in stage.sources
            for finest in _by_neuron(run, source, stage, detail)
            for piece in _parted(finest, detail)
        )
        same = (steps, wire, sources) == (stage.steps, stage.wire, stage.sources)
        return stage if same else replace(stage, steps=steps, wire=wire, sources=sources)

    stages = tuple(map(open_stage, run.every_stage))
    if stages == run.every_stage:
        return run
    return replace(run, every_stage=stages, measured=measured if run.measured else {})


def _by_neuron(run: LinearRun, source: Source, stage: Stage, detail: Detail) -> Iterator[Source]:
    """In view source, an MLP's output is its neurons'. Its output bias keeps the MLP's own name."""
    unit, rules = source.unit, run.rules
    done = any(other.unit.kind == "neuron" for other in stage.sources)
    if unit.kind != "mlp" or unit.layer not in detail.neurons or done:
        yield source
        return
    part, output = neurons_of(unit.layer), run.trace.weights.neurons(unit.layer).output
    amounts = rules.neurons(unit.layer)
    numbers = torch.arange(amounts.shape[-1], device=run.device)
    basis = Basis(numbers, amounts, output, rules.writer(part.at(UNNORMED)), len(numbers))
    yield Source.of_basis(Unit("neuron", unit.layer, 0), basis)
    yield from (replace(bias, unit=unit) for bias in rules.biases(rules.writer(part)))


def _parted(source: Source, detail: Detail) -> Iterator[Source]:
    """Each range of a basis is a source, known by its first number."""
    unit, basis = source.unit, source.basis
    cuts = detail.cuts.get(((unit.owner or unit).kind, unit.layer), ())
    inside = [cut for cut in cuts if basis and unit.number < cut < basis.stop]
    if basis is None or not inside:
        yield source
        return
    for first, stop in pairwise(sorted({unit.number, *inside, basis.stop})):
        yield Source.of_basis(unit._replace(number=first), basis.within(first, stop))


def with_dictionaries(run: LinearRun, dictionaries: Sequence[Dictionary]) -> LinearRun:
    """Each dictionary's features take the place of what it reconstructs.

    Paths start at its features, at its offset, and at its error: what it fails to reconstruct.
    Those three add up to the real vector, so the sum of all paths is unchanged.
    """
    if not dictionaries:
        return run
    codes = tuple(code_of(dictionary, run.trace) for dictionary in dictionaries)
    stages = {stage.moment: stage for stage in run.every_stage}
    for code in codes:
        part = code.dictionary.writes
        moment = moment_of(part, run.model.weights)
        stage = stages.get(moment, Stage(moment.layer, phase=moment.phase))
        stages[moment] = _standing_in(stage, part.kind, _sources(run.rules, code))
        if part.kind == "head":
            stages.pop(Moment(part.layer, Phase.LENT), None)
        if part.is_stream:
            _check_nothing_passes(code.dictionary, moment, run)
    return replace(run, every_stage=tuple(stages[each] for each in sorted(stages)), codes=codes)


def _check_nothing_passes(dictionary: Dictionary, moment: Moment, run: LinearRun) -> None:
    for stage in run.stages:
        if stage.reads_at and stage.reads_at < moment < stage.moment:
            raise PathsumError(
                f"{dictionary.name} stands for {in_words(dictionary.writes)}, but paths go round that: "
                f"layer {stage.layer} uses the keys and values of layer {stage.reads_at.layer}. Use a "
                "dictionary of an earlier stream."
            )


def _sources(rules: Rules, code: Code) -> tuple[Source, ...]:
    layer, onward = code.dictionary.layer, rules.writer(code.dictionary.writes)
    amounts = rules.explained(code.activations * code.scales)
    basis = Basis(
        code.numbers, amounts, Linear(code.directions), onward, code.dictionary.size, sparse=True
    )
    return (
        Source.of_basis(Unit("feature", layer, 0), basis),
        Source.of(Unit("offset", layer), onward.forward(rules.explained(code.offsets))),
        Source.of(Unit("error", layer), onward.forward(rules.explained(code.errors))),
        *rules.biases(onward),
    )


def _standing_in(stage: Stage, kind: str, sources: tuple[Source, ...]) -> Stage:
    """A stage with these sources in place of its heads or its MLP, and of their own sources."""
    steps = tuple(branch for branch in stage.steps if branch.units.kind != kind)
    kept = tuple(source for source in stage.sources if source.beside != kind)
    wire = None if kind == "mlp" else stage.wire
    return replace(stage, steps=steps, wire=wire, sources=kept + sources)


def aimed_at_firing(run: LinearRun, unit: Unit, position: int) -> LinearRun:
    """A neuron or a feature as the target: what makes it fire.

    For a neuron that is its activation. For a feature it is its preactivation, which the activation
    equals wherever it is not zero: a top-k rule has no slope to share out.
    """
    row = run.alignment.row(unit, position)
    dictionary = run.code(unit.layer).dictionary if unit.kind == "feature" else None
    part = dictionary.reads if dictionary else neurons_of(unit.layer)
    x = run.by_run(lambda trace: activation(trace, part).flatten(-2)[..., position, :])
    if dictionary:
        values, on_part = dictionary.coder.preactivation(unit.number, dictionary.as_read(x))
        on_part = dictionary.as_read(on_part)
    else:
        values, on_part = x[..., unit.number], torch.zeros_like(x[0])
        on_part[:, unit.number] = 1
    rows, covectors, offsets = _on_stream(run, part, row, on_part[:, None])
    layer, phase = moment_of(part, run.model.weights)
    if dictionary and part.is_stream and part != dictionary.writes:
        # A transcoder reads a stream after any other dictionary has stood in for it.
        phase = Phase(phase + 1)
    values = exact(values)
    if run.contrasted:
        totals, constants, ends = change(values), torch.zeros_like(values[0]), values
    else:
        # What no path brings: the biases on the way to the part, and the encoder's own.
        encoder_bias = values[0] - (exact(on_part) * exact(x[0])).sum(-1)
        totals, constants, ends = values[0], encoder_bias + exact(offsets), None
    firing = run.node(unit, row)
    target = Target(layer, rows, covectors, totals, constants, ends, None, firing, phase)
    return run.aimed_within(target)


def _on_stream(
    run: LinearRun, part: Unit, row: int, g: Float[Tensor, "prompt 1 wide"]
) -> tuple[Tensor, Float[Tensor, "prompt read d"], Float[Tensor, "prompt"]]:
    """A covector at one row of a part, on the stream before it: the rows read, and a constant."""
    rules, (kind, layer, *_), at = run.rules, part, At(positions=run.index([row]))
    if part.is_stream:
        return run.index([row]), g, run.zeros(len(g))
    if kind == "mlp":
        reader = mlp_reader(rules, part)
        rows, covectors, offset = (
            run.index([row]),
            reader.transpose(g, at),
            rules.offset(reader, at),
        )
    else:
        if lender := run.model.weights.blocks[layer].mixer.lender:
            raise PathsumError(
                f"The heads of layer {layer} read the stream of layer {lender.layer} too, so a feature "
                "of theirs cannot be the target. Make it a source, by giving a token as the target."
            )
        branch, sources, measured = rules.heads(layer)
        on_mixed = rules.writer(part.at("O")).transpose(g, at) if part.port == ADDED else g
        on_mixed = on_mixed.unflatten(-1, (branch.units.count, -1))
        inner = run.zeros(len(g), run.length, len(branch.units), on_mixed.shape[-1])
        inner[:, [row]] = on_mixed.tile(len(branch.units.ports), 1)
        read = branch.read_transposed(branch.mixing.transpose(inner, slice(None)), At())
        rows = (run.distances(slice(row, row + 1))[0] >= 0).nonzero()[:, 0]
        covectors, offset = read[:, rows], None
        if not run.contrasted and part.port == ADDED:
            offset = sources[0].vectors(at) if sources else None
        elif not run.contrasted:
            offset = (activation(run.trace, part)[at] - measured.mixed(at)).flatten(-2)
    return rows, covectors, run.zeros(len(g)) if offset is None else (g * offset).sum((1, 2))
