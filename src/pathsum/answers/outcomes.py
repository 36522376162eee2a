"""The rows that a run stores for each prompt of a batch, with positions aligned across prompts."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pathsum.answers.about import contrast_tokens
from pathsum.answers.families import rest_of
from pathsum.answers.row_patterns import any_source
from pathsum.answers.splits import Group, through_any
from pathsum.datasets.run_format import CONTRAST, END, REST, SPLIT, SUM, TOP
from pathsum.linearised.cases import ANSWER, Case
from pathsum.linearised.targets import exact
from pathsum.linearised.units import PositionName, Unit
from pathsum.paths.sets import PathSet
from pathsum.paths.splits import MEMBER_KEYS, OWN_POSITION, split
from pathsum.paths.terms import terms
from pathsum.paths.through import Members, from_each_source

# A question and a name, and the value.
Rows = dict[tuple[str, str], float]


class Answered(NamedTuple):
    error: float | None
    rows: list[tuple[str, str, float | None]]


def answer_each(
    paths: PathSet, matching: str | None, by: tuple[str, ...], sums: Sequence[str], top: int | None
) -> Iterator[Answered]:
    """A split, some sums and the largest paths. `rest` is that of the first of these."""
    run, matched = paths.run, paths.matching(matching)
    wholes = run.target.totals - run.target.constants
    tables: list[Rows] = [defaultdict(float) for _ in run.cases]
    # The error costs a pass, which would double a plain split's. There, one prompt a batch has it.
    plain = by == ("head",) and not (sums or top or matching or run.target.attending or run.codes)
    all_paths = wholes if plain else paths.sums
    rests: list[Tensor | None] = []
    if by and by[0] in MEMBER_KEYS:
        rests.append(all_paths - _split_by_member(matched, by, tables))
    elif by:
        rests.append(all_paths - _split(matched, by, tables))
    if sums:
        families = list(map(paths.matching, sums))
        for text, family in zip(sums, families, strict=True):
            for rows, value in zip(tables, family.sums.tolist(), strict=True):
                rows[SUM, text] = value
        rests.append(None if by else rest_of(families))
    if top:
        rests.append(all_paths - _largest(matched, top, tables))
    for shares in from_each_source(paths, ("error",)) if run.codes else ():
        for rows, value in zip(tables, shares.values.sum((1, 2)).tolist(), strict=True):
            rows[SUM, f"{Unit(shares.kind, shares.layer)} > ..."] = value
    errors: list[float | None] = (wholes - all_paths).tolist()
    if plain:
        errors = [float(wholes[0] - paths.only(0).sums), *[None] * len(errors[1:])]
    for prompt, (rows, error) in enumerate(zip(tables, errors, strict=True)):
        if rests[0] is not None:
            rows[REST, REST] = float(rests[0][prompt])
        listed: list[tuple[str, str, float | None]] = [(*key, value) for key, value in rows.items()]
        if run.target.ends is not None:
            on_prompt, on_contrast = run.target.ends[:, prompt].tolist()
            listed += [(END, "prompt", on_prompt), (END, "contrast", on_contrast)]
            between = "" if run.model.vocabulary.reads_text else " "
            tokens = contrast_tokens(run.only(prompt)) or []
            listed.append((CONTRAST, between.join(tokens[run.cases[prompt].has_bos :]), None))
        yield Answered(error, listed)


def _split(paths: PathSet, by: tuple[str, ...], tables: list[Rows]) -> Tensor:
    """Adds the rows, and gives the sum of the paths in them. So does `_largest`."""
    run, source = paths.run, any_source(paths.run)
    if by == ("path",):
        found = terms(paths).items()
        sums = {(term,): exact(x * run.target.covectors).sum((1, 2)).numpy() for term, x in found}
        groups = {Group(by, parts, source): values for parts, values in sums.items()}
    else:
        groups = {Group(by, parts, source): values for parts, values in split(paths, by).items()}
    aligners = [aligner_of(case) if "token" in by else None for case in run.cases]
    for group, values in groups.items():
        name = str(group)
        for rows, aligner, value in zip(tables, aligners, values.tolist(), strict=True):
            # A position may be changed in one prompt of the batch and not in another.
            if value or not (aligner and run.contrasted):
                rows[SPLIT, group.spelt(aligner) if aligner else name] += value
    if "through" in by:
        return through_any(paths, None)
    return run.target.totals.new_tensor(sum(groups.values()))


def _split_by_member(paths: PathSet, by: tuple[str, ...], tables: list[Rows]) -> Tensor:
    """A row is stored for each neuron, and for each feature that is active."""
    run, members = paths.run, Members(paths, by[0])
    aligners = [aligner_of(case) if OWN_POSITION in by else None for case in run.cases]
    for kind, layer, numbers, values in members.blocks:
        names = [str(Unit(kind, layer, number)) for number in numbers.tolist()]
        by_prompt = values if OWN_POSITION in by else values.sum(1, keepdim=True)
        for rows, aligner, own in zip(tables, aligners, by_prompt, strict=True):
            for (row, column), value in zip(
                own.nonzero().tolist(), own[own != 0].tolist(), strict=True
            ):
                at = f"@{aligner(run.positions[row])}" if aligner else ""
                rows[SPLIT, names[column] + at] += value
    return members.paths_in(
        [torch.ones_like(block.values, dtype=torch.bool) for block in members.blocks]
    )


def _largest(paths: PathSet, top: int, tables: list[Rows]) -> Tensor:
    listed = []
    for prompt, (case, rows) in enumerate(zip(paths.run.cases, tables, strict=True)):
        aligner, found = aligner_of(case), paths.only(prompt).largest(top, prove=None).paths
        for path, value, _ in found:
            rows[TOP, path.spelt(aligner)] += value
        listed.append(sum(path.value for path in found))
    return paths.run.target.totals.new_tensor(listed)


def aligner_of(case: Case) -> PositionName:
    """Positions by name where they have one, and else from the end. Position 0 stays itself.

    Positions that share a name, as those of a span do, have their values added up.
    """
    prompt = case.written or case
    names = dict.fromkeys(range(len(prompt.ids), len(case.ids)), ANSWER.name)
    for name, positions in prompt.named.items():
        names = dict.fromkeys(positions, name) | names
    names.setdefault(0, "0")
    return lambda position: names.get(position, position - len(prompt.ids))
