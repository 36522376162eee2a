"""The paths among some nodes: through each one, along each edge, and wholly within them all.

An edge is the sum of all paths that take its receiver as the next step after its sender. That is
what the sender writes, carried along the wire, times the covector on the receiver's port. So
each node costs one row of a pass. A neuron that is a node leaves the wire at its own position.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from pathsum.linear.branches import Branch
from pathsum.linear.run import LinearRun
from pathsum.linear.stages import Source, Stage, Walk, readers_of
from pathsum.model.units import PORTS, Node, Unit
from pathsum.paths.through import Covectors, UnitShares, by_port, source_shares, through_each_unit

WAYS = (*PORTS, None)


class Among(NamedTuple):
    """The last receiver is the target, and the last way in is for whatever has no ports.

    `reads` has the paths through each head by port, and by the row that they come from.
    """

    values: Float[Tensor, "node"]
    edges: Float[Tensor, "node receiver way"]
    reads: Float[Tensor, "node port pos"]
    inside: float


def node_shares(covectors: Covectors) -> Iterator[tuple[UnitShares, bool]]:
    """All paths through whatever could be a node, under the node's name.

    After those come the direct ones among them, with True. They have only the target's rows.
    """
    run = covectors.run
    kinds = {"head", "mlp", "neuron", *(source.kind for source in run.sources)}
    by_neuron = {source.layer for source in run.sources if source.kind == "neuron"}
    every = through_each_unit(covectors.paths, kinds, covectors.crossings)
    for found, is_direct in ((every, False), (_direct_shares(run), True)):
        for shares in found:
            # An MLP whose neurons are sources keeps its name only for its bias.
            if not (shares.kind == "mlp" and shares.layer in by_neuron):
                name = run.whole(Unit(shares.kind, shares.layer))
                yield shares._replace(kind=name.kind), is_direct


def _direct_shares(run: LinearRun) -> Iterator[UnitShares]:
    """Each unit's edge to the target, from a pass back along the wire alone."""
    at, g = run.read, run.target.covectors
    for stage in reversed(run.stages):
        for source in stage.sources:
            yield from source_shares(run, source, g, at)
        for branch in stage.branches:
            if branch in stage.steps or branch.units.kind == "neuron":
                direct = (run.measured[branch].mixed(at) * branch.write_transposed(g, at)).sum(-1)
                yield from by_port(run, {branch: direct})
        if wire := stage.wire:
            g = g + wire.read_transposed(wire.write_transposed(g, at), at)


def among(covectors: Covectors, prompt: int, nodes: Sequence[Node]) -> Among:
    """For one prompt of the run. Heads are named without their ports."""
    walk = _Edges(covectors, prompt, nodes)
    return Among(walk.values, walk.edges, walk.reads, _Inside(walk.run, nodes).total)


def written(
    run: LinearRun, stage: Stage, units: Sequence[Unit], rows: Int[Tensor, "node"]
) -> Float[Tensor, "node d"] | None:
    """What all paths through each unit add to its row in a stage. None if no unit is of that stage."""
    found = [_written_by(run, branch, units, rows) for branch in stage.branches]
    found += [_brought_by(run, source, units, rows) for source in stage.sources]
    parts = [vectors for vectors in found if vectors is not None]
    return torch.stack(parts).sum(0) if parts else None


def _written_by(
    run: LinearRun, branch: Branch, units: Sequence[Unit], rows: Int[Tensor, "node"]
) -> Float[Tensor, "node d"] | None:
    own = [n for n, unit in enumerate(units) if unit in branch.units]
    if not own:
        return None
    at, vectors = run.at(rows[own]), run.zeros(len(units), run.width)
    mixed, columns = run.measured[branch].mixed(at), _columns(run, branch, [units[n] for n in own])
    alone = run.zeros(*mixed.shape[:2]).scatter_(1, columns, 1)
    vectors[own] = branch.write(mixed * alone[..., None], at)
    return vectors


def _brought_by(
    run: LinearRun, source: Source, units: Sequence[Unit], rows: Int[Tensor, "node"]
) -> Float[Tensor, "node d"] | None:
    name = run.whole(source.unit)
    own = [n for n, unit in enumerate(units) if unit[:2] == name[:2]]
    if not own:
        return None
    at, vectors = run.at(rows[own]), run.zeros(len(units), run.width)
    if source.basis:
        numbers = run.index([units[n].number for n in own])
        vectors[own] = source.basis.vectors(at, numbers[:, None] == source.basis.numbers)
    elif (brought := source.vectors(at)) is not None:
        vectors[own] = brought
    return vectors


def _columns(run: LinearRun, branch: Branch, units: Sequence[Unit]) -> Int[Tensor, "node port"]:
    ports = branch.units.ports
    return run.index([[branch.units.index(u._replace(port=p)) for p in ports] for u in units])


