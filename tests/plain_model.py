"""A slow forward pass in float64 that keeps everything it works out.

It reads the fields of a model's weights and calls none of their methods, so the references that
are built on it share no code and no intermediate value with pathsum. Vectors are rows.
"""

import functools
import math
from types import SimpleNamespace

import torch

QUERY, KEY, VALUE = range(3)


def embedded(weights, ids):
    return weights.embed[list(ids)].double() * weights.embed_scale


@functools.lru_cache(maxsize=64)
def run_on(weights, ids):
    return forward(weights, embedded(weights, ids))


def forward(weights, embeddings):
    """`streams` enter each layer, and then the final norm."""
    x = normed(weights.embed_norm, embeddings)
    if weights.positions is not None:
        x = x + weights.positions[: len(x)].double()
    run = SimpleNamespace(embeddings=embeddings, streams=[x], attention=[], mlps=[])
    for block in weights.blocks:
        attention, mlp = _attention(block.mixer, x), None
        after = x + attention.output
        if block.mlp:
            mlp = _mlp(block.mlp, x if block.parallel else after)
            after = after + mlp.output
        x = after
        run.attention.append(attention)
        run.mlps.append(mlp)
        run.streams.append(x)
    run.final = normed(weights.final_norm, x)
    run.uncapped = affine(weights.unembed, run.final)
    run.logits = softcapped(weights.softcap, run.uncapped)
    return run


def affine(linear, x):
    y = x @ linear.weight.double()
    return y if linear.bias is None else y + linear.bias.double()


def softcapped(cap, x):
    return cap * torch.tanh(x / cap) if cap else x


def clamped(limit, x):
    return x if limit is None else x.clamp(-limit, limit)


def centred_pieces(norm, x):
    """x cut into pieces as wide as the norm's gain, each centred if the norm centres."""
    pieces = x.unflatten(-1, (-1, x.shape[-1] if norm.gain is None else len(norm.gain)))
    return pieces - pieces.mean(-1, keepdim=True) if norm.centre else pieces


def divisors(norm, x):
    return (centred_pieces(norm, x).square().mean(-1, keepdim=True) + norm.eps).sqrt()


def normed(norm, x, held=None):
    """The divisors are those of x, or else of the input `held`."""
    if norm.eps is None:
        return x if norm.gain is None else x * norm.gain.double()
    pieces = centred_pieces(norm, x) / divisors(norm, x if held is None else held)
    if norm.gain is not None:
        pieces = pieces * norm.gain.double()
    if norm.bias is not None:
        pieces = pieces + norm.bias.double()
    return pieces.flatten(-2)


def projection(weights, side):
    """The matrix that makes queries, keys or values, and the norm after it, if any."""
    linear = (weights.query, weights.key, weights.value)[side]
    return linear, (weights.query_norm, weights.key_norm, None)[side]


def with_positions(weights, side, read):
    """A shortformer adds positions to what its queries and keys read."""
    if side == VALUE or weights.positions is None:
        return read
    return read + weights.positions[: read.shape[-2]].double()


