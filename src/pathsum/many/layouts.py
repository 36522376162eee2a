"""Which column holds what, worked out once for a whole file.

Deciding row by row would let one blank cell hand the target to another column.
"""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from pathsum.errors import PathsumError, did_you_mean
from pathsum.many.columns import (
    Fields,
    is_blank,
    is_template,
    key,
    names_in,
    paths_in,
    side_of,
    value_of,
    whole_number,
)
from pathsum.text import some_of

PROMPTS = (
    "prompt",
    "clean",
    "text",
    "prompts",
    "clean_prefix",
    "clean_prompt",
    "clean_text",
    "messages",
)
CONTRASTS = ("contrast", "corrupted", "corrupt")
TARGETS = ("target", "answer", "answers")
VERSUS = ("versus", "wrong_answer", "wrong_answers")
_OTHER_SIDES = ("corrupted", "corrupt", "patch", "counterfactual", "incorrect", "wrong")
_ROWS_SEARCHED, _NAMES_SHOWN = 1000, 20

# In these layouts an answer is a bare word, and counts by its first token.
PUBLISHED: tuple[dict[str, str], ...] = (
    {  # CounterFact
        "prompt": "requested_rewrite.prompt",
        "target": "requested_rewrite.target_true.str",
        "versus": "requested_rewrite.target_new.str",
    },
    {"target": "target_true.str", "versus": "target_new.str"},  # the same, taken out of its cases
    {"target": "target_true", "versus": "target_new"},
    {"target": "target_true", "versus": "target_false"},
    {"target": "attribute"},  # ROME's known facts
    {"target": "ground_truth", "versus": "target_new"},  # EasyEdit
    {"target": "ground_truth"},
    {"prompt": "src", "target": "answers[0]", "versus": "alt"},  # zsRE
    {  # MIB: indirect objects
        "contrast": "s2_io_flip_counterfactual.prompt",
        "target": "metadata.indirect_object",
        "versus": "metadata.subject",
    },
    {  # MIB: multiple choice
        "contrast": "symbol_counterfactual.prompt",
        "target": "choices.label[answerKey]",
        "versus": "symbol_counterfactual.choices.label[symbol_counterfactual.answerKey]",
    },
    {  # MIB: arithmetic
        "contrast": "random_counterfactual.prompt",
        "target": "label",
        "versus": "random_counterfactual.label",
    },
    {  # BLiMP
        "prompt": "one_prefix_prefix",
        "target": "one_prefix_word_good",
        "versus": "one_prefix_word_bad",
    },
    {
        "prompt": "two_prefix_prefix_good",
        "contrast": "two_prefix_prefix_bad",
        "target": "two_prefix_word",
    },
    {"prompt": "prompt_templates[0]", "target": "object"},  # linear relational embeddings
)
# Pairs of whole sentences, with no prompt. The model should prefer the first.
_SENTENCES = (("sentence_good", "sentence_bad"), ("sent_more", "sent_less"))  # BLiMP, CrowS-Pairs
HOLDS_IDS = re.compile(r"\w+_(idx|ids?)")
_HOLDS_ANSWERS = re.compile(r"(clean|correct)_(answers?|label|target|token|completion)|correct")


@dataclass(frozen=True)
class FileLayout:
    columns: dict[str, str]
    published: bool = False
    given: frozenset[str] = frozenset()  # the sides that the user chose

    @property
    def whole_sentences(self) -> bool:
        return "target" in self.columns and "prompt" not in self.columns

    def role(self, side: str) -> str | None:
        return next((role for role in self.columns if side_of(role) == side), None)

    def source(self, side: str) -> str:
        return self.columns.get(self.role(side) or "", "")


