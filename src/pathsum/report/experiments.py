"""Patches and circuits."""

from collections.abc import Iterator

from pathsum.answers.circuits import FoundCircuit, LocatedRow
from pathsum.answers.experiments import AboutExperiment, Patches
from pathsum.answers.neurons import FoundNeurons
from pathsum.answers.result import largest_rows
from pathsum.report.blocks import Block, Cell, Figure, Line, Table, heading, note
from pathsum.report.lines import HELD, answers_line, blocks_of, labelled, notes_of, token_line
from pathsum.report.runs import INTERVAL, first_row, interval_text, skipped_lines, target_of
from pathsum.text import plural, quote

_REPLACEMENTS = {
    "zero": "zeros",
    "mean": "its mean",
    "contrast": "its value on the contrast",
    "set": "the vector",
    "add": "itself plus the vector",
    "remove": "itself less its part along the vector",
    "noise": "itself plus noise",
}
_OTHERS_HOLD = {"zero": "zeros", "mean": "their means", "contrast": "their values on the contrast"}
REVERSED = (
    "Reversed: the contrast is what is run and patched, and the prompt stands in as its contrast."
)
_PATCHES_SHOWN, _CIRCUIT_SHOWN = 20, 15


@blocks_of.register
def _patches(result: Patches) -> Iterator[Block]:
    yield from _opening(result)
    if result.reverse:
        yield Line(REVERSED)
    total = result.total
    replacement = _REPLACEMENTS[result.ablation]
    if result.reverse and result.ablation == "contrast":
        replacement = "its value on the prompt"
    done = [f"replaced by {replacement}"] if result._replaces else []
    if result._blocks:
        done.append("blocked")
    yield heading(f"The target, {total:+.3f} untouched, when each of these is {', or '.join(done)}")
    shown = largest_rows(result.rows, _PATCHES_SHOWN if result._ranked else None)
    lines: list[list[Cell]] = []
    for row in shown:
        direct = None if row.direct is None else total + row.direct
        lines.append([row.name, direct, total + row.frozen, row.after, row.value])
    headers = ["site", "direct", "frozen", "measured", "measured change"]
    if result.prompts > 1:
        headers.append(INTERVAL)
        lines = [
            [*line, interval_text(row.interval)] for line, row in zip(lines, shown, strict=True)
        ]
    yield labelled(Table(headers, lines), shown)
    if result.generated:
        yield heading(
            "How the first prompt continues, always taking the likeliest token (measured)"
        )
        lines = [["no intervention", quote(result.generated[0])]]
        lines += [[row.name, quote(row.generated[0])] for row in shown if row.generated]
        yield Table(["site", "text"], lines)
    if len(shown) < len(result):
        yield note(f"These are the largest of {len(result):,}. The JSON has them all.")
    yield note(
        "Measured is the real model, where later layers may make up for the change. The other two are "
        "exact sums of paths. Direct counts only what goes straight to the logit. Frozen counts every "
        f"path, with {HELD} held, so it misses any change in where a head looks."
    )
    if result._input_without_biases:
        yield note(
            "Here input is the embeddings alone. In `sum` and `explain` it has the biases too."
        )
    yield from skipped_lines(result.skipped)
    yield from notes_of(result)


