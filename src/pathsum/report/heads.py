"""Tables of heads: how they compose, and what each one does."""

from collections.abc import Iterator, Sequence

from pathsum.circuits.induction import INDUCTION_HEAD, SCORES, behaviour
from pathsum.frozen.units import Unit
from pathsum.model.loading import Loaded
from pathsum.report.blocks import Block, Cell, Figure, Table, heading, note
from pathsum.report.result import Result, Row
from pathsum.report.subject import about, notes_of
from pathsum.weights.composition import KINDS, baseline, composition
from pathsum.weights.copying import eigenvalue_scores, sampled_own_ranks

SORTS = (*SCORES, "copying", "own_rank", "name")
_SHOWN = 20


def compose_result(
    model: Loaded, head: Unit | None, kinds: Sequence[str], top: int | None
) -> Result:
    chance = baseline(model.weights)
    found = [
        (score, KINDS[kind], Unit("head", first, writer), Unit("head", second, reader))
        for (first, second), scores in composition(
            model.weights, head.layer if head else None
        ).items()
        for writer, by_kind in enumerate(scores.tolist())
        for kind in map(KINDS.index, kinds)
        for reader, score in enumerate(by_kind[kind])
    ]
    ranked = sorted(
        (pair for pair in found if head in (None, *pair[2:])), key=lambda pair: -pair[0]
    )
    rows = [
        Row(
            f"{a} -> {b}:{kind}",
            score,
            kind=kind,
            earlier=str(a),
            later=str(b),
            adjusted=score - chance,
        )
        for score, kind, a, b in ranked[:top]
    ]

    def show(result: Result) -> Iterator[Block]:
        shown = result.rows[: top or _SHOWN]
        among = f" with {head}" if head else ""
        yield heading(f"The {len(shown)} largest of {len(ranked):,} composition scores{among}")
        lines: list[list[Cell]] = [
            [Figure(r.value, ".4f"), Figure(r.adjusted, "+.4f"), r.kind, r.earlier, r.later]
            for r in shown
        ]
        yield Table(["score", "less baseline", "kind", "earlier", "later"], lines)
        yield note(
            f"Exact, from the weights alone. Random matrices would score {chance:.4f}. Norms' gains "
            "are folded in; their divisors, and any rotary turn, are left out."
        )
        yield from notes_of(result)

    return Result(rows, about(model) | {"baseline": chance}, show)


def heads_result(model: Loaded, sort: str, top: int | None, seed: int) -> Result:
    weights, tokens = model.weights, model.vocabulary.size
    seen = behaviour(weights, model.vocabulary, seed)
    copying, ranks = eigenvalue_scores(weights, tokens), sampled_own_ranks(weights, tokens, seed)
    rows = []
    for layer, scores in enumerate(seen.scores):
        for index, looks in enumerate(scores.T.tolist()):
            head = Unit("head", layer, index)
            feeder, margin = seen.feeders.get(head, (None, None))
            numbers = dict(zip(SCORES, looks, strict=True))
            numbers |= {"copying": copying[layer][index], "own_rank": ranks[layer][index]}
            fed = {"fed_by": feeder and str(feeder), "fed_margin": margin}
            rows.append(Row(str(head), numbers.get(sort, looks[0]), **numbers, **fed))
    if sort != "name":
        rows.sort(key=lambda row: row.value, reverse=sort != "own_rank")

    def show(result: Result) -> Iterator[Block]:
        shown = result.rows[: top or (None if sort == "name" else _SHOWN)]
        yield heading(f"{len(shown)} of the {len(rows)} heads of {model.name}, by {sort}")
        lines: list[list[Cell]] = [
            [
                row.name,
                *(Figure(row[score], ".2f") for score in SCORES),
                row.copying,
                Figure(row.own_rank, ".1%"),
                row.fed_by and f"{row.fed_by} ({row.fed_margin:+.1f})",
            ]
            for row in shown
        ]
        yield Table(["head", *SCORES, "copying", "own_rank", "keys fed by"], lines)
        yield note(
            f"The first three are mean attention, measured on {seen.period} random tokens repeated "
            "once. Copying is the OV table's eigenvalue score (exact, plain embedding). Own_rank is "
            "the share of tokens that a head pushes up more than the one it reads (estimated). From "
            f"an induction score of {INDUCTION_HEAD}, the head that adds most to the keys' "
            "margin is named."
        )
        yield from notes_of(result)

    return Result(rows[:top], about(model) | {"sort": sort, "seed": seed}, show)
