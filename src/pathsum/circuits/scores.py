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
from functools import partial
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from pathsum.circuits.patching import targets
from pathsum.edits.edges import Sent
from pathsum.edits.graph import Graph
from pathsum.edits.replacements import Replacement, Written
from pathsum.edits.sites import Place
from pathsum.errors import PathsumError
from pathsum.linear.branches import Branch
from pathsum.linear.contrast import Contrast
from pathsum.linear.lengths import Lengths
from pathsum.linear.run import LinearRun, freeze
from pathsum.linear.stages import Moment, Stage
from pathsum.many.batches import batches
from pathsum.model.cases import Case
from pathsum.model.forward import Earlier, Hooks, run_end, run_layer
from pathsum.model.loading import Loaded
from pathsum.model.maps import At
from pathsum.model.mixer import Reading
from pathsum.model.recording import record
from pathsum.model.torch_settings import recording_gradients
from pathsum.model.units import INPUT, LENT, LOGITS, PER_LAYER, TOKEN, Unit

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
    changes, g, first = _changes(run, graph), run.target_covectors(), run.alignment.first
    sent = Sent(len(graph.senders), g)
    for change in changes.values():
        sent.add([change], list(range(change.inner.shape[-2])))
    yield _scored(graph, sent, LOGITS, g[None], slice(0, run.length), first)
    received: dict[Moment, Tensor] = defaultdict(partial(torch.zeros_like, g))
    for stage in reversed(run.stages):
        for branch in stage.steps:
            on_mixed, sublayer = (
                branch.write_transposed(g, run.everywhere),
                _sublayer(stage, branch),
            )
            for rows, covectors in _received(run, branch, on_mixed, range(len(branch.units))):
                scored = _scored(graph, sent, sublayer, covectors, rows, first)
                if (embedded := _per_layer(run, stage)) is not None:
                    scored.scores[..., 0, 0] += (g * embedded).sum(-1)
                yield scored
                received[stage.read_by(branch)][:, rows] += covectors.sum(0)
        g = g + (stage.wire.reader.transpose(g) if stage.wire else received.pop(stage.moment, 0))


def _sublayer(stage: Stage, branch: Branch) -> Unit:
    """The graph's name for a branch's receivers."""
    return branch.units[0].sublayer.at(LENT if stage.reads_at else "")


def _per_layer(run: LinearRun, stage: Stage) -> Float[Tensor, "prompt pos d"] | None:
    """What a per-layer embedding makes an MLP write. It comes along the edge from the input."""
    found = [source for source in stage.sources if source.unit == TOKEN and source.beside]
    return found[0].vectors(run.everywhere) if found else None


def _scored(
    graph: Graph, sent: Sent, sublayer: Unit, covectors: Covectors, rows: slice, first: int
) -> Scored:
    receivers, _, visible, _ = graph.sublayers[sublayer]
    each = sent.first(visible, At(positions=rows))
    scores = torch.cat([torch.einsum("rbpd,sbpd->bprs", covectors, x) for _, x in each], -1)
    scores = graph.carried(scores, sublayer, range(visible))
    return Scored(slice(first + rows.start, first + rows.stop), receivers, scores)


