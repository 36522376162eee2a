"""The slow reference: every path listed one by one, from dense matrices.

It takes weights, attention patterns and divisors from the forward pass, and shares no code with
the frozen stages, the automata or the search.
"""

from collections import defaultdict
from typing import NamedTuple

import pytest
import torch

from pathsum.model.transformer import feed_forward

PARTS = ("token", "position", "bias")


class Path(NamedTuple):
    """`nodes` are (name, position), the source first. `writer` may be a carried MLP."""

    nodes: tuple
    writer: str
    value: object


def every_path(expansion, view):
    """One path for each part of input. In view carry, one for each set of MLP detours, too."""
    run = expansion._subject.run
    covectors = dict(zip(run.target.positions.tolist(), run.target.covectors, strict=True))
    return [
        path._replace(value=float(path.value @ covectors[path.nodes[-1][1]]))
        for path in beginnings(run.trace, view, run.target.layer)
        if path.nodes[-1][1] in covectors
    ]


def beginnings(trace, view, depth):
    """Every path's vector in the stream that enters layer `depth`, at every position."""
    weights, length = trace.weights, len(trace.embeddings)
    zeros = torch.zeros_like(trace.embeddings)
    positions = zeros if weights.positions is None else weights.positions[:length]
    normed = [x @ _norm_matrix(trace.embed_norm, j, len(x)) for j, x in enumerate(trace.embeddings)]
    paths = _sources("token", normed) + _sources("position", positions)
    paths += _sources("bias", zeros + _or_zeros(weights.embed_norm.bias, weights.width))
    for layer in range(depth):
        written = _through_heads(paths, trace.attention[layer], layer)
        mlp = trace.mlps[layer]
        if mlp and view == "source":
            written += _sources(f"M{layer}", mlp.output)
        elif mlp:
            read = paths if weights.blocks[layer].parallel else paths + written
            written += _through_mlp(read, mlp, f"M{layer}", view)
        paths += written
    return paths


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


def _sources(name, vectors):
    return [Path(((name, j),), whole(name), vector) for j, vector in enumerate(vectors)]


def _norm_matrix(frozen, position, width):
    matrix = torch.eye(width, dtype=torch.float64)
    if frozen.divisor is None:
        return matrix
    gain = 1 if frozen.norm.gain is None else frozen.norm.gain
    return (matrix - frozen.norm.centre / width) * gain / frozen.divisor[position]


def _or_zeros(bias, width):
    return torch.zeros(width, dtype=torch.float64) if bias is None else bias


def _through_heads(paths, trace, layer):
    weights, length = trace.weights, len(trace.values)
    width, inner = weights.value.weight.shape[0], weights.head_width
    reads = [_norm_matrix(trace.norm, j, width) for j in range(length)]
    writes = [_norm_matrix(trace.out_norm, i, width) for i in range(length)]
    value_bias = _or_zeros(weights.norm.bias, width) @ weights.value.weight
    value_bias = value_bias + _or_zeros(weights.value.bias, len(value_bias))
    biases = _or_zeros(weights.output.bias, width).repeat(length, 1)
    longer = []
    for head in range(weights.heads):
        shared = slice(head // weights.group * inner, (head // weights.group + 1) * inner)
        w_v, w_o = weights.value.weight[:, shared], weights.output.weight[head * inner :][:inner]
        pattern, name = trace.pattern[head], f"L{layer}H{head}"
        kept = (
            torch.ones(length, inner)
            if weights.clamp is None
            else trace.shapings[2].kept[:, shared]
        )
        biases += pattern @ (value_bias[shared] * kept) @ w_o
        for path in paths:
            j = path.nodes[-1][1]
            moved = path.value @ reads[j] @ w_v * kept[j] @ w_o
            for i in range(j, min(length, j + (weights.window or length))):
                longer.append(
                    Path((*path.nodes, (name, i)), name, pattern[i, j] * moved @ writes[i])
                )
    out_bias = _or_zeros(weights.out_norm.bias, width)
    return longer + _sources("bias", [biases[i] @ writes[i] + out_bias for i in range(length)])


def _through_mlp(paths, trace, name, view):
    """The held MLP is affine, so its matrices are read off its answers to the basis vectors."""

    def held(vector):
        return feed_forward(trace.weights, vector.expand_as(trace.output), trace, trace).output

    basis = torch.eye(trace.output.shape[1], dtype=torch.float64)
    biases = held(0 * basis[0])
    matrices = torch.stack([held(vector) - biases for vector in basis], 1)
    longer = []
    for path in paths:
        j = path.nodes[-1][1]
        nodes = (*path.nodes, (name, j)) if view == "step" else path.nodes
        longer.append(Path(nodes, name, path.value @ matrices[j]))
    return longer + _sources("bias", biases)
