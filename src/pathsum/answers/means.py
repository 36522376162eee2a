"""Many prompts' results as means."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypedDict

from pathsum.answers.about import AboutModel, answer_words, weighted_words
from pathsum.answers.result import Result, Row
from pathsum.datasets.means import Mean, RowMeans, dominance
from pathsum.datasets.run_format import (
    CONTRAST,
    END,
    REST,
    SKIPPED,
    SPLIT,
    SUM,
    TOP,
    Outcome,
    Setting,
)
from pathsum.errors import PathsumError
from pathsum.linearised.cases import Case
from pathsum.model.loading import Loaded
from pathsum.paths.parser import parse_heads, parse_unit
from pathsum.paths.splits import MEMBER_KEYS

_MOST_RECURRING = 1000

# The user's words for features, by layer and number.
Labels = Mapping[int, Mapping[int, str]]


class First(TypedDict):
    """How the first row was read."""

    line: int
    prompt: str
    target: str
    versus: str


class Skip(TypedDict):
    line: int
    cause: str


class Total(TypedDict):
    line: int
    total: float


class MeanRow(Row):
    question: str
    interval: list[float] | None
    prompts: int
    label: str | None  # of the feature that it starts at, if there are dictionaries


class Tally:
    """One revision's outcomes, in whatever order they arrive. It keeps no prompt's rows."""

    def __init__(self) -> None:
        self.commit = ""
        self.means = RowMeans()
        self.total, self.constant, self.error = Mean(), Mean(), 0.0
        self.totals: list[tuple[int, float]] = []
        self.skipped: list[tuple[int, str]] = []
        self.first: Outcome | None = None
        self._copies = Counter[int]()

    def add(self, outcome: Outcome) -> None:
        self.commit = outcome.commit
        if outcome.total is None or outcome.constant is None:
            causes = [cause for question, cause, _ in outcome.rows if question == SKIPPED]
            self.skipped += [(outcome.line, cause) for cause in causes]
            return
        contrasts = (name for question, name, _ in outcome.rows if question == CONTRAST)
        content = hash((outcome.prompt, outcome.target, outcome.versus, *contrasts))
        before = self._copies[content]
        self._copies[content] += 1
        self.total.add(outcome.total, before)
        self.constant.add(outcome.constant, before)
        self.error = max(self.error, outcome.error or 0.0, key=abs)
        self.totals.append((outcome.line, outcome.total))
        if self.first is None or outcome.line < self.first.line:
            self.first = outcome
        self.means.add([row for row in outcome.rows if row[0] != CONTRAST], before)


class Means(AboutModel[MeanRow]):
    # Only a run that was opened has these two.
    finished: bool
    options: dict[str, Any]

    def __init__(
        self, setting: Setting, tally: Tally, notes: Sequence[str], labels: Labels
    ) -> None:
        first, count, by = tally.first, tally.total.count, setting.options["by"]
        if first is None:
            raise no_prompts(tally.skipped)
        rows: dict[str, list[MeanRow]] = defaultdict(list)
        for (question, name), mean in tally.means.items():
            value, interval = mean.over(mean if question == TOP else tally.total)
            item = (
                _stored_head(name)
                if question == SPLIT and len(by) == 1 and by[0] not in MEMBER_KEYS
                else name
            )
            details = {"question": question, "interval": interval, "prompts": mean.count}
            if labels:
                unit = parse_unit(re.split("[@ ]", name)[0])
                known = labels.get(unit.layer, {}) if unit and unit.kind == "feature" else {}
                details["label"] = unit and known.get(unit.number)
            rows[question].append(MeanRow(item, value, **details))
        rows[SPLIT].sort(key=lambda row: (-abs(row.value), row.name))
        rows[TOP].sort(key=lambda row: (-row.prompts, -abs(row.value), row.name))
        # A stored run is opened with no model, so the facts about that come from its setting.
        Result.__init__(self, [*rows[SPLIT], *rows[SUM], *rows[TOP][:_MOST_RECURRING]])
        self.model = setting.model
        self.revision = tally.commit or None
        self.notes = list(notes)
        self.mlp: str = setting.options["mlp"]
        self.metric: str = setting.options.get("metric", "logit")
        self.contrast = next(
            (name for question, name, _ in first.rows if question == CONTRAST), None
        )
        self.ends = [row.value for row in rows[END]] or None
        self.by: list[str] = list(by)
        self._matching = setting.options.get("matching")  # for a figure's caption
        self.prompts = count
        self.first = First(
            line=first.line, prompt=first.prompt, target=first.target, versus=first.versus
        )
        self.total, self.interval = tally.total.over(tally.total)
        self.constant = tally.constant.total / count
        self.rest = rows[REST][0].value if rows[REST] else None
        self.error = tally.error
        self.totals = [Total(line=line, total=total) for line, total in sorted(tally.totals)]
        self.skipped = skips_of(tally.skipped)
        self.notes += dominance(tally.totals, "total")


class Revisions(Means):
    """The last revision's means, with every one's under `results`."""

    def __init__(self, names: Sequence[str], results: Sequence[Means]) -> None:
        self.__dict__.update(results[-1].__dict__)
        self.revisions = list(names)
        self.results = list(results)


def means_of(
    setting: Setting,
    outcomes: Iterable[Outcome],
    notes: Sequence[str],
    labels: Labels | None = None,
) -> Means:
    """`notes` is read after the outcomes, which may add to it. An empty revision costs no other."""
    tallies = {revision: Tally() for revision in setting.options["revisions"]}
    for outcome in outcomes:
        tallies[outcome.revision].add(outcome)
    usable = {revision: tally for revision, tally in tallies.items() if tally.first}
    if not usable:
        raise no_prompts(next(iter(tallies.values()), Tally()).skipped)
    left_out = [
        f"Revision {revision} is left out. {no_prompts(tally.skipped)}"
        for revision, tally in tallies.items()
        if tally.skipped and not tally.first
    ]
    results = [
        Means(setting, tally, [*notes, *left_out], labels or {}) for tally in usable.values()
    ]
    return Revisions(list(usable), results) if len(tallies) > 1 else results[0]


def sides_in_words(model: Loaded, case: Case, target: Sequence[int]) -> tuple[str, str]:
    """The target and the versus, as they were read. Some metrics have neither."""
    if case.direction is not None:
        return "a direction", ""
    if callable(case.metric) or case.metric == "kl":
        return "", ""
    if case.weights:
        return weighted_words(model, case), ""
    targets, rivals = case.sides(target)
    return answer_words(model, targets), answer_words(model, rivals)


def skips_of(skipped: Sequence[tuple[int, str]]) -> list[Skip]:
    return [Skip(line=line, cause=cause) for line, cause in sorted(skipped)]


def no_prompts(skipped: Sequence[tuple[int, str]]) -> PathsumError:
    if not skipped:
        return PathsumError("There are no prompts. Give at least one.")
    line, cause = min(skipped)
    if len(skipped) == 1:
        return PathsumError(f"The only row cannot be used. {cause}")
    return PathsumError(f"None of the {len(skipped):,} rows can be used. Line {line}: {cause}")


def _stored_head(name: str) -> object:
    """A stored run holds only names, and a figure of heads needs to know which are heads."""
    with suppress(PathsumError, ValueError):
        (head,) = parse_heads(name)
        return head
    return name