class FileRows:
    """A file's records, and the names of the columns that hold anything."""

    def __init__(self, rows: Sequence[Fields]) -> None:
        self.rows = rows
        filled = {name for row in rows for name, value in row.items() if not is_blank(value)}
        self.names = dict.fromkeys(name for row in rows for name in row if name in filled).keys()

    def has(self, source: str) -> bool:
        if source in self.names:
            return True
        if not names_in(source) & self.names:
            return False
        return any(value_of(source, row) is not None for row in self.rows[:_ROWS_SEARCHED])

    def first_of(self, names: Iterable[str]) -> str:
        """A source for the first of these columns, with each later one that fills a gap."""
        used, unfilled = [], self.rows
        for name in filter(self.names.__contains__, names):
            left = [row for row in unfilled if is_blank(row.get(name))]
            if len(left) < len(unfilled):
                used.append(name)
            unfilled = left
        return "|".join(used)

    def mostly(self, holds: Callable[[Fields], object]) -> bool:
        """Whether it holds for half of the rows, so that a few spoilt cells decide nothing."""
        rows = self.rows[:: 1 + len(self.rows) // _ROWS_SEARCHED]
        return 2 * sum(bool(holds(row)) for row in rows) >= len(rows)

    def has_numbers(self, source: str) -> bool:
        filled = FileRows([row for row in self.rows if value_of(source, row) is not None])
        return filled.mostly(lambda row: whole_number(value_of(source, row)) is not None)


def header_names(given: Mapping[str, str]) -> set[str]:
    """The names by which the header of a table is known."""
    sources = [layout.get("prompt", "") for layout in (*PUBLISHED, given)]
    sources += [good for good, _ in _SENTENCES]
    if given.get("prompt") == "":
        sources.append(given.get("target", ""))
    return set(PROMPTS).union(*map(names_in, sources))


def recognise(
    table: FileRows, given: Mapping[str, str], in_call: Collection[str] = ()
) -> FileLayout:
    """The roles that are `given` stand, and the others are found among the columns left.

    No column fills a side that is given `in_call`, for all rows.
    """
    _check_given(table, given, in_call)
    found = _guessed(table, given.get("prompt") or table.first_of(PROMPTS))
    sides, taken = frozenset(map(side_of, given)), set(map(key, given.values()))
    overruled = set(in_call)
    if "target" in in_call and found.role("target"):
        # A row's versus is the rival of its own target, and of no other.
        found, overruled = replace(found, published=False), overruled | {"versus"}
    if "greater_than" in given:
        sides |= {"versus"}
    columns = {
        role: source
        for role, source in found.columns.items()
        if source and side_of(role) not in sides | overruled and key(source) not in taken
    }
    columns |= {_as_meant(role, source): source for role, source in given.items() if source}
    if given.get("prompt") == "":
        columns = {role: source for role, source in columns.items() if role != "contrast"}
        found = replace(found, published=False)
    if "prompt" not in columns and not {"target", "target_id"} & columns.keys() and not in_call:
        for good, bad in _SENTENCES:
            if table.has(good) and table.has(bad):
                return FileLayout({"target": good, "versus": bad}, given=sides)
    if (
        "prompt" not in columns
        and table.names
        and not (given.get("prompt") == "" and "target" in columns)
    ):
        raise PathsumError(
            f"It has no prompt: there is no column of prompts among {listing(table.names)}. Call one "
            '"prompt", or say what they mean, as in `columns="prompt=COLUMN,target=COLUMN"`.'
        )
    order = ["prompt", "contrast", "target", "versus"]
    ordered = sorted(columns, key=lambda role: [*order, role].index(side_of(role)))
    return replace(found, columns={role: columns[role] for role in ordered}, given=sides)


def listing(names: Iterable[str]) -> str:
    return some_of([name[:40] for name in names if name], _NAMES_SHOWN)


def year_in(prompt: object, value: object) -> int | None:
    """The last two digits, if the prompt ends in a century and holds that year: "1732 to 17"."""
    number = whole_number(value)
    century = re.search(r"(?<![0-9])[0-9]{2}\Z", prompt[-3:]) if isinstance(prompt, str) else None
    if number is None or century is None:
        return None
    year = f"{century[0]}{number % 100:02}"
    return number % 100 if year in str(prompt) and number in (int(year), number % 100) else None


def _guessed(table: FileRows, prompt: str) -> FileLayout:
    """Each role's source, which is empty if it has none. Our own names fill what a layout leaves."""
    found = _answers(table, prompt)
    contrasts = [*CONTRASTS, *_others(prompt)] if prompt.startswith("clean_") else CONTRASTS
    columns = {"prompt": prompt, "contrast": table.first_of(contrasts)}
    columns |= {
        role: source for role, source in found.columns.items() if source and table.has(source)
    }
    if not found.role("versus") and "greater_than" not in found.columns:
        if versus := table.first_of(VERSUS):
            columns["versus"] = versus
        else:
            columns["versus_id"] = table.first_of(["versus_id", "incorrect_idx"])
    columns |= {name: name for name in table.names if name.startswith("at_")}
    return replace(found, columns=columns)


def _answers(table: FileRows, prompt: str) -> FileLayout:
    """The target and its versus. Names that say more come before those that say less."""
    if table.names.isdisjoint(["target", "target_id", "correct_idx"]) and (pair := _pair(table)):
        return FileLayout(pair)
    if prompt and (target := table.first_of(TARGETS)):
        return FileLayout({"target": target})
    if "target_id" in table.names:
        return FileLayout({"target_id": "target_id"})
    for columns in PUBLISHED:
        needed = [source for role, source in columns.items() if role != "contrast"]
        if "correct_idx" not in table.names and all(map(table.has, needed)):
            return FileLayout(columns, published=True)
    for name in filter(table.has, ("correct_idx", "label", "year")):
        if "incorrect_idx" not in table.names and _has_years(table, prompt, name):
            return FileLayout({"greater_than": name})
        if name == "correct_idx" or (name == "label" and table.has_numbers(name)):
            return FileLayout({"target_id": name})
        if name == "label":
            return FileLayout({"target": name})
    return FileLayout({})


def _has_years(table: FileRows, prompt: str, name: str) -> bool:
    return table.mostly(lambda row: year_in(value_of(prompt, row), row.get(name)) is not None)


def _pair(table: FileRows) -> dict[str, str] | None:
    """Two columns named like X_idx and corrupted_X_idx, or clean_answer and patch_answer."""
    kinds = ((HOLDS_IDS, "target_id", "versus_id"), (_HOLDS_ANSWERS, "target", "versus"))
    for pattern, target, versus in kinds:
        names = [name for name in table.names if pattern.fullmatch(name)]
        pairs = {name: table.first_of(_others(name)) for name in names}
        paired = [name for name in names if pairs[name]]
        # A name that does not speak of answers is trusted only as X_idx, and with nothing else on offer.
        alone = len(paired) == 1 and paired[0].endswith("_idx") and table.names.isdisjoint(TARGETS)
        if not alone:
            paired = [
                name for name in paired if re.search("answer|target|label|token|correct", name)
            ]
        if len(paired) == 1:
            return {target: paired[0], versus: pairs[paired[0]]}
    return None


def _others(name: str) -> list[str]:
    """What the other side of X, clean_X or correct_X may be called."""
    if name == "correct":
        return ["incorrect", "wrong"]
    stem = name.removeprefix("clean_").removeprefix("correct_")
    return [f"{side}_{stem}" for side in _OTHER_SIDES]


def _as_meant(role: str, source: str) -> str:
    """A column that is named for its ids holds ids, whichever role it is given."""
    of_ids = role in ("target", "versus") and HOLDS_IDS.fullmatch(key(source))
    return f"{role}_id" if of_ids else role


def _check_given(table: FileRows, given: Mapping[str, str], in_call: Collection[str]) -> None:
    for role, source in given.items():
        if source and side_of(role) in in_call:
            raise PathsumError(
                f"The {side_of(role)} is given for all rows, and also as the column {source[:80]}. "
                "Leave one of them out."
            )
        parts = paths_in(source) if is_template(source) else filter(None, [source])
        for part in parts:
            if not table.has(part):
                raise PathsumError(
                    f"No row has {part[:80]!r}, which was given for {role}. The columns are "
                    f"{listing(table.names)}." + did_you_mean(part, table.names)
                )


# Columns that say something about a row, and could not be its answer.
_BOOKKEEPING = re.compile(
    r"|unnamed:_\d+|(case_|prompt_|row_|example_)?(id|idx|index|number)|uid|n|no|#|line|row|notes?"
    r"|comments?|description|source|author|date|split|category|tags?|type|kind|task|template|topic"
    r"|condition|language|lang|length"
)


def unused(table: FileRows, used: Iterable[str]) -> list[str]:
    read = {name for source in used for name in names_in(source)}
    return [name for name in table.names if name and name not in read]


def check_no_target(names: Iterable[str]) -> None:
    """The model's prediction stands in only where none of these unused columns could be meant."""
    if doubtful := [name for name in names if not _BOOKKEEPING.fullmatch(name)]:
        raise PathsumError(
            f"No column is known to hold the target, and these are not used: {listing(doubtful)}. "
            'Name one, as in `columns="target=COLUMN"`, or give a target for all rows. '
            'To explain the model\'s own predictions, give `columns="target="`.'
        )


def ambiguous_numbers(table: FileRows, layout: FileLayout) -> str | None:
    """The column of targets, if nothing says whether its whole numbers are ids or themselves."""
    source = layout.source("target")
    if not source or "target" in layout.given or layout.published:
        return None
    if "greater_than" in layout.columns or layout.source("versus").endswith("_idx"):
        return None
    for choices in sorted(table.names & {"choices", "options"}):
        if table.has_numbers(source):
            raise PathsumError(
                f"{source} holds whole numbers, which may count along {choices}. If they do, give "
                f'`columns="target={choices}[{source}]"`. {number_or_id(source)}'
            )

    def in_its_prompt(row: Fields) -> bool:
        number, prompt = whole_number(row.get(source)), value_of(layout.source("prompt"), row)
        return number is not None and 0 <= number < 100 and f"{number:02}" in str(prompt)

    if (
        source in ("correct_idx", "label")
        and "target_id" in layout.columns
        and table.mostly(in_its_prompt)
    ):
        raise PathsumError(
            f"{source} holds two-digit numbers from the prompts. For the greater ones against the "
            f'rest, give `columns="greater_than={source}"`. {number_or_id(source)}'
        )
    return None if source == "target_id" else source


def number_or_id(column: str) -> str:
    as_text = f"{{{column}}}" if HOLDS_IDS.fullmatch(column) else column
    return (
        f'Give `columns="target={as_text}"` for the numbers themselves, or '
        f'`columns="target_id={column}"` for token ids.'
    )
