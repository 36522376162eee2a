"""All that the interactive page shows, as the data that it is given."""

import math
import re
from base64 import b64encode
from collections.abc import Sequence
from functools import cached_property, partial
from itertools import groupby
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from pathsum.draw.blocks import Line, as_html, reworded
from pathsum.draw.graph_layout import graph_layout
from pathsum.draw.marks import spelt_out, unquoted
from pathsum.draw.page import for_page, in_a_frame, page
from pathsum.errors import PathsumError, check_count
from pathsum.linear.branches import Branch
from pathsum.linear.margins import Margin
from pathsum.linear.members import Detail, in_detail
from pathsum.linear.run import LinearRun
from pathsum.model.cases import BLANK
from pathsum.model.forward import Trace
from pathsum.model.linear import FrozenNorm
from pathsum.model.units import LENGTH, OWN_WEIGHTS, PORT_NAMES, Node, Unit
from pathsum.paths.anatomy import PathVectors
from pathsum.paths.sets import PathSet
from pathsum.paths.splits import last_writers
from pathsum.paths.through import through_each_unit
from pathsum.paths.tree import Family, grow, show_more
from pathsum.progress import track
from pathsum.questions.about import capped_target
from pathsum.questions.attention import AttentionMargin
from pathsum.questions.flows import own_positions
from pathsum.questions.graph import PathGraph, diagram_of, flows_of
from pathsum.questions.groups import AUTO, GroupsLike, groups_of
from pathsum.questions.largest import Explanation, PathRow, Top, ribbon_picture
from pathsum.questions.result import Result, Row, blocks_of, by_size, plain, without_folders
from pathsum.questions.row_patterns import any_source
from pathsum.questions.story import attends, frozen_sentence, stories_of
from pathsum.questions.sums import NestedRow, nested
from pathsum.questions.token_rows import pushes, tokens_of
from pathsum.questions.two_runs import length_sentence
from pathsum.questions.words import answer_sides, answers_sentence, between_tokens, positions_read
from pathsum.text import places_for, quote, visible

MOST_RIBBONS = 200
_FACTS = ("schema", "mlp", "target", "metric", "position", "total", "constant", "error", "ends")
_NODES = 20
_FAMILIES = 24
_MORE_FAMILIES = 5
_TOKENS_PUSHED = 6
# Whole patterns are kept for the strongest heads that fit. The others keep the row that is read.
_PATTERN_BYTES = 5_500_000
# A family's pattern: the position where its first step writes, and the steps after that.
_FAMILY = re.compile(r"\.\.\.@c?[0-9]+ > [^ @]+(@c?[0-9]+)( > .+)?")


class PagedExplanation(Explanation):
    """It is saved as the page, and shows itself as the page in a notebook."""

    _page: str

    def _html_file(self) -> str:
        return self._page

    def _repr_html_(self) -> str:
        return in_a_frame(self._page)


def view(paths: PathSet, top: int = 30, *, groups: GroupsLike = AUTO) -> Explanation:
    """`explain` with the interactive page, which a notebook shows and `save` writes as .html.

    `top` is how many paths are drawn, and `groups` is as in `graph`.
    """
    check_count("top", top, MOST_RIBBONS)
    if paths.run.codes:
        raise PathsumError(
            "The page follows paths from the tokens, not from a dictionary. Leave out `dictionary=`."
        )
    shown = View(paths, top)
    shown.explained._page = page(shown.data(live=False, groups=groups))
    return shown.explained


def table_html(result: Result, *, live: bool) -> str:
    """A result without its line of tokens, which the page has already."""
    blocks = reworded(
        blocks_of(result), lambda text: for_page(without_folders(result, text), live=live)
    )
    return as_html([b for b in blocks if not isinstance(b, Line) or isinstance(b.text, str)])


