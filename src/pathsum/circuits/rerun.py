"""Run a batch again with changes: to what a unit writes, or to what one receiver reads.

Axes: any leading ones number the experiments, and then come prompt, pos and d.
"""

from collections.abc import Collection
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from pathsum.circuits.graph import Graph, Group
from pathsum.model.attention import Attention, AttentionTrace, find_shaping, mix, project, turned
from pathsum.model.linear import FrozenNorm
from pathsum.model.transformer import Trace, feed_forward


@dataclass(frozen=True)
class Written:
    """What a group of senders wrote, as [..., pos, unit, r], and how that reaches the stream."""

    inner: Float[Tensor, "*batch pos unit r"]
    attention: Attention | None = None
    out_norm: FrozenNorm | None = None

    def outputs(self) -> Float[Tensor, "*batch pos unit d"]:
        if self.attention is None or self.out_norm is None:
            return self.inner
        weight = self.attention.output_by_head(self.inner.dtype)
        outputs = torch.einsum("...hr,hrd->h...d", self.inner, weight)
        return self.out_norm.forward(outputs).movedim(0, -2)


class Hooks:
    """The changes. Groups of senders are known by the number of their first."""

    def read(self, group: Group, stream: Tensor) -> Float[Tensor, "receiver *batch pos d"] | None:
        """What to add to the stream as each of the group's receivers sees it."""
        return None

    def write(self, senders: slice, inner: Tensor) -> Tensor:
        return inner

    def wrote(self, senders: slice, written: Written) -> None:
        pass


def written_by(trace: Trace, graph: Graph) -> dict[int, Written]:
    """What each group of senders wrote in a run."""
    written = {0: Written(trace.streams[0].unsqueeze(-2))}
    for layer, (heads, mlp) in enumerate(zip(trace.attention, trace.mlps, strict=True)):
        written[graph.attention[layer].senders.start] = Written(
            heads.mixed, heads.weights, heads.out_norm
        )
        if mlp and (group := graph.mlps[layer]):
            written[group.senders.start] = Written(mlp.output.unsqueeze(-2))
    return written


def rerun(
    trace: Trace, graph: Graph, hooks: Hooks, *, hold: Collection[str] = (), first_layer: int = 0
) -> Float[Tensor, "*batch pos d"]:
    """The final normed stream. Layers before `first_layer` are taken from the trace as they were."""
    weights, x = trace.weights, trace.streams[first_layer]
    if first_layer == 0:
        x = _send(hooks, slice(0, 1), x)
    for layer in range(first_layer, len(weights.blocks)):
        block, group, held = weights.blocks[layer], graph.mlps[layer], trace.mlps[layer]
        after = x + attention_output(trace.attention[layer], graph.attention[layer], x, hooks, hold)
        if block.mlp and group:
            read = _seen(hooks, group, x if block.parallel else after)
            kept = (held if kind in hold else None for kind in ("divisors", "gates"))
            after = after + _send(hooks, group.senders, feed_forward(block.mlp, read, *kept).output)
        x = after
    held_norm = trace.final_norm if "divisors" in hold else None
    return weights.final_norm.apply(_seen(hooks, graph.logits, x), held_norm)[0]


def attention_output(
    trace: AttentionTrace, group: Group, x: Tensor, hooks: Hooks, hold: Collection[str]
) -> Float[Tensor, "*batch pos d"]:
    weights, changes = trace.weights, hooks.read(group, x)

    def heads(which: int) -> Tensor:
        if changes is None:
            return _heads(trace, which, x, hold)
        return _heads_apart(trace, which, x + changes.unflatten(0, (3, -1))[which], hold)

    values = heads(2)
    if "patterns" in hold:
        mixed = (trace.pattern @ values.transpose(-3, -2)).transpose(-3, -2)
    else:
        mixed = mix(weights, turned(weights, heads(0)), turned(weights, heads(1)), values)
    mixed = hooks.write(group.senders, mixed)
    held_norm = trace.out_norm if "divisors" in hold else None
    output, out_norm = weights.out_norm.apply(weights.output.affine(mixed.flatten(-2)), held_norm)
    hooks.wrote(group.senders, Written(mixed, weights, out_norm))
    return output


def _heads(trace: AttentionTrace, which: int, x: Tensor, hold: Collection[str]) -> Tensor:
    weights = trace.weights
    read, _ = weights.norm.apply(x, trace.norm if "divisors" in hold else None)
    projected = project(weights, which, read)
    shaping = (
        trace.shapings[which] if "divisors" in hold else find_shaping(weights, which, projected)
    )
    return weights.by_head(shaping.affine(projected))


def _heads_apart(
    trace: AttentionTrace, which: int, x: Float[Tensor, "head *batch pos d"], hold: Collection[str]
) -> Float[Tensor, "*batch pos head r"]:
    """Queries, keys or values when each head has a stream of its own, even where they share keys."""
    weights, shaping = trace.weights, trace.shapings[which]
    if any(part is not None for part in (shaping.norm.divisor, shaping.kept, weights.positions)):
        return _heads(trace, which, x, hold).diagonal(dim1=0, dim2=-2).mT
    # With nothing after the matrix, each stream needs only its own head's columns.
    linear = (weights.query, weights.key, weights.value)[which]
    read, _ = weights.norm.apply(x, trace.norm if "divisors" in hold else None)
    own = weights.by_head(linear.weight.to(x.dtype)).transpose(0, 1)
    heads = (read.flatten(1, -2) @ own).transpose(0, 1).unflatten(0, x.shape[1:-1])
    return heads if linear.bias is None else heads + weights.by_head(linear.bias)


def _seen(hooks: Hooks, group: Group, x: Tensor) -> Tensor:
    changes = hooks.read(group, x)
    return x if changes is None else x + changes[0]


def _send(hooks: Hooks, senders: slice, output: Tensor) -> Tensor:
    inner = hooks.write(senders, output.unsqueeze(-2))
    hooks.wrote(senders, Written(inner))
    return inner.squeeze(-2)
