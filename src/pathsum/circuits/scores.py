"""Edge scores: exact in a contrast, and otherwise estimated from gradients.

An exact score is the sum of all of a contrast's paths that take the edge. That is the change in
what the sender writes, times the covector on the stream as the receiver reads it. One pass back
from the target gives every receiver's covector. So what enters a head or an MLP equals what leaves
it, and the edges out of the input add up to the measured difference. But an MLP with experts also
sends the change in its routing, and a head its part of `length`, which no edge brought in.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from pathsum.circuits.patching import rerun, targets
from pathsum.edits.graph import Graph
from pathsum.edits.replacements import Replacement, Written
from pathsum.errors import PathsumError
from pathsum.linear.branches import Branch
from pathsum.linear.contrast import Contrast
from pathsum.linear.lengths import Lengths
from pathsum.linear.run import LinearRun, freeze
from pathsum.model.cases import Case, batches
from pathsum.model.forward import Hooks
from pathsum.model.loading import Loaded
from pathsum.model.torch_settings import recording_gradients
from pathsum.model.units import INPUT, LOGITS, PORTS, Unit

STEPS = (1 / 6, 1 / 2, 5 / 6)
_TOKENS_TRIED, _TOKENS_KEPT = 16, 3


def edge_scores(run: LinearRun, graph: Graph) -> Float[Tensor, "prompt pos receiver sender"]:
    """For a contrast in view step. The position is the one that is read."""
    covectors = _covectors(run, graph, graph.edges)
    changes = torch.cat(_changes(run), -2)
    scores = run.zeros(len(run.cases), run.case.size, *graph.edges.shape)
    for receivers, _, visible in graph.sublayers.values():
        scores[:, run.alignment.index, receivers, :visible] = torch.einsum(
            "rbpd,bpsd->bprs", covectors[receivers], changes[:, :, :visible]
        )
    return scores


def sum_within(run: LinearRun, graph: Graph, keep: Bool[Tensor, "receiver sender"]) -> Tensor:
    """The sum, over all prompts, of the paths whose every edge is kept."""
    covectors, total = _covectors(run, graph, keep), run.zeros(1)
    for stage in run.stages:
        for source in stage.sources:
            sender = Unit(source.beside, stage.layer) if source.beside else INPUT
            sent = _sent(keep[:, graph.sublayers[sender].senders], covectors)
            if isinstance(run.rules, Lengths) and sender.kind == "head":
                heads, left = run.trace.mixers[stage.layer], run.rules.by_head(stage.layer)
                written = heads.weights.head_outputs(left, run.rules.norm(heads.out_norm))
                total += (sent.movedim(0, -2) * written).sum()
            elif (vectors := source.vectors(run.everywhere)) is not None:
                total += (sent * vectors).sum()
    return total[0]


def _covectors(
    run: LinearRun, graph: Graph, keep: Bool[Tensor, "receiver sender"]
) -> Float[Tensor, "receiver prompt pos d"]:
    """What the stream that each receiver reads adds to the target, along the edges that are kept."""
    at = run.everywhere
    covectors = run.zeros(len(graph.receivers), len(run.cases), run.length, run.width)
    covectors[-1][:, run.target.rows] = run.target.covectors
    for branch in reversed(run.steps):
        receivers, senders, _ = graph.sublayers[Unit(branch.units.kind, branch.units.layer)]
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
    rules, trace = run.rules, run.rules.attention(branch.units.layer)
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
            matrices = weights.by_head(linear.dense(sent.dtype))
            found.append(torch.einsum("bprh,dhr->hbpd", own, matrices))
    return rules.norm(trace.norm).transpose(torch.cat(found))


def _changes(run: LinearRun) -> list[Float[Tensor, "prompt pos unit d"]]:
    """In what each sender writes, in the order that the model runs."""
    rules, trace = run.rules, run.trace
    changes = [rules.explained(trace.start.output).unsqueeze(-2)]
    for layer, heads in enumerate(trace.mixers):
        mixed = rules.explained(heads.mixed)
        changes.append(heads.weights.head_outputs(mixed, rules.norm(heads.out_norm)))
        if layer in trace.mlps:
            changes.append(rules.explained(trace.mlps[layer].output).unsqueeze(-2))
    return changes


class _Differentiable(Hooks):
    """Starts from another input, and adds to what each receiver sees a zero that takes a gradient."""

    def __init__(self, graph: Graph, start: Tensor) -> None:
        self.sublayers, self.start = graph.sublayers, start
        self.zeros: dict[Unit, Tensor] = {}

    def read(self, sublayer: Unit, stream: Tensor) -> Tensor:
        receivers = self.sublayers[sublayer].receivers
        zeros = stream.new_zeros(()).expand(receivers.stop - receivers.start, *stream.shape)
        self.zeros[sublayer] = zeros.requires_grad_()
        return stream + zeros

    def write(self, part: Unit, inner: Tensor) -> Tensor:
        return self.start if part == INPUT else inner


def estimated_scores(
    run: LinearRun, graph: Graph, replacement: Replacement, steps: Sequence[float] = STEPS
) -> Float[Tensor, "prompt pos receiver sender"]:
    """What each edge adds to the target at each position.

    An edge's score is what its sender writes, less its replacement, times the target's gradient at
    its receiver. A softmax that has made up its mind has no slope, so the gradient is averaged over
    a few inputs between the prompt's and its replacement, as in the integrated gradients of Hanna
    et al. (2024).
    """
    clean = {s: Written.at(run.trace, s) for s in graph.sublayers if s != LOGITS}
    other = {sublayer: replacement.written(sublayer, now) for sublayer, now in clean.items()}
    starts = [torch.lerp(clean[INPUT].inner, other[INPUT].inner, step) for step in steps]
    gradients = _gradients(run, graph, starts[0])
    for start in starts[1:]:
        for sublayer, more in _gradients(run, graph, start).items():
            gradients[sublayer] += more
    differences = torch.cat([clean[s].outputs() - other[s].outputs() for s in clean], -2)
    scores = differences.new_zeros(len(run.cases), run.length, *graph.edges.shape)
    for sublayer, covectors in gradients.items():
        receivers, _, visible = graph.sublayers[sublayer]
        seen = differences[:, :, :visible]
        scores[:, :, receivers, :visible] = torch.einsum("rbpd,bpsd->bprs", covectors, seen)
    return scores / len(steps)


def own_contrasts(model: Loaded, graph: Graph, case: Case) -> list[Case]:
    """Contrasts for a prompt that has none. Each has one token, other than BOS, made a random one.

    Those that change the target most are kept.
    """
    run, tokens = freeze(model, [case]), model.vocabulary.size
    case = replace(case, target=run.readout.tokens[0], original=case)
    positions = list(range(min(case.position + 1, case.length)))
    positions = positions[case.has_bos :] or positions
    if len(positions) > _TOKENS_TRIED:
        gradients = _gradients(run, graph, run.trace.start.output.unsqueeze(-2))
        sizes = torch.cat(list(gradients.values())).sum(0)[0].norm(dim=-1).tolist()
        positions = sorted(positions, key=lambda position: -sizes[position])[:_TOKENS_TRIED]
    # Low ids are the common tokens of a BPE vocabulary, and rare ones would disturb more than a word.
    random = torch.Generator("cpu").manual_seed(0)
    drawn = torch.randint(max(2, tokens // 5), (len(positions),), generator=random, device="cpu")
    tried = []
    for position, token in zip(positions, drawn.tolist(), strict=True):
        token = (token + (token == case.ids[position])) % tokens
        tried.append(replace(case, ids=(*case.ids[:position], token, *case.ids[position + 1 :])))
    totals = torch.cat([freeze(model, some).target.totals for some in batches(tried, 1024)])
    chosen = (totals - run.target.totals).abs().topk(min(_TOKENS_KEPT, len(tried))).indices
    return [replace(case, contrast=tried[index].ids) for index in chosen.tolist()]


def _gradients(run: LinearRun, graph: Graph, start: Tensor) -> dict[Unit, Tensor]:
    """For each sublayer, the gradient of the targets by the stream that each receiver sees."""
    hooks = _Differentiable(graph, start)
    with recording_gradients():
        total = targets(run, rerun(run, hooks)).sum()
        if not total.requires_grad:
            raise PathsumError(
                "The metric has no gradient, and edges are scored by it. Work it out with torch, and "
                "return the tensor itself."
            )
        found = torch.autograd.grad(total, list(hooks.zeros.values()), materialize_grads=True)
    return dict(zip(hooks.zeros, found, strict=True))
