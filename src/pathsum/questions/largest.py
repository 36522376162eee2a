"""The largest paths, and the one-screen explanation that is built on them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TypedDict

import torch

from pathsum.draw.blocks import Cell, Formatted, Line, TextBlock, TextTable, heading, note
from pathsum.draw.diagram import TokenLine
from pathsum.draw.figures import Chart, Painting
from pathsum.draw.marks import Picture
from pathsum.draw.ribbons import Ribbon, RibbonDiagram, Stop, ribbon_layout
from pathsum.edits.sites import Site
from pathsum.errors import check_count
from pathsum.linear.run import LinearRun
from pathsum.model.units import LENGTH, WEIGHTS, Node, Path
from pathsum.paths.search import MOST_PATHS, Found
from pathsum.paths.sets import PathSet
from pathsum.paths.through import through_each_step
from pathsum.paths.total import stepless_sums
from pathsum.questions.about import AboutPrompt, AboutTarget, in_turn, run_of
from pathsum.questions.result import FigureKind, Row, by_size
from pathsum.questions.splits import SplitRow, first_and_others, split_rows
from pathsum.questions.starts import starts_blocks, starts_of
from pathsum.questions.story import frozen_sentence, stories_of, story_blocks
from pathsum.questions.table_parts import labelled, target_cell
from pathsum.questions.tested import Test, with_measured
from pathsum.text import big_number, digits, plural, quote, signed

_FEWEST_STEPS = 20
_ALL_TOKENS_UP_TO = 20
_ROUNDINGS = 64
_TOKENS_SHOWN, _STEPS_SHOWN, _RIVALS_SHOWN = 5, 8, 4
_DIFFERENCES = {
    "Q": "its query: what the head at {} looks for",
    "K": "its keys: how other tokens appear to the head at {}",
    "V": "its values: what the head brings to {}",
    "W": "its write strength: how firmly the head at {} has stored each token",
    "D": "its decay: how much the head at {} has forgotten",
    "G": "its gate: how much the head at {} lets through",
    None: "what the MLP reads at {}",
}


def explain(
    paths: PathSet,
    top: int = 10,
    *,
    prove: bool | None = None,
    matching: str | None = None,
    test: bool = False,
) -> "Explanation":
    """The prediction, what each token of the prompt adds, and the `top` largest paths.

    `prove` is as in `top`. `matching` keeps to the paths of a pattern, such as "... > L9H9".
    `test` also patches each path and step that is printed, and gives it the `measured` change.
    """
    check_count("top", top, MOST_PATHS)
    return Explanation(paths.matching(matching), top, prove, Test.of(paths.run, test))


def top(
    paths: PathSet, k: int = 20, *, prove: bool | None = None, matching: str | None = None
) -> "Top":
    """The k paths of largest absolute value, each with its token, position and bias parts.

    The values are exact. `prove` also proves that none larger was missed; by default that is
    done where it is cheap, and the result's `proven` says whether it was.
    """
    check_count("k", k, MOST_PATHS)
    return Top(paths.matching(matching), k, prove)


class NodeFacts(TypedDict):
    name: str
    position: int


class PathRow(Row):
    nodes: list[NodeFacts]
    words: str
    parts: dict[str, float]
    label: str | None  # of the feature that it starts at, if there are dictionaries
    _item: Path

    @property
    def path(self) -> Path:
        return self._item


class ByToken(TypedDict):
    rows: list[SplitRow]
    groups: list[Row]


class StepRow(Row):
    """All the paths through one step, at one position."""

    port: str | None
    position: int
    _item: Node


class Ending(TypedDict):
    """The paths that end at some keys: their sum, and the largest."""

    value: float
    rows: list[PathRow]


class Top(AboutTarget[PathRow]):
    def __init__(self, paths: PathSet, k: int, prove: bool | None) -> None:
        found, notes = paths.largest(k, prove), []
        if not found.finished:
            notes.append(
                f"The search reached its limit after following {plural(found.opened, 'lead')}, so it "
                "may well have missed larger paths. Ask for fewer, or change `mlp=`."
            )
        super().__init__(paths, [path_row(paths.run, path) for path in found.paths], notes)
        self.matching = paths.text
        self.proven = found.proven
        self._can_be_proven = not paths.run.recurrent
        self._some_mlps_are_steps = paths.run.case.view == "carry" and paths.run.has_mlp_steps

    @cached_property
    def matched(self) -> float:
        return float(self._paths.sums)

    @cached_property
    def count(self) -> int:
        return self._paths.count

    def _blocks(self) -> Iterator[TextBlock]:
        yield from self._preamble()
        yield from self._path_blocks()
        yield from self._search_closing()

    def _path_blocks(self) -> Iterator[TextBlock]:
        among = ""
        if self.matching:
            among = f" that match {self.matching} (in all {signed(self.matched, self.total)})"
        parts = (
            ", with their parts from the embeddings and biases" if _parts_shown(self.rows) else ""
        )
        yield heading(
            f"The largest {len(self):,} of the {big_number(self.count)} paths{among}{parts}"
        )
        yield _path_table(self.rows, self._totals("all other paths"))
        if self.rows and not self._contrasted:
            told = frozen_sentence(self._words, self[0].path, self[0].value, self.total)
            yield Line(f"The largest path: {told}.")
        if self._some_mlps_are_steps:
            yield note(
                "A path here avoids any MLP that the pattern names and the path does not list. Pasted "
                "into `sum`, it would include that MLP."
            )

    def _search_closing(self) -> Iterator[TextBlock]:
        claim = "Probably no larger path was missed (estimated): `prove=True` checks."
        if not self._can_be_proven:
            claim = "Probably no larger path was missed (estimated)."
        if self.proven:
            claim = "No larger path was missed (proven)."
        return self._closing(explain_view=not self._some_mlps_are_steps, claim=claim)

    def _row_kind(self) -> str:
        return "path"

    def _figures(self) -> dict[str, FigureKind]:
        return {"flow": FigureKind(self._flow), **super()._figures()}

    def _flow(self) -> Chart:
        return Painting.of(ribbon_picture(self, self._token_lines()))


def ribbon_picture(top: Top, tokens: list[TokenLine]) -> Picture:
    # In a contrast, most tokens are on no path.
    every_token = len(tokens) <= _ALL_TOKENS_UP_TO and not top._contrasted
    ribbons = [Ribbon(row.name, row.value, list(map(_stop, row.path))) for row in top]
    of = "difference" if top._contrasted else "target"
    return ribbon_layout(RibbonDiagram(ribbons, tokens, top.matched, of, every_token))


def _stop(node: Node) -> Stop:
    """`length`, an MLP or a feature that is a source has its own place. Any other is the token."""
    unit, position = node
    if unit == LENGTH:
        return Stop(position, str(unit), (-1, 1))
    return Stop(position, str(unit), unit.depth) if unit.layer >= 0 else Stop(position)


class Explanation(Top):
    def __init__(
        self, paths: PathSet, k: int, prove: bool | None, test: Test | None = None
    ) -> None:
        super().__init__(paths, k, prove)
        rows = split_rows(paths, ("token",), length=False)
        self.by_token = ByToken(rows=rows, groups=first_and_others(paths.run, rows))
        if paths.run.remainder == WEIGHTS:
            self.starts = starts_of(paths)
        if paths.run.edit and not paths.text:
            self.direct = float(stepless_sums(paths.run))
        self._story: list[str] = []
        if paths.run.contrasted:
            self.steps = _largest_steps(paths, max(k, _FEWEST_STEPS))
            of_several_steps = [row for row in self.rows if len(row.path) > 2]
            if self.rows:
                told = (of_several_steps or self.rows)[0]
                (self._story,) = stories_of(paths.run, [(told.path, told.value)])
                self._tells_several_steps = bool(of_several_steps)
        attending = paths.run.target.attending
        if attending and attending.head.port == "K":
            self.attended, self.rivals = _by_key(paths, attending.source, k, prove)
        if test:
            self._test(test, paths.run)

    def _test(self, test: Test, run: LinearRun) -> None:
        def path(row: PathRow) -> Site | None:
            # A patched path ends at the logits.
            return test.path((unit, (j, j)) for unit, j in row.path) if run.reads_logits else None

        test.add_to(self, self.rows, self.rows, path)
        if run.contrasted:
            shown = self.steps[:_STEPS_SHOWN]
            test.add_to(self, self.steps, shown, lambda row: test.node(row._item))

    def _blocks(self) -> Iterator[TextBlock]:
        yield from self._preamble()
        if self.contrast_model and not self.edit:
            yield from starts_blocks(self.starts, self.matched)
        elif not self._contrasted or self.alignment or len(self.by_token["rows"]) > 1:
            yield from self._source_blocks()
        if self._contrasted and self.steps:
            yield from self._step_blocks()
        if self._attending and self._attending.head.port == "K":
            yield from self._key_blocks(self._attending.source)
        else:
            yield from self._path_blocks()
        if self._story:
            several = " of several steps" if self._tells_several_steps else ""
            yield from story_blocks(self._story, f"The largest path{several}", self._difference)
        yield from self._search_closing()
        if not self._contrasted:
            yield note(
                "To see why a word matters, give `contrast=` a prompt with it changed, or "
                "`blank=` the word."
            )

    def _source_blocks(self) -> Iterator[TextBlock]:
        rows = by_size(self.by_token["rows"])
        shown = rows if len(rows) <= _TOKENS_SHOWN + 1 else rows[:_TOKENS_SHOWN]
        lines: list[list[Cell]] = [[row.value, self._at(row.position)] for row in shown]
        if others := rows[len(shown) :]:
            lines.append([sum(row.value for row in others), f"the other {len(others)} tokens"])
        halves = self.by_token["groups"]
        footer: list[list[Cell]] = []
        if halves and rows[0].position == 0:
            footer = [[halves[1].value, "all but position 0, where idle heads look"]]
        if self.alignment:
            footer = [[self.matched - sum(row.value for row in rows), str(LENGTH)]]
        along = ", among those that match" if self.matching else ""
        yield heading(f"What the paths from each token add up to{along}")
        yield TextTable(["value", "token"], lines, footer)

    def _step_blocks(self) -> Iterator[TextBlock]:
        title = "What carries the difference: all paths through each step"
        if self.edit:
            title = "Who responds to the edit: all paths through each step"
        elif self.contrast_model:
            title = "What carries the change onward: all paths that enter each step from the stream"
        yield heading(f"{title}, so the rows overlap")
        lines: list[list[Cell]] = []
        for row in self.steps[:_STEPS_SHOWN]:
            at = self._at(row.position)
            lines.append([row.value, row.name, _DIFFERENCES[row.port].format(at)])
        footer: list[list[Cell]] = []
        if self.edit and not self.matching:
            footer = [[self.direct, "no step", "nothing: these paths go straight from the edit"]]
        runs = "prompts" if self.contrast else "runs"
        table = TextTable(["value", "step", f"what differs between the {runs}"], lines, footer)
        yield with_measured(table, self.steps[:_STEPS_SHOWN])

    def _key_blocks(self, source: int) -> Iterator[TextBlock]:
        """The rivals' keys can be far larger than the margin, and would bury the attended one."""
        attended, rivals = self.attended["rows"], self.rivals["rows"][:_RIVALS_SHOWN]
        others = self.attended["value"] - sum(row.value for row in attended)
        yield heading(f"The largest paths into the attended key, at {self._at(source)}")
        yield _path_table(
            attended, [[others, "its other paths"], [self.attended["value"], "this key"]]
        )
        others = self.rivals["value"] - sum(row.value for row in rivals)
        footer: list[list[Cell]] = [
            [others, "their other paths"],
            [self.rivals["value"], "the other keys"],
        ]
        if self.matching:
            footer.append([self.total - self.constant - self.matched, "paths that do not match"])
        yield heading(
            "The largest paths into the other tokens' keys: a negative one draws attention away"
        )
        yield _path_table(rivals, footer + self._totals())


