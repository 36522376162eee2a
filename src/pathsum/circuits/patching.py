"""Interventions on the real model, each beside the same intervention on the frozen one."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from pathsum.circuits.batches import Batch
from pathsum.circuits.graph import Graph, Group
from pathsum.circuits.rerun import Hooks, Written, attention_output, rerun, written_by
from pathsum.circuits.sites import Place, Site
from pathsum.model.transformer import HOLDS, feed_forward, forward
from pathsum.progress import track

ABLATIONS = ("zero", "mean", "contrast")
Replacement = dict[int, Written]

_ROWS_AT_ONCE = 1024


def zeros(batch: Batch, graph: Graph) -> Replacement:
    """A zeroed head still passes its value bias on, as that is a bias and not the head's."""
    found = {}
    for first, written in written_by(batch.trace, graph).items():
        inner, attention = torch.zeros_like(written.inner), written.attention
        if attention and attention.value_bias is not None:
            inner += attention.by_head(attention.value_bias)
        found[first] = replace(written, inner=inner)
    return found


def contrasts(batch: Batch, graph: Graph) -> Replacement:
    ids = [case.contrast or case.ids for case in batch.cases]
    return written_by(forward(batch.weights, batch.weights.embed_tokens(ids)), graph)


class Means:
    """Each unit's mean over all prompts and positions. Position 0, unlike the rest, has its own."""

    def __init__(self, runs: Iterable[Replacement]) -> None:
        self._sums: dict[int, Tensor] = {}
        prompts = others = 0
        for run in runs:
            prompts += len(run[0].inner)
            others += len(run[0].inner) * (run[0].inner.shape[1] - 1)
            for first, written in run.items():
                sums = torch.stack([written.inner[:, 0].sum(0), written.inner[:, 1:].sum((0, 1))])
                self._sums[first] = sums + self._sums.get(first, 0)
        self._counts = prompts, max(others, 1)

    def __call__(self, batch: Batch, graph: Graph) -> Replacement:
        found = {}
        for first, written in written_by(batch.trace, graph).items():
            inner = (self._sums[first][1] / self._counts[1]).expand_as(written.inner).clone()
            inner[:, 0] = self._sums[first][0] / self._counts[0]
            found[first] = replace(written, inner=inner)
        return found


class Patch(Hooks):
    """`nodes` says which outputs are replaced, and `edges` which receivers see a replacement."""

    def __init__(
        self,
        replacement: Replacement,
        nodes: Bool[Tensor, "experiment prompt pos sender"] | None,
        edges: Bool[Tensor, "*batch receiver sender"] | None,
    ) -> None:
        self.replacement, self.nodes, self.edges = replacement, nodes, edges
        if edges is not None:
            prompts, length, _, width = replacement[0].inner.shape
            self.differences = replacement[0].inner.new_zeros(
                prompts, length, edges.shape[-1], width
            )

    def read(self, group: Group, stream: Tensor) -> Tensor | None:
        if self.edges is None or not self.edges[..., group.receivers, :].any():
            return None
        edges = self.edges[..., group.receivers, : group.visible].to(stream.dtype)
        changes = (edges @ self.differences[:, :, : group.visible]).movedim(-2, 0)
        return changes.reshape(len(changes), *stream.shape)

    def write(self, senders: slice, inner: Tensor) -> Tensor:
        if self.nodes is None or not self.nodes[..., senders].any():
            return inner
        return torch.where(
            self.nodes[..., senders, None], self.replacement[senders.start].inner, inner
        )

    def wrote(self, senders: slice, written: Written) -> None:
        if self.edges is not None and self.edges[..., senders].any():
            self.differences[:, :, senders] = (
                self.replacement[senders.start].outputs() - written.outputs()
            )


def effects(
    batch: Batch, graph: Graph, sites: Sequence[Site], replacement: Replacement, view: str
) -> Float[Tensor, "site kind prompt"]:
    """The change in each target: through the direct edge alone, when frozen, and as measured."""
    direct = _direct_effects(batch, graph, replacement)
    found: dict[int, Tensor] = {}
    for some in track(_together(batch, sites), "Patching"):
        site = sites[some[0]]
        if site.path:
            runs = [
                _along(batch, graph, site.path, replacement, hold, view) for hold in (HOLDS, ())
            ]
            straight = direct.new_full((1, len(batch.cases)), torch.nan)
        else:
            nodes = _node_masks(batch, graph, [sites[index] for index in some])
            edges = _edge_mask(batch, graph, site)
            again = partial(rerun, batch.trace, graph, first_layer=site.first_layer)
            runs = [again(Patch(replacement, nodes, edges), hold=hold) for hold in (HOLDS, ())]
            cut = nodes if edges is None else nodes | edges[..., -1, :]
            straight = (cut[:, *batch.read] * direct).sum(-1)
        changes = [(batch.measure(normed) - batch.totals).expand_as(straight) for normed in runs]
        found |= zip(some, torch.stack([straight.cpu().double(), *changes], 1), strict=True)
    return torch.stack([found[index] for index in range(len(sites))])


