"""Another token in the prompt: what the frozen run expects, beside what the real model does.

The frozen run is linear, so its change is the frozen run of the change in the embedding.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property
from itertools import permutations
from typing import TypedDict

import torch

from pathsum.asking import arguments
from pathsum.asking.spaces import check_spaces
from pathsum.circuits.patching import targets
from pathsum.draw.blocks import Cell, Formatted, TextBlock, TextTable, heading, note
from pathsum.errors import PathsumError, check_count
from pathsum.grammar.patterns import pattern_of
from pathsum.linear.margins import attention_from
from pathsum.linear.run import LinearRun, freeze
from pathsum.linear.targets import secant_target, uncapped_logits
from pathsum.many.question import Question
from pathsum.model.forward import HOLDS, Hooks, forward
from pathsum.model.units import Unit
from pathsum.paths.sets import PathSet
from pathsum.paths.splits import last_writers
from pathsum.questions.about import AboutTarget
from pathsum.questions.result import Row
from pathsum.questions.story import attends
from pathsum.questions.table_parts import target_cell
from pathsum.questions.token_rows import TokenRow, logits_of, predictions
from pathsum.questions.words import need_frozen, need_logits, need_no_dictionary
from pathsum.text import quote, unsigned

_PREDICTIONS = 3
_HEADS_WATCHED = 3
_COLUMNS_SHOWN = 8
_GAPS = {
    "patterns": "attention patterns",
    "divisors": "norm divisors",
    "gates": "MLP gates",
    "mlp_outputs": "MLP outputs, which are held as they start paths",
}


def swap(paths: PathSet, old: int | str, new: int | str, *, top: int = 5) -> "Swap":
    """Put the token `new` in place of `old`, which is a position or a token.

    The result has the effect with attention held as it was, beside that on the real model.
    """
    need_frozen(paths.run, "A swap")
    need_logits(paths.run, "A swap")
    need_no_dictionary(paths.run, "A swap")
    check_count("top", top, 100)
    case = paths.run.case
    position = arguments.position(case, old)
    token = paths.run.model.vocabulary.token(new, "a replacement")
    if token == case.ids[position] or position > case.position:
        raise PathsumError(
            f"That swap changes nothing at position {case.position}. Give a different token, "
            "at that position or before it."
        )
    if position and case.tokens[position].startswith(" "):
        check_spaces(paths.run.model, Question(list(case.ids[:position]), new))
    return Swap(paths, position, token, top)


class SwapRow(Row):
    """Its value is from before the swap."""

    frozen: float
    real: float


class Swapped(TypedDict):
    position: int
    old: str
    new: str


class ByPath(TypedDict):
    rows: list[SwapRow]


class Watched(TypedDict):
    """Where a head looks from the position that is read."""

    name: str
    before: list[float]
    real: list[float]


class Swap(AboutTarget[SwapRow]):
    def __init__(self, paths: PathSet, position: int, token: int, top: int) -> None:
        run, case = paths.run, paths.run.case
        ids, tokens = list(case.ids), list(case.tokens)
        ids[position], tokens[position] = token, run.model.vocabulary.label(token)
        other = replace(case, ids=tuple(ids), tokens=tuple(tokens), target=run.readout.tokens[0])
        real = PathSet(freeze(run.model, [other]))
        change = _change(run, real.run)

        before, after = last_writers(paths), last_writers(real)
        moved = dict.fromkeys(before, 0.0) | last_writers(change)
        writers = sorted(before, key=lambda unit: -abs(moved[unit]))
        rows = [SwapRow(u, before[u], frozen=before[u] + moved[u], real=after[u]) for u in writers]
        notes = []
        old, new = case.tokens[position], tokens[position]
        self._holds_mlp_outputs = any(source.kind == "mlp" for source in run.sources)
        if self._holds_mlp_outputs:
            notes.append(
                "As MLP outputs start paths here, they are held too: no frozen change passes an MLP."
            )
        super().__init__(paths, rows, notes)
        self.swapped = Swapped(position=position, old=old, new=new)
        self.frozen = self.total + sum(moved.values())
        self.real = float(real.run.target.totals)
        here = run.at(slice(case.position, case.position + 1))
        logits = {
            "before": logits_of(run, case.position),
            "frozen": run.trace.logits(here, run.trace.end.input + change.stream())[0],
            "real": logits_of(real.run, case.position),
        }
        self.predictions: dict[str, list[TokenRow]]
        self.predictions = {key: predictions(run, row, _PREDICTIONS) for key, row in logits.items()}
        self.by_path = ByPath(rows=[])
        for path, value, _ in change.largest(top, prove=None).paths:
            was, now = (float(each.subset(pattern_of(path)).sums) for each in (paths, real))
            self.by_path["rows"].append(SwapRow(path, was, frozen=was + value, real=now))

        def attention(run: LinearRun, head: Unit) -> list[float]:
            return attention_from(run, head, case.position)[0].tolist()

        self.attention = [
            Watched(name=str(head), before=attention(run, head), real=attention(real.run, head))
            for head in [unit for unit in writers if attends(run, unit)][:_HEADS_WATCHED]
        ]
        self._top, self._swapped_ids = top, ids

    @cached_property
    def gap(self) -> dict[str, float]:
        """Real less frozen, by what the real model works out again: each one's Shapley value.

        That is the change when it is let go, averaged over every order of letting the three go.
        """
        run = self._paths.run
        embeddings = run.model.embed([self._swapped_ids])

        @cache
        def holding(held: frozenset[str]) -> float:
            normed = forward(run.model.weights, embeddings, Hooks(), run.trace, held)
            return float(targets(run, normed))

        gap, orders = dict.fromkeys(HOLDS, 0.0), list(permutations(HOLDS))
        for order in orders:
            for n, kind in enumerate(order):
                change = holding(frozenset(order[n + 1 :])) - holding(frozenset(order[n:]))
                gap[kind] += change / len(orders)
        if self._holds_mlp_outputs:
            gap["mlp_outputs"] = holding(frozenset(HOLDS)) - self.frozen
        return gap

    def _blocks(self) -> Iterator[TextBlock]:
        def likeliest(run: str) -> str:
            return "  ".join(
                f"{quote(row.name)} {unsigned(row.value)}" for row in self.predictions[run]
            )

        yield from self._preamble()
        swapped = self.swapped
        yield heading(
            f"{quote(swapped['old'])} at {swapped['position']} becomes {quote(swapped['new'])}"
        )
        lines: list[list[Cell]] = [
            ["before", target_cell(self.total, self.metric), likeliest("before")],
            ["frozen (exact)", self.frozen, likeliest("frozen")],
            ["real (measured)", target_cell(self.real, self.metric), likeliest("real")],
        ]
        yield TextTable(["run", "target", "likeliest tokens"], lines)
        yield heading("Why real and frozen differ: what the real model computes afresh (measured)")
        lines = [[value, _GAPS[kind]] for kind, value in self.gap.items()]
        yield TextTable(["value", "from"], lines, [[self.real - self.frozen, "real less frozen"]])
        yield heading(
            "The paths that change most in the frozen run (the search may have missed some)"
        )
        yield _comparison("path", self.by_path["rows"])
        yield heading("The heads and MLPs whose direct effect on the target changes most")
        yield _comparison("writer", self.rows[: self._top])
        if self.attention:
            yield heading(
                f"Where the heads that change most look from position {self.position} (measured)"
            )
            yield self._attention_table()
        yield note(
            f"Frozen has the new token, but the old prompt's {self._held}. Each one's part of the gap "
            "is what it adds when it is let go, averaged over every order of letting the three go."
        )
        yield from self._note_lines()

    def _attention_table(self) -> TextTable:
        rows = []
        for head in self.attention:
            rows += [(head["name"], "before", head["before"]), (head["name"], "real", head["real"])]
        strongest = [max(column) for column in zip(*(weights for *_, weights in rows), strict=True)]
        swapped = self.swapped["position"]
        ranked = sorted(range(len(strongest)), key=lambda j: (j != swapped, -strongest[j]))
        columns = sorted(ranked[:_COLUMNS_SHOWN])
        lines: list[list[Cell]] = [
            [name, run, *(Formatted(weights[j], ".3f") for j in columns)]
            for name, run, weights in rows
        ]
        return TextTable(["head", "run", *(self._at(j) for j in columns)], lines)

    def _measure(self) -> str:
        return "part of the target, before the swap"

    def _subject(self) -> Iterator[str]:
        yield from super()._subject()
        yield f"With {quote(self.swapped['new'])} at position {self.swapped['position']}"


def _change(run: LinearRun, real: LinearRun) -> PathSet:
    """The paths of the change in the embeddings, which add up to the frozen change in the target."""
    change = run.fed(real.trace.stream(-1) - run.trace.stream(-1))
    if run.case.metric == "logit":
        return PathSet(change)
    end, reads = run.trace.end, run.case.reads
    normed = end.norm.affine(end.input + PathSet(change).stream())[:, reads]
    logits = (
        run.model.weights.unembed.affine(normed),
        uncapped_logits(run.rules, run.cases, run.readout),
    )
    target = secant_target(run.rules, run.cases, run.readout, torch.stack(logits))
    return PathSet(change.aimed_at(target))


def _comparison(what: str, rows: Sequence[SwapRow]) -> TextTable:
    lines: list[list[Cell]] = [[row.name, row.value, row.frozen, row.real] for row in rows]
    return TextTable([what, "before", "frozen", "real"], lines)
