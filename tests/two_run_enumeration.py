"""The slow reference for runs that differ in length, by an edit or in their weights.

Each lists every path from the dense secants of `secant_enumeration`, and from sources of its own.
"""

import functools
from dataclasses import fields, is_dataclass, replace
from types import SimpleNamespace
from typing import NamedTuple

import torch

import plain_model as plain
import secant_enumeration as secants
from enumeration import Path, read_by, sources, through_heads
from secant_enumeration import Listing, norm_change


def list_lengths(model, own, other, target, view="carry", metric="logit"):
    """The prompts are given on their slots, with None for a ghost."""
    weights = model._loaded.weights
    a, b = (_with_ghosts(weights, ids) for ids in (own, other))
    changed = [j for j in range(len(own)) if own[j] != other[j]]
    later = range(changed[0], len(own))
    tokens = norm_change(
        weights.embed_norm, a.embeddings, b.embeddings, a.embeddings - b.embeddings
    )
    paths = sources("token", tokens, changed)
    if weights.positions is not None:
        paths += sources("length", a.positions - b.positions, later)
    for layer, block in enumerate(weights.blocks):
        x, y = a.attention[layer], b.attention[layer]
        left = norm_change(block.mixer.out_norm, x.unnormed, y.unnormed, x.beyond - y.beyond)
        written = through_heads(paths, secants._edges(block.mixer, x, y, layer))
        paths = _past_mlp(
            block, layer, a, b, view, paths, written + sources("length", left, later), later
        )
    listing = _read(weights, a, b, paths, target, metric)
    # A position is the prompt's own, or else is named by the contrast's.
    names = [
        _count(own[:j]) if token is not None else f"c{_count(other[:j])}"
        for j, token in enumerate(own)
    ]
    renamed = [
        p._replace(nodes=tuple((unit, names[j]) for unit, j in p.nodes)) for p in listing.paths
    ]
    return listing._replace(paths=renamed)


def presence(model, own, other, layer):
    """What hiding the ghosts does to a layer's heads in each run, by the formula for each ghost."""
    weights, found = model._loaded.weights, []
    for ids in (own, other):
        run = _with_ghosts(weights, ids).attention[layer]
        real = torch.tensor([token is not None for token in ids])
        values, seen = run.sides[plain.VALUE], run.pattern * real
        without = seen @ values / seen.sum(-1, keepdim=True)
        by_ghost = (run.pattern * ~real)[..., None] * (without[:, :, None] - values[:, None])
        found.append((by_ghost.sum(2) * real[:, None]).transpose(0, 1))
    return found


def _count(ids):
    return sum(token is not None for token in ids)


def _with_ghosts(weights, ids):
    """The real tokens go through each layer as a prompt of their own."""
    real = [j for j, token in enumerate(ids) if token is not None]
    embeddings = plain.embedded(weights, range(len(weights.embed))).mean(0).repeat(len(ids), 1)
    embeddings[real] = plain.embedded(weights, [ids[j] for j in real])
    run = SimpleNamespace(embeddings=embeddings, positions=0, attention=[], mlps=[])
    if weights.positions is not None:
        run.positions = weights.positions[: len(ids)].double().clone()
        run.positions[real] = weights.positions[: len(real)].double()

    def attend(layer, x):
        mixer = weights.blocks[layer].mixer
        on_slots, alone = plain._attention(mixer, x), plain._attention(mixer, x[real])
        queries, keys, values = on_slots.sides
        keys = keys.index_copy(1, torch.tensor(real), alone.sides[plain.KEY])
        pattern = plain._log_pattern(mixer, queries @ keys.mT * mixer.scale)[..., :-1].exp()
        written = (pattern @ values @ plain.output_matrices(mixer)).sum(0)
        written[real] = alone.by_head.sum(0)
        on_slots.beyond = written - on_slots.by_head.sum(0)
        on_slots.unnormed = on_slots.unnormed + on_slots.beyond
        on_slots.output = plain.normed(mixer.out_norm, on_slots.unnormed)
        return on_slots

    return _through(
        weights, run, plain.normed(weights.embed_norm, embeddings) + run.positions, attend
    )


