"""All that the interactive page shows."""

import re
from functools import cached_property
from itertools import groupby, pairwise, repeat
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from pathsum.errors import PathsumError
from pathsum.linear.branches import Branch
from pathsum.linear.margins import Margin
from pathsum.linear.members import Detail, in_detail
from pathsum.model.loading import BLANK
from pathsum.model.units import Node, Unit
from pathsum.paths.anatomy import PathVectors
from pathsum.paths.sets import PathSet
from pathsum.paths.splits import last_writers
from pathsum.paths.through import through_each_step, through_each_unit
from pathsum.paths.tree import Family, grow, show_more
from pathsum.progress import track
from pathsum.questions.about import TokenRow, pushes
from pathsum.questions.attention import AttentionMargin
from pathsum.questions.graph import PathGraph, flows_of
from pathsum.questions.groups import AUTO
from pathsum.questions.largest import Explanation, Top
from pathsum.questions.row_patterns import any_source
from pathsum.questions.story import Story, stories_of
from pathsum.questions.sums import NestedRow, nested

MOST_RIBBONS = 200
_NODES = 20
_FAMILIES = 24
_MORE_FAMILIES = 5
_HEADS_EXPLAINED = 10
_TOKENS_PUSHED = 6
# Whole patterns are kept for the strongest heads that fit. The others keep the row that is read.
_PATTERN_BYTES = 5_500_000
# A family's pattern: the position where its first step writes, and the steps after that.
_FAMILY = re.compile(r"\.\.\.@[0-9]+ > [^ @]+(@[0-9]+)( > .+)?")


class Ribbon(NamedTuple):
    """A path has a weight in a frozen run, and a story in a contrast."""

    weight: float | None
    story: Story | None
    up: list[TokenRow]
    down: list[TokenRow]


class Ribbons(NamedTuple):
    """Some largest paths. `through` has the sum of all paths through each of their steps."""

    top: Top
    each: list[Ribbon]
    through: dict[Node, float]


class HeadView(NamedTuple):
    whole: bool
    # One for each run. A byte is the square root of a weight, which keeps small ones apart.
    patterns: list[bytes]
    # In a frozen run: the size of what it would write if it attended wholly to each position.
    norms: list[float]
    attends: tuple[int, int] | None  # from where to where, on its largest listed path
    why: AttentionMargin | None


