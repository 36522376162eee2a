"""The slow reference for a contrast: every path listed one by one, from dense secant matrices.

Two runs of the plain model give each operation its two inputs, a and b. Each rule below maps a
change in an operation's input to the change in its output. It is linear in the change, and exact
when the change is a - b.
"""

import functools
from typing import NamedTuple

import torch

import plain_model as plain
from enumeration import (
    matrices_of,
    merged,
    mlp_pieces,
    read_by,
    sources,
    through_heads,
    through_mlp,
)

_NARROWEST_SECANT = 1e-6


class Listing(NamedTuple):
    """`ends` are measured in the two runs. A head's step is named with its port, like L0H1:K."""

    paths: list
    ends: list

    @property
    def total(self):
        return self.ends[0] - self.ends[1]


def list_contrast(
    model,
    ids,
    target=None,
    versus=None,
    *,
    contrast=None,
    blank=(),
    at=-1,
    metric="logit",
    view="carry",
    raw=False,
    layer=None,
    stand_ins=None,
):
    """`blank` lists positions. In view carry there is one path for each set of MLP detours."""
    weights, at = model._loaded.weights, at % len(ids)
    a, b = both_runs(weights, ids, contrast, blank)
    if isinstance(target, torch.Tensor):
        ends, covector = _direction(weights, a, b, at, target.double(), layer)
    else:
        ends, covector = _metric(weights, a, b, at, metric, _listed(target), _listed(versus), raw)
    paths = _beginnings(weights, a, b, blank or _changed(ids, contrast), view, layer, stand_ins)
    return Listing(read_by(paths, {at: covector}), ends)


def list_key_side(model, ids, contrast, view, layer, head, source):
    """The paths into a head's keys that change its log-odds of `source`, from the last position."""
    weights = model._loaded.weights
    runs, attention = both_runs(weights, ids, contrast), weights.blocks[layer].mixer
    a, b = (run.attention[layer] for run in runs)
    rivals = [
        run.log_pattern[head, -1].index_fill(0, torch.tensor(source), -torch.inf) for run in (a, b)
    ]
    means = _logarithmic_mean(*(scores.log_softmax(0) for scores in rivals))
    shares = torch.eye(len(ids))[source] - (means / means.sum())[:-1]
    shares *= attention.scale * _softcap_secant(attention.softcap, a.scores, b.scores)[head, -1]
    to_key = matrices_of(functools.partial(_side_change, attention, a, b, plain.KEY), a.x)[head]
    query = _mean(a.sides[plain.QUERY], b.sides[plain.QUERY])[head, -1]
    paths = _beginnings(weights, *runs, _changed(ids, contrast), view, layer)
    return read_by(paths, dict(enumerate(shares[:, None] * (to_key @ query))))


def reads_of_beginnings(model, ids, contrast, view):
    """For each path that reaches the last layer: its position, and what every Q, K and V reads of it.

    Changed tokens and routing that have taken no step are left out, as the bounds leave them out.
    """
    weights = model._loaded.weights
    runs, layer = both_runs(weights, ids, contrast), len(weights.blocks) - 1
    a, b = (run.attention[layer] for run in runs)
    change = functools.partial(_side_change, weights.blocks[layer].mixer, a, b)
    ports = torch.cat([matrices_of(functools.partial(change, side), a.x) for side in range(3)])
    paths = _beginnings(weights, *runs, _changed(ids, contrast), view, layer)
    for name, vector in merged(paths).items():
        if ">" in name or name.startswith("M"):
            position = int(name.rpartition("@")[2])
            yield position, vector @ ports[:, position]


def both_runs(weights, ids, contrast=None, blank=()):
    other = plain.embedded(weights, ids if contrast is None else contrast)
    other[list(blank)] = plain.embedded(weights, range(len(weights.embed))).mean(0)
    return plain.run_on(weights, tuple(ids)), plain.forward(weights, other)


def measured(logits, own_logits, metric, target, versus, raw=False):
    """The metric of one row of logits. `own_logits` are the prompt's, which KL is measured from."""
    log_p, target, versus = logits.double().log_softmax(-1), _listed(target), _listed(versus)
    if metric == "kl":
        own = own_logits.double().log_softmax(-1)
        return -float(own.exp() @ (own - log_p))
    if metric == "prob":
        return float(log_p[target].exp().sum() - log_p[versus].exp().sum())
    if metric == "logprob":
        return float(log_p[target].logsumexp(0) - (log_p[versus].logsumexp(0) if versus else 0))
    if versus:
        return float(logits[target].mean() - logits[versus].mean())
    return float(logits[target].mean() - (0 if raw else logits.mean()))


