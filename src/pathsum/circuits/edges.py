"""Exact edge scores: the sum of all of a contrast's paths that take each edge.

That is the change in what the sender writes, times the covector on the stream as the receiver reads
it. One pass back from the target gives every receiver's covector. So what enters a head or an MLP
equals what leaves it, and the edges out of the input add up to the measured difference. With
experts, an MLP also sends the change in its routing, which no edge brought in.
"""

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from pathsum.circuits.graph import Graph
from pathsum.linearised.branches import Branch
from pathsum.linearised.contrast import Contrast
from pathsum.linearised.run import LinearRun
from pathsum.linearised.secants import change
from pathsum.linearised.units import ROUTING
from pathsum.model.attention import PORTS
from pathsum.model.forward import Sublayer


def edge_scores(run: LinearRun, graph: Graph) -> Float[Tensor, "prompt row receiver sender"]:
    """For a contrast in view step. The position is the one that is read."""
    covectors = _covectors(run, graph, graph.edges)
    changes = torch.cat(_changes(run), -2)
    scores = run.zeros(len(run.cases), run.length, *graph.edges.shape)
    for receivers, _, visible in graph.groups.values():
        scores[:, :, receivers, :visible] = torch.einsum(
            "rbpd,bpsd->bprs", covectors[receivers], changes[:, :, :visible]
        )
    return scores


def sum_within(run: LinearRun, graph: Graph, keep: Bool[Tensor, "receiver sender"]) -> Tensor:
    """The sum, over all prompts, of the paths whose every edge is kept."""
    covectors, total = _covectors(run, graph, keep), run.zeros(1)
    for stage in run.stages:
        for source in stage.sources:
            sender = Sublayer("mlp", stage.layer) if source.unit == ROUTING else Sublayer("input")
            (covector,) = _sent(keep[:, graph.groups[sender].senders], covectors)
            total += (covector * source.vectors(run.everywhere)).sum()
    return total[0]


def _covectors(
    run: LinearRun, graph: Graph, keep: Bool[Tensor, "receiver sender"]
) -> Float[Tensor, "receiver prompt pos d"]:
    """What the stream that each receiver reads adds to the target, along the edges that are kept."""
    at = run.everywhere
    covectors = run.zeros(len(graph.receivers), len(run.cases), run.length, run.width)
    covectors[-1][:, run.target.rows] = run.target.covectors
    for branch in reversed(run.steps):
        receivers, senders, _ = graph.groups[Sublayer(branch.units.kind, branch.units.layer)]
        later = slice(receivers.stop, None)
        sent = _sent(keep[later, senders], covectors[later])
        if branch.units.kind == "head":
            covectors[receivers] = _through_heads(run, branch, sent)
        else:
            covectors[receivers] = branch.read_transposed(branch.write_transposed(sent, at), at)
    return covectors


def _sent(
    keep: Bool[Tensor, "receiver sender"], covectors: Float[Tensor, "receiver prompt pos d"]
) -> Float[Tensor, "sender prompt pos d"]:
    return torch.tensordot(keep.T.to(covectors.dtype), covectors, 1)


def _through_heads(
    run: LinearRun, branch: Branch, sent: Float[Tensor, "head prompt pos d"]
) -> Float[Tensor, "unit prompt pos d"]:
    """The transpose of a layer of heads, each of which has streams of its own on both sides."""
    rules, trace = run.rules, run.trace.attention[branch.units.layer]
    assert isinstance(rules, Contrast)
    weights, by_output = trace.weights, rules.norm(trace.out_norm).transpose(sent)
    inner = torch.einsum("hbpd,hrd->bphr", by_output, weights.output_by_head(sent.dtype))
    read = branch.mixing.transpose(inner.tile(len(PORTS), 1), run.prompts).chunk(len(PORTS), -2)
    alone = torch.eye(weights.heads, dtype=sent.dtype, device=sent.device)[:, None, None, :, None]
    found = []
    for port, g in zip(PORTS, read, strict=True):
        linear, norm = weights.ports[port]
        wide = rules.after_matrix(trace, port).transpose((alone * g).flatten(-2))
        if norm.eps is not None and norm.pieces == 1:
            found.append(linear.transpose(wide))
        else:
            # Unless a norm spans the heads, each one's covector keeps to its own columns.
            own = weights.by_head(wide).diagonal(dim1=0, dim2=-2)
            matrices = weights.by_head(linear.weight.to(sent.dtype))
            found.append(torch.einsum("bprh,dhr->hbpd", own, matrices))
    return rules.norm(trace.norm).transpose(torch.cat(found))


def _changes(run: LinearRun) -> list[Float[Tensor, "prompt pos unit d"]]:
    """In what each sender writes, in the order that the model runs."""
    rules, trace = run.rules, run.trace
    changes = [rules.explained(trace.start.output).unsqueeze(-2)]
    for layer, heads in enumerate(trace.attention):
        mixed = change(heads.mixed[:, :, run.positions.start :])
        outputs = torch.einsum("bphr,hrd->hbpd", mixed, heads.weights.output_by_head(mixed.dtype))
        changes.append(rules.norm(heads.out_norm).forward(outputs).movedim(0, -2))
        if layer in trace.mlps:
            changes.append(rules.explained(trace.mlps[layer].output).unsqueeze(-2))
    return changes
