"""The mechanism as a graph: the largest nodes, and the exact sum of the paths along each edge."""

import os
from collections.abc import Sequence
from importlib import import_module
from typing import NamedTuple, TypedDict

from jaxtyping import Float
from torch import Tensor

from pathsum.answers.about import AboutModel, AboutTarget, metric_name, position_of
from pathsum.answers.flows import (
    Flows,
    Place,
    Site,
    Sizes,
    covectors_of,
    own_positions,
)
from pathsum.answers.groups import AUTO, Groups, by_hand, suggested_titles, with_members
from pathsum.answers.means import First, skips_of
from pathsum.answers.nodes import NodeRow, Pooled
from pathsum.datasets.means import dominance, interval_of
from pathsum.linearised.cases import Case
from pathsum.model.loading import Loaded
from pathsum.paths.sets import PathSet

MOST_NODES = 200

_NOTHING = 1e-9


class PlaceFacts(TypedDict):
    """`word` is the token as it is shown, if all prompts have it there. `example` is the first's."""

    position: Place
    word: str | None
    example: str | None


class _Graph:
    """The facts that one prompt's graph shares with the mean of many."""

    rows: Sequence[NodeRow]

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write a .dot file for Graphviz, or a .json file for networkx's `node_link_graph`."""
        import_module("pathsum.report.graph_files").export(self, path)

    def _draw_from(self, flows: Flows, groups: Groups | str) -> None:
        whole = sum(flows.wholes) / len(flows.wholes)
        self.inside = sum(flows.insides) / len(flows.insides)
        self.share = self.inside / whole if abs(whole) > _NOTHING else None
        self.positions = [
            PlaceFacts(position=p, word=flows.word(p), example=flows.examples.get(p))
            for p in flows.places
        ]
        titles = suggested_titles(flows)
        self.suggested: dict[str, list[str]] = {}
        for site, title in titles.items():
            self.suggested.setdefault(title, []).append(str(site))
        if not isinstance(groups, str):
            titles = by_hand(flows.sites, groups)
        pooled = Pooled(flows, titles)
        self.rows, self.edges = tuple(pooled.node_rows()), pooled.edge_rows()


class PathGraph(_Graph, AboutTarget[NodeRow]):
    """`rest` is the sum of the paths that leave the nodes anywhere on their way."""

    def __init__(self, paths: PathSet, flows: Flows, groups: Groups | str) -> None:
        AboutTarget.__init__(self, paths, ())
        self._draw_from(flows, groups)

    def _listed(self) -> float:
        return self.inside


def flows_of(paths: PathSet, top: int, neurons: int = 0, groups: Groups | str = AUTO) -> Flows:
    """For one prompt. Groups by hand may add nodes."""
    covectors, sizes = covectors_of(paths, neurons), Sizes(own_positions)
    sizes.add(covectors)
    flows = Flows(chosen(sizes, top, neurons, groups), own_positions)
    flows.add(covectors, position_of(paths.run))
    return flows


def chosen(sizes: Sizes, top: int, neurons: int, groups: Groups | str) -> list[Site]:
    sites = sizes.choose(top, neurons)
    if not isinstance(groups, str):
        sites = with_members(sites, groups, sizes)
    return sorted(sites, key=lambda site: site.unit.depth)


class Measured(NamedTuple):
    """What the prompts of a mean have in common, and each one's line and totals."""

    case: Case
    first: First
    contrast: str | None
    lines: list[int]
    totals: Float[Tensor, "prompt"]
    constants: Float[Tensor, "prompt"]
    errors: Float[Tensor, "prompt"]
    skipped: list[tuple[int, str]]


class MeanGraph(_Graph, AboutModel[NodeRow]):
    def __init__(
        self,
        model: Loaded,
        measured: Measured,
        flows: Flows,
        groups: Groups | str,
        notes: Sequence[str],
    ) -> None:
        AboutModel.__init__(self, model, (), notes)
        self.mlp, self.metric = measured.case.view, metric_name(measured.case.metric)
        self.prompts, self.first = len(measured.lines), measured.first
        self.contrast = measured.contrast
        self.total = float(measured.totals.mean())
        self.interval = interval_of(measured.totals, flows.contents)
        self.constant = float(measured.constants.mean())
        self.error = max(measured.errors.tolist(), key=abs)
        self._draw_from(flows, groups)
        self.inside_interval = interval_of(
            measured.totals.new_tensor(flows.insides), flows.contents
        )
        self.rest = self.total - self.constant - self.inside
        self.skipped = skips_of(measured.skipped)
        totals = list(zip(measured.lines, measured.totals.tolist(), strict=True))
        self.notes += dominance(totals, "total")


Graph = PathGraph | MeanGraph
