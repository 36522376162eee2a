"""The largest paths, and the one-screen explanation that is built on them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TypedDict

import torch

from pathsum.draw.blocks import Block, Cell, Figure, Line, Table, heading, note
from pathsum.linear.run import LinearRun
from pathsum.model.units import Node, Path
from pathsum.paths.search import Found
from pathsum.paths.sets import PathSet
from pathsum.paths.through import through_each_step
from pathsum.questions.about import (
    AboutPrompt,
    AboutTarget,
    blocks_of,
    closing,
    labelled,
    opening,
    place,
    token_line,
    totals,
)
from pathsum.questions.result import Row
from pathsum.questions.splits import SplitRow, first_position_groups, split_rows
from pathsum.questions.story import frozen_sentence, story_blocks, story_of
from pathsum.text import big_number, plural, quote

_FEWEST_STEPS = 20
_ROUNDINGS = 64
_TOKENS_SHOWN, _STEPS_SHOWN, _RIVALS_SHOWN = 5, 8, 4
_DIFFERENCES = {
    "Q": "its query: what the head at {} looks for",
    "K": "its keys: how other tokens appear to the head at {}",
    "V": "its values: what the head brings to {}",
    None: "what the MLP reads at {}",
}


class NodeFacts(TypedDict):
    name: str
    position: int


class PathRow(Row):
    nodes: list[NodeFacts]
    words: str
    parts: dict[str, float]
    label: str | None  # of the feature that it starts at, if there are dictionaries
    _item: Path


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
        self._some_mlps_are_steps = paths.run.case.view == "carry" and paths.run.has_mlp_steps

    @cached_property
    def matched(self) -> float:
        return float(self._paths.sums)

    @cached_property
    def count(self) -> int:
        return self._paths.count


class Explanation(Top):
    def __init__(self, paths: PathSet, k: int, prove: bool | None) -> None:
        super().__init__(paths, k, prove)
        rows = split_rows(paths, ("token",))
        self.by_token = ByToken(rows=rows, groups=first_position_groups(paths.run, rows))
        self._story = None
        if paths.run.contrasted:
            self.steps = _largest_steps(paths, max(k, _FEWEST_STEPS))
            of_several_steps = [row for row in self.rows if len(row._item) > 2]
            if self.rows:
                told = (of_several_steps or self.rows)[0]
                self._story = story_of(paths.run, told._item, told.value)
        attending = paths.run.target.attending
        if attending and attending.head.port == "K":
            self.attended, self.rivals = _by_key(paths, attending.source, k, prove)


def _largest_steps(paths: PathSet, most: int) -> list[StepRow]:
    rows = []
    for branch, by_prompt in through_each_step(paths):
        values = by_prompt[0].cpu()
        for index in values.abs().flatten().topk(min(most, values.numel())).indices.tolist():
            row, number = divmod(index, len(branch.units))
            node = paths.run.node(branch.units[number], row)
            details = {"port": node.unit.port or None, "position": node.position}
            rows.append(StepRow(node, float(values[row, number]), **details))
    rows.sort(key=lambda row: -abs(row.value))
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
        super().__init__(results[0]._paths.run, rows)
        self.notes = results[0].notes
        self.total = sum(row.value for row in rows)
        self.results = list(results)


@blocks_of.register
def _top(result: Top) -> Iterator[Block]:
    yield from opening(result)
    yield from _paths(result)
    yield from _closing(result)


@blocks_of.register
def _explanation(result: Explanation) -> Iterator[Block]:
    yield from opening(result)
    if not result.contrast or len(result.by_token["rows"]) > 1:
        yield from _sources(result)
    if result.contrast and result.steps:
        yield from _steps(result)
    if result._attending and result._attending.head.port == "K":
        yield from _keys(result, result._attending.source)
    else:
        yield from _paths(result)
    if result._story:
        title = (
            "The largest path of several steps"
            if len(result._story.steps) > 1
            else "The largest path"
        )
        yield from story_blocks(result, result._story, title)
    yield from _closing(result)
    if not result.contrast:
        yield note(
            "To see why a word matters, give `contrast=` a prompt with it changed, or `blank=` the word."
        )


@blocks_of.register
def _pieces(result: Pieces) -> Iterator[Block]:
    yield token_line(result.tokens)
    lines: list[list[Cell]] = [[row.value, f"{row.position}:{quote(row.name)}"] for row in result]
    yield Table(["total", "token of the answer"], lines, [[result.total, "all of them"]])
    for row, one in zip(result, result.results, strict=True):
        yield heading(f"Token {row.position}, {quote(row.name)}")
        yield from list(blocks_of(one))[1:]


def _paths(result: Top) -> Iterator[Block]:
    among = (
        f" that match {result.matching} (in all {result.matched:+.3f})" if result.matching else ""
    )
    parts = ", with their parts from the embeddings and biases" if _parts_shown(result.rows) else ""
    yield heading(
        f"The largest {len(result):,} of the {big_number(result.count)} paths{among}{parts}"
    )
    yield _path_table(result.rows, totals(result, "all other paths"))
    if result.rows and not result.contrast:
        first = result[0]
        yield Line(f"The largest path: {frozen_sentence(result, first._item, first.value)}.")
    if result._some_mlps_are_steps:
        yield note(
            "A path here avoids any MLP that the pattern names and the path does not list. Pasted "
            "into `sum`, it would include that MLP."
        )


def _keys(result: Explanation, source: int) -> Iterator[Block]:
    """The rivals' keys can be far larger than the margin, and would bury the attended one."""
    attended, rivals = result.attended["rows"], result.rivals["rows"][:_RIVALS_SHOWN]
    others = result.attended["value"] - sum(row.value for row in attended)
    yield heading(f"The largest paths into the attended key, at {place(result, source)}")
    yield _path_table(
        attended, [[others, "its other paths"], [result.attended["value"], "this key"]]
    )
    others = result.rivals["value"] - sum(row.value for row in rivals)
    footer: list[list[Cell]] = [
        [others, "their other paths"],
        [result.rivals["value"], "the other keys"],
    ]
    if result.matching:
        footer.append([result.total - result.constant - result.matched, "paths that do not match"])
    yield heading(
        "The largest paths into the other tokens' keys: a negative one draws attention away"
    )
    yield _path_table(rivals, footer + totals(result))


