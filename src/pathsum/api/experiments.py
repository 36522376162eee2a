"""Patching and circuits, over one prompt or many."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pathsum.api.cases import Asking, Many, labels
from pathsum.budget import Cost
from pathsum.circuits import discovery, patching
from pathsum.circuits.batches import Batch, Case, batches
from pathsum.circuits.circuit_file import read_circuit, write_circuit
from pathsum.circuits.graph import Graph, graph_of
from pathsum.circuits.patching import ABLATIONS, Replacement
from pathsum.circuits.sites import Site, one_by_one, parse_site
from pathsum.errors import PathsumError, check_choice
from pathsum.model.loading import Loaded
from pathsum.model.transformer import HOLDS
from pathsum.progress import track
from pathsum.report.circuits import Scored, circuit_result
from pathsum.report.patches import patch_result
from pathsum.report.result import Result
from pathsum.report.runs import no_prompts, skipped_facts
from pathsum.report.subject import about

# Edges keep a vector for every sender and receiver at each position, so their batches are small.
_ROWS = 256
_FEWEST_EDGES = 100


class Experiment:
    def __init__(
        self, model: Loaded, prompts: Many, asking: Asking, sites: Sequence[Site] = ()
    ) -> None:
        self.model, self.graph = model, graph_of(model.weights)
        read = asking.read(prompts)
        self.notes, self.skipped, self.cases = read.notes, read.skipped, list[Case]()
        for example in read.examples:
            try:
                case = asking.contrasted(model, example)
                for site in sites:
                    for place in (*site.nodes, *site.path, *(place for place, _ in site.edges)):
                        if place.where:
                            place.mask([case], self.graph.device)
                self.cases.append(case)
            except PathsumError as error:
                if len(read.examples) == 1 and not read.skipped:
                    raise
                self.skipped.append((example.line, str(error)))
        self._only(lambda case: True, "")

    def patch(
        self, sites: Sequence[Site], ablation: str | None, view: str, *, ranked: bool
    ) -> Result:
        ablation = self._ablation(ablation, "zero")
        self._check_room(edges=any(site.edges or site.keep is not None for site in sites))
        changes, totals = [], []
        for batch, replacement in self._batches(self._replacer(ablation), "Patching prompts"):
            changes.append(patching.effects(batch, self.graph, sites, replacement, view))
            totals.append(batch.totals)
        facts = self._facts(float(torch.cat(totals).mean()), ablation)
        return patch_result(facts, sites, torch.cat(changes, -1), ranked=ranked)

    def circuit(
        self,
        ablation: str | None,
        size: int | None,
        faithfulness: float,
        keep: Path | None,
        output: Path | None,
    ) -> Result:
        weights, graph = self.model.weights, self.graph
        given = None if keep is None else read_circuit(keep, weights, graph)
        self._check_room(edges=True)
        if ablation in (None, "contrast") and not any(case.contrast for case in self.cases):
            self._make_contrasts()
        ablation = self._ablation(ablation, "contrast")
        replacer, count = self._replacer(ablation), len(self.cases)
        # One batch is kept from pass to pass. More than one would make memory grow with the file.
        held = list(self._batches(replacer, "Running")) if len(self._unrun()) == 1 else []

        def mean(measure: Callable[[Batch, Replacement], Tensor], what: str) -> Tensor:
            pairs = held or self._batches(replacer, what)
            return torch.as_tensor(sum(measure(*pair) for pair in pairs)) / count

        def kept(mask: Tensor) -> float:
            return float(mean(lambda b, r: patching.kept(b, graph, mask, r).sum(), "Measuring"))

        longest = max(len(case.ids) for case in self.cases)
        by_position = mean(
            lambda b, r: _from_end(discovery.edge_scores(b, graph, r), longest), "Scoring"
        )
        total, empty = float(mean(lambda b, _: b.totals.sum(), "Running")), kept(~graph.edges)
        curve: list[dict[str, Any]] = []
        for mask in [given] if given is not None else self._ladder(by_position.sum(0), size):
            value = kept(mask)
            share = (value - empty) / (total - empty) if abs(total - empty) > 1e-4 else None
            curve.append({"edges": int(mask.sum()), "kept": value, "faithfulness": share})
            if share is None or share >= faithfulness:
                break
        own = mean(
            lambda b, _: patching.kept(b, graph, mask, patching.zeros(b, graph), HOLDS).sum(),
            "Summing",
        )
        if output:
            write_circuit(output, weights, graph, mask, by_position.sum(0))
        facts = self._facts(total, ablation) | {"kept": value, "empty": empty}
        facts |= {"faithfulness": share, "path_sum": float(own), "curve": curve}
        return circuit_result(facts, Scored(graph, by_position, mask))

    def _ladder(self, scores: Tensor, size: int | None) -> Iterator[Tensor]:
        """The circuit of the size given, or else ever larger ones."""
        growing, edges = discovery.grow(self.graph, scores), list[tuple[int, int]]()
        wanted = size or _FEWEST_EDGES
        while more := list(islice(growing, wanted - len(edges))):
            edges += more
            yield discovery.mask_of(self.graph, edges)
            wanted = size or 2 * wanted

    def _make_contrasts(self) -> None:
        weights, vocabulary = self.model.weights, self.model.vocabulary
        self.cases = [
            made
            for case in track(self.cases, "Making contrasts")
            for made in discovery.own_contrasts(
                weights, vocabulary.size, self.graph, case, int(case.ids[0] == vocabulary.bos)
            )
        ]
        self.notes.append(
            "No contrast was given, so each was made by putting a random token in place of one that "
            "matters. A contrast of your own, changing only what you study, is sharper."
        )

    def _ablation(self, ablation: str | None, default: str) -> str:
        contrasted = any(case.contrast for case in self.cases)
        ablation = ablation or ("contrast" if contrasted else default)
        check_choice("ablation", ablation, ABLATIONS)
        if ablation == "contrast":
            if not contrasted:
                raise PathsumError(
                    "There is no contrast to patch from. Give --contrast, or a column of them."
                )
            self._only(
                lambda case: case.contrast is not None, "It has no contrast, and other rows do."
            )
        return ablation

    def _only(self, wanted: Callable[[Case], bool], cause: str) -> None:
        self.skipped += [(case.line, cause) for case in self.cases if not wanted(case)]
        self.cases = list(filter(wanted, self.cases))
        if not self.cases:
            raise no_prompts(self.skipped)

    def _replacer(self, ablation: str) -> Callable[[Batch, Graph], Replacement]:
        if ablation == "mean":
            return patching.Means(
                run for _, run in self._batches(patching.contrasts, "Taking means")
            )
        return patching.zeros if ablation == "zero" else patching.contrasts

    def _batches(
        self, replacer: Callable[[Batch, Graph], Replacement], what: str
    ) -> Iterator[tuple[Batch, Replacement]]:
        # A batch keeps its run, so each is copied, and the list holds none.
        for batch in map(replace, track(self._unrun(), what)):
            yield batch, replacer(batch, self.graph)

    def _unrun(self) -> list[Batch]:
        return list(batches(self.model.weights, self.model.vocabulary.size, self.cases, _ROWS))

    def _check_room(self, *, edges: bool) -> None:
        weights, longest = self.model.weights, max(len(case.ids) for case in self.cases)
        vectors = edges * 4 * (len(self.graph.receivers) + len(self.graph.senders))
        rows = max(longest, min(_ROWS, 4 * longest * len(self.cases)))
        memory = rows * vectors * weights.width * weights.dtype.itemsize
        cost = Cost(0, memory + 3 * weights.run_bytes(longest), weights.device)
        cost.check(f"This experiment on {longest:,} tokens", "Use shorter prompts.")

    def _facts(self, total: float, ablation: str) -> dict[str, Any]:
        case = self.cases[0]
        target = (
            case.target or Batch(self.model.weights, self.model.vocabulary.size, [case]).targets[0]
        )
        aim = {"target": labels(self.model, target), "versus": labels(self.model, case.versus)}
        return about(self.model, self.notes) | {
            "tokens": list(case.tokens),
            "prompts": len({case.line for case in self.cases}),
            "first": {"line": case.line, "prompt": "".join(case.tokens), **aim},
            "skipped": skipped_facts(self.skipped),
            "ablation": ablation,
            "total": total,
        }


def sites_of(model: Loaded, texts: Sequence[str], keep: Path | None, *, each: bool) -> list[Site]:
    graph = graph_of(model.weights)
    sites = [parse_site(str(text), graph, model.weights) for text in texts]
    if each:
        sites = [one for site in sites for one in one_by_one(site)]
    if keep:
        sites.append(Site(f"all but {keep.name}", keep=read_circuit(keep, model.weights, graph)))
    filled = [site.nodes or site.edges or site.path or site.keep is not None for site in sites]
    if not (filled and all(filled)):
        raise PathsumError("This model has no heads to patch.")
    return sites


def _from_end(scores: Tensor, length: int) -> Tensor:
    return torch.cat([scores.flip(0), scores.new_zeros(length - len(scores), *scores.shape[1:])])
