"""A survey of heads: how they compose, what they copy, and which look back in a set way.

Those last are found on random tokens that are then repeated.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from pathsum.asking import arguments
from pathsum.draw.blocks import Cell, Formatted, TextBlock, TextTable, heading, note
from pathsum.draw.figures import Axis, Chart, GridCell, Panels
from pathsum.errors import PathsumError, check_choice, check_count
from pathsum.linear.margins import Margin
from pathsum.linear.run import LinearRun, freeze
from pathsum.model.cases import Case
from pathsum.model.loading import Loaded
from pathsum.model.units import QKV, Edge, Unit
from pathsum.paths.sets import PathSet
from pathsum.paths.splits import last_writers
from pathsum.questions.about import AboutModel
from pathsum.questions.result import FigureKind, Row
from pathsum.weights.scores import baseline, composition, eigenvalue_scores, sampled_own_ranks

SCORES = ("induction", "previous", "duplicate")
SORTS = (*SCORES, "copying", "own_rank", "name")
INDUCTION_HEAD = 0.4
_SEQUENCES, _LONGEST = 4, 50
_PLACES = 6
_SHOWN = 20


def compose(
    model: Loaded, head: str | None = None, *, kind: str | None = None, top: int | None = None
) -> "Composition":
    """Composition scores, largest first: of all pairs of heads or those with `head` in them.

    `kind` keeps to "Q", "K" or "V". Each row's `adjusted` has the random baseline taken off.
    """
    kinds = QKV if kind is None else (str(kind).upper(),)
    check_choice("kind of composition", kinds[0], QKV)
    arguments.check_top(top)
    if len(model.weights.attention_layers) < 2:
        raise PathsumError(
            "Heads compose across layers of attention, and this model has fewer than two."
        )
    unit = None if head is None else arguments.head(model, head)
    if unit:
        model.weights.attention(unit.layer)  # refuses a head that has no such matrices
    return Composition(model, unit, kinds, top)


def heads(
    model: Loaded, sort: str = "induction", *, top: int | None = None, seed: int = 0
) -> "Heads":
    """Scores of every head, sorted by one of them.

    "induction", "previous" and "duplicate" are where it looks in repeated random tokens.
    "copying" and "own_rank" are how far its weights favour the token that it reads.
    """
    check_choice("column to sort by", sort, SORTS)
    check_count("seed", seed, 2**32, least=0)
    arguments.check_top(top)
    return Heads(model, sort, top, seed)


@dataclass(frozen=True)
class Behaviour:
    """`feeders` gives, for each induction head, the head that adds most to its keys' margin."""

    scores: dict[int, Float[Tensor, "score head"]]  # by layer
    feeders: dict[Unit, tuple[Unit, float]]
    period: int


