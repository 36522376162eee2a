"""The slow reference: every path of a frozen run listed one by one, from dense matrices.

Patterns, divisors, clamps, routing and gates all come from the plain model. Of pathsum it takes
only the weights and the question, in `question_of`.
"""

import functools
from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

import pytest
import torch

import plain_model as plain

PARTS = ("token", "position", "bias")


class Path(NamedTuple):
    """`nodes` are (name, position), the source first. `writer` may be a carried MLP."""

    nodes: tuple
    writer: str
    value: object


def question_of(expansion):
    """The weights, the ids, the layer whose input is read, and a covector for each position read.

    The covectors are the gradient of the number that was asked for, with all else held.
    """
    weights, case = expansion._run.model.weights, expansion._run.case
    run, attending = plain.run_on(weights, tuple(case.ids)), expansion._run.target.attending
    if attending:
        depth = attending.head.layer
        number = functools.partial(_margin, weights, run, attending)
    else:
        depth = len(weights.blocks) if case.layer is None else case.layer
        number = functools.partial(_target, weights, run, case, run.streams[depth])
    gradient = torch.func.grad(number)(run.streams[depth])
    return weights, case.ids, depth, {j: row for j, row in enumerate(gradient) if row.any()}


def _target(weights, run, case, held, x):
    normed = plain.normed(weights.final_norm, x, held)[case.position]
    if case.direction is not None:
        return (normed if case.layer is None else x[case.position]) @ case.direction.double()
    logits = plain.affine(weights.unembed, normed)
    target = list(case.target) or [int(run.logits[case.position].argmax())]
    if case.versus:
        return logits[target].mean() - logits[list(case.versus)].mean()
    return logits[target].mean() - (0 if case.raw else logits.mean())


def _margin(weights, run, attending, x):
    """One score less the mean of the others, of which only the queries or the keys read x."""
    (_, layer, head, port), to, source = attending[:3]
    attention, run = weights.blocks[layer].mixer, run.attention[layer]
    sides, side = list(run.sides), "QK".index(port)
    sides[side] = held_side(attention, run, side, x)
    scores = sides[plain.KEY][head] @ sides[plain.QUERY][head, to] * attention.scale
    others = run.log_pattern[head, to].exp().index_fill(0, torch.tensor(source), 0)
    return scores[source] - scores @ (others / others.sum())[:-1]


def every_path(expansion, view, stand_ins=None):
    """One path for each part of input. In view carry, one for each set of MLP detours, too.

    The views "neuron steps" and "neuron sources" take each MLP apart. `stand_ins` has the paths that
    start in place of something: under R1 the stream, middle1 the stream before M1, L1 the heads, or M1.
    """
    weights, ids, depth, covectors = question_of(expansion)
    if stand_ins:
        return read_by(_listed(weights, tuple(ids), view, depth, stand_ins), covectors)
    return read_by(beginnings(weights, ids, view, depth), covectors)


def beginnings(weights, ids, view, depth):
    """Every path's vector in the stream that enters layer `depth`, at every position."""
    return _beginnings(weights, tuple(ids), view, depth)


def read_by(paths, covectors):
    """The paths that end where a covector reads, each with a number in place of its vector."""
    return [
        path._replace(value=float(path.value @ covectors[path.nodes[-1][1]]))
        for path in paths
        if path.nodes[-1][1] in covectors
    ]


def sources(name, vectors, positions=None):
    positions = range(len(vectors)) if positions is None else positions
    return [Path(((name, j),), whole(name), vectors[j]) for j in positions]


def through_heads(paths, edges):
    """`edges[j]` lists each step that reads position j, with where it writes and its matrix."""
    return [
        Path((*path.nodes, (step, i)), step.partition(":")[0], path.value @ matrix)
        for path in paths
        for step, i, matrix in edges[path.nodes[-1][1]]
    ]


def through_mlp(paths, matrices, name, view):
    longer = []
    for path in paths:
        j = path.nodes[-1][1]
        nodes = (*path.nodes, (name, j)) if view != "carry" else path.nodes
        longer.append(Path(nodes, name, path.value @ matrices[j]))
    return longer


def mlp_pieces(mlp, layer, view):
    """The MLP whole, or else a copy for each neuron in which no other neuron writes anything."""
    if not view.startswith("neuron"):
        return [(f"M{layer}", mlp)]
    output = mlp.neurons.output
    alone = torch.eye(len(output.weight))[..., None] * output.weight
    copies = [replace(mlp.neurons, output=type(output)(weight)) for weight in alone]
    return [(f"M{layer}N{n}", replace(mlp, neurons=copy)) for n, copy in enumerate(copies)]


def matrices_of(function, like):
    """The matrices of an affine map of each row of `like`, read off its answers to a basis.

    They are [pos, in, out], or [head, pos, in, out] if the map gives an answer for each head.
    """
    length, width = like.shape
    basis = torch.eye(width, dtype=torch.float64)[:, None].expand(-1, length, -1)
    return (function(basis) - function(torch.zeros_like(like))).movedim(0, -2)


def held_side(weights, run, side, x):
    """The queries, keys or values that the stream x gives, under this run's divisors and clamps."""
    linear, norm = plain.projection(weights, side)
    read = plain.with_positions(weights, side, plain.normed(weights.norm, x, run.x))
    y = plain.affine(linear, read)
    if norm is not None:
        y = plain.normed(norm, y, run.projected[side])
    return plain.by_head(weights, side, y * _share_left(weights.clamp, run.unclamped[side]))