def by_head(weights, side, x):
    """From [..., pos, wide] to [..., head, pos, r], with queries and keys turned and queries grown."""
    x = x.unflatten(-1, (-1, weights.query.weight.shape[1] // weights.heads)).transpose(-3, -2)
    x = x.repeat_interleave(weights.heads // x.shape[-3], -3)
    if side == QUERY and (growth := weights.query_growth):
        factors = [1 + growth.rate * math.log(1 + i // growth.period) for i in range(x.shape[-2])]
        x = x * x.new_tensor(factors)[:, None]
    return x if side == VALUE or weights.rotary is None else _turned(weights.rotary, x)


def output_matrices(weights):
    """[head, r, d]."""
    return weights.output.weight.double().unflatten(0, (weights.heads, -1))


def readers(weights, j, length):
    """The positions whose heads can read position j."""
    return range(j, min(length, j + (weights.window or length)))


def has_experts(mlp):
    return hasattr(mlp.neurons, "router")


def experts_of(mlp):
    """A dense MLP is one expert that always has the whole share."""
    return mlp.neurons.experts if has_experts(mlp) else (mlp.neurons,)


def _turned(rotary, x):
    cos, sin = (half.double() for half in rotary.table(x.shape[-2]))
    pairs = torch.arange(cos.shape[1])
    first, second = (2 * pairs, 2 * pairs + 1) if rotary.adjacent else (pairs, pairs + len(pairs))
    turned = x.clone()
    turned[..., first] = x[..., first] * cos - x[..., second] * sin
    turned[..., second] = x[..., second] * cos + x[..., first] * sin
    return turned


def _attention(weights, x):
    """`projected`, `unclamped` and `sides` each hold the queries, the keys and the values."""
    run = SimpleNamespace(x=x, projected=[], unclamped=[], sides=[])
    read = normed(weights.norm, x)
    for side in (QUERY, KEY, VALUE):
        linear, norm = projection(weights, side)
        projected = affine(linear, with_positions(weights, side, read))
        unclamped = projected if norm is None else normed(norm, projected)
        run.projected.append(projected)
        run.unclamped.append(unclamped)
        run.sides.append(by_head(weights, side, clamped(weights.clamp, unclamped)))
    queries, keys, values = run.sides
    run.scores = queries @ keys.mT * weights.scale
    run.log_pattern = _log_pattern(weights, run.scores)
    run.pattern = run.log_pattern[..., :-1].exp().clone()
    for head, given in weights.given:
        run.pattern[head] = given[: len(x), : len(x)]
    run.by_head = run.pattern @ values @ output_matrices(weights)
    run.unnormed = run.by_head.sum(0)
    if weights.output.bias is not None:
        run.unnormed = run.unnormed + weights.output.bias.double()
    run.output = normed(weights.out_norm, run.unnormed)
    return run


def _log_pattern(weights, scores):
    """[head, dst, src], with one more source at the end: the sink, which may take nothing."""
    heads, length, _ = scores.shape
    back = torch.arange(length)[:, None] - torch.arange(length)
    scores = softcapped(weights.softcap, scores)
    if weights.slopes:
        scores = scores - scores.new_tensor(weights.slopes)[:, None, None] * back
    scores = scores.masked_fill((back < 0) | (back >= (weights.window or length)), -torch.inf)
    sinks = scores.new_full((heads,), -torch.inf) if weights.sinks is None else weights.sinks
    sinks = sinks.double()[:, None, None].expand(heads, length, 1)
    return torch.cat([scores, sinks], -1).log_softmax(-1)


def _mlp(weights, x):
    """Every expert is run at every position. `shares` is [expert, pos, 1], and zero if idle."""
    read = normed(weights.norm, x)
    run = SimpleNamespace(x=x, experts=[_neurons(one, read) for one in experts_of(weights)])
    run.shares = (
        _shares(weights.neurons, read) if has_experts(weights) else x.new_ones(1, len(x), 1)
    )
    run.unnormed = (run.shares * torch.stack([one.output for one in run.experts])).sum(0)
    run.output = normed(weights.out_norm, run.unnormed)
    return run


def _shares(experts, read):
    shares = affine(experts.router, read).softmax(-1)
    least_chosen = shares.sort(descending=True).values[:, experts.chosen - 1, None]
    shares = shares * (shares >= least_chosen)
    if experts.renormalise:
        shares = shares / shares.sum(-1, keepdim=True)
    if experts.shared_gate:
        shares = torch.cat([shares, affine(experts.shared_gate, read).sigmoid()], -1)
    return shares.T[..., None]


def _neurons(weights, read):
    """A neuron is act(z). A gated one is that times `factor`, which is made from u."""
    run = SimpleNamespace(z=affine(weights.inputs[0], read), u=None)
    run.activated = run.hidden = weights.activation.function(run.z)
    if len(weights.inputs) == 2:
        run.u = affine(weights.inputs[1], read)
        run.factor = run.u if weights.limit is None else clamped(weights.limit, run.u) + 1
        run.hidden = run.activated * run.factor
    run.output = affine(weights.output, normed(weights.inner_norm, run.hidden))
    return run
