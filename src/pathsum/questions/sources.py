"""Where an answer came from: which pieces of a context, and through which heads.

The contrast is the prompt with the context taken out. One pass back then divides the change in the
answer's log-probability among the context's tokens, and a piece is the sum of its own.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, Unpack

import torch
from torch import Tensor

from pathsum.asking.arguments import is_chat
from pathsum.asking.contexts import Context
from pathsum.asking.pieces import ContextLike, pieces_of
from pathsum.draw.blocks import Cell, Line, TextBlock, TextTable, heading, note
from pathsum.draw.figures import Bar, Bars, Chart
from pathsum.draw.page import for_page, in_a_frame, page
from pathsum.errors import check_count
from pathsum.many.question import Prompt, Question, TextOptions, takes_options
from pathsum.model.forward import cost_of_passes
from pathsum.model.loading import Loaded
from pathsum.model.units import Unit
from pathsum.paths.stretches import cost_of_shares
from pathsum.progress import announce, track
from pathsum.questions.about import AboutModel
from pathsum.questions.context_run import LITTLE, ContextRun, checked
from pathsum.questions.jobs import job_of
from pathsum.questions.reply import MAX_TOKENS, answer_to
from pathsum.questions.result import FigureKind, Row, by_size, plain, without_folders
from pathsum.questions.table_parts import DIFFERENCE, target_texts
from pathsum.text import clipped, plural, quote, signed, visible, visible_lines

_MOST_CHECKED = 1000
_PASSES = 6  # What two runs and the pass back come to.
_SHOWN, _SHOWN_FOR_A_SENTENCE = 5, 2
_HEADS_KEPT, _HEADS_SHOWN = 8, 4
_FOLLOWED_ON_A_PAGE = 30
_TEXT_SHOWN, _LABEL, _PROMPT_SHOWN = 72, 48, 400
_METHOD = (
    "A share is exact: all the paths from that piece's tokens. A fall is measured: how much "
    "log-probability the answer loses when that piece alone is really removed. Length is the effect of "
    "there being more tokens, whatever they say, and of any change in those beside the context."
)


@takes_options
def sources(
    model: Loaded,
    prompt: Prompt,
    context: ContextLike,
    answer: str | Sequence[int] | None = None,
    *,
    pieces: str | None = None,
    check: int = 3,
    max_tokens: int = MAX_TOKENS,
    **options: Unpack[TextOptions],
) -> "Sources":
    """Divide what a context adds to an answer's log-probability among its sentences.

    Args:
        prompt: A text, or with `chat` a list of messages. "{context}" marks the context's place.
            Without that it goes first, in a chat within the user's last message.
        context: A text, a `Path`, or several documents as a dict by name or a list of `Path`s. Or
            else a list of texts, which are the pieces, and are joined as they are.
        answer: The default is the model's own reply, of up to `max_tokens`.
        pieces: Cut the context into "sentences", the default, "paragraphs", "lines" or "documents".
        check: Really remove this many of the largest sources, one at a time, and measure the fall.
        chat: As in `expand`, and so is `bos`.
    """
    check_count("check", check, _MOST_CHECKED, least=0)
    model, job = job_of(model, Question(prompt, metric="logprob", **options))
    given = Context(model, job.question, pieces_of(model, context, pieces))
    ids, notes = answer_to(model, job.question, given.case, answer, max_tokens)
    if model.vocabulary.template and not is_chat(job.question.chat):
        notes.append("This model has a chat template, which was not used. `chat=True` uses it.")
    length = given.case.size + len(ids)
    rows = (_PASSES + min(check, len(given.pieces))) * length
    cost = cost_of_passes(model.weights, rows, length=length)
    announce(f"Finding the sources in {length:,} tokens", cost.seconds)
    return Sources(ContextRun(job, given, ids), check, notes, own=answer is None)


class HeadRow(Row):
    """The part of a piece's share that one head takes straight from there to the answer."""

    piece: int
    pattern: str


class SourceRow(Row):
    """Only those that were checked have a `fall`."""

    number: int
    text: str
    document: str | None
    pattern: str | None  # A piece may have no token of its own.
    fall: float | None


class SentenceRow(Row):
    """A sentence of the answer. Its value is the difference of its `ends`."""

    ends: list[float]
    used: bool
    shares: list[float]  # one for each piece
    falls: list[float | None]