def merged(paths, *, parts=False):
    """Values by the name that pathsum prints, with `input` as one source unless `parts`."""
    values = defaultdict(float)
    for path in paths:
        (source, start), *steps = path.nodes
        source = source if parts else whole(source)
        values[" > ".join(f"{name}@{at}" for name, at in [(source, start), *steps])] += path.value
    return values


def whole(source):
    return "input" if source in PARTS else source


def assert_same(found, expected, tolerance=1e-9):
    """Two tables agree, a missing row being zero, and are not just zeros."""
    assert max(map(abs, expected.values())) > 1e-6
    names = sorted({*found, *expected})
    assert {name: found.get(name, 0) for name in names} == pytest.approx(
        {name: expected.get(name, 0) for name in names}, abs=tolerance
    )


def assert_largest(result, values, k):
    expected = sorted((abs(value) for value in values.values() if value), reverse=True)[:k]
    assert [abs(row.value) for row in result] == pytest.approx(expected, abs=1e-9)
    assert [row.value for row in result] == pytest.approx(
        [values[r.name] for r in result], abs=1e-9
    )
    assert len({row.name for row in result}) == len(result)


def values_of(result):
    return {row.name: row.value for row in result}


@functools.lru_cache(maxsize=8)
def _beginnings(weights, ids, view, depth):
    return _listed(weights, ids, view, depth, {})


def _listed(weights, ids, view, depth, stand_ins):
    run = plain.run_on(weights, ids)
    zeros = torch.zeros_like(run.embeddings)
    bias = plain.normed(weights.embed_norm, zeros, run.embeddings)
    positions = zeros if weights.positions is None else weights.positions[: len(ids)].double()
    paths = sources("token", plain.normed(weights.embed_norm, run.embeddings) - bias)
    paths += sources("position", positions) + sources("bias", bias)
    for layer, block in enumerate(weights.blocks[:depth]):
        paths = stand_ins.get(f"R{layer}", paths)
        edges, bias = _held_heads(block.mixer, run.attention[layer], layer)
        written = stand_ins.get(f"L{layer}") or through_heads(paths, edges) + sources("bias", bias)
        if f"middle{layer}" in stand_ins:
            paths, written = stand_ins[f"middle{layer}"], []
        if block.mlp:
            read = paths if block.parallel else paths + written
            own = stand_ins.get(f"M{layer}")
            written = written + (own or _from_mlp(block.mlp, run.mlps[layer], layer, view, read))
        paths = paths + written
    return tuple(stand_ins.get(f"R{depth}", paths))


def _from_mlp(weights, run, layer, view, read):
    if view == "source":
        return sources(f"M{layer}", run.output)
    zeros, found = torch.zeros_like(run.x), []
    if view == "neuron sources":
        nothing = plain.normed(weights.out_norm, zeros, run.unnormed)
        for name, piece in mlp_pieces(weights, layer, view):
            found += sources(name, _held_mlp(piece, run, run.x) - nothing)
        return found + sources(f"M{layer}", run.output - _by_position(found, zeros))
    for name, piece in mlp_pieces(weights, layer, view):
        matrices = matrices_of(functools.partial(_held_mlp, piece, run), zeros)
        found += through_mlp(read, matrices, name, view)
    return found + sources("bias", _held_mlp(weights, run, zeros))


def _by_position(paths, zeros):
    total = zeros.clone()
    for path in paths:
        total[path.nodes[-1][1]] += path.value
    return total


def _held_heads(weights, run, layer):
    """The layer's edges, and what it writes for a zero stream."""
    values = functools.partial(held_side, weights, run, plain.VALUE)
    out_norm = functools.partial(plain.normed, weights.out_norm, held=run.unnormed)
    reads = matrices_of(values, run.x) @ plain.output_matrices(weights)[:, None]
    writes = matrices_of(out_norm, run.x)
    edges = [
        [
            (f"L{layer}H{head}", i, run.pattern[head, i, j] * reads[head, j] @ writes[i])
            for head in range(weights.heads)
            for i in plain.readers(weights, j, len(run.x))
        ]
        for j in range(len(run.x))
    ]
    mixed = run.pattern @ values(torch.zeros_like(run.x))
    return edges, out_norm(plain.affine(weights.output, mixed.transpose(0, 1).flatten(1)))


def _held_mlp(weights, run, x):
    read = plain.normed(weights.norm, x, run.x)
    experts = zip(plain.experts_of(weights), run.experts, run.shares, strict=True)
    output = sum(share * _held_neurons(neurons, real, read) for neurons, real, share in experts)
    return plain.normed(weights.out_norm, output, run.unnormed)


def _held_neurons(weights, run, read):
    gate = run.activated / run.z
    hidden = gate * plain.affine(weights.inputs[0], read)
    if run.u is not None:
        factor = plain.affine(weights.inputs[1], read)
        if weights.limit is not None:
            factor = factor * _share_left(weights.limit, run.u) + 1
        hidden = hidden * run.factor / 2 + run.activated * factor / 2
    return plain.affine(weights.output, plain.normed(weights.inner_norm, hidden, run.hidden))


def _share_left(limit, x):
    return 1 if limit is None else plain.clamped(limit, x) / x
