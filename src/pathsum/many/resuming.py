"""Whether what is stored is this model's, and whole, where the stored options cannot say."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

from pathsum.errors import PathsumError
from pathsum.many.run_format import Outcome, damaged, other_model
from pathsum.text import plural

_RUN_AGAIN = 3
# Another device or batch rounds differently, most of all in a model whose logits are large.
_ROUNDING = 5e-3


def of_these_commits(
    outcomes: Iterable[Outcome], commits: Mapping[str, str | None], place: Path
) -> Iterator[Outcome]:
    """A branch or a tag can move."""
    for outcome in outcomes:
        if (now := commits.get(outcome.revision)) not in (None, outcome.commit):
            moved = f"revision {outcome.revision} was commit {outcome.commit}, and is now {now}"
            raise other_model(place, moved)
        yield outcome


def spot_checked(
    outcomes: Iterable[Outcome],
    total_of: Callable[[int], float] | None,
    place: Path,
    notes: list[str],
) -> Iterator[Outcome]:
    """For a run with no fingerprint. `total_of` runs the prompt of a line again, if that can be."""
    checked, refused = 0, None
    for outcome in outcomes:
        if total_of and outcome.total is not None and checked < _RUN_AGAIN:
            try:
                now = total_of(outcome.line)
            except PathsumError as refusal:
                # Later releases refuse some prompts that format 1 took, so the next is tried.
                refused = refused or f"line {outcome.line} is now refused: {refusal}".rstrip(".")
            else:
                _check_total(outcome.line, outcome.total, now, place)
                checked += 1
        yield outcome
    if refused and not checked:
        raise other_model(place, refused)
    again = f", and {plural(checked, 'prompt')} run again gave the same total" if checked else ""
    notes.append(
        "This run was begun in format 1, which holds only a sample of the weights. That sample "
        f"agrees with this model{again}. The other weights, the config and the tokenizer could not "
        "be checked."
    )


def _check_total(line: int, stored: float, now: float, place: Path) -> None:
    if not math.isclose(now, stored, rel_tol=_ROUNDING, abs_tol=_ROUNDING):
        raise other_model(place, f"line {line} had the total {stored:+.3f}, and now has {now:+.3f}")


def of_every_line(
    outcomes: Iterable[Outcome], wanted: Iterable[tuple[str, int]], place: Path
) -> Iterator[Outcome]:
    """Each revision and line that is wanted must be there once."""
    left = Counter(wanted)
    for outcome in outcomes:
        left[outcome.revision, outcome.line] -= 1
        yield outcome
    if missing := sorted(line for _, line in +left):
        raise damaged(place, f"it lacks {plural(len(missing), 'prompt')}, from line {missing[0]}")
    if extra := sorted(line for _, line in -left):
        raise damaged(place, f"it has rows for line {extra[0]} that are not that prompt's")


def unchecked_rows(place: Path, *, prompts_known: bool) -> str:
    lost = "a lost row" if prompts_known else "a lost prompt, a lost row"
    return (
        f"{place} was stored in format 1, which has no check on each row. Each prompt's rows add up "
        f"as they should, but {lost} or a change that upsets no sum would not show."
    )