class Sources(AboutModel[SourceRow]):
    """total = the rows + length, and in a mixture of experts + routing."""

    def __init__(self, study: ContextRun, check: int, notes: Sequence[str], *, own: bool) -> None:
        run, pieces = study.run, study.context.pieces
        traced = study.trace([range(len(study.ids))])
        values = traced.values[0].tolist()
        backups = checked(study, values, check)
        falls = {n: float(by_token.sum()) for n, by_token in study.known_falls().items()}
        rows = [
            SourceRow(
                text.strip(),
                values[n],
                number=n,
                text=text,
                document=document,
                pattern=(span := study.span(n)) and f"input{span} > ...",
                fall=falls.get(n),
            )
            for n, (text, document, _) in enumerate(pieces)
        ]
        super().__init__(run.model, rows, [*run.case.notes, *notes])
        self.answer = "".join(study.texts)
        self.tokens = list(run.case.tokens[: run.case.shown])
        assert run.target.ends is not None
        self.ends: list[float] = run.target.ends[:, 0].tolist()
        self.total = float(run.target.totals)
        self.routing = None if traced.routing is None else float(traced.routing)
        self.length = self.total - sum(values) - (self.routing or 0)
        self.used = study.used(range(len(study.ids)))
        self.backups = backups
        self._paths, self._paths_study, self._paths_traced = study.paths, study, traced
        self._own, self._checks = own, bool(check)

    @cached_property
    def heads(self) -> list[HeadRow]:
        study, rows = self._paths_study, []
        for piece, heads in study.heads(self._paths_traced, _SHOWN).items():
            rows += by_size(
                HeadRow(head, value, piece=piece, pattern=study.pattern(piece, head))
                for head, (value,) in heads.items()
            )
        return rows

    @cached_property
    def sentences(self) -> list[SentenceRow]:
        study, stretches = self._paths_study, self._paths_study.sentences()
        values = [[row.value for row in self]]
        if stretches[1:]:
            values = study.trace(stretches).values.tolist()
        for own in track(values if self._checks else [], "Removing sources"):
            study.falls([own.index(max(own))])
        rows, falls = [], study.known_falls()
        for stretch, own in zip(stretches, values, strict=True):
            within = slice(stretch.start, stretch.stop)
            first, second = study.ends[:, within].sum(1).tolist()
            row = SentenceRow(
                "".join(study.texts[within]).strip(),
                first - second,
                ends=[first, second],
                used=study.used(stretch),
                shares=own,
                falls=[
                    float(falls[n][within].sum()) if n in falls else None for n in range(len(own))
                ],
            )
            rows.append(row)
        return rows

    def _blocks(self) -> Iterator[TextBlock]:
        yield from map(heading, self._verdict())
        yield heading(self._title())
        yield from map(Line, self.answer.strip().split("\n"))
        largest = {row.number for row in by_size(self)[:_SHOWN]}
        shown = [row for row in self if row.number in largest or row.fall is not None]
        shown.sort(key=lambda row: -row.value)
        footer: list[list[Cell]] = []
        if others := len(self) - len(shown):
            rest = sum(row.value for row in self) - sum(row.value for row in shown)
            footer.append([rest, None, None, plural(others, "other piece")])
        if self.routing is not None:
            footer.append([self.routing, None, None, "routing: a change of experts"])
        footer += [[self.length, None, None, "length"], [self.total, None, None, DIFFERENCE]]
        yield heading("Where it came from")
        yield Line(self._ends_sentence())
        yield self._table([(row, row.value, row.fall) for row in shown], footer)
        yield from map(Line, self._backup_sentences())
        followed = {head.piece for head in self.heads} if self.used else ()
        if lines := [self._head_line(row) for row in shown if row.number in followed]:
            yield heading("The heads that brought each piece's share to the answer")
            yield TextTable(["piece", "heads", "other heads", "by way of other tokens"], lines)
        for number, sentence in enumerate(self.sentences if self.sentences[1:] else (), 1):
            yield heading(f"Sentence {number}: {_brief(sentence.name, 2 * _TEXT_SHOWN)}")
            first, second = sentence.ends
            unused = "" if sentence.used else " It owes the context little or nothing."
            yield Line(
                f"{signed(first, second)} with the context, and {signed(second, first)} without.{unused}"
            )
            if sentence.used:
                own = zip(self, sentence.shares, sentence.falls, strict=True)
                yield self._table(sorted(own, key=lambda each: -each[1])[:_SHOWN_FOR_A_SENTENCE])
        if self.sentences[1:] and not self.sentences[-1].used:
            yield Line("")
        yield note(_METHOD)
        yield from self._note_lines()

    def _title(self) -> str:
        return f"{self.model} replies" if self._own else f"The answer, as given to {self.model}"

    def _verdict(self) -> Iterator[str]:
        if self.total < -LITTLE:
            yield "The answer is likelier with no context, so it did not come from the context."
        elif self.total < LITTLE:
            yield "The answer is about as likely with no context: the model did not use it."
        elif not self.used:
            yield (
                "Token for token, the answer is about as likely with no context: the model hardly "
                "used it."
            )

    def _ends_sentence(self) -> str:
        first, second = target_texts(self.ends, "logprob")
        return f"Its log-probability is {first} with the context, and {second} without (measured)."

    def _backup_sentences(self) -> Iterator[str]:
        for backup in self.backups:
            *others, last = backup["pieces"]
            alone = [f"{self[n].fall:.3f}" for n in backup["pieces"]]
            yield (
                f"Pieces {', '.join(map(str, others))} and {last} stand in for each other. Removed one "
                f"at a time they cost {', '.join(alone[:-1])} and {alone[-1]}, but together "
                f"{backup['fall']:.3f} (measured)."
            )

    def _table(
        self,
        rows: Sequence[tuple[SourceRow, float, float | None]],
        footer: Sequence[Sequence[Cell]] = (),
    ) -> TextTable:
        lines: list[list[Cell]] = [
            [value, fall, row.number, _brief(row.name, _TEXT_SHOWN)] for row, value, fall in rows
        ]
        table = TextTable(["share", "fall", "piece", "text"], lines, footer)
        if len({row.document for row in self}) == 1:
            return table
        return table.with_column(
            "document", [without_folders(self, row.document or "") for row, *_ in rows]
        )

    def _head_line(self, row: SourceRow) -> list[Cell]:
        own = [head for head in self.heads if head.piece == row.number]
        shown, straight = own[:_HEADS_SHOWN], sum(head.value for head in own)
        names = "  ".join(f"{head.name} {head.value:+z.2f}" for head in shown)
        return [
            row.number,
            names,
            straight - sum(head.value for head in shown),
            row.value - straight,
        ]

    def _file_names(self) -> list[str]:
        return [self.model, *{row.document for row in self if row.document}]

    def _method(self) -> list[str]:
        return ["the context removed"]

    def _subject(self) -> Iterator[str]:
        yield f"Answer: {_brief(self.answer, 3 * _TEXT_SHOWN)}"
        yield f"{self._ends_sentence()} Of the difference, {signed(self.length, self.total)} is length."

    def _figures(self) -> dict[str, FigureKind]:
        return {"bars": FigureKind(self._bars, "top")}

    def _bars(self, top: int = 20) -> Chart:
        rows = by_size(self)[:top]
        return Bars(
            bars=[Bar(f"{row.number} {_brief(row.name, _LABEL)}", row.value, None) for row in rows],
            measure="share of the change in the answer's log-probability",
            row_kind="piece",
            interval_name="",
            remark=f"The {top:,} largest of {len(self):,} pieces." if top < len(self) else "",
        )

    def _repr_html_(self) -> str:
        return in_a_frame(self._html_file()) if self._has_page else super()._repr_html_()

    def _html_file(self) -> str:
        return self._page if self._has_page else super()._html_file()

    @property
    def _has_page(self) -> bool:
        """A copy has let go of its run."""
        return "_paths" in vars(self)

    @cached_property
    def _page(self) -> str:
        self._paths.run.model.check_unchanged("this result")
        return page(plain(self._page_data()), "sources")

    def _page_data(self) -> dict[str, Any]:
        study, notes = self._paths_study, list(self.notes)
        stretches, starts = study.words(), [each.start for each in study.sentences()]
        if not cost_of_shares(study.run, len(stretches)).fits:
            stretches = study.sentences()
            notes.append(
                "Single words would take too long, so this page goes by sentence. PATHSUM_MAX_MINUTES "
                "raises the limit."
            )
        traced = study.trace(stretches)
        heads, falls = study.heads(traced, _FOLLOWED_ON_A_PAGE), study.known_falls()

        def by_stretch(x: Tensor) -> list[float]:
            return _rounded([float(x[each.start : each.stop].sum()) for each in stretches])

        def shared(text: str) -> str:
            return visible(for_page(without_folders(self, text), live=False))

        return {
            "model": shared(self.model),
            "title": shared(self._title()),
            "verdict": " ".join(self._verdict()),
            "prompt": visible(clipped(study.context.prompt, _PROMPT_SHOWN)),
            "little": LITTLE,
            "method": _METHOD,
            "backups": list(self._backup_sentences()),
            "notes": list(map(shared, notes)),
            "words": [
                {
                    "text": visible_lines("".join(study.texts[each.start : each.stop])),
                    "sentence": bisect_right(starts, each.start),
                }
                for each in stretches
            ],
            "ends": list(map(by_stretch, study.ends)),
            "routing": None if traced.routing is None else _rounded(traced.routing.tolist()),
            "pieces": [
                {
                    "text": visible_lines(row.text),
                    "document": row.document and shared(row.document),
                    "values": _rounded(traced.values[:, row.number].tolist()),
                    "falls": by_stretch(falls[row.number]) if row.number in falls else None,
                    "heads": _largest_heads(heads.get(row.number)),
                }
                for row in self
            ],
        }


def _largest_heads(heads: dict[Unit, list[float]] | None) -> dict[str, Any] | None:
    """For a page: the heads that are among the largest for any stretch, and the sum of all."""
    if not heads:
        return None
    values = torch.tensor(list(heads.values()))
    most = min(_HEADS_KEPT, len(values))
    kept = {
        *values.abs().topk(most, 0).indices.flatten().tolist(),
        *values.sum(1).abs().topk(most).indices.tolist(),
    }
    names = list(map(str, heads))
    return {
        "all": _rounded(values.sum(0).tolist()),
        "largest": {names[n]: _rounded(values[n].tolist()) for n in sorted(kept)},
    }


def _rounded(values: Sequence[float]) -> list[float]:
    return [round(value, 5) for value in values]


def _brief(text: str, most: int) -> str:
    return quote(clipped(" ".join(text.split()), most))