class View:
    """`live` says whether a server is behind the page, so that its notes may advise its form."""

    def __init__(self, paths: PathSet, ribbons: int) -> None:
        self.paths, self.run, self.most = paths, paths.run, ribbons
        self.explained = PagedExplanation(paths, ribbons, None)
        self._sides = answer_sides(self.run.case)
        self._families: dict[str, tuple[Family, Family | None]] = {}

    def data(self, *, live: bool, groups: GroupsLike = AUTO) -> dict[str, Any]:
        """Whatever has an entry for each position has them in the order of `line`."""
        explained, run, words = self.explained, self.run, self.run.case.words
        line, changes = run.case.in_line, explained._changes
        by_token = {row.position: row.value for row in explained.by_token["rows"]}
        graphs = self._graphs(groups)
        others = {j: changes.other(j) for j in run.case.changed} if changes else {}
        return plain(
            {key: getattr(explained, key) for key in _FACTS}
            | self.ribbons(None, live=live)
            | {
                "model": without_folders(explained, explained.model),
                "capped": capped_target(run),
                "line": line,
                "words": [words[j] for j in line],
                "running": _running([words[j] for j in line]),
                "running_contrast": _running([others.get(j, words[j]) or "" for j in line]),
                "digits": places_for([explained.matched, *(row.value for row in explained)]),
                "runs": explained._difference.names,
                "differences": [
                    without_folders(explained, text) for text in explained._difference.sentences
                ],
                "length": length_sentence(explained.length or 0, explained.total)
                if explained.alignment
                else "",
                "reads": positions_read(run),
                "sides": {str(j): side for j, side in self._sides.items()},
                "answers": answers_sentence(run.case),
                "texts": list(map(visible, self._texts())),
                "is_margin": run.target.attending is not None,
                "ports": {
                    port: name
                    for port, name in PORT_NAMES.items()
                    if any(port in block.mixer.ports for block in run.model.weights.blocks)
                },
                "has_mlps": run.model.weights.has_mlps,
                "changes": {str(j): other for j, other in others.items()},
                "prediction": _prediction(explained.prediction),
                "contrast_prediction": _prediction(explained.contrast_prediction),
                "by_token": [by_token.get(position, 0.0) for position in line],
                "source": str(any_source(run, besides=LENGTH)),
                "graphs": list(map(_graph_data, graphs)),
                "grouping": "Group alike heads" if groups == AUTO else "Draw the groups",
                "tree": self.tree(),
                "writers": {str(unit): value for unit, value in last_writers(self.paths).items()},
                "through": {str(unit): value for unit, value in self._through_whole.items()},
                "heads": self._heads(graphs[-1]),
            }
        )

    def ribbons(self, pattern: str | None, *, live: bool) -> dict[str, Any]:
        """The largest paths, or those that match a pattern, with what a click on each one shows."""
        paths = self.paths if pattern is None else self.paths.matching(pattern)
        top = self.explained if pattern is None else Top(paths, self.most, None)
        nodes = {
            node: None
            for row in top
            for node in row.path
            if node.unit.layer >= 0 or node.unit == LENGTH
        }
        through = self._through_nodes(list(nodes), PathSet(paths.run))
        tokens = self.explained._token_lines()
        return {
            "paths": _path_data(paths.run, top.rows),
            "flow": ribbon_picture(top, tokens),
            "steps": {str(node): value for node, value in through.items()},
            "matching": top.matching,
            "proven": top.proven,
            "matched": top.matched,
            "notes": [for_page(without_folders(top, note), live=live) for note in top.notes],
        }

    def tree(self) -> NestedRow:
        return self._remembered(grow(self.run, float(self.paths.sums), _FAMILIES), None)

    def open(self, pattern: str, shown: int | None = None) -> NestedRow:
        """A family with more of its members than were on show, or than the asker has been `shown`."""
        family, parent = self._family(pattern)
        known = len(family.shown)
        more = _MORE_FAMILIES if shown is None else shown + _MORE_FAMILIES - known
        show_more(self.run, family, max(more, 0))
        return self._remembered(family, parent)

    def _texts(self) -> list[str]:
        """The prompt, and any contrast, without BOS."""
        case, vocabulary = self.run.case, self.run.model.vocabulary
        texts = []
        for ids in filter(None, (case.ids[: case.length], case.contrast_ids)):
            starts_with_bos = case.has_bos and ids[0] == case.ids[0]
            own = ids[starts_with_bos:]
            stretches = groupby(own, lambda token: token == BLANK)
            pieces = [
                " ".join("<blank>" for _ in some) if blank else vocabulary.text(list(some))
                for blank, some in stretches
            ]
            texts.append(between_tokens(self.run.model).join(pieces))
        return texts

    def _graphs(self, groups: GroupsLike) -> list[PathGraph]:
        """With the groups, if there are any, and then with none."""
        run = self.run
        given = groups_of(groups, run.model.weights, run.dictionaries, run.case, own_positions)
        flows = flows_of(self.paths, _NODES, groups=given)
        grouped = PathGraph(self.paths, flows, given)
        has_groups = any(row.group for row in grouped)
        return [grouped, PathGraph(self.paths, flows, {})] if has_groups else [grouped]

    def _heads(self, graph: PathGraph) -> dict[str, dict[str, Any]]:
        """Each weight of a pattern is one byte: its square root, which keeps small ones apart."""
        run, length, line = self.run, self.run.case.size, self.run.case.in_line
        # For each head of the graph: its positions there, largest first, and what it reads from each.
        looks: dict[Unit, dict[Any, Any]] = {}
        for row in by_size(graph):
            if row.reads and attends(run, unit := row._units[0]):
                looks.setdefault(unit, {})[row.position] = row.reads["attention"][0]["position"]
        layers = {b.units.layer: b for b in run.steps if attends(run, b.units[0])}.values()
        units = [unit for unit in self._through_whole if attends(run, unit)]
        ranked = sorted(
            units, key=lambda unit: (unit not in looks, -abs(self._through_whole[unit]))
        )
        runs = 2 if run.contrasted else 1
        whole = set(ranked[: _PATTERN_BYTES // (runs * length * (length + 1) // 2)])
        why = {
            unit: {str(to): self._why(unit, to, source) for to, source in looks[unit].items()}
            for unit in track([] if run.contrasted else list(looks), "Explaining heads")
        }
        lower = torch.ones(length, length, dtype=torch.bool, device="cpu").tril()
        heads, read = {}, line.index(self.explained.position)
        for layer in track(layers, "Reading attention"):
            weights = run.by_run(partial(_pattern, layer.units.layer))[:, 0].transpose(0, 1)
            coded = (weights.clamp(0, 1).sqrt() * 255).round().byte().cpu()
            coded = coded[:, :, line][..., line] if run.case.slots else coded
            sizes = None if run.contrasted else self._value_sizes(layer)
            for number, patterns in enumerate(coded):
                unit = layer.units[number].whole
                kept = patterns[:, lower] if unit in whole else patterns[:, read]
                own, *other = (b64encode(pattern.numpy().tobytes()).decode() for pattern in kept)
                heads[str(unit)] = {
                    "whole": unit in whole,
                    "pattern": own,
                    "contrast": other[0] if other else None,
                    "sizes": sizes and sizes[number],
                    "look": next(iter(looks.get(unit, ())), None),
                    "why": why.get(unit, {}),
                }
        return heads

    @cached_property
    def _through_whole(self) -> dict[Unit, float]:
        """All paths through each head and MLP, at every port and position."""
        sums: dict[Unit, float] = {}
        for unit, by_row in self._through.items():
            if not unit.owner and unit != LENGTH:
                sums[unit.whole] = sums.get(unit.whole, 0.0) + float(by_row.sum())
        return sums

    @cached_property
    def _through(self) -> dict[Unit, Float[Tensor, "row"]]:
        layers = range(len(self.run.model.weights.blocks))
        paths = PathSet(in_detail(self.run, Detail(steps=layers)))
        found: dict[Unit, Tensor] = {}
        for shares in through_each_unit(paths, ["head", "mlp", LENGTH.kind, *OWN_WEIGHTS]):
            for unit, values in zip(shares.units, shares.values[0].cpu().T, strict=True):
                for each in filter(None, (unit, unit.owner)):
                    found[each] = values + found.get(each, 0)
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

    def _value_sizes(self, layer: Branch) -> list[dict[str, Any]] | None:
        """The size of what each head would add to the stream if it attended wholly to one position.

        That is the source's norm, over any divisor of the position that looks. A gate depends on both.
        """
        trace = self.run.trace.attention(layer.units.layer)
        if trace.gate:
            return None
        values = self.run.measured[layer].read(self.run.at()).transpose(0, 1)
        output = FrozenNorm(trace.out_norm.norm).forward(trace.weights.output_by_head(values.dtype))
        norms = (values @ (output @ output.mT) * values).sum(-1).clamp(min=0).sqrt()
        divisors = None if trace.out_norm.divisor is None else _short(trace.out_norm.divisor)
        return [{"norms": _short(own), "divisors": divisors} for own in norms.cpu()]

    def _why(self, head: Unit, to: int, source: int) -> str | None:
        try:
            return table_html(AttentionMargin(Margin(self.run, head, to, source), 5), live=False)
        except PathsumError:  # It had only one place to look, or a given pattern.
            return None


def _short(x: Tensor) -> list[float]:
    return [float(f"{number:.3g}") for number in x.flatten().tolist()]


def _pattern(layer: int, trace: Trace) -> Tensor:
    return trace.attention(layer).pattern


def _path_data(run: LinearRun, rows: Sequence[PathRow]) -> list[dict[str, Any]]:
    """Only in a frozen run does a path have a weight."""
    found = PathVectors(run, [row.path for row in rows])
    pushed = pushes(run, torch.cat([found.vectors, -found.vectors]), _TOKENS_PUSHED)
    ups, downs = pushed[: len(rows)], pushed[len(rows) :]
    if run.contrasted:
        stories = stories_of(run, [(row.path, row.value) for row in rows])
        weights = [None] * len(rows)
    else:
        total = float(run.target.totals)
        sentences = (frozen_sentence(run.case.words, row.path, row.value, total) for row in rows)
        stories = [[f"{sentence[0].upper()}{sentence[1:]}."] for sentence in sentences]
        weights = [None if math.isnan(weight) else weight for weight in found.weights.tolist()]
    return [
        {**row, "weight": weight, "story": story, "up": tokens_of(up), "down": tokens_of(down)}
        for row, weight, story, up, down in zip(rows, weights, stories, ups, downs, strict=True)
    ]


def _graph_data(graph: PathGraph) -> dict[str, Any]:
    picture, patterns = graph_layout(diagram_of(graph)), graph._patterns
    for node in picture["nodes"]:
        row = graph[node["name"]]
        node |= {"members": row.members, "starts": row.starts}
        node["pattern"] = str(patterns.node(row.name))
    for edge in picture["edges"]:
        edge["pattern"] = str(patterns.edge(edge["sender"], edge["receiver"], edge["port"]))
    return dict(picture)


def _running(words: Sequence[str]) -> list[str]:
    return [visible(text) for text in spelt_out(list(map(unquoted, words)))]


def _prediction(row: Row | None) -> tuple[str, float] | None:
    return None if row is None else (quote(row.name), row.value)
