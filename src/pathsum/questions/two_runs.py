"""How two runs differ, in facts and in words: by their tokens, by an edit, or by their weights."""

import hashlib
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple, TypedDict

from pathsum.draw.blocks import Cell, Line, TextBlock, TextTable
from pathsum.edits.edited import Edit
from pathsum.edits.replacements import BY_POSITION, NOISE, WITH_A_VECTOR
from pathsum.linear.run import LinearRun
from pathsum.model.cases import GHOST, Case
from pathsum.model.lineup import Slot
from pathsum.model.loading import Loaded
from pathsum.model.units import EDIT, INPUT, LENGTH, ROUTING, TOKEN, WEIGHTS, Unit
from pathsum.questions.words import between_tokens, token_labels
from pathsum.text import quote, signed

REPLACEMENTS = {
    "zero": "zeros",
    "mean": "its mean",
    BY_POSITION: "its mean at that position",
    "contrast": "its value on the contrast",
    "set": "the vector",
    "add": "itself plus the vector",
    "remove": "itself less its part along the vector",
    "noise": "itself plus noise",
}
FROM_ANOTHER_MODEL = "its value in the contrast model"
_CONTEXT, _STRETCHES_SHOWN = 30, 8


class EditFacts(TypedDict):
    """`vector` is a hash. An edit that only blocks attention has no `ablation`."""

    sites: str
    ablation: str | None
    vector: str | None
    scale: float | None
    seed: int | None


def edit_facts(edit: Edit) -> EditFacts:
    site, ablation = edit.site, edit.ablation
    kind, vector = ablation.kind, ablation.vector
    return EditFacts(
        sites=site.name,
        ablation=kind if any(place.parts for place in site.replaced) else None,
        vector=None
        if vector is None
        else hashlib.sha256(vector.numpy().tobytes()).hexdigest()[:16],
        scale=float(ablation.scale) if kind in (NOISE, *WITH_A_VECTOR) else None,
        seed=int(ablation.seed) if kind == NOISE else None,
    )


class Difference(NamedTuple):
    """With neither of these, the runs differ in their tokens."""

    edit: EditFacts | None = None
    contrast_model: str | None = None

    @classmethod
    def of(cls, run: LinearRun) -> "Difference":
        edit, other = run.edit, run.model.other
        return cls(edit_facts(edit) if edit else None, other.name if other else None)

    @property
    def names(self) -> tuple[str, str]:
        """What follows a number to say which run it is from."""
        if self.edit:
            return "with the edit", "without the edit"
        if self.contrast_model:
            return "in this model", "in the contrast model"
        return "on the prompt", "on the contrast"

    @property
    def sentences(self) -> Iterator[str]:
        if self.contrast_model:
            yield f"Contrast model: {self.contrast_model}"
        if (edit := self.edit) and edit["ablation"]:
            by = FROM_ANOTHER_MODEL if self.contrast_model else REPLACEMENTS[edit["ablation"]]
            scale = "" if edit["scale"] in (None, 1) else f", at a scale of {edit['scale']:g}"
            yield f"Edit: {edit['sites']}, replaced by {by}{scale}"
        elif edit:
            yield f"Edit: {edit['sites']}"