def _largest_steps(paths: PathSet, most: int) -> list[StepRow]:
    rows = []
    for branch, by_prompt in through_each_step(paths):
        values = by_prompt[0].cpu()
        for index in values.abs().flatten().topk(min(most, values.numel())).indices.tolist():
            row, number = divmod(index, len(branch.units))
            node = paths.run.node(branch.units[number], row)
            details = {"port": node.unit.port or None, "position": node.position}
            rows.append(StepRow(node, float(values[row, number]), **details))
    rows = by_size(rows)
    # A step that carries nothing may still come out as the rounding of larger ones.
    rounding = _ROUNDINGS * torch.finfo(paths.run.model.weights.dtype).eps
    return [row for row in rows[:most] if abs(row.value) > rounding * abs(rows[0].value)]


def _by_key(paths: PathSet, source: int, k: int, prove: bool | None) -> Iterator[Ending]:
    """A margin's paths that end at the key attended to, and those that end at its rivals."""
    run, target = paths.run, paths.run.target
    sums = (paths.stream()[0, target.rows] * target.covectors[0]).sum(-1)
    attended = run.index(run.positions)[target.rows] == source
    for keys in (attended, ~attended):
        narrowed = replace(target, rows=target.rows[keys], covectors=target.covectors[:, keys])
        found = []
        if keys.any():
            found = paths.on(run.aimed_at(narrowed)).subset(paths.pattern).largest(k, prove).paths
        yield Ending(value=float(sums[keys].sum()), rows=[path_row(run, p) for p in found])


