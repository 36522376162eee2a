"""Find a circuit: estimate what each edge carries, grow a graph from the logits, and measure it.

The target is followed backwards through values and MLPs, and through each head's softmax into its
queries and keys. An edge's score is what its sender writes, less what it writes on the contrast,
times what that is worth to its receiver. A softmax that has made up its mind has no slope, so the
worth is averaged over a few runs between the prompt and its contrast, as in the integrated
gradients of Hanna et al. (2024). The scores are estimates.
"""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from pathsum.circuits.batches import Batch, Case, batches
from pathsum.circuits.graph import Graph, Group
from pathsum.circuits.patching import Replacement
from pathsum.circuits.rerun import Hooks, rerun, written_by
from pathsum.model.transformer import Transformer

STEPS = (1 / 6, 1 / 2, 5 / 6)

_TOKENS_TRIED, _TOKENS_KEPT = 16, 3


class _Worth(Hooks):
    """Starts from another input, and gives each receiver a zero whose gradient is its worth."""

    def __init__(self, start: Tensor) -> None:
        self.start = start
        self.zeros: list[Tensor] = []

    def read(self, group: Group, stream: Tensor) -> Tensor:
        count = group.receivers.stop - group.receivers.start
        self.zeros.append(stream.new_zeros(()).expand(count, *stream.shape).requires_grad_())
        return self.zeros[-1]

    def write(self, senders: slice, inner: Tensor) -> Tensor:
        return self.start if senders.start == 0 else inner


def edge_scores(
    batch: Batch, graph: Graph, replacement: Replacement, steps: Sequence[float] = STEPS
) -> Float[Tensor, "pos receiver sender"]:
    """What each edge adds to the target at each position, summed over the batch."""
    clean = written_by(batch.trace, graph)
    starts = [torch.lerp(clean[0].inner, replacement[0].inner, step) for step in steps]
    worth = _worth(batch, graph, starts[0])
    for start in starts[1:]:
        for total, more in zip(worth, _worth(batch, graph, start), strict=True):
            total += more
    differences = torch.cat([clean[n].outputs() - replacement[n].outputs() for n in clean], -2)
    scores = differences.new_zeros(differences.shape[1], *graph.edges.shape)
    for group, covectors in zip(graph.groups, worth, strict=True):
        seen = differences[:, :, : group.visible]
        scores[:, group.receivers, : group.visible] = torch.einsum(
            "rbpd,bpsd->prs", covectors, seen
        )
    return scores / len(steps)


def grow(graph: Graph, scores: Float[Tensor, "receiver sender"]) -> Iterator[tuple[int, int]]:
    """Every edge, as receiver and sender: always the strongest whose receiver leads to the logits."""
    readers: dict[int, list[int]] = {}
    for receiver, number in graph.receivers.items():
        readers.setdefault(graph.senders.get(receiver.unit, -1), []).append(number)
    sizes, visible = scores.abs().tolist(), graph.edges.sum(1).tolist()
    waiting: list[tuple[float, int, int]] = []
    sender = -1
    while True:
        for number in readers.pop(sender, ()):
            for earlier in range(visible[number]):
                heapq.heappush(waiting, (-sizes[number][earlier], number, earlier))
        if not waiting:
            return
        _, number, sender = heapq.heappop(waiting)
        yield number, sender


def mask_of(graph: Graph, edges: Sequence[tuple[int, int]]) -> Bool[Tensor, "receiver sender"]:
    mask = torch.zeros_like(graph.edges)
    mask[[receiver for receiver, _ in edges], [sender for _, sender in edges]] = True
    return mask


def own_contrasts(
    weights: Transformer, real_tokens: int, graph: Graph, case: Case, first: int
) -> list[Case]:
    """Contrasts for a prompt that has none. Each has one token, from `first` on, made a random one.

    Those that change the target most are kept.
    """
    batch = Batch(weights, real_tokens, [case])
    case = replace(case, target=batch.targets[0])
    positions = list(range(min(first, case.position), case.position + 1))
    if len(positions) > _TOKENS_TRIED:
        start = batch.trace.streams[0].unsqueeze(-2)
        slopes = sum(worth.sum(0) for worth in _worth(batch, graph, start))
        sizes = torch.as_tensor(slopes)[0].norm(dim=-1).tolist()
        positions = sorted(positions, key=lambda position: -sizes[position])[:_TOKENS_TRIED]
    # Low ids are the common tokens of a BPE vocabulary, and rare ones would disturb more than a word.
    random = torch.Generator("cpu").manual_seed(0)
    drawn = torch.randint(
        max(2, real_tokens // 5), (len(positions),), generator=random, device="cpu"
    )
    tried = []
    for position, token in zip(positions, drawn.tolist(), strict=True):
        token = (token + (token == case.ids[position])) % real_tokens
        tried.append(replace(case, ids=(*case.ids[:position], token, *case.ids[position + 1 :])))
    totals = torch.cat([some.totals for some in batches(weights, real_tokens, tried, 1024)])
    chosen = (totals - batch.totals).abs().topk(min(_TOKENS_KEPT, len(tried))).indices
    return [replace(case, contrast=tried[index].ids) for index in chosen.tolist()]


def _worth(batch: Batch, graph: Graph, start: Tensor) -> list[Tensor]:
    """For each group of receivers, the gradient of the targets by the stream that each one sees."""
    hooks = _Worth(start)
    with torch.enable_grad():
        targets = batch.measure(rerun(batch.trace, graph, hooks)).sum()
        return list(torch.autograd.grad(targets, hooks.zeros, materialize_grads=True))