def sum_within(run: LinearRun, graph: Graph, keep: Bool[Tensor, "receiver sender"]) -> Tensor:
    """The sum, over all prompts, of the paths whose every edge is kept.

    Only the receivers of such edges get a covector. It goes at once to their senders, which hold
    theirs on what they mixed, and so are no wider than the stream together.
    """
    changes, on_host = _changes(run, graph), keep.cpu()
    on_inner = {sublayer: torch.zeros_like(change.inner) for sublayer, change in changes.items()}

    def send_back(reader: Unit, receivers: list[int], covectors: Covectors, rows: slice) -> None:
        units, kept = defaultdict(list), on_host[receivers]
        senders = list(graph.senders)
        for sender in kept.any(0).nonzero()[:, 0].tolist():
            units[senders[sender].sublayer].append(sender)
        for sublayer, numbers in units.items():
            g = torch.tensordot(
                graph.carried(kept[:, numbers].to(covectors), reader, numbers).T, covectors, 1
            )
            own = [number - graph.sublayers[sublayer].senders.start for number in numbers]
            on_inner[sublayer][:, rows, own] += changes[sublayer].transposed(
                g, own, At(positions=rows)
            )

    send_back(LOGITS, [len(keep) - 1], run.target_covectors()[None], slice(None))
    total = run.zeros(1)
    for stage in reversed(run.stages):
        for source in stage.sources:
            sender = Unit(source.beside, stage.layer) if source.beside else INPUT
            if source.unit == TOKEN and source.beside and not on_host[graph.receivers[sender], 0]:
                continue
            if isinstance(run.rules, Lengths) and sender.kind == "head":
                total += (on_inner[sender] * run.rules.by_head(stage.layer)).sum()
            elif (vectors := source.vectors(run.everywhere)) is not None:
                total += (on_inner[sender].squeeze(-2) * vectors).sum()
        for branch in stage.steps:
            sublayer = _sublayer(stage, branch)
            receivers = graph.sublayers[sublayer].receivers
            if live := on_host[receivers].any(1).nonzero()[:, 0].tolist():
                on_mixed = on_inner[sublayer.whole].tile(len(branch.units.ports), 1)
                for rows, covectors in _received(run, branch, on_mixed, live):
                    send_back(
                        sublayer, [receivers.start + number for number in live], covectors, rows
                    )
    return total[0]