def _changed(ids, contrast):
    return [j for j in range(len(ids)) if ids[j] != contrast[j]]


def _listed(tokens):
    if tokens is None:
        return []
    return [tokens] if isinstance(tokens, int) else list(tokens)


def _mean(a, b):
    return (a + b) / 2


def _secant(function, a, b):
    """Where a and b nearly meet, they are moved apart, which gives the slope at their midpoint."""
    middle, half = _mean(a, b), (a - b).abs().clamp(min=_NARROWEST_SECANT) / 2
    low, high = middle - half, middle + half
    return (function(high) - function(low)) / (high - low)


def _clamp_secant(limit, a, b):
    return _secant(functools.partial(plain.clamped, limit), a, b)


def _softcap_secant(cap, a, b):
    return _secant(functools.partial(plain.softcapped, cap), a, b)


def _logarithmic_mean(log_a, log_b):
    """Of two probabilities. It is zero for a source that both runs mask."""
    gap = (log_a - log_b).abs()
    return torch.maximum(log_a, log_b).exp() * torch.where(gap > 0, -torch.expm1(-gap) / gap, 1)


def _softmax_change(a, b, change):
    means = _logarithmic_mean(a.log_softmax(-1), b.log_softmax(-1))
    return means * (change - (means * change).sum(-1, keepdim=True) / means.sum(-1, keepdim=True))


def _logsumexp_change(a, b, change):
    means = _logarithmic_mean(a.log_softmax(-1), b.log_softmax(-1))
    return change @ means / means.sum()


def norm_change(norm, a, b, change):
    if norm is None:
        return change
    if norm.eps is None:
        return plain.normed(norm, change)
    middle, change = plain.centred_pieces(norm, _mean(a, b)), plain.centred_pieces(norm, change)
    s, t, width = plain.divisors(norm, a), plain.divisors(norm, b), middle.shape[-1]
    along = (middle * change).sum(-1, keepdim=True)
    change = _mean(1 / s, 1 / t) * change - middle * 2 * along / (width * s * t * (s + t))
    return (change if norm.gain is None else change * norm.gain.double()).flatten(-2)


def _direction(weights, a, b, at, direction, layer):
    if layer is not None:
        return [float(run.streams[layer][at] @ direction) for run in (a, b)], direction
    ends = [float(run.final[at] @ direction) for run in (a, b)]
    return ends, _final_norm_matrix(weights, a, b, at) @ direction


def _final_norm_matrix(weights, a, b, at):
    basis = torch.eye(a.final.shape[1], dtype=torch.float64)
    return norm_change(weights.final_norm, a.streams[-1][at], b.streams[-1][at], basis)


def _metric(weights, a, b, at, metric, target, versus, raw):
    """The two ends, and a covector on the last stream. Each row of `change` is a basis vector's."""
    change = _final_norm_matrix(weights, a, b, at) @ weights.unembed.weight.double()
    change = change * _softcap_secant(weights.softcap, a.uncapped[at], b.uncapped[at])
    own, other = a.logits[at], b.logits[at]
    ends = [measured(logits, own, metric, target, versus, raw) for logits in (own, other)]
    everything = list(range(len(own)))

    def logsumexp(rows):
        return _logsumexp_change(own[rows], other[rows], change[:, rows])

    if metric == "kl":
        return ends, change @ own.softmax(0) - logsumexp(everything)
    if metric == "logprob":
        return ends, logsumexp(target) - logsumexp(versus or everything)
    if metric == "prob":
        change = _softmax_change(own, other, change)
        return ends, change[:, target].sum(1) - change[:, versus].sum(1)
    if raw and not versus:
        return ends, change[:, target].mean(1)
    return ends, change[:, target].mean(1) - change[:, versus or everything].mean(1)


def _beginnings(weights, a, b, changed, view, depth, stand_ins=None):
    stand_ins = stand_ins or {}
    later = range(min(changed), len(a.embeddings))
    change = norm_change(
        weights.embed_norm, a.embeddings, b.embeddings, a.embeddings - b.embeddings
    )
    paths = sources("token", change, changed)
    for layer, block in enumerate(weights.blocks[:depth]):
        paths = stand_ins.get(f"R{layer}", paths)
        edges = _edges(block.mixer, a.attention[layer], b.attention[layer], layer)
        written = stand_ins.get(f"L{layer}") or through_heads(paths, edges)
        if f"middle{layer}" in stand_ins:
            paths, written = stand_ins[f"middle{layer}"], []
        if block.mlp:
            read, runs = (
                paths if block.parallel else paths + written,
                (a.mlps[layer], b.mlps[layer]),
            )
            own = stand_ins.get(f"M{layer}")
            written = written + (own or _from_mlp(block.mlp, runs, layer, view, read, later))
        paths = paths + written
    return stand_ins.get(f"R{len(weights.blocks) if depth is None else depth}", paths)


