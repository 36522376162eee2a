"""Interventions as rows: what the direct edge suggests, what the frozen run does, and what happens."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from jaxtyping import Float
from torch import Tensor

from pathsum.circuits.sites import Site
from pathsum.datasets.means import Mean
from pathsum.report.blocks import Block, Cell, Table, heading, note
from pathsum.report.result import Result, Row
from pathsum.report.runs import many_opening, skipped_lines
from pathsum.report.splits import largest_rows
from pathsum.report.subject import notes_of

WITH = {"zero": "zeros", "mean": "their means", "contrast": "their values on the contrast"}
_SHOWN = 20


def patch_result(
    facts: dict[str, Any],
    sites: Sequence[Site],
    changes: Float[Tensor, "site kind prompt"],
    *,
    ranked: bool,
) -> Result:
    rows = []
    for site, (direct, frozen, measured) in zip(sites, changes, strict=True):
        mean = Mean(len(measured), float(measured.sum()), float(measured.square().sum()))
        value, interval = mean.over(mean.count)
        straight = None if math.isnan(direct[0]) else float(direct.mean())
        others = {"frozen": float(frozen.mean()), "direct": straight, "interval": interval}
        rows.append(Row(site.name, value, after=facts["total"] + value, **others))
    if ranked:
        rows.sort(key=lambda row: -abs(row.value))

    def show(result: Result) -> Iterator[Block]:
        yield from many_opening(result)
        yield heading(
            f"What is left of {result.total:+.3f} when these are replaced by {WITH[result.ablation]}"
        )
        shown = largest_rows(rows, _SHOWN if ranked else None)
        lines: list[list[Cell]] = [
            [
                r.name,
                None if r.direct is None else result.total + r.direct,
                result.total + r.frozen,
                r.after,
                r.value,
            ]
            for r in shown
        ]
        yield Table(["site", "direct", "frozen", "measured", "measured change"], lines)
        if len(shown) < len(rows):
            yield note(f"These are the largest of {len(rows):,}. --json has them all.")
        yield note(
            "Direct takes off only what goes straight to the logit. Frozen follows every path, with "
            "attention patterns, norm divisors and MLP gates held; both are exact sums. Measured is "
            "the real model, which is free to make up for the loss."
        )
        yield from skipped_lines(result)
        yield from notes_of(result)

    return Result(rows, facts, show)