def _path_table(rows: Sequence[PathRow], footer: list[list[Cell]]) -> Table:
    parts = _parts_shown(rows)
    lines: list[list[Cell]] = [
        [row.value, row.name, row.words, *(Figure(row.parts.get(p), "+z.2f") for p in parts)]
        for row in rows
    ]
    return labelled(Table(["value", "path", "tokens", *parts], lines, footer), rows)


def _parts_shown(rows: Sequence[PathRow]) -> list[str]:
    """A model with no position embedding or biases would only get columns of zeros."""
    parts = [part for part in ("position", "bias") if any(row.parts.get(part) for row in rows)]
    return ["token", *parts] if parts else []


def _closing(result: Top) -> Iterator[Block]:
    claim = "Probably no larger path was missed (estimated): `prove=True` checks."
    if result.proven:
        claim = "No larger path was missed (proven)."
    return closing(result, explain_view=not result._some_mlps_are_steps, claim=claim)


def _steps(result: Explanation) -> Iterator[Block]:
    yield heading("What carries the difference: all paths through each step, so the rows overlap")
    lines: list[list[Cell]] = []
    for row in result.steps[:_STEPS_SHOWN]:
        at = place(result, row.position)
        lines.append([row.value, row.name, _DIFFERENCES[row.port].format(at)])
    yield Table(["value", "step", "what differs between the prompts"], lines)


def _sources(result: Explanation) -> Iterator[Block]:
    rows = sorted(result.by_token["rows"], key=lambda row: -abs(row.value))
    shown = rows if len(rows) <= _TOKENS_SHOWN + 1 else rows[:_TOKENS_SHOWN]
    lines: list[list[Cell]] = [[row.value, place(result, row.position)] for row in shown]
    if others := rows[len(shown) :]:
        lines.append([sum(row.value for row in others), f"the other {len(others)} tokens"])
    groups = result.by_token["groups"]
    footer: list[list[Cell]] = []
    if groups and rows[0].position == 0:
        footer = [[groups[1].value, "all but position 0, where idle heads look"]]
    along = ", among those that match" if result.matching else ""
    yield heading(f"What the paths from each token add up to{along}")
    yield Table(["value", "token"], lines, footer)