def _from_mlp(weights, runs, layer, view, read, later):
    if view == "source":
        return sources(f"M{layer}", runs[0].output - runs[1].output, later)
    change, found = runs[0].x - runs[1].x, []
    for name, piece in mlp_pieces(weights, layer, view):
        if view == "neuron sources":
            found += sources(name, _mlp_change(piece, *runs, change), later)
        else:
            matrices = matrices_of(functools.partial(_mlp_change, piece, *runs), change)
            found += through_mlp(read, matrices, name, view)
    if plain.has_experts(weights):
        found += sources("routing", _routing(weights, *runs), later)
    return found


def _side_change(weights, a, b, side, change):
    linear, norm = plain.projection(weights, side)
    change = norm_change(weights.norm, a.x, b.x, change) @ linear.weight.double()
    change = norm_change(norm, a.projected[side], b.projected[side], change)
    change = change * _clamp_secant(weights.clamp, a.unclamped[side], b.unclamped[side])
    return plain.by_head(weights, side, change)


def _edges(weights, a, b, layer):
    """For each position, the steps that read it: the name, where it writes, and the matrix."""
    length = len(a.x)
    to_query, to_key, to_value = (
        matrices_of(functools.partial(_side_change, weights, a, b, side), a.x) for side in range(3)
    )
    queries, keys, values = map(_mean, a.sides, b.sides)
    pattern, pulls = _mean(a.pattern, b.pattern), _pulls(weights, a, b, values)
    out_norm = functools.partial(norm_change, weights.out_norm, a.unnormed, b.unnormed)
    writes = plain.output_matrices(weights)[:, None] @ matrices_of(out_norm, a.x)
    edges = [[] for _ in range(length)]
    for h in range(weights.heads):
        for j in range(length):
            ports = [("Q", j, to_query[h, j] @ keys[h].T @ pulls[h, j])]
            for i in plain.readers(weights, j, length):
                ports.append(("K", i, torch.outer(to_key[h, j] @ queries[h, i], pulls[h, i, j])))
                ports.append(("V", i, pattern[h, i, j] * to_value[h, j]))
            edges[j] += [(f"L{layer}H{h}:{port}", i, m @ writes[h, i]) for port, i, m in ports]
    return edges


def _pulls(weights, a, b, values):
    """[head, i, j, r]: what the head's mixed value at i gains for each unit of query . key."""
    means = _logarithmic_mean(a.log_pattern, b.log_pattern)
    # The sink is in the divisor, and its value is zero.
    centre = means[..., :-1] @ values / means.sum(-1, keepdim=True)
    slopes = means[..., :-1] * weights.scale * _softcap_secant(weights.softcap, a.scores, b.scores)
    pulls = slopes[..., None] * (values[:, None] - centre[:, :, None])
    for head, _ in weights.given:
        pulls[head] = 0
    return pulls


def _mlp_change(weights, a, b, change):
    read = norm_change(weights.norm, a.x, b.x, change)
    experts = zip(plain.experts_of(weights), a.experts, b.experts, strict=True)
    outputs = [_neurons_change(*expert, read) for expert in experts]
    shares = _mean(a.shares, b.shares)
    output = sum(share * output for share, output in zip(shares, outputs, strict=True))
    return norm_change(weights.out_norm, a.unnormed, b.unnormed, output)


def _routing(weights, a, b):
    outputs = [_mean(x.output, y.output) for x, y in zip(a.experts, b.experts, strict=True)]
    change = ((a.shares - b.shares) * torch.stack(outputs)).sum(0)
    return norm_change(weights.out_norm, a.unnormed, b.unnormed, change)


def _neurons_change(weights, a, b, read):
    z = read @ weights.inputs[0].weight.double()
    if weights.activation.name == "SoLU":
        hidden = _mean(a.z.softmax(-1), b.z.softmax(-1)) * z
        hidden = hidden + _mean(a.z, b.z) * _softmax_change(a.z, b.z, z)
    else:
        hidden = _secant(weights.activation.function, a.z, b.z) * z
    if a.u is not None:
        factor = read @ weights.inputs[1].weight.double() * _clamp_secant(weights.limit, a.u, b.u)
        hidden = hidden * _mean(a.factor, b.factor) + _mean(a.activated, b.activated) * factor
    hidden = norm_change(weights.inner_norm, a.hidden, b.hidden, hidden)
    return hidden @ weights.output.weight.double()
