"""A prompt with a context in it, against the same prompt with none.

Both are cut into tokens as any text is. Every token of the context then faces a ghost.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import takewhile, zip_longest
from typing import Any, NamedTuple

from pathsum.asking import arguments
from pathsum.asking.cases import prompt_case
from pathsum.asking.pieces import BLANK_LINE, Piece, owners, without
from pathsum.errors import PathsumError
from pathsum.many.question import Question
from pathsum.model.cases import CONTEXT, Case
from pathsum.model.lineup import Slot
from pathsum.model.loading import Loaded
from pathsum.text import quote, some_of

PLACE = "{context}"
_MARK = "\ufdd2"  # Unicode keeps it out of all text.
_ROLE = "prompt with its context"


class _Tokens(NamedTuple):
    """`spans` count characters from the start of the whole text, where the context is at `start`."""

    ids: list[int]
    spans: list[tuple[int, int]]
    start: int
    positions: range  # of the context's
    controls: list[str]  # those of the context's words that were kept from being control tokens


class Context:
    """`positions` has each piece's tokens."""

    def __init__(self, model: Loaded, question: Question, pieces: Sequence[Piece]) -> None:
        if question.has_contrast or question.blank is not None or question.edit or model.other:
            raise PathsumError(
                "With a context, the contrast is the same prompt without it. Leave out `contrast=`, "
                "`blank=`, `edit=` and `contrast_model=`."
            )
        self.model, self.pieces = model, pieces
        self._question, self._after = _with_a_place(question)
        self._bare = prompt_case(model, self._filled(""))
        texts = [piece.text for piece in pieces]
        tokens = self._tokens("".join(texts))
        spans = [
            (start - tokens.start, stop - tokens.start)
            for start, stop in (tokens.spans[j] for j in tokens.positions)
        ]
        owned = owners(texts, spans)
        self.positions: list[list[int]] = [[] for _ in pieces]
        for position, owner in zip(tokens.positions, owned, strict=True):
            self.positions[owner].append(position)
        notes = [*_notes_on_controls(tokens.controls), *_notes_on_cuts(texts, spans, owned)]
        self.case = self._case(tokens, notes)

    @property
    def prompt(self) -> str:
        """As the user would write it, with the context's place marked. Of a chat, its last message."""
        prompt = self._question.prompt
        text = prompt if isinstance(prompt, str) else prompt[-1]["content"]
        return text.replace(PLACE, PLACE + self._after)

    def without(self, removed: Collection[int]) -> list[int]:
        """The prompt's ids, with the text of some pieces taken out."""
        text = "".join(piece.text for piece in without(self.pieces, removed))
        return self._tokens(text).ids if text.strip() else list(self._bare.ids)

    def _filled(self, text: str) -> Question:
        def filled(given: Any) -> Any:
            return (
                given.replace(PLACE, text and text + self._after)
                if isinstance(given, str)
                else given
            )

        prompt, chat = self._question.prompt, self._question.chat
        if not isinstance(prompt, str):
            prompt = [{**message, "content": filled(message.get("content"))} for message in prompt]
        if isinstance(chat, Mapping) and "system" in chat:
            chat = {**chat, "system": filled(chat["system"])}
        return replace(self._question, prompt=filled(prompt), chat=chat)

    def _text(self, context: str) -> str:
        asked = self._filled(context)
        if arguments.is_chat(asked.chat):
            return arguments.chat_text(self.model, asked.prompt, asked.chat)[0]
        return asked.prompt

    def _located(self, context: str) -> tuple[str, range]:
        """The whole text, and the context's characters in it, less any that a template trimmed."""
        words, text = context.strip(), self._text(context)
        before, _, after = self._text(context.replace(words, _MARK, 1)).partition(_MARK)
        if text != before + words + after:
            raise PathsumError(
                "The model's chat template rewrites, repeats or drops the context, so its pieces "
                "cannot be found. Write the conversation out yourself, and leave out `chat=True`."
            )
        leading, _, trailing = context.partition(words)
        first = len(before.removesuffix(leading))
        return text, range(first, len(text) - len(after.removeprefix(trailing)))

    def _tokens(self, context: str) -> _Tokens:
        vocabulary, (text, own_text) = self.model.vocabulary, self._located(context)
        first, stop = own_text.start, own_text.stop
        ids, spans, controls = list[int](), list[tuple[int, int]](), list[str]()
        for token, (a, b) in zip(vocabulary.encode(text), vocabulary.offsets(text), strict=True):
            own = [token]
            if a < stop and b > first and (plain := vocabulary.as_plain_text(token, text[a:b])):
                own, controls = plain, [*controls, text[a:b].strip()]
            ids += own
            spans += [(a, b)] * len(own)
        bos = arguments.bos_for(self.model, bos=self._question.bos, chat=self._question.chat)
        if bos is not None and ids[0] != bos:
            ids, spans = [bos, *ids], [(0, 0), *spans]
        ids, _ = arguments.prompt_ids(self.model, ids, bos=False, role=_ROLE)
        inside = [j for j, (a, b) in enumerate(spans) if a < stop and b > first]
        if not inside:
            raise PathsumError("The tokenizer makes no tokens of the context. Give another text.")
        start = text.index(context.strip(), first) - context.index(context.strip())
        return _Tokens(ids, spans, start, range(inside[0], inside[-1] + 1), controls)

    def _case(self, tokens: _Tokens, notes: Sequence[str]) -> Case:
        ids, bare = tokens.ids, self._bare
        if tokens.positions.stop == len(ids):
            raise PathsumError(
                "Nothing follows the context, so without it the answer would have no place to "
                f"start. Put a question or some words after {PLACE}."
            )
        roles = {CONTEXT: frozenset(tokens.positions)}
        if arguments.is_chat(self._question.chat):
            asked = self._filled("".join(piece.text for piece in self.pieces))
            roles |= arguments.role_positions(self.model, asked.prompt, asked.chat, tokens.spans)
        case = replace(
            bare,
            ids=tuple(ids),
            tokens=tuple(map(self.model.vocabulary.label, ids)),
            position=len(ids) - 1,
            has_bos=ids[0] == self.model.vocabulary.bos,
            roles=roles,
            notes=(*bare.notes, *notes),
        )
        return case.against(bare.ids, bare.tokens, _line(ids, bare.ids, tokens.positions))