class View:
    def __init__(self, paths: PathSet, ribbons: int) -> None:
        self.paths, self.run, self.most = paths, paths.run, ribbons
        self.explained = Explanation(paths, ribbons, None)
        self.source = any_source(paths.run)
        self._families: dict[str, tuple[Family, Family | None]] = {}

    @property
    def texts(self) -> list[str]:
        """The prompt, and any contrast, without BOS."""
        case, vocabulary = self.run.case, self.run.model.vocabulary
        texts = []
        for ids in filter(None, (case.ids, case.contrast)):
            starts_with_bos = case.has_bos and ids[0] == case.ids[0]
            own = ids[starts_with_bos : case.length]
            stretches = groupby(own, lambda token: token == BLANK)
            pieces = [
                " ".join("<blank>" for _ in some) if blank else vocabulary.text(list(some))
                for blank, some in stretches
            ]
            texts.append(self.explained._between.join(pieces))
        return texts

    @cached_property
    def writers(self) -> dict[Unit, float]:
        return last_writers(self.paths)

    @cached_property
    def through(self) -> dict[Unit, float]:
        """All paths through each head and MLP, at every port and position."""
        sums: dict[Unit, float] = {}
        for unit, by_row in self._through.items():
            sums[unit.whole] = sums.get(unit.whole, 0.0) + float(by_row.sum())
        return sums

    def graphs(self) -> list[PathGraph]:
        """With the suggested groups, if there are any, and then with none."""
        flows = flows_of(self.paths, _NODES)
        plain = PathGraph(self.paths, flows, {})
        return [PathGraph(self.paths, flows, AUTO), plain] if plain.suggested else [plain]

    def ribbons(self, pattern: str | None = None) -> Ribbons:
        top: Top = self.explained
        if pattern is not None:
            top = Top(self.paths.matching(pattern), self.most, None)
        run, paths = top._paths.run, [row._item for row in top]
        found = PathVectors(run, paths)
        pushed = pushes(run, torch.cat([found.vectors, -found.vectors]), _TOKENS_PUSHED)
        ups, downs = pushed[: len(top)], pushed[len(top) :]
        if run.contrasted:
            stories = stories_of(run, [(row._item, row.value) for row in top])
            each = list(map(Ribbon, repeat(None), stories, ups, downs))
        else:
            each = list(map(Ribbon, found.weights.tolist(), repeat(None), ups, downs))
        nodes = {node: None for path in paths for node in path if node.unit.layer >= 0}
        return Ribbons(top, each, self._through_nodes(list(nodes), PathSet(run)))

    def tree(self) -> NestedRow:
        return self._remembered(grow(self.run, float(self.paths.sums), _FAMILIES), None)

    def open(self, pattern: str, shown: int | None = None) -> NestedRow:
        """A family with more of its members than were on show, or than the asker has been `shown`."""
        family, parent = self._family(pattern)
        known = len(family.shown)
        more = _MORE_FAMILIES if shown is None else shown + _MORE_FAMILIES - known
        show_more(self.run, family, max(more, 0))
        return self._remembered(family, parent)

    def heads(self) -> dict[Unit, HeadView]:
        run, length = self.run, len(self.run.case.ids)
        attends: dict[Unit, tuple[int, int]] = {}
        for row in self.explained:
            for before, node in pairwise(row._item):
                if node.unit.kind == "head":
                    attends.setdefault(node.unit.whole, (node.position, before.position))
        layers = [branch for branch in run.steps if branch.units.kind == "head"]
        units = [unit for unit in self.through if unit.kind == "head"]
        ranked = sorted(units, key=lambda unit: (unit not in attends, -abs(self.through[unit])))
        runs = 2 if run.contrasted else 1
        whole = set(ranked[: _PATTERN_BYTES // (runs * length * (length + 1) // 2)])
        explained = [] if run.contrasted else list(attends)[:_HEADS_EXPLAINED]
        why = {
            unit: self._why(unit, *attends[unit]) for unit in track(explained, "Explaining heads")
        }
        lower = torch.ones(length, length, dtype=torch.bool, device="cpu").tril()
        heads = {}
        for layer in track(layers, "Reading attention"):
            weights = run.trace.attention(layer.units.layer).pattern[..., 0, :, :, :]
            weights = weights.reshape(runs, -1, length, length).transpose(0, 1)
            coded = (weights.clamp(0, 1).sqrt() * 255).round().byte().cpu()
            norms = [[]] * len(coded) if run.contrasted else self._output_norms(layer).tolist()
            for number, patterns in enumerate(coded):
                unit = layer.units[number].whole
                kept = patterns[:, lower] if unit in whole else patterns[:, self.explained.position]
                each = [pattern.numpy().tobytes() for pattern in kept]
                heads[unit] = HeadView(
                    unit in whole, each, norms[number], attends.get(unit), why.get(unit)
                )
        return heads

    @cached_property
    def _through(self) -> dict[Unit, Float[Tensor, "row"]]:
        layers = range(len(self.run.model.weights.blocks))
        paths = PathSet(in_detail(self.run, Detail(steps=layers)))
        found: dict[Unit, Tensor] = {}
        for branch, (values,) in through_each_step(paths):
            found |= dict(zip(branch.units, values.cpu().T, strict=True))
        if self.run.case.view == "source":
            for shares in through_each_unit(paths, ["mlp"]):
                found[Unit("mlp", shares.layer)] = shares.values[0, :, 0].cpu()
        return found

    def _through_nodes(self, nodes: list[Node], paths: PathSet) -> dict[Node, float]:
        """`paths` are all those of a run that is opened as far as the nodes need."""
        by_unit = dict(self._through)
        if neurons := {node.unit for node in nodes if node.unit.kind == "neuron"}:
            for shares in through_each_unit(paths, ["neuron"]):
                values = shares.values[0].cpu()
                for column, number in enumerate(shares.numbers.tolist()):
                    if (unit := Unit("neuron", shares.layer, number)) in neurons:
                        by_unit[unit] = values[:, column]
        row_of = self.run.positions.index
        return {node: float(by_unit[node.unit][row_of(node.position)]) for node in nodes}

    def _family(self, pattern: str) -> tuple[Family, Family | None]:
        """A page may outlive the view that it came from, so a family is found again by its pattern."""
        if not self._families:
            self.tree()
        parts = pattern.count(">") <= len(self.run.steps) and _FAMILY.fullmatch(pattern)
        if parts and pattern not in self._families:
            parent, above = self._family(f"...{parts[1]}{parts[2]}" if parts[2] else "...")
            while pattern not in self._families:
                known = len(parent.shown)
                show_more(self.run, parent, max(known, _MORE_FAMILIES))
                self._remembered(parent, above)
                if len(parent.shown) == known:
                    break
        if pattern not in self._families:
            raise PathsumError(
                f"{pattern[:80]} is not a family of this tree. Open one that it lists."
            )
        return self._families[pattern]

    def _remembered(self, family: Family, parent: Family | None) -> NestedRow:
        self._families[family.pattern] = family, parent
        for member in family.shown:
            self._remembered(member, family)
        return nested(self.run, family, parent)

    def _output_norms(self, layer: Branch) -> Tensor:
        values = self.run.measured[layer].read(self.run.at()).transpose(0, 1)
        weight = self.run.trace.attention(layer.units.layer).weights.output_by_head(values.dtype)
        return (values @ (weight @ weight.mT) * values).sum(-1).clamp(min=0).sqrt()

    def _why(self, head: Unit, to: int, source: int) -> AttentionMargin | None:
        try:
            return AttentionMargin(Margin(self.run, head, to, source), 5)
        except PathsumError:  # It had only one place to look, or a given pattern.
            return None