def _through(weights, run, x, attend, at_stream=lambda layer, x: x, at_mlp=lambda layer, x: x):
    run.streams = []
    for layer, block in enumerate(weights.blocks):
        x = at_stream(layer, x)
        run.streams.append(x)
        run.attention.append(attend(layer, x))
        after = x + run.attention[-1].output
        run.mlps.append(block.mlp and plain._mlp(block.mlp, x if block.parallel else after))
        x = after + (at_mlp(layer, run.mlps[-1].output) if block.mlp else 0)
    run.streams.append(at_stream(len(weights.blocks), x))
    run.final = plain.normed(weights.final_norm, run.streams[-1])
    run.uncapped = plain.affine(weights.unembed, run.final)
    run.logits = plain.softcapped(weights.softcap, run.uncapped)
    return run


def _past_mlp(block, layer, a, b, view, paths, written, later, changed=lambda found: found):
    if block.mlp:
        read, runs = paths if block.parallel else paths + written, (a.mlps[layer], b.mlps[layer])
        written = written + changed(secants._from_mlp(block.mlp, runs, layer, view, read, later))
    return paths + written


def _read(weights, a, b, paths, target, metric="logit"):
    at = len(a.final) - 1
    ends, covector = secants._metric(weights, a, b, at, metric, [target], [], raw=metric == "logit")
    return Listing(read_by(paths, {at: covector}), ends)


class Change(NamedTuple):
    """x becomes x @ matrix + vector, in a "stream", an "mlp" or a head's mixed values.

    A head's matrix is a multiple of the identity.
    """

    part: str | int
    layer: int
    position: int
    matrix: torch.Tensor
    vector: torch.Tensor

    def of(self, x):
        return x @ self.matrix + self.vector


def list_edit(model, ids, changes, target, view="carry"):
    weights = model._loaded.weights
    b = plain.run_on(weights, tuple(ids))

    def here(part, layer):
        return [change for change in changes if change[:2] == (part, layer)]

    def edited(part, layer, x):
        x = x.clone()
        for change in here(part, layer):
            x[change.position] = change.of(x[change.position])
        return x

    def attend(layer, x):
        mixer = weights.blocks[layer].mixer
        run = plain._attention(mixer, x)
        mixed = run.pattern @ run.sides[plain.VALUE]
        moved = torch.stack([edited(head, layer, own) - own for head, own in enumerate(mixed)])
        run.unnormed = run.unnormed + (moved @ plain.output_matrices(mixer)).sum(0)
        run.output = plain.normed(mixer.out_norm, run.unnormed)
        return run

    def passed(part, layer, x, paths):
        """Each path goes through the matrix, and the plain run's x gives the source."""
        for change in here(part, layer):
            j = change.position
            paths = [
                p._replace(value=p.value @ change.matrix) if p.nodes[-1][1] == j else p
                for p in paths
            ]
            paths = [*paths, *sources("edit", change.of(x) - x, [j])]
        return paths

    at_stream, at_mlp = (functools.partial(edited, part) for part in ("stream", "mlp"))
    a = SimpleNamespace(attention=[], mlps=[])
    a = _through(weights, a, b.streams[0], attend, at_stream, at_mlp)
    paths, later = [], range(min(change.position for change in changes), len(ids))
    for layer, block in enumerate(weights.blocks):
        paths = passed("stream", layer, b.streams[layer], paths)
        x, y = a.attention[layer], b.attention[layer]
        written = through_heads(paths, secants._edges(block.mixer, x, y, layer))
        for head, mixed in enumerate(y.pattern @ y.sides[plain.VALUE]):
            for change in here(head, layer):
                end = f"L{layer}H{head}", change.position
                written = [
                    p._replace(value=p.value * change.matrix[0, 0])
                    if (p.writer, p.nodes[-1][1]) == end
                    else p
                    for p in written
                ]
                moved = (change.of(mixed) - mixed) @ plain.output_matrices(block.mixer)[head]
                moved = norm_change(block.mixer.out_norm, x.unnormed, y.unnormed, moved)
                written += sources("edit", moved, [change.position])
        at_output = functools.partial(passed, "mlp", layer, block.mlp and b.mlps[layer].output)
        paths = _past_mlp(block, layer, a, b, view, paths, written, later, at_output)
    paths = passed("stream", len(weights.blocks), b.streams[-1], paths)
    return _read(weights, a, b, paths, target)


