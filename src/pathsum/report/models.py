"""A model as it was read, and tables of its heads."""

from collections.abc import Iterator

from pathsum.answers.heads import Composition, Heads
from pathsum.answers.info import Info
from pathsum.report.blocks import Block, Cell, Figure, Table, heading, note
from pathsum.report.lines import blocks_of, notes_of
from pathsum.text import big_number, byte_size, plural, quote

_SHOWN = 20


@blocks_of.register
def _info(info: Info) -> Iterator[Block]:
    yield heading(info.model + (f" at {info.revision[:12]}" if info.revision else ""))
    padding = info.vocabulary_rows - info.vocabulary
    padded = f", and {padding} rows of padding" if padding else ""
    sharing = f", sharing {info.kv_heads} keys and values" if info.kv_heads < info.heads else ""
    parallel = ", in parallel with attention" if info.parallel else ""
    stored = f"stored as {', '.join(info.stored)}" if info.stored else "not downloaded yet"
    described = {
        "family": info.family,
        "weights": f"{info.parameters:,} parameters, {stored}; computed in {info.dtype}",
        "stream": f"{plural(info.layers, 'layer')}, {info.width:,} wide; norm: {info.norm}",
        "attention": f"{plural(info.heads, 'head')} of width {info.head_width}{sharing}",
        "MLPs": ("; ".join(info.mlps) or "none") + parallel,
        "positions": f"{', '.join(info.positions) or 'none'}; up to {info.context:,} tokens",
        "tokens": f"{info.vocabulary:,}{padded}",
        "BOS": "none" if info.bos is None else quote(info.bos),
        "memory": f"{byte_size(info.weights_bytes)} for the weights, and "
        f"{byte_size(info.run_bytes)} for a run of {info.length:,} tokens (estimated)",
    }
    yield Table(["trait", "as read"], list(described.items()))
    yield heading(f"Paths to the last of {plural(info.length, 'token')} (exact)")
    counts = [[row.name, big_number(row.value), big_number(row.terms)] for row in info]
    yield Table(["mlp", "paths", "terms"], counts)
    yield note(
        "There is a row for each choice of `mlp=`: MLPs are inside a path's value (carry), start paths "
        "(source), or are listed as steps (step). A term is all paths with the same steps."
    )
    yield from notes_of(info)


@blocks_of.register
def _composition(result: Composition) -> Iterator[Block]:
    shown = result[: result._top or _SHOWN]
    among = f" with {result._head}" if result._head else ""
    yield heading(f"The {len(shown)} largest of {result._scored:,} composition scores{among}")
    lines: list[list[Cell]] = [
        [Figure(r.value, ".4f"), Figure(r.adjusted, "+.4f"), r.kind, r.earlier, r.later]
        for r in shown
    ]
    yield Table(["score", "less baseline", "kind", "earlier", "later"], lines)
    yield note(
        "A score is how much of what the earlier head writes is read by the later one's query, keys "
        f"or values. The baseline, {result.baseline:.4f}, is what random matrices score. Scores are "
        "exact, from the weights alone, with norms' gains but no norm divisors or rotary embeddings."
    )
    yield from notes_of(result)


@blocks_of.register
def _heads(result: Heads) -> Iterator[Block]:
    shown = result[: result._top or (None if result.sort == "name" else _SHOWN)]
    yield heading(f"{len(shown)} of the {result._scored} heads of {result.model}, by {result.sort}")
    lines: list[list[Cell]] = []
    for row in shown:
        attention = [Figure(score, ".2f") for score in (row.induction, row.previous, row.duplicate)]
        fed = row.fed_by and f"{row.fed_by} ({row.fed_margin:+.1f})"
        lines.append([row.name, *attention, row.copying, Figure(row.own_rank, ".1%"), fed])
    scores = ["induction", "previous", "duplicate", "copying", "own_rank"]
    yield Table(["head", *scores, "keys fed by"], lines)
    yield note(
        f"The first three are measured on {result._period} random tokens, repeated once: mean attention "
        "to the token after an earlier copy, to the previous token, and to an earlier copy. Copying "
        "nears 1 if a head raises the token that it reads (exact, from its OV eigenvalues). Own_rank is "
        "the share of tokens that it raises more than that one (estimated). For an induction score of "
        f"{result._least_induction} or more, the last column has the head that adds most to the "
        "key that it finds."
    )
    yield from notes_of(result)
