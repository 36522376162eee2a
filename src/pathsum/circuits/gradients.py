"""What gradients estimate: edge scores where there is no second run, and which tokens matter.

An edge's score is what its sender writes, less its replacement, times the target's gradient at its
receiver. A softmax that has made up its mind has no slope, so the gradient is averaged over a few
inputs between the prompt's and its replacement, as in the integrated gradients of Hanna et al. (2024).
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from pathsum.circuits.graph import Graph
from pathsum.circuits.patching import rerun, targets
from pathsum.circuits.replacements import Replacement, Written
from pathsum.errors import PathsumError
from pathsum.linearised.cases import Case, batches
from pathsum.linearised.run import LinearRun, freeze
from pathsum.model.forward import EMBEDDING, UNEMBEDDING, Hooks, Sublayer
from pathsum.model.loading import Loaded
from pathsum.model.torch_settings import recording_gradients

STEPS = (1 / 6, 1 / 2, 5 / 6)

_TOKENS_TRIED, _TOKENS_KEPT = 16, 3


class _Differentiable(Hooks):
    """Starts from another input, and adds to what each receiver sees a zero that takes a gradient."""

    def __init__(self, graph: Graph, start: Tensor) -> None:
        self.groups, self.start = graph.groups, start
        self.zeros: dict[Sublayer, Tensor] = {}

    def read(self, sublayer: Sublayer, stream: Tensor) -> Tensor:
        receivers = self.groups[sublayer].receivers
        zeros = stream.new_zeros(()).expand(receivers.stop - receivers.start, *stream.shape)
        self.zeros[sublayer] = zeros.requires_grad_()
        return stream + zeros

    def write(self, sublayer: Sublayer, inner: Tensor, part: str = "") -> Tensor:
        return self.start if sublayer == EMBEDDING else inner


def estimated_scores(
    run: LinearRun, graph: Graph, replacement: Replacement, steps: Sequence[float] = STEPS
) -> Float[Tensor, "prompt pos receiver sender"]:
    """What each edge adds to the target at each position."""
    clean = {s: Written.at(run.trace, s) for s in graph.groups if s != UNEMBEDDING}
    other = {sublayer: replacement.written(sublayer, now) for sublayer, now in clean.items()}
    starts = [torch.lerp(clean[EMBEDDING].inner, other[EMBEDDING].inner, step) for step in steps]
    gradients = _gradients(run, graph, starts[0])
    for start in starts[1:]:
        for sublayer, more in _gradients(run, graph, start).items():
            gradients[sublayer] += more
    differences = torch.cat([clean[s].outputs() - other[s].outputs() for s in clean], -2)
    scores = differences.new_zeros(len(run.cases), run.length, *graph.edges.shape)
    for sublayer, covectors in gradients.items():
        receivers, _, visible = graph.groups[sublayer]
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


def _gradients(run: LinearRun, graph: Graph, start: Tensor) -> dict[Sublayer, Tensor]:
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