def list_weights(model, other, ids, target, view="carry"):
    """A path from a change in weights starts at a node such as ("weights > L0H1:V", 2)."""
    own, theirs = model._loaded.weights, other._loaded.weights
    weights, (a, b) = _mean(own, theirs), (plain.run_on(w, tuple(ids)) for w in (own, theirs))
    paths, rows = sources("token", a.streams[0] - b.streams[0]), range(len(ids))
    for layer, block in enumerate(weights.blocks):
        x, y = a.attention[layer], b.attention[layer]
        written = through_heads(paths, secants._edges(block.mixer, x, y, layer))
        mixers = own.blocks[layer].mixer, theirs.blocks[layer].mixer
        written += _from_heads(block.mixer, mixers, x, y, layer)

        def with_own_weights(found, block=block, layer=layer):
            runs = a.mlps[layer], b.mlps[layer]
            brought = secants._mlp_change(block.mlp, *runs, runs[0].x - runs[1].x)
            left = runs[0].output - runs[1].output - brought
            if view == "source":
                found = sources(f"M{layer}", brought)
            return found + [
                p._replace(writer=f"M{layer}") for p in sources(f"weights > M{layer}", left)
            ]

        paths = _past_mlp(block, layer, a, b, view, paths, written, rows, with_own_weights)
    listing = _read(weights, a, b, paths, target)
    # The last norm's gain and bias, and then the unembedding, each by the rule for W x + b.
    norms = [w.final_norm for w in (own, theirs)]
    bare = replace(norms[0], gain=torch.ones_like(own.embed[0]), bias=None)
    divided = (plain.normed(bare, a.streams[-1]) + plain.normed(bare, b.streams[-1]))[-1] / 2
    normed = divided * _less(*(n.gain for n in norms)) + _less(*(n.bias for n in norms))
    logits = normed @ weights.unembed.weight + _less(own.unembed.bias, theirs.unembed.bias)
    logits += (a.final + b.final)[-1] / 2 @ (own.unembed.weight - theirs.unembed.weight)
    logits *= secants._softcap_secant(weights.softcap, a.uncapped[-1], b.uncapped[-1])
    listing.paths.append(Path((("weights", rows[-1]),), "weights", float(logits[target])))
    return listing


def _from_heads(mixer, both, a, b, layer):
    queries, keys, values = map(secants._mean, a.sides, b.sides)
    pulls, matrices = secants._pulls(mixer, a, b, values), plain.output_matrices(mixer)
    q, k, v = (
        a.sides[side] - b.sides[side] - secants._side_change(mixer, a, b, side, a.x - b.x)
        for side in range(3)
    )
    mixed = secants._mean(a.pattern @ a.sides[plain.VALUE], b.pattern @ b.sides[plain.VALUE])
    by_port = {
        "Q": torch.einsum("hij,hijr->hir", q @ keys.mT, pulls) @ matrices,
        "K": torch.einsum("hij,hijr->hir", queries @ k.mT, pulls) @ matrices,
        "V": secants._mean(a.pattern, b.pattern) @ v @ matrices,
        "O": mixed @ (plain.output_matrices(both[0]) - plain.output_matrices(both[1])),
    }
    out_norm = functools.partial(norm_change, mixer.out_norm, a.unnormed, b.unnormed)
    by_port = {port: out_norm(vectors) for port, vectors in by_port.items()}
    shared = out_norm(_less(*(each.output.bias for each in both)) + torch.zeros_like(a.x))
    shared += a.output - b.output - out_norm(a.unnormed - b.unnormed)
    by_port["O"] += shared / mixer.heads
    return [
        path._replace(writer=f"L{layer}H{head}")
        for port, by_head in by_port.items()
        for head, vectors in enumerate(by_head)
        for path in sources(f"weights > L{layer}H{head}:{port}", vectors)
    ]


def _less(a, b):
    return 0 if a is None else a - b


def _mean(a, b):
    if isinstance(a, torch.Tensor):
        return (a + b) / 2
    if isinstance(a, tuple):
        return tuple(map(_mean, a, b))
    if not is_dataclass(a):
        return a
    names = [field.name for field in fields(a) if not field.name.startswith("_")]
    return replace(a, **{name: _mean(getattr(a, name), getattr(b, name)) for name in names})