class TokenChanges:
    """A prompt and its contrast, as text."""

    def __init__(self, model: Loaded, case: Case) -> None:
        self._between = between_tokens(model)
        contrast = case.contrast or case.ids
        self._sides = [
            [None if token == GHOST else label for token, label in zip(ids, labels, strict=True)]
            for ids, labels in (
                (case.filled, case.tokens),
                (contrast, token_labels(model, contrast)),
            )
        ]
        self._line, self._changed = case.in_line[: case.size - len(case.parents)], set(case.changed)
        self.lineup: list[Slot] | None = case.lineup if case.slots else None
        self._has_bos = case.has_bos

    def remarks(self) -> dict[int, str]:
        """For each position that differs: what stands beside its token in a picture."""
        own, other = self._sides
        return {
            j: "contrast only" if own[j] is None else f"vs {_quoted(other[j])}"
            for j in self._line
            if j in self._changed
        }

    def other(self, position: int) -> str | None:
        """The contrast's token, if it has one there."""
        token = self._sides[1][position]
        return token and quote(token)

    def at(self, position: int) -> str:
        """Such as: the prompt has "A" where the contrast has "B"."""
        own, other = (side[position] for side in self._sides)
        if own is None or other is None:
            return f"only the {'contrast' if own is None else 'prompt'} has {_quoted(own or other)}"
        return f"the prompt has {quote(own)} where the contrast has {quote(other)}"

    def blocks(self) -> Iterator[TextBlock]:
        yield Line(f"Prompt:   {self._marked(self._sides[0])}")
        yield Line(f"Contrast: {self._marked(self._sides[1])}")
        if self.lineup:
            yield from self._lineup_blocks(self.lineup)

    def _marked(self, tokens: Sequence[str | None]) -> str:
        """A prompt's text, with the changed tokens in brackets and long stretches cut."""
        pieces = []
        for changed, positions in groupby(self._line, self._changed.__contains__):
            shown = (j for j in positions if changed or j > 0 or not self._has_bos)
            text = self._text([tokens[j] for j in shown])
            if changed or text:
                pieces.append(f"[{text}]" if changed else text)
        return self._between.join(pieces)

    def _lineup_blocks(self, lineup: Sequence[Slot]) -> Iterator[TextBlock]:
        def kind(entry: tuple[int, Slot]) -> tuple[bool, ...]:
            position, slot = entry
            return position in self._changed, *(number is None for number in slot)

        lines: list[list[Cell]] = []
        for (changed, *_), entries in groupby(zip(self._line, lineup, strict=True), kind):
            positions, slots = zip(*entries, strict=True)
            if changed:
                sides = zip(("", "c"), self._sides, zip(*slots, strict=True), strict=True)
                lines.append([self._stretch(*side, positions) for side in sides])
        if len(lines) > _STRETCHES_SHOWN:
            lines[_STRETCHES_SHOWN:] = [["…", "The JSON has them all, under alignment."]]
        lengths = [sum(number is not None for number in side) for side in zip(*lineup, strict=True)]
        yield Line(
            f"They have {lengths[0]:,} and {lengths[1]:,} tokens, and were lined up. Equal tokens "
            "meet, and so do these:"
        )
        yield TextTable(["in the prompt", "in the contrast"], lines)

    def _stretch(
        self,
        prefix: str,
        tokens: Sequence[str | None],
        numbers: Sequence[int | None],
        positions: Sequence[int],
    ) -> str:
        if numbers[0] is None:
            return "nothing"
        span = "..".join(f"{prefix}{number}" for number in dict.fromkeys([numbers[0], numbers[-1]]))
        return f"{span}:{quote(self._text([tokens[j] for j in positions]))}"

    def _text(self, tokens: Sequence[str | None]) -> str:
        text = self._between.join(token for token in tokens if token is not None)
        return text if len(text) <= 3 * _CONTEXT else f"{text[:_CONTEXT]} … {text[-_CONTEXT:]}"


def _quoted(token: str | None) -> str:
    return "nothing" if token is None else quote(token)


def length_sentence(value: float, total: float = 0.0, *, mean: bool = False) -> str:
    return (
        f"Of {'the mean' if mean else 'that'} difference, {signed(value, total)} is length (exact). "
        "That is the effect of having more or fewer tokens, whatever they are: there is more or less to "
        "attend to, and later tokens move."
    )


def start_sentence(run: LinearRun, source: Unit, position: int, at: str) -> str | None:
    """What differs where a path of a contrast starts, unless that is an MLP or a dictionary."""
    if source in (INPUT, TOKEN) and run.remainder == WEIGHTS:
        return f"At {at} the two models' embeddings differ."
    if source in (INPUT, TOKEN):
        return f"At position {position} {TokenChanges(run.model, run.case).at(position)}."
    return remainder_sentence(source, at)


def remainder_sentence(source: Unit, at: str) -> str | None:
    if source.owner:
        return f"At {at} the weights of {source.owner} write something else in the two models."
    return {
        LENGTH: f"At {at} the runs differ in which tokens are there to be read, or in how far off.",
        EDIT: f"At {at} the edit changes the stream.",
        WEIGHTS: f"At {at} the two models' last norms and unembeddings differ.",
        ROUTING: f"At {at} the two runs share the work differently among the experts.",
    }.get(source)