def _received(
    run: LinearRun, branch: Branch, g: Float[Tensor, "prompt pos unit r"], units: Sequence[int]
) -> Iterator[tuple[slice, Covectors]]:
    """From covectors on what its units mix, to those on the stream that each of some units reads."""
    read = branch.mixing.transpose(g, run.prompts)
    if branch.units.kind != "head":
        yield slice(0, run.length), branch.read_transposed(read, run.everywhere)[None]
        return
    rules, trace = run.rules, run.rules.mixer(branch.units.layer)
    assert isinstance(rules, Contrast)
    weights, ports = trace.weights, branch.units.ports
    norm = rules.norm(trace.norm_before(ports[0]))
    alone = torch.eye(weights.heads, dtype=g.dtype, device=g.device)[:, None, None, :, None]
    step = max(1, ROWS_AT_ONCE // len(run.cases))
    for start in range(0, run.length, step):
        rows, found = slice(start, min(start + step, run.length)), []
        for number, (port, own) in enumerate(
            zip(ports, read[:, rows].chunk(len(ports), -2), strict=True)
        ):
            if not (heads := [n % weights.heads for n in units if n // weights.heads == number]):
                continue
            (linear, after), back = weights.ports[port], rules.after_matrix(trace, port)
            wide = back.transpose(
                (alone[heads] * own[..., : weights.width_of(port)]).flatten(-2), At(positions=rows)
            )
            if after.eps is not None and after.pieces == 1:
                normed = linear.transpose(wide)
            else:
                # Unless a norm spans the heads, each one's covector keeps to its own columns.
                own = weights.by_head(wide, port)[list(range(len(heads))), :, :, heads]
                matrices = weights.columns_by_head(port, heads, g.dtype)
                normed = torch.einsum("hbpr,hdr->hbpd", own, matrices)
            found.append(norm.transpose(normed, At(positions=rows)))
        yield rows, torch.cat(found)


def _changes(run: LinearRun, graph: Graph) -> dict[Unit, Written]:
    """In what each sublayer writes, in the order that the model runs."""
    rules, changes = run.rules, {}
    for sublayer in graph.writers:
        both = Written.at(run.trace, sublayer)
        out_norm = rules.norm(run.trace.mixers[sublayer.layer].out_norm) if both.mixer else None
        changes[sublayer] = Written(rules.explained(both.inner), both.mixer, out_norm)
    return changes


class _From(Hooks):
    def __init__(self, start: Tensor, per_layer: Tensor | None) -> None:
        self.start, self.per_layer = start, per_layer

    def write(self, part: Unit, inner: Tensor) -> Tensor:
        if part.port == PER_LAYER and self.per_layer is not None:
            return self.per_layer[..., part.layer, None, :]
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

    def write(self, part: Unit, inner: Tensor) -> Tensor:
        if part.port != PER_LAYER or not self.apart:
            return inner
        self.zeros[part] = inner.new_zeros(()).expand_as(inner).requires_grad_()
        return inner + self.zeros[part]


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
    for sublayer in graph.writers:
        clean = Written.at(run.trace, sublayer)
        terms = clean.less(replacement.written(sublayer, clean))
        sent.add(terms, list(range(clean.inner.shape[-2])))
    clean = Written.at(run.trace, INPUT)
    other = replacement.written(INPUT, clean)
    lost = _lost_per_layer(run, replacement)
    each = [
        _gradients(
            run,
            graph,
            torch.lerp(clean.inner, other.inner, step),
            None if lost is None else step * lost,
        )
        for step in steps
    ]
    from_input: Tensor | int = 0
    for part, gradients in each[0]:
        for others in each[1:]:
            gradients = gradients + next(others)[1]
        gradients = gradients / len(steps)
        if lost is not None and part.port == PER_LAYER:  # It comes just before its MLP.
            from_input = (gradients[..., 0, :] * lost[..., part.layer, :]).sum(-1)
            continue
        scored = _scored(graph, sent, part, gradients, slice(0, run.length), 0)
        scored.scores[..., 0, 0] += from_input
        from_input = 0
        yield scored


def _lost_per_layer(
    run: LinearRun, replacement: Replacement
) -> Float[Tensor, "prompt pos layer n"] | None:
    """Any per-layer embeddings, less their replacements."""
    if (own := run.trace.start.per_layer) is None:
        return None
    places = (Place(Unit("mlp", layer, port=PER_LAYER)) for layer in run.trace.mlps)
    return torch.cat(
        [x - replacement.value(p, x) for p, x in zip(places, own.split(1, -2), strict=True)], -2
    )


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
    run: LinearRun, graph: Graph, start: Tensor, lost: Tensor | None = None, *, apart: bool = True
) -> Iterator[tuple[Unit, Covectors]]:
    """For each sublayer, the gradient of the targets by the stream that each receiver sees.

    The input is `start`, and any per-layer embeddings have `lost` so much. With no room for all of those
    streams, the layers are run one at a time, from the last.
    """
    weights, order, streams = run.model.weights, run.trace.order, [start.squeeze(-2)]
    per_layer = run.trace.start.per_layer
    if per_layer is not None and lost is not None:
        per_layer = per_layer - lost
    # Each receiver has its stream, and a head's also its own columns of a matrix.
    columns = weights.width * max((block.mixer.head_width for block in weights.blocks), default=0)
    if not Sent.held(len(graph.receivers) * (start.numel() + columns) * start.itemsize, run.device):
        trace = record(weights, run.trace.stream(-1), order, _From(start, per_layer), lean=True)
        streams = [*trace.streams.values(), trace.end.input]
        del trace
    stop, g, received = len(weights.blocks), None, defaultdict[int, Tensor | int](int)
    for first in reversed(range(len(streams))):
        hooks, x = _Differentiable(graph, apart=apart), streams.pop()
        with recording_gradients():
            output, entering = x, dict(enumerate(streams))
            for layer in range(first, stop):
                entering[layer] = output
                output = run_layer(
                    weights, layer, output, Earlier(entering, per_layer), order, hooks
                )
            if g is None:
                output = targets(run, run_end(weights, output, hooks).output).sum()
            if not output.requires_grad:
                raise PathsumError(
                    "The metric has no gradient, and edges are scored by it. Work it out with torch, "
                    "and return the tensor itself."
                )
            zeros = list(hooks.zeros.values())
            found = torch.autograd.grad(output, zeros, g, materialize_grads=True)
        for part, each in zip(hooks.zeros, found, strict=True):
            if part.port != PER_LAYER:
                received[graph.sublayers[part].layer] += each.sum(0)
        passed = torch.zeros_like(x) if g is None else g * weights.carried(first, stop)
        g, stop = passed + received.pop(first, 0), first
        yield from zip(hooks.zeros, found, strict=True)
