"""Edge scores: exact in a contrast, and otherwise estimated from gradients.

An exact score is the sum of all of a contrast's paths that take the edge. That is the change in
what the sender writes, times the covector on the stream as the receiver reads it. One pass back
from the target gives every receiver's covector. So what enters a head or an MLP equals what leaves
it, and the edges out of the input add up to the measured difference. But an MLP with experts also
sends the change in its routing, and a head its part of `length`, which no edge brought in.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from pathsum.circuits.patching import targets
from pathsum.edits.edges import Sent
from pathsum.edits.graph import Graph
from pathsum.edits.replacements import Replacement, Written
from pathsum.errors import PathsumError
from pathsum.linear.branches import Branch
from pathsum.linear.contrast import Contrast
from pathsum.linear.lengths import Lengths
from pathsum.linear.run import LinearRun, freeze
from pathsum.many.batches import batches
from pathsum.model.cases import Case
from pathsum.model.forward import Hooks, run_end, run_layer
from pathsum.model.loading import Loaded
from pathsum.model.maps import At
from pathsum.model.mixer import Reading
from pathsum.model.recording import record
from pathsum.model.torch_settings import recording_gradients
from pathsum.model.units import INPUT, LOGITS, PORTS, Unit

STEPS = (1 / 6, 1 / 2, 5 / 6)
ROWS_AT_ONCE = 256  # Each has a covector for every receiver of a layer.
_TOKENS_TRIED, _TOKENS_KEPT = 16, 3

Covectors = Float[Tensor, "receiver prompt pos d"]


class Scored(NamedTuple):
    """The edges into one sublayer, at some of the positions that are read."""

    positions: slice
    receivers: slice
    scores: Float[Tensor, "prompt pos receiver visible"]


def edge_scores(run: LinearRun, graph: Graph) -> Iterator[Scored]:
    """For a contrast in view step."""
    changes, g, first = _changes(run, graph), _at_logits(run), run.alignment.first
    sent = Sent(len(graph.senders), g)
    for change in changes.values():
        sent.add([change], list(range(change.inner.shape[-2])))
    yield _scored(graph, sent, LOGITS, g[None], slice(0, run.length), first)
    for stage in reversed(run.stages):
        before = g.clone()
        for branch in stage.steps:
            on_mixed = branch.write_transposed(g, run.everywhere)
            for rows, covectors in _received(run, branch, on_mixed, range(len(branch.units))):
                yield _scored(graph, sent, branch.units[0].sublayer, covectors, rows, first)
                before[:, rows] += covectors.sum(0)
        g = before


def _scored(
    graph: Graph, sent: Sent, sublayer: Unit, covectors: Covectors, rows: slice, first: int
) -> Scored:
    receivers, _, visible = graph.sublayers[sublayer]
    each = sent.first(visible, At(positions=rows))
    scores = torch.cat([torch.einsum("rbpd,sbpd->bprs", covectors, x) for _, x in each], -1)
    return Scored(slice(first + rows.start, first + rows.stop), receivers, scores)


def sum_within(run: LinearRun, graph: Graph, keep: Bool[Tensor, "receiver sender"]) -> Tensor:
    """The sum, over all prompts, of the paths whose every edge is kept.

    Only the receivers of such edges get a covector. It goes at once to their senders, which hold
    theirs on what they mixed, and so are no wider than the stream together.
    """
    changes, on_host = _changes(run, graph), keep.cpu()
    on_inner = {sublayer: torch.zeros_like(change.inner) for sublayer, change in changes.items()}

    def send_back(receivers: list[int], covectors: Covectors, rows: slice) -> None:
        units, kept = defaultdict(list), on_host[receivers]
        senders = list(graph.senders)
        for sender in kept.any(0).nonzero()[:, 0].tolist():
            units[senders[sender].sublayer].append(sender)
        for sublayer, numbers in units.items():
            g = torch.tensordot(kept[:, numbers].T.to(covectors), covectors, 1)
            own = [number - graph.sublayers[sublayer].senders.start for number in numbers]
            on_inner[sublayer][:, rows, own] += changes[sublayer].transposed(
                g, own, At(positions=rows)
            )

    send_back([len(keep) - 1], _at_logits(run)[None], slice(None))
    total = run.zeros(1)
    for stage in reversed(run.stages):
        for source in stage.sources:
            sender = Unit(source.beside, stage.layer) if source.beside else INPUT
            if isinstance(run.rules, Lengths) and sender.kind == "head":
                total += (on_inner[sender] * run.rules.by_head(stage.layer)).sum()
            elif (vectors := source.vectors(run.everywhere)) is not None:
                total += (on_inner[sender].squeeze(-2) * vectors).sum()
        for branch in stage.steps:
            sublayer = branch.units[0].sublayer
            receivers = graph.sublayers[sublayer].receivers
            if live := on_host[receivers].any(1).nonzero()[:, 0].tolist():
                on_mixed = on_inner.pop(sublayer).tile(len(branch.units.ports), 1)
                for rows, covectors in _received(run, branch, on_mixed, live):
                    send_back([receivers.start + number for number in live], covectors, rows)
    return total[0]


def _at_logits(run: LinearRun) -> Float[Tensor, "prompt pos d"]:
    g = run.zeros(len(run.cases), run.length, run.width)
    g[:, run.target.rows] = run.target.covectors
    return g


def _received(
    run: LinearRun, branch: Branch, g: Float[Tensor, "prompt pos unit r"], units: Sequence[int]
) -> Iterator[tuple[slice, Covectors]]:
    """From covectors on what its units mix, to those on the stream that each of some units reads."""
    read = branch.mixing.transpose(g, run.prompts)
    if branch.units.kind != "head":
        yield slice(0, run.length), branch.read_transposed(read, run.everywhere)[None]
        return
    rules, trace = run.rules, run.rules.attention(branch.units.layer)
    assert isinstance(rules, Contrast)
    weights, norm = trace.weights, rules.norm(trace.norm)
    alone = torch.eye(weights.heads, dtype=g.dtype, device=g.device)[:, None, None, :, None]
    step = max(1, ROWS_AT_ONCE // len(run.cases))
    for start in range(0, run.length, step):
        rows, found = slice(start, min(start + step, run.length)), []
        for number, (port, own) in enumerate(
            zip(PORTS, read[:, rows].chunk(len(PORTS), -2), strict=True)
        ):
            if not (heads := [n % weights.heads for n in units if n // weights.heads == number]):
                continue
            (linear, after), back = weights.ports[port], rules.after_matrix(trace, port)
            wide = back.transpose((alone[heads] * own).flatten(-2), At(positions=rows))
            if after.eps is not None and after.pieces == 1:
                normed = linear.transpose(wide)
            else:
                # Unless a norm spans the heads, each one's covector keeps to its own columns.
                own = weights.by_head(wide)[list(range(len(heads))), :, :, heads]
                matrices = weights.columns_by_head(port, heads, g.dtype)
                normed = torch.einsum("hbpr,hdr->hbpd", own, matrices)
            found.append(norm.transpose(normed, At(positions=rows)))
        yield rows, torch.cat(found)


def _changes(run: LinearRun, graph: Graph) -> dict[Unit, Written]:
    """In what each sublayer writes, in the order that the model runs."""
    rules, changes = run.rules, {}
    for sublayer in (each for each in graph.sublayers if each != LOGITS):
        both = Written.at(run.trace, sublayer)
        out_norm = rules.norm(run.trace.mixers[sublayer.layer].out_norm) if both.mixer else None
        changes[sublayer] = Written(rules.explained(both.inner), both.mixer, out_norm)
    return changes


class _From(Hooks):
    def __init__(self, start: Tensor) -> None:
        self.start = start

    def write(self, part: Unit, inner: Tensor) -> Tensor:
        return self.start if part == INPUT else inner


class _Differentiable(Hooks):
    """Adds a zero that takes a gradient to what each receiver sees, or else each whole sublayer."""

    def __init__(self, graph: Graph, *, apart: bool) -> None:
        self.sublayers, self.apart = graph.sublayers, apart
        self.zeros: dict[Unit, Tensor] = {}

    def read(self, sublayer: Unit, stream: Tensor) -> Reading:
        receivers = self.sublayers[sublayer].receivers
        count = receivers.stop - receivers.start if self.apart else 1
        self.zeros[sublayer] = stream.new_zeros(()).expand(count, *stream.shape).requires_grad_()
        streams = stream + self.zeros[sublayer]
        return Reading(streams[0]) if count == 1 else Reading(stream, dict(enumerate(streams)))


def estimated_scores(
    run: LinearRun, graph: Graph, replacement: Replacement, steps: Sequence[float] = STEPS
) -> Iterator[Scored]:
    """What each edge adds to the target at each position.

    An edge's score is what its sender writes, less its replacement, times the target's gradient at
    its receiver. A softmax that has made up its mind has no slope, so the gradient is averaged over
    a few inputs between the prompt's and its replacement, as in the integrated gradients of Hanna
    et al. (2024).
    """
    sent = Sent(len(graph.senders), run.trace.start.output)
    for sublayer in (each for each in graph.sublayers if each != LOGITS):
        clean = Written.at(run.trace, sublayer)
        terms = clean.less(replacement.written(sublayer, clean))
        sent.add(terms, list(range(clean.inner.shape[-2])))
    clean = Written.at(run.trace, INPUT)
    other = replacement.written(INPUT, clean)
    each = [_gradients(run, graph, torch.lerp(clean.inner, other.inner, step)) for step in steps]
    for sublayer, gradients in each[0]:
        for others in each[1:]:
            gradients = gradients + next(others)[1]
        yield _scored(graph, sent, sublayer, gradients / len(steps), slice(0, run.length), 0)


def own_contrasts(model: Loaded, graph: Graph, case: Case) -> list[Case]:
    """Contrasts for a prompt that has none. Each has one token, other than BOS, made a random one.

    Those that change the target most are kept.
    """
    run, tokens = freeze(model, [case]), model.vocabulary.size
    case = replace(case, target=run.readout.tokens[0], original=case)
    positions = list(range(min(case.position + 1, case.length)))
    positions = positions[case.has_bos :] or positions
    if len(positions) > _TOKENS_TRIED:
        gradients = _gradients(run, graph, run.trace.start.output.unsqueeze(-2), apart=False)
        sizes = sum((each for _, each in gradients), run.zeros(1))[0, 0].norm(dim=-1).tolist()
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


def _gradients(
    run: LinearRun, graph: Graph, start: Tensor, *, apart: bool = True
) -> Iterator[tuple[Unit, Covectors]]:
    """For each sublayer, the gradient of the targets by the stream that each receiver sees.

    With no room for all of those streams, the layers are run one at a time, from the last.
    """
    weights, order, streams = run.model.weights, run.trace.order, [start.squeeze(-2)]
    # Each receiver has its stream, and a head's also its own columns of a matrix.
    columns = weights.width * max((block.mixer.head_width for block in weights.blocks), default=0)
    if not Sent.held(len(graph.receivers) * (start.numel() + columns) * start.itemsize, run.device):
        trace = record(weights, run.trace.start.input, order, _From(start), lean=True)
        streams = [*trace.streams.values(), trace.end.input]
        del trace
    stop, g = len(weights.blocks), None
    for first in reversed(range(len(streams))):
        hooks, x = _Differentiable(graph, apart=apart), streams.pop()
        with recording_gradients():
            output = x
            for layer in range(first, stop):
                output = run_layer(weights, layer, output, order, hooks)
            if g is None:
                output = targets(run, run_end(weights, output, hooks).output).sum()
            if not output.requires_grad:
                raise PathsumError(
                    "The metric has no gradient, and edges are scored by it. Work it out with torch, "
                    "and return the tensor itself."
                )
            zeros = list(hooks.zeros.values())
            found = torch.autograd.grad(output, zeros, g, materialize_grads=True)
        g = sum((each.sum(0) for each in found), torch.zeros_like(x) if g is None else g)
        stop = first
        yield from zip(hooks.zeros, found, strict=True)