@blocks_of.register
def _circuit(result: FoundCircuit) -> Iterator[Block]:
    yield from _opening(result)
    heads, mlps = ([row for row in rows if row.in_circuit] for rows in (result.rows, result.mlps))
    yield heading(
        f"A circuit of {plural(len(result.edges), 'edge')}, between {plural(len(heads), 'head')} "
        f"and {plural(len(mlps), 'MLP')}"
    )
    yield Line(
        f"Measured on the real model, with all other edges set to {_OTHERS_HOLD[result.ablation]}:"
    )
    yield _faithfulness(result)
    lines: list[list[Cell]] = [
        [result.total, "the whole model (measured)"],
        [result.kept, "the circuit (measured)"],
        [result.empty, "no edges (measured)"],
    ]
    yield Table(["target", "with"], lines)
    if result.path_share is not None:
        yield Line(
            f"Paths wholly within the circuit carry {result.path_share:z.1%} of the difference (exact)."
        )
    if len(result.curve) > 1:
        yield heading("The sizes tried, on the prompts that chose the circuit (measured)")
        lines = [
            [t["edges"], Figure(t["faithfulness"], "z.1%"), Figure(t["kl"], ".3f")]
            for t in result.curve
        ]
        yield Table(["edges", "faithfulness", "KL"], lines)
    label = result._label
    yield heading(f"Its strongest heads ({label})")
    lines, edges = [], [edge._item for edge in result.edges]
    for head in heads[:_CIRCUIT_SHOWN]:
        feeds = [str(receiver) for sender, receiver in edges if sender == head._item][:4]
        lines.append(
            [Figure(head.value, ".3f"), head.effect, head.name, _at(head), " ".join(feeds)]
        )
    yield Table(["strength", "effect", "head", "at", "feeds"], lines)
    yield heading(f"Its strongest edges ({label})")
    lines = [[edge.value, edge.name, _at(edge)] for edge in result.edges[:_CIRCUIT_SHOWN]]
    yield Table(["effect", "edge", "at"], lines)
    effect = "the sum of all paths that take it" if label == "exact" else "estimated from gradients"
    yield note(
        "Faithfulness is how far the target gets from its value with no edges (0%) to the whole "
        "model's (100%). Over 100% is a miss too. KL is the distance from the whole model's prediction."
    )
    yield note(
        f"An edge is what one head or MLP reads of another, and its effect is {effect}. A head's effect "
        "is the sum over its outgoing edges, and its strength their norm. The JSON has them all."
    )
    yield from skipped_lines(result.skipped)
    yield from notes_of(result)


@blocks_of.register
def _neurons(result: FoundNeurons) -> Iterator[Block]:
    yield from _opening(result)
    yield heading(f"{len(result):,} of the model's {result.neurons:,} neurons")
    judges = (
        f"{plural(result.held_out, 'prompt')} held out" if result.held_out else "the same prompts"
    )
    yield Line(
        f"Measured on the real model, on {judges}. The target is {result.total:+.3f}, and "
        f"{result.empty:+.3f} with all neurons set to {_OTHERS_HOLD[result.ablation]}."
    )
    lines: list[list[Cell]] = []
    for size in result.curve:
        kept = Figure(size["faithfulness"], "z.1%"), _share_interval(size["interval"])
        lines.append(
            [size["neurons"], *kept, Figure(size["kl"], ".3f"), Figure(size["lost"], "z.1%")]
        )
    headers = ["neurons", "faithfulness", INTERVAL, "KL", "lost without them"]
    yield Table(headers, lines, [[0, Figure(0, ".1%"), "", Figure(result.empty_kl, ".3f")]])
    yield heading("The top neurons: all paths through each, as a mean over the prompts (exact)")
    lines = [[row.value, row.name, _at(row)] for row in result.rows[:_CIRCUIT_SHOWN]]
    yield Table(["value", "neuron", "mostly at"], lines)
    yield note(
        "Faithfulness is the share of the gap between those two targets that comes back when only these "
        "neurons keep their own values. Over 100% is a miss too. Lost without them is the share that "
        "goes when only they are replaced. Heads are left alone. The ranking may favour neurons that "
        "help the target over those that work against it. The JSON has every neuron."
    )
    yield from skipped_lines(result.skipped)
    yield from notes_of(result)


def _share_interval(interval: list[float] | None) -> str:
    return "" if interval is None else f"{interval[0]:z.1%} to {interval[1]:z.1%}"


def _faithfulness(result: FoundCircuit) -> Table:
    def line(
        name: str, share: float | None, interval: list[float] | None, *kls: float
    ) -> list[Cell]:
        shown = "undefined" if share is None else Figure(share, "z.1%")
        spread = [_share_interval(interval)] if many else []
        return [name, shown, *spread, *(Figure(kl, ".3f") for kl in kls)]

    many = result.prompts > 1
    everything = f"all {result.prompts:,}" if many else "this one"
    lines = [line(everything, result.faithfulness, result.interval, result.kl, result.empty_kl)]
    if held := result.held_out:
        figures = held["faithfulness"], held["interval"], held["kl"], held["empty_kl"]
        lines.insert(0, line(f"{held['prompts']:,} held out", *figures))
    interval = [INTERVAL] if many else []
    return Table(["prompts", "faithfulness", *interval, "KL", "KL with no edges"], lines)


def _opening(result: AboutExperiment) -> Iterator[Block]:
    if result.prompts > 1:
        yield from first_row(result)
    else:
        yield token_line(result.tokens)
        yield from answers_line(result._length, len(result.tokens))
        yield Line(f"{result.model}. Target: {target_of(result.first, result.metric)}.")


def _at(row: LocatedRow) -> str:
    return str(row.position) if row.token is None else f"{row.position}:{quote(row.token)}"