def path_row(run: LinearRun, found: Found) -> PathRow:
    case = run.case
    label = {"label": run.label(found.path[0].unit)} if run.codes else {}
    visited = dict.fromkeys(node.position for node in found.path)
    return PathRow(
        found.path,
        found.value,
        nodes=[NodeFacts(name=str(unit), position=position) for unit, position in found.path],
        words=" > ".join(case.words[position] for position in visited),
        parts={str(part): value for part, value in found.parts.items()},
        **label,
    )


class PieceRow(Row):
    position: int


class Pieces(AboutPrompt[PieceRow]):
    """A row for each token, whose value is its total, and under `results` each one's own answer."""

    def __init__(self, results: Sequence[AboutTarget]) -> None:
        rows = [
            PieceRow(r.tokens[r.position + 1], r.total, position=r.position + 1) for r in results
        ]
        super().__init__(run_of(results[0]), rows)
        self.notes = results[0].notes
        self.total = sum(row.value for row in rows)
        self.results = list(results)

    def _blocks(self) -> Iterator[TextBlock]:
        metric = self.results[0].metric
        lines: list[list[Cell]] = [
            [target_cell(row.value, metric), f"{row.position}:{quote(row.name)}"] for row in self
        ]
        yield TextTable(["total", "token of the answer"], lines, [[self.total, "all of them"]])
        yield from in_turn(self.results, (f"Token {r.position}, {quote(r.name)}" for r in self))

    def _measure(self) -> str:
        return "the token's target"

    def _subject(self) -> Iterator[str]:
        yield from super()._subject()
        yield f"Target: each token of the answer in turn, such as {self.results[0].target}"


def _path_table(rows: Sequence[PathRow], footer: list[list[Cell]]) -> TextTable:
    parts = _parts_shown(rows)
    # A part has one place fewer than an ordinary value.
    form = "+z" + digits(*(row.value for row in rows)).replace(".3f", ".2f")
    lines: list[list[Cell]] = [
        [row.value, row.name, row.words, *(Formatted(row.parts.get(p), form) for p in parts)]
        for row in rows
    ]
    table = TextTable(["value", "path", "tokens", *parts], lines, footer)
    return with_measured(labelled(table, rows), rows)


def _parts_shown(rows: Sequence[PathRow]) -> list[str]:
    """A model with no position embedding or biases would only get columns of zeros."""
    parts = [part for part in ("position", "bias") if any(row.parts.get(part) for row in rows)]
    return ["token", *parts] if parts else []
