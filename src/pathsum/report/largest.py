"""The largest paths, and the one-screen explanation."""

from collections.abc import Iterator, Sequence

from pathsum.answers.largest import Explanation, PathRow, Top
from pathsum.answers.pieces import Pieces
from pathsum.report.blocks import Block, Cell, Figure, Line, Table, heading, note
from pathsum.report.lines import blocks_of, closing, labelled, opening, place, token_line, totals
from pathsum.report.story import frozen_sentence, story_blocks
from pathsum.text import big_number, quote

_TOKENS_SHOWN, _STEPS_SHOWN, _RIVALS_SHOWN = 5, 8, 4
_DIFFERENCES = {
    "Q": "its query: what the head at {} looks for",
    "K": "its keys: how other tokens appear to the head at {}",
    "V": "its values: what the head brings to {}",
    None: "what the MLP reads at {}",
}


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
