"""The interactive page: all that it shows, and the one file that holds it."""

import base64
import json
from dataclasses import dataclass, field
from functools import cached_property
from importlib import resources
from itertools import pairwise
from typing import Any

import torch

from pathsum.circuits.attention import Look
from pathsum.errors import PathsumError
from pathsum.frozen.branches import Heads
from pathsum.frozen.units import Node, Unit, unit_named
from pathsum.paths.splits import last_writers
from pathsum.paths.tree import Family, grow, show_more
from pathsum.paths.vectors import path_vectors
from pathsum.report import largest
from pathsum.report.attention import attention_result
from pathsum.report.blocks import Line
from pathsum.report.families import nested
from pathsum.report.flow import flow_layout
from pathsum.report.html import as_html
from pathsum.report.result import Result, blocks_of, plain
from pathsum.report.splits import any_source
from pathsum.report.subject import Matching, Subject, tokens_of

MOST_RIBBONS = 200

_SCRIPTS = ("dom.js", "flow.js", "tree.js", "details.js", "live.js", "main.js")
_FAMILIES = 24
_MORE_FAMILIES = 5
_HEADS_EXPLAINED = 10
# Whole patterns are kept for the strongest heads that fit. The others keep the row that is read.
_PATTERN_BYTES = 5_500_000


@dataclass(eq=False)
class View:
    subject: Subject
    ribbons: int
    _families: dict[str, tuple[Family, Family | None]] = field(default_factory=dict)

    @cached_property
    def explained(self) -> Result:
        return largest.explain(self.subject, self.ribbons, None, None)

    def data(self) -> dict[str, Any]:
        subject, explained = self.subject, self.explained
        keys = ("model", "mlp", "target", "position", "total", "constant", "error", "notes")
        root = grow(subject.run, subject.all_paths, _FAMILIES)
        writers = last_writers(subject.run)
        return plain(
            {key: getattr(explained, key) for key in keys}
            | self.picture(explained)
            | {
                "schema": explained.schema,
                "capped": getattr(explained, "capped", None),
                "words": self._words,
                "prediction": [tokens_of([explained.prediction]), explained.prediction.value],
                "by_token": [row.value for row in explained.by_token["rows"]],
                "source": any_source(subject),
                "tree": self._remembered(root, None),
                "writers": {str(unit): value for unit, value in writers.items()},
                "heads": self._heads(writers),
            }
        )

    def picture(self, top: Result) -> dict[str, Any]:
        """The ribbons of some largest paths, with what a click on each one shows."""
        subject = self.subject
        paths = [
            tuple(Node(unit_named(n["name"]), n["position"]) for n in row.nodes) for row in top
        ]
        vectors, weights = path_vectors(subject.run, paths)
        pushes = subject.pushes(vectors, 6) if subject.aim.reads_logits else [[] for _ in paths]
        details = zip(top, weights.tolist(), pushes, strict=True)
        rest = top.matched - sum(row.value for row in top)
        return {
            "paths": [
                {**row, "weight": weight, "up": tokens_of(up)} for row, weight, up in details
            ],
            "flow": flow_layout(top.rows, self._words, rest),
            "proven": top.proven,
            "matched": top.matched,
        }

    def matching(self, matching: Matching) -> dict[str, Any]:
        return plain(self.picture(largest.top(self.subject, self.ribbons, None, matching)))

    def open(self, pattern: str) -> dict[str, Any]:
        """A family that is on show, with more of its members."""
        if pattern not in self._families:
            raise PathsumError("That family is no longer at hand. Explain the prompt again.")
        family, parent = self._families[pattern]
        show_more(self.subject.run, family, _MORE_FAMILIES)
        return plain(self._remembered(family, parent))

    @cached_property
    def _words(self) -> list[str]:
        return list(map(self.subject.word, range(len(self.subject.ids))))

    def _remembered(self, family: Family, parent: Family | None) -> Any:
        self._families[family.pattern] = family, parent
        for member in family.shown:
            self._remembered(member, family)
        return nested(self.subject, family, parent)

    def _heads(self, writers: dict[Unit, float]) -> dict[str, Any]:
        subject, length = self.subject, len(self.subject.ids)
        # Where each head's largest listed path has it look.
        looks: dict[Unit, tuple[int, int]] = {}
        for row in self.explained:
            for before, node in pairwise(row.nodes):
                looks.setdefault(unit_named(node["name"]), (node["position"], before["position"]))
        layers = [branch for branch in subject.run.steps if isinstance(branch, Heads)]
        units = [unit for layer in layers for unit in layer.units]
        ranked = sorted(units, key=lambda unit: (unit not in looks, -abs(writers[unit])))
        whole = set(ranked[: _PATTERN_BYTES // (length * (length + 1) // 2)])
        explained = [unit for unit in looks if unit.kind == "head"][:_HEADS_EXPLAINED]
        lower = torch.ones(length, length, dtype=torch.bool, device="cpu").tril()
        heads = {}
        for layer in layers:
            # The square root keeps small weights apart in one byte.
            patterns = (layer.pattern().clamp(0, 1).sqrt() * 255).round().byte().cpu()
            for unit, pattern, norms in zip(
                layer.units, patterns, layer.output_norms().tolist(), strict=True
            ):
                kept = pattern[lower] if unit in whole else pattern[subject.position]
                heads[str(unit)] = {
                    "whole": unit in whole,
                    "pattern": base64.b64encode(kept.numpy().tobytes()).decode(),
                    "norms": [float(f"{norm:.3g}") for norm in norms],
                    "look": looks.get(unit),
                    "why": self._why(layer, unit, *looks[unit]) if unit in explained else None,
                }
        return heads

    def _why(self, layer: Heads, unit: Unit, to: int, source: int) -> str | None:
        try:
            return table_html(
                attention_result(self.subject, Look(layer.trace, unit, to, source), 5)
            )
        except PathsumError:  # It had only one place to look, or a given pattern.
            return None


def view_result(subject: Subject, ribbons: int) -> Result:
    """The explanation, with the page as its HTML."""
    view = View(subject, ribbons)
    return Result(view.explained, view.explained._facts, view.explained._show, page(view.data()))


def table_html(result: Result) -> str:
    """A result without its line of tokens, which the page has already."""
    blocks = blocks_of(result)
    return as_html([b for b in blocks if not isinstance(b, Line) or isinstance(b.text, str)])


def page(data: dict[str, Any]) -> str:
    def read(name: str) -> str:
        return resources.files(__package__).joinpath("page", name).read_text("utf-8")

    # With no "<" left in it, no token can end the script element that holds the data.
    held = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    text = read("page.html").replace("/* style */", read("page.css"))
    text = text.replace("/* script */", "\n".join(map(read, _SCRIPTS)))
    return text.replace('"data goes here"', held)
