"""The lines that open and close many answers."""

from collections.abc import Iterator, Sequence
from functools import singledispatch
from itertools import groupby

from pathsum.answers.about import AboutModel, AboutPrompt, AboutTarget, DictionaryFacts
from pathsum.answers.attention import AttentionMargin
from pathsum.answers.result import Result, Row
from pathsum.report.blocks import Block, Cell, Figure, Line, Table, note
from pathsum.text import quote

_VIEWS = {
    "carry": "Paths list only heads, but each value includes what the MLPs do on the way. "
    '`mlp="step"` lists them too.',
    "source": "Each MLP's output starts paths of its own, and no path enters an MLP.",
    "step": "Paths list the MLPs that they pass, as well as the heads.",
}
HELD = "attention patterns, norm divisors and MLP gates (how far each neuron is on)"
CONSTANT, ERROR = "constant: biases on no path", "error in adding up"
_CONTEXT, _LABEL = 30, 60


@singledispatch
def blocks_of(result: Result) -> Iterator[Block]:
    raise NotImplementedError(type(result))


def token_line(tokens: Sequence[str]) -> Line:
    return Line([f"{index}:{quote(token)}" for index, token in enumerate(tokens)])


def answers_line(length: int, with_answers: int) -> Iterator[Block]:
    if length < with_answers:
        yield Line(
            f"The prompt ends at {length - 1}. The rest is the answers without their last tokens, and "
            "no answer sees another."
        )


def place(result: AboutPrompt, position: int) -> str:
    return f"{position}:{result._words[position]}"


def opening(result: AboutTarget) -> Iterator[Block]:
    yield token_line(result.tokens)
    yield from answers_line(result._length, len(result.tokens))
    after = f"After {result._words[result.position]} at {result.position}, {result.model} predicts"
    first, second = result.prediction, result.contrast_prediction
    if not (result.contrast and result.ends and second):
        yield Line(f"{after} {quote(first.name)} with probability {first.value:.3f} (measured).")
        yield Line(f"Target: {result.target}.")
        return
    yield Line(f"Prompt:   {_marked(result, result.tokens)}")
    yield Line(f"Contrast: {_marked(result, result.contrast)}")
    yield Line(
        f"{after} {quote(first.name)} with probability {first.value:.3f} on the prompt, and "
        f"{quote(second.name)} with {second.value:.3f} on the contrast (measured)."
    )
    if result.metric == "kl":
        yield Line(f"Target: {result.target}. It is {result.total:.3f} nats.")
    elif result._attending:
        on_prompt, on_contrast = result._attending.weights
        yield Line(
            f"Target: {result.target}. That attention is {on_prompt:.3f} on the prompt and "
            f"{on_contrast:.3f} on the contrast. Part of the change in its log-odds comes through the "
            f"query and the rest through the keys. This part is {result.total:+.3f}."
        )
    else:
        yield Line(
            f"Target: {result.target}. It is {result.ends[0]:+.3f} on the prompt and "
            f"{result.ends[1]:+.3f} on the contrast, and the paths explain the difference of "
            f"{result.total:+.3f}."
        )


def _marked(result: AboutTarget, tokens: Sequence[str]) -> str:
    """A prompt's text, with the changed tokens in brackets and long stretches cut."""
    pieces = []
    for changed, positions in groupby(range(result._length), result._changed.__contains__):
        text = result._between.join(
            tokens[j] for j in positions if result._words[j] != "BOS" or changed
        )
        if len(text) > 3 * _CONTEXT:
            text = f"{text[:_CONTEXT]} … {text[-_CONTEXT:]}"
        if changed:
            pieces.append(f"[{text}]")
        elif text:
            pieces.append(text)
    return result._between.join(pieces)


def closing(result: AboutTarget, *, explain_view: bool = True, claim: str = "") -> Iterator[Block]:
    """`explain_view` is false where saying whether MLPs are steps would not help to read the table."""
    if result.contrast:
        method = (
            "Values are exact shares of the difference, not what patching each path would give."
        )
    else:
        held = HELD if result._has_mlps else "attention patterns and norm divisors"
        method = f"Values are exact, with {held} held fixed: a frozen run."
    if result._has_mlps and (explain_view or result.mlp == "source"):
        method += f" {_VIEWS[result.mlp]}"
    yield note(f"{method} {claim}".rstrip())
    yield from map(_dictionary_line, result.dictionaries)
    yield from notes_of(result)


def _dictionary_line(facts: DictionaryFacts) -> Line:
    layer = facts["layer"]
    what = (
        f"L{layer}F* are the {facts['features']:,} features of {facts['name']} ({facts['active']:,} "
        f"active), which stand in for {facts['site']}."
    )
    if facts["error"] is None:
        return Line(f"{what} No path to this target starts at them.")
    return Line(
        f"{what} What they fail to reconstruct is L{layer}error: {facts['unexplained']:.0%} of the "
        f"variance (measured), and {facts['error']:+.3f} of the target (exact)."
    )


def labelled(table: Table, rows: Sequence[Row]) -> Table:
    """With a column for the labels of features, if any of its first rows has one."""
    if not any(row.get("label") for row in rows):
        return table
    return table.with_column("label", [label_cell(row.get("label")) for row in rows])


def with_patterns(table: Table, rows: Sequence[Row]) -> Table:
    """With a column for the patterns of its first rows, unless their names are those patterns."""
    if all(row["pattern"] == row.name for row in rows):
        return table
    return table.with_column("pattern that sums to it", [row["pattern"] for row in rows])


def label_cell(label: str | None) -> str:
    return "" if label is None else quote(label if len(label) <= _LABEL else f"{label[:_LABEL]}…")


def notes_of(result: AboutModel) -> Iterator[Block]:
    return (Line(f"Note: {text}") for text in result.notes)


def totals(result: AboutTarget | AttentionMargin, rest: str | None = None) -> list[list[Cell]]:
    """The last lines of a table whose first column is the value. `rest` says what is not listed."""
    lines: list[list[Cell]] = [
        [result.constant, CONSTANT],
        [result.total, "total (measured)"],
        [Figure(result.error, ".0e"), ERROR],
    ]
    if isinstance(result, AboutTarget) and result.contrast:
        lines[:2] = [[result.total, "total: the difference (measured)"]]
    elif (capped := getattr(result, "capped", None)) is not None:
        lines[1][1] = "total, before the softcap (measured)"
        lines.append([capped, "after the softcap (measured)"])
    return lines if rest is None else [[result.rest, f"rest: {rest}"], *lines]


def left_out(rows: Sequence[Row], shown: Sequence[Row], what: str) -> list[list[Cell]]:
    """A line for the rows that are not shown, if there are any."""
    value = sum(row.value for row in rows) - sum(row.value for row in shown)
    return [[value, f"{len(rows) - len(shown):,} {what}"]] if len(shown) < len(rows) else []


def pushed(up: Sequence[Row], down: Sequence[Row]) -> Iterator[Block]:
    for way, rows in (("up", up), ("down", down)):
        yield Line([f"It pushes {way} most:", *(quote(row.name) for row in rows)])


def tokens_of(rows: Sequence[Row]) -> str:
    return " ".join(quote(row.name) for row in rows)