class _Nodes:
    """Some nodes of one prompt, as units and rows."""

    def __init__(self, run: LinearRun, nodes: Sequence[Node]) -> None:
        self.run, self.units = run, [node.unit for node in nodes]
        self.rows = run.index([run.positions.index(node.position) for node in nodes])

    def of(self, branch: Branch) -> list[int]:
        return [n for n, unit in enumerate(self.units) if unit in branch.units]

    def columns(self, branch: Branch) -> Int[Tensor, "node port"]:
        return _columns(self.run, branch, [self.units[n] for n in self.of(branch)])

    def mask(self, branch: Branch) -> Bool[Tensor, "pos unit 1"]:
        mask = self.run.zeros(self.run.length, len(branch.units), 1).bool()
        if own := self.of(branch):
            mask[self.rows[own, None], self.columns(branch)] = True
        return mask


class _Edges(_Nodes):
    """Each node's vector is a row of `x`, from the stage that writes it."""

    def __init__(self, covectors: Covectors, prompt: int, nodes: Sequence[Node]) -> None:
        run = covectors.run.only(prompt)
        super().__init__(run, nodes)
        self.x, self.values = run.zeros(len(nodes), run.width), run.zeros(len(nodes))
        self.edges = run.zeros(len(nodes), len(nodes) + 1, len(WAYS))
        self.reads = run.zeros(len(nodes), len(PORTS), run.length)
        # What the senders so far bring to a step, from the stage that it reads until its own.
        brought: dict[Branch, tuple[Tensor, Tensor]] = {}
        for stage, readers in readers_of(run.stages).items():
            g = covectors.after[stage][prompt]
            brought |= {branch: self._read(branch) for branch in readers if self.of(branch)}
            for branch in filter(self.of, stage.steps):
                self._receive(branch, *brought.pop(branch), g)
            if stage.wire:
                self._carry(stage.wire, g)
            if (vectors := written(run, stage, self.units, self.rows)) is not None:
                self.x += vectors
                self.values += (vectors * g[self.rows]).sum(-1)
        read_here = self.rows[:, None] == run.target.rows
        self.edges[:, -1, -1] = (self.x @ run.target.covectors[0].T * read_here).sum(-1)

    def _read(self, branch: Branch) -> tuple[Int[Tensor, "sender"], Float[Tensor, "sender unit r"]]:
        senders = self.x.any(-1).nonzero()[:, 0]
        if not len(senders):
            return senders, self.run.zeros(0, len(branch.units), branch.width)
        return senders, branch.read(self.x[senders], self.run.at(self.rows[senders]))

    def _carry(self, wire: Branch, g: Float[Tensor, "pos d"]) -> None:
        senders, read = self._read(wire)
        if self.of(wire):
            self._receive(wire, senders, read, g)
        if len(senders):
            at = self.run.at(self.rows[senders])
            self.x[senders] += wire.write(read * ~self.mask(wire)[at.positions], at)

    def _receive(
        self,
        branch: Branch,
        senders: Int[Tensor, "sender"],
        read: Float[Tensor, "sender unit r"],
        g: Float[Tensor, "pos d"],
    ) -> None:
        run, own, columns = self.run, self.run.index(self.of(branch)), self.columns(branch)
        at, each = run.at(self.rows[own]), run.index(range(len(own)))[:, None]
        pulled = branch.mixing.pull(branch.write_transposed(g[at.positions], at), at)
        is_head = branch.units.kind == "head"
        # A frozen head's one port is its value.
        ways = run.index(
            [WAYS.index(port or "V") if is_head else -1 for port in branch.units.ports]
        )
        edges = pulled.values(read, self.rows[senders])[each, :, columns]
        self.edges[senders[:, None, None], own[:, None], ways] = edges.permute(2, 0, 1)
        if is_head:
            brought = pulled.values(run.measured[branch].read(run.at()))
            self.reads[own[:, None], ways] = brought[each, :, columns]


class _Inside(_Nodes, Walk[Tensor | None]):
    """One stream, which holds the paths whose source and steps are all nodes."""

    def __init__(self, run: LinearRun, nodes: Sequence[Node]) -> None:
        super().__init__(run, nodes)
        self.x, self.at = run.zeros(run.length, run.width), run.at()
        self.walk(run.stages)
        self.total = float((self.x[run.target.rows] * run.target.covectors[0]).sum())

    def read(self, branch: Branch) -> Tensor | None:
        return branch.read(self.x, self.at) if self.of(branch) else None

    def carry(self, wire: Branch) -> None:
        rows = self.rows.unique()
        at = self.run.at(rows)
        self.x[rows] += wire.write(wire.read(self.x[rows], at), at)

    def write(self, branch: Branch, read: Tensor | None) -> None:
        if read is not None:
            mixed = branch.mixing.forward(read, self.at.prompts)
            self.x += branch.write(mixed * self.mask(branch), self.at)

    def enter(self, source: Source) -> None:
        if (vectors := _brought_by(self.run, source, self.units, self.rows)) is not None:
            self.x.index_add_(0, self.rows, vectors)
