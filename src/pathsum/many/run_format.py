"""What a run stores: the setting that it is known by, and an outcome for each prompt.

Format 2 numbers and checks every row, and its options hold the model's fingerprint. Format 1 does
neither, and is still read: its rows are checked by what they must add up to.
"""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from pathsum.errors import PathsumError
from pathsum.model.units import Unit

FORMAT = 2
# What a row answers, in the order of a prompt's rows.
SPLIT, SUM, TOP, REST, SKIPPED = "split", "sum", "top", "rest", "skipped"
PATH = (
    "path"  # One that was among the largest for some prompts, which then has a value in every one.
)
END, CONTRAST = "end", "contrast"  # A pair of unequal length has its `length` beside its two ends.
# An option that format 1 lacks: a hash of the prompts that were given as arrays of ids.
ARRAYS = "prompt_ids"
NARROWED = "narrowed"  # An option: the positions whose names end in .only, if there are any.
# A split was added up in float32 before its rest was taken.
_ROUNDING = 1e-5
QUESTIONS = (SPLIT, SUM, TOP, REST, END, CONTRAST, SKIPPED, PATH)
_HEAD = re.compile("L([0-9]{1,9})H([0-9]{1,9})")
_FEATURE = re.compile("L([0-9]{1,9})F([0-9]{1,9})(?:[@ ]|$)", re.IGNORECASE)


class RowKey(NamedTuple):
    """What a row is the value of. It is stored as its question and its name."""

    question: str
    name: str
    unit: Unit | None = None  # the one that it is of, or that its paths start at


def read_key(question: str, name: str) -> RowKey:
    """From text. Figures need to know a row's head, and labels its feature."""
    if head := _HEAD.fullmatch(name):
        return RowKey(question, name, Unit("head", int(head[1]), int(head[2])))
    if feature := _FEATURE.match(name):
        return RowKey(question, name, Unit("feature", int(feature[1]), int(feature[2])))
    return RowKey(question, name)


class Outcome(NamedTuple):
    """One prompt's results. A skipped prompt has no total."""

    revision: str
    commit: str
    line: int
    prompt: str
    target: str
    versus: str
    total: float | None
    constant: float | None
    error: float | None
    rows: list[tuple[RowKey, float | None]]

    def names(self, question: str) -> list[str]:
        return [key.name for key, _ in self.rows if key.question == question]


class Setting(NamedTuple):
    """The model's name and the options, as they are after a trip through JSON."""

    model: str
    options: dict[str, Any]

    @property
    def text(self) -> str:
        return json.dumps(self.options, sort_keys=True)

    @property
    def sampled(self) -> bool:
        """Whether it knows its model only by a sample of the weights. Revisions have commits."""
        return self.options.get("weights") is not None and "fingerprint" not in self.options

    def check_is(self, wanted: "Setting", place: Path) -> None:
        """Refuse to take what is stored at this place for the run that is wanted."""
        old, new = ({"model": setting.model, **setting.options} for setting in (self, wanted))
        old_parts, new_parts = old.pop("fingerprint", {}), new.pop("fingerprint", {})
        if ARRAYS not in old:
            new.pop(ARRAYS, None)
        options = [key for key in new | old if old.get(key) != new.get(key)]
        options = [key for key in options if key != NARROWED] or options  # It follows from others.
        parts = [part for part in old_parts if old_parts[part] != new_parts.get(part)]
        if set(options) - {"weights"}:
            raise PathsumError(
                f"{place} holds a run with other options ({', '.join(options)}). Give another "
                "output, or delete it first. If you changed nothing, it is from a release that read "
                "this question another way."
            )
        if parts or options:
            raise other_model(place, f"other {' and '.join(parts or options)}")


def read_setting(place: Path, version: object, model: object, options: object) -> Setting:
    if isinstance(version, int) and version > FORMAT:
        raise PathsumError(
            f"{place} is in format {version}, and this pathsum reads up to {FORMAT}. Upgrade pathsum."
        )
    try:
        found = json.loads(options) if isinstance(options, str) else None
    except (ValueError, RecursionError):
        found = None
    if version not in (1, FORMAT) or not isinstance(model, str) or not isinstance(found, dict):
        raise not_a_run(place, "it does not say which run it is")
    lists = [found.get(key) for key in ("by", "sums", "revisions")]
    lists.append([found.get("mlp"), found.get("metric", "")])
    whole = all(map(_is_list_of_text, lists))
    if not whole or not isinstance(found.get("fingerprint", {}), dict):
        raise not_a_run(place, "its options are damaged")
    return Setting(model, found)


def _is_list_of_text(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def adds_up(outcome: Outcome, options: dict[str, Any]) -> bool:
    """Whether a prompt has each of its rows once, as far as that shows without their numbers."""
    values: dict[tuple[str, str], Any] = {key[:2]: value for key, value in outcome.rows}
    questions = [question for question, _ in values]
    if len(values) < len(outcome.rows) or not set(questions) <= set(QUESTIONS):
        return False
    if outcome.total is None or outcome.constant is None:
        return questions == [SKIPPED]
    if any(value is None for (question, _), value in values.items() if question != CONTRAST):
        return False
    if any((SUM, pattern) not in values for pattern in options["sums"]):
        return False
    if "pairs" in options and (questions.count(END), questions.count(CONTRAST)) != (2, 1):
        return False
    # The rest is that of the first question. Sums may overlap, and so may a split by `through`.
    if options["sums"] and not options["by"]:
        return True
    if REST not in questions:
        return False
    if "through" in options["by"]:
        return True
    first = SPLIT if options["by"] else TOP
    parts = [value for (question, _), value in values.items() if question in (first, REST)]
    gap = outcome.total - outcome.constant - sum(parts)
    # A plain split's rest has the error in it already.
    gap = min(abs(gap), abs(gap - (outcome.error or 0.0)))
    return not gap > _ROUNDING * (1 + sum(map(abs, parts)))


def not_a_run(place: Path, reason: str) -> PathsumError:
    return PathsumError(
        f"{place} is not a run that this pathsum can read: {reason}. It was left as it is. To store "
        "a run, give another output, or delete it first."
    )


def other_model(place: Path, difference: str) -> PathsumError:
    return PathsumError(
        f"{place} holds a run of another model ({difference}). Give another output, or delete it "
        "first. It can still be read, with `pathsum open` or `pathsum.open_run`."
    )


def damaged(place: Path, fault: str) -> PathsumError:
    return PathsumError(
        f"{place} is not as its run wrote it: {fault}. Its means would be wrong. Restore it from a "
        "copy, or move it away and run the prompts again."
    )