def _with_a_place(question: Question) -> tuple[Question, str]:
    """With one place for the context, and what must follow a context that is put there."""
    prompt, chat = question.prompt, question.chat
    if arguments.is_chat(chat):
        messages = arguments.messages_of(prompt, chat)
        texts = [message.get("content") or "" for message in messages]
    elif isinstance(prompt, str):
        texts = [prompt]
    else:
        raise PathsumError(
            f"A prompt that takes a context is text, not {type(prompt).__name__}. Give a list of "
            "messages with `chat=True`."
        )
    count = sum(text.count(PLACE) for text in texts)
    in_opening = isinstance(chat, Mapping) and PLACE in str(chat.get("opening"))
    if count > 1 or in_opening:
        raise PathsumError(
            f"{PLACE} is in {'the opening' if in_opening else f'the prompt {count} times'}, but it "
            "marks one place, in the prompt or the system message. Leave only that one."
        )
    if count:
        return question, ""
    if isinstance(prompt, str):
        return replace(question, prompt=PLACE + prompt), BLANK_LINE
    users = [n for n, message in enumerate(prompt) if message["role"] == "user"]
    if not users:
        raise PathsumError(
            f"The chat has no user's message. Mark the context's place with {PLACE}."
        )
    prompt = list(prompt)
    prompt[users[-1]] = {**prompt[users[-1]], "content": PLACE + prompt[users[-1]]["content"]}
    return replace(question, prompt=prompt), BLANK_LINE


def _line(ids: Sequence[int], bare: Sequence[int], context: range) -> list[Slot]:
    """Next to the context, the same text may be cut into other tokens once it is gone."""

    def alike(own: Sequence[int], other: Sequence[int]) -> int:
        return len(list(takewhile(lambda pair: pair[0] == pair[1], zip(own, other, strict=False))))

    start = alike(ids[: context.start], bare[:-1])
    # The ends meet, as the answer follows them. So does all else after the context, if it can.
    after = range(context.stop, len(ids))
    met = min(len(after), len(bare) - start)
    before = zip_longest(range(start, context.start), range(start, len(bare) - met))
    return [
        *((j, j) for j in range(start)),
        *before,
        *((j, None) for j in range(context.start, len(ids) - met)),
        *zip(range(len(ids) - met, len(ids)), range(len(bare) - met, len(bare)), strict=True),
    ]


def _notes_on_controls(controls: Sequence[str]) -> list[str]:
    if not controls:
        return []
    listed = some_of([quote(text) for text in dict.fromkeys(controls)], 4)
    return [
        f"The context has {listed}. The model got that as plain text, and not as a control token."
    ]


def _notes_on_cuts(
    texts: Sequence[str], spans: Sequence[tuple[int, int]], owned: Sequence[int]
) -> list[str]:
    whole = "".join(texts)
    visible = [whole[max(start, 0) : stop].rstrip() for start, stop in spans]
    ends = [max(start, 0) + len(text) for (start, _), text in zip(spans, visible, strict=True)]
    last = owners(texts, [(end - 1, end) for end in ends])
    cut = [quote(text) for text, a, b in zip(visible, owned, last, strict=True) if text and a != b]
    if not cut:
        return []
    return [
        f"A piece ends inside the token {some_of(cut, 4)}. A token cannot be divided, so all of it "
        "counts for the piece where it begins."
    ]