def behaviour(model: Loaded, seed: int) -> Behaviour:
    weights, vocabulary = model.weights, model.vocabulary
    start = [] if vocabulary.bos is None else [vocabulary.bos]
    period = min(_LONGEST, (weights.context - len(start)) // 2, vocabulary.size - len(start))
    if period < 2:
        raise PathsumError("This model has too few tokens or positions for a repeated sequence.")
    random = torch.Generator("cpu").manual_seed(seed)
    runs = []
    for _ in range(_SEQUENCES):
        shuffled = torch.randperm(vocabulary.size, generator=random, device="cpu").tolist()
        ids = [token for token in shuffled[: period + 1] if token not in start][:period]
        # Only its attention is read, so any target will do.
        case = Case((*start, *ids, *ids), (), position=0, target=(0,), view="source")
        run = freeze(model, [case])
        layers = map(run.trace.attention, weights.attention_layers)
        runs.append([_scores(layer.pattern[0], period) for layer in layers])
    means = (torch.stack(layer).mean(0) for layer in zip(*runs, strict=True))
    scores = dict(zip(weights.attention_layers, means, strict=True))
    induction_heads = [
        Unit("head", layer, head)
        for layer, attention in weights.attention_layers.items()
        if attention.layer_read(layer, "K")
        for head in (scores[layer][0] >= INDUCTION_HEAD).nonzero()[:, 0].tolist()
        if head not in dict(attention.given)
    ]
    return Behaviour(scores, {head: _feeder(run, head, period) for head in induction_heads}, period)


def _scores(pattern: Float[Tensor, "head pos pos"], period: int) -> Float[Tensor, "score head"]:
    """Mean attention at a set distance: in the second copy, or for `previous`, in both."""
    looks = [(period - 1, period), (1, 2 * period - 1), (period, period)]
    return torch.stack([pattern.diagonal(-back, 1, 2)[:, -last:].mean(-1) for back, last in looks])


def _feeder(run: LinearRun, head: Unit, period: int) -> tuple[Unit, float]:
    # The places where it looks most as an induction head should.
    pattern = run.trace.attention(head.layer).pattern[0, head.number]
    places = pattern.diagonal(1 - period)[-period:].topk(min(_PLACES, period)).indices
    margins: Counter[Unit] = Counter()
    for to in (places + run.length - period).tolist():
        target = Margin(run, head, to, to - period + 1).target("K")
        writers = last_writers(PathSet(run.aimed_at(target)))
        margins.update({unit: value for unit, value in writers.items() if unit.kind == "head"})
    feeder, margin = margins.most_common(1)[0]
    return feeder, margin / len(places)


def _only_attention(model: Loaded) -> list[str]:
    if len(model.weights.attention_layers) == len(model.weights.blocks):
        return []
    return [
        "Gated DeltaNet heads have no pattern and no QK or OV matrix, so they have no scores here."
    ]


class CompositionRow(Row):
    kind: str
    earlier: str
    later: str
    adjusted: float
    _item: Edge


class Composition(AboutModel[CompositionRow]):
    def __init__(
        self, model: Loaded, head: Unit | None, ports: Sequence[str], top: int | None
    ) -> None:
        by_layers = composition(model.weights, head.layer if head else None)
        found = [
            (score, Edge(Unit("head", first, writer), Unit("head", second, reader, port)))
            for (first, second), scores in by_layers.items()
            for writer, by_port in enumerate(scores.tolist())
            for port in ports
            if first < model.weights.attention(second).layer_read(second, port)
            for reader, score in enumerate(by_port[QKV.index(port)])
        ]
        if head:
            found = [(score, edge) for score, edge in found if head in (end.whole for end in edge)]
        chance, rows = baseline(model.weights), []
        for score, edge in sorted(found, key=lambda pair: -pair[0])[:top]:
            ends = {"earlier": str(edge.sender), "later": str(edge.receiver.whole)}
            port = edge.receiver.port
            rows.append(CompositionRow(edge, score, kind=port, **ends, adjusted=score - chance))
        super().__init__(model, rows, _only_attention(model))
        self.baseline = chance
        self._head, self._top, self._scored = head, top, len(found)

    def _blocks(self) -> Iterator[TextBlock]:
        shown = self[: self._top or _SHOWN]
        among = f" with {self._head}" if self._head else ""
        yield heading(f"The {len(shown)} largest of {self._scored:,} composition scores{among}")
        lines: list[list[Cell]] = [
            [Formatted(r.value, ".4f"), Formatted(r.adjusted, "+.4f"), r.kind, r.earlier, r.later]
            for r in shown
        ]
        yield TextTable(["score", "less baseline", "kind", "earlier", "later"], lines)
        yield note(
            "A score is how much of what the earlier head writes is read by the later one's query, keys "
            f"or values. The baseline, {self.baseline:.4f}, is what random matrices score. Scores are "
            "exact, from the weights alone, with norms' gains but no norm divisors or rotary embeddings."
        )
        yield from self._note_lines()

    def _measure(self) -> str:
        return "composition score"

    def _figures(self) -> dict[str, FigureKind]:
        return {"composition": FigureKind(self._panels), **super()._figures()}

    def _panels(self) -> Chart:
        names = list(map(str, sorted({end.whole for row in self for end in row._item})))
        index = {name: number for number, name in enumerate(names)}
        scores: dict[str, dict[GridCell, float]] = {port: {} for port in QKV}
        for row in self:
            scores[row.kind][index[row.earlier], index[row.later]] = row.adjusted
        return Panels(
            panels={f"{port}-composition": values for port, values in scores.items() if values},
            rows=Axis("earlier head", names),
            columns=Axis("later head", names),
            measure="score less baseline",
        )


class HeadRow(Row):
    induction: float
    previous: float
    duplicate: float
    copying: float
    own_rank: float
    fed_by: str | None
    fed_margin: float | None


class Heads(AboutModel[HeadRow]):
    def __init__(self, model: Loaded, sort: str, top: int | None, seed: int) -> None:
        weights, tokens, seen = model.weights, model.vocabulary.size, behaviour(model, seed)
        copying, ranks = (
            eigenvalue_scores(weights, tokens),
            sampled_own_ranks(weights, tokens, seed),
        )
        rows = []
        for layer, scores in seen.scores.items():
            for index, attention in enumerate(scores.T.tolist()):
                head = Unit("head", layer, index)
                feeder, margin = seen.feeders.get(head, (None, None))
                numbers = dict(zip(SCORES, attention, strict=True))
                numbers |= {"copying": copying[layer][index], "own_rank": ranks[layer][index]}
                fed = {"fed_by": feeder and str(feeder), "fed_margin": margin}
                rows.append(HeadRow(head, numbers.get(sort, attention[0]), **numbers, **fed))
        if sort != "name":
            rows.sort(key=lambda row: row.value, reverse=sort != "own_rank")
        super().__init__(model, rows[:top], _only_attention(model))
        self.sort = sort
        self.seed = seed
        self._top, self._scored = top, len(rows)
        self._period = seen.period

    def _blocks(self) -> Iterator[TextBlock]:
        shown = self[: self._top or (None if self.sort == "name" else _SHOWN)]
        yield heading(f"{len(shown)} of the {self._scored} heads of {self.model}, by {self.sort}")
        lines: list[list[Cell]] = []
        for row in shown:
            attention = [
                Formatted(score, ".2f") for score in (row.induction, row.previous, row.duplicate)
            ]
            fed = row.fed_by and f"{row.fed_by} ({row.fed_margin:+.1f})"
            lines.append([row.name, *attention, row.copying, Formatted(row.own_rank, ".1%"), fed])
        scores = ["induction", "previous", "duplicate", "copying", "own_rank"]
        yield TextTable(["head", *scores, "keys fed by"], lines)
        yield note(
            f"The first three are measured on {self._period} random tokens, repeated once: mean "
            "attention to the token after an earlier copy, to the previous token, and to an "
            "earlier copy. Copying nears 1 if a head raises the token that it reads (exact, from "
            "its OV eigenvalues). Own_rank is the share of tokens that it raises more than that "
            f"one (estimated). For an induction score of {INDUCTION_HEAD} or more, the last column "
            "has the head that adds most to the key that it finds."
        )
        yield from self._note_lines()

    def _measure(self) -> str:
        return "induction" if self.sort == "name" else self.sort