def kept(
    batch: Batch,
    graph: Graph,
    keep: Bool[Tensor, "receiver sender"],
    replacement: Replacement,
    hold: Collection[str] = (),
) -> Float[Tensor, "prompt"]:
    """The targets when every edge outside a circuit carries the replacement."""
    patch = Patch(replacement, None, graph.edges & ~keep)
    return batch.measure(rerun(batch.trace, graph, patch, hold=hold))


def _together(batch: Batch, sites: Sequence[Site]) -> list[list[int]]:
    """Sites that replace only outputs are run side by side, from the first layer that they change."""
    plain = [n for n, site in enumerate(sites) if site.nodes and not site.edges]
    plain.sort(key=lambda n: sites[n].first_layer)
    size = max(1, _ROWS_AT_ONCE // batch.trace.embeddings[..., 0].numel())
    layers = [list(group) for _, group in groupby(plain, lambda n: sites[n].first_layer)]
    groups = [
        layer[start : start + size] for layer in layers for start in range(0, len(layer), size)
    ]
    return groups + [[n] for n in sorted(set(range(len(sites))) - set(plain))]


def _node_masks(batch: Batch, graph: Graph, sites: Sequence[Site]) -> Tensor:
    shape = (len(sites), *batch.trace.embeddings.shape[:2], len(graph.senders))
    masks = torch.zeros(shape, dtype=torch.bool, device=graph.device)
    for mask, site in zip(masks, sites, strict=True):
        for place in site.nodes:
            mask[..., place.sender] |= place.mask(batch.cases, graph.device)
    return masks


def _edge_mask(batch: Batch, graph: Graph, site: Site) -> Tensor | None:
    if site.keep is not None or not site.edges:
        return None if site.keep is None else graph.edges & ~site.keep
    mask = graph.edges.new_zeros(*batch.trace.embeddings.shape[:2], *graph.edges.shape)
    for place, receivers in site.edges:
        where = place.mask(batch.cases, graph.device)
        mask[:, :, list(receivers), place.sender] |= where[..., None]
    return mask


def _direct_effects(
    batch: Batch, graph: Graph, replacement: Replacement
) -> Float[Tensor, "prompt sender"]:
    changes = [
        (replacement[first].outputs() - written.outputs())[batch.read]
        for first, written in written_by(batch.trace, graph).items()
    ]
    return (torch.cat(changes, 1) * batch.covectors[:, None]).sum(-1)


class _IntoValue(Hooks):
    """Gives a change to one head's value, and keeps what the layer then writes."""

    def __init__(self, head: int, change: Tensor) -> None:
        self.head, self.change = head, change

    def read(self, group: Group, stream: Tensor) -> Tensor:
        changes = stream.new_zeros(3, group.senders.stop - group.senders.start, *stream.shape)
        changes[2, self.head] = self.change
        return changes.flatten(0, 1)

    def wrote(self, senders: slice, written: Written) -> None:
        self.written = written


def _along(
    batch: Batch,
    graph: Graph,
    path: Sequence[Place],
    replacement: Replacement,
    hold: Collection[str],
    view: str,
) -> Float[Tensor, "prompt pos d"]:
    """The final normed stream when a change at the path's start is seen only along the path."""
    trace, clean = batch.trace, written_by(batch.trace, graph)

    def change_at(place: Place, written: Written) -> Tensor:
        first = max(number for number in clean if number <= place.sender)
        difference = (written.outputs() - clean[first].outputs())[:, :, place.sender - first]
        return difference * place.mask(batch.cases, graph.device)[..., None]

    change = change_at(path[0], replacement[max(n for n in clean if n <= path[0].sender)])
    steps = {(place.unit.kind, place.unit.layer): place for place in path[1:]}
    for layer, (group, mlp) in enumerate(zip(graph.mlps, trace.mlps, strict=True)):
        entering = change
        if place := steps.get(("head", layer)):
            hooks = _IntoValue(place.unit.head, change)
            attention_output(
                trace.attention[layer], graph.attention[layer], trace.streams[layer], hooks, hold
            )
            change = change_at(place, hooks.written)
        parallel, stepped = batch.weights.blocks[layer].parallel, steps.get(("mlp", layer))
        carried = view == "carry" and not (parallel and place)
        if mlp and group and path[0].sender < group.visible and (stepped or carried):
            x = (
                trace.streams[layer] + entering
                if parallel
                else trace.streams[layer + 1] - mlp.output + change
            )
            output = feed_forward(mlp.weights, x, *(mlp if hold else None,) * 2).output
            written = Written(output.unsqueeze(-2))
            change = change_at(stepped, written) if stepped else change + output - mlp.output
    held_norm = trace.final_norm if hold else None
    return batch.weights.final_norm.apply(trace.streams[-1] + change, held_norm)[0]
