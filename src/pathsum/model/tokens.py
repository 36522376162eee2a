"""From text to token ids and back."""

import operator
import re
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, TypeGuard

from tokenizers import Tokenizer

from pathsum.errors import PathsumError
from pathsum.model.chat import ChatTemplate
from pathsum.text import quote

# Byte-level BPE spells printable bytes as themselves, and the others as characters from 256 up.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + index): byte
    for index, byte in enumerate(byte for byte in range(256) if byte not in _PRINTABLE)
}

MOST_IN_AN_ANSWER = 10_000  # characters


class Reply(str):
    """Text that a model wrote. It keeps its `ids`, as the same text might be cut in other tokens.

    It is `finished` if the model then gave an end token, which is in neither.
    """

    ids: tuple[int, ...]
    finished: bool

    def __new__(cls, text: str, ids: Sequence[int] = (), finished: bool = False) -> "Reply":
        made = super().__new__(cls, text)
        made.ids, made.finished = tuple(ids), finished
        return made


class Vocabulary:
    """Tokens that are named by a list, or else by their ids, and are written between spaces.

    `size` counts real tokens. The embedding may have padding rows beyond them.
    """

    template: ChatTemplate | None = None
    eos: int | None = None  # the tokenizer's own
    reads_text = False
    adds_bos = True  # whether a text gets BOS before it
    adds_bos_itself = True  # whether the model's own tokenizer would put it there

    def __init__(self, size: int, bos: int | None = None, names: Sequence[str] = ()) -> None:
        self.size = size
        self.bos = bos
        self._names = names
        self._answers: dict[str, tuple[int, ...]] = {}  # A file's rows ask for the same few.

    def label(self, token: int) -> str:
        return self._names[token] if self._names else str(token)

    def text(self, tokens: Sequence[int]) -> str:
        """What some tokens add to the text before them."""
        return " ".join(map(self.label, tokens))

    def texts(self, tokens: Sequence[int]) -> list[str]:
        """What each token adds to their `text`. Several that spell one character give it at the last."""
        return [
            f" {self.label(token)}" if n else self.label(token) for n, token in enumerate(tokens)
        ]

    def as_plain_text(self, token: int, spelling: str) -> list[int] | None:
        """If it is a control token that was written out: ordinary tokens that spell the same."""
        return None

    def labels(self, tokens: Sequence[int], most: int = 5, between: str = " ") -> str:
        """Some tokens in quotes. Ids are shown decoded, as a file's may be another tokenizer's."""
        shown = between.join(quote(self.label(token)) for token in tokens[:most])
        return f"{shown} and {len(tokens) - most} more" if len(tokens) > most else shown

    def encode(self, text: str) -> list[int]:
        if not self._names:
            return parse_ids(text, "This model has no tokenizer")
        unknown = [word for word in text.split() if word not in self._names]
        if unknown:
            raise PathsumError(
                f"{quote(unknown[0][:80])} is not one of this model's tokens "
                f"({' '.join(self._names[:20])}). Write tokens with spaces between them."
            )
        return [self._names.index(word) for word in text.split()]

    def offsets(self, text: str) -> list[tuple[int, int]]:
        """The characters that each token of the text comes from."""
        return [word.span() for word in re.finditer(r"\S+", text)]

    def pieces(self, text: str) -> list[int]:
        """The tokens of a text that continues another."""
        return self.encode(text)

    def answer(self, given: object) -> tuple[int, ...]:
        """The tokens of a text, of one id, or of ids that are written like "#123" or "#12#3"."""
        if not isinstance(given, str):
            return (self.checked_id(given),)
        if self.wrote(given):
            return given.ids
        if len(given) >= MOST_IN_AN_ANSWER:
            raise PathsumError(f"An answer is under {MOST_IN_AN_ANSWER:,} characters. Shorten it.")
        if given not in self._answers:
            ids = map(int, given.split("#")[1:]) if is_written_id(given) else self.pieces(given)
            self._answers[given] = tuple(map(self.checked_id, ids))
        if not self._answers[given]:
            raise PathsumError(f"{quote(given[:80])} is not a token. Give at least one.")
        return self._answers[given]

    def wrote(self, text: object) -> TypeGuard[Reply]:
        """Whether it is a reply in these tokens, and not in another model's."""
        if not isinstance(text, Reply) or not text.ids or max(text.ids) >= self.size:
            return False
        return self.text(text.ids) == text

    def token(self, token: object, role: str) -> int:
        """The id of one token, given as an `answer` is."""
        pieces = self.answer(token)
        if len(pieces) == 1:
            return pieces[0]
        text = str(token)
        raise PathsumError(
            f"{quote(text)} is {len(pieces)} tokens ({self.labels(pieces, len(pieces), ', ')}), but "
            f"{role} must be one." + f" Did you mean {quote(' ' + text)}?" * self.spaced(text)
        )

    def spaced(self, word: str) -> bool:
        """Whether the word would be a single, different token with a space before it."""
        return False

    def first_unlike(self, other: "Vocabulary") -> int | None:
        """An id that both have for different tokens. A fine-tune may rename the special ones."""
        own, theirs = self._ordinary_tokens(), other._ordinary_tokens()
        return min((n for n in own.keys() & theirs.keys() if own[n] != theirs[n]), default=None)

    def _ordinary_tokens(self) -> dict[int, str]:
        return dict(enumerate(self._names))

    def checked_id(self, token: Any) -> int:
        try:
            index = -1 if isinstance(token, bool) else operator.index(token)
        except TypeError:
            index = -1
        if not 0 <= index < self.size:
            raise PathsumError(
                f"{str(token)[:80]} is not a token id: this model's run from 0 to {self.size - 1}."
            )
        return index


class Subwords(Vocabulary):
    """The vocabulary of a tokenizer."""

    reads_text = True

    def __init__(self, tokenizer: Tokenizer, rows: int, bos: int | None) -> None:
        super().__init__(min(rows, tokenizer.get_vocab_size()), bos)
        # A tokenizer saved after training may still carry the trainer's settings.
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self._tokenizer = tokenizer
        # Some tokenizers add or drop a space at the start of a text, so tokens are read after these.
        self._lead = self.encode("a\n")
        self._lead_text = self._decode(self._lead)
        self.adds_bos_itself = tokenizer.encode("a").ids[:1] == [bos]

    def label(self, token: int) -> str:
        text = self.text([token])
        if "\ufffd" not in text:
            return text
        spelling = self._tokenizer.id_to_token(token) or text
        if re.fullmatch("<0x..>", spelling) or not set(spelling) <= _BYTES.keys():
            return spelling
        text = bytes(_BYTES[letter] for letter in spelling).decode(errors="surrogateescape")
        return re.sub("[\udc80-\udcff]", lambda stray: f"<0x{ord(stray[0]) - 0xDC00:02X}>", text)

    def text(self, tokens: Sequence[int]) -> str:
        return self._decode([*self._lead, *tokens]).removeprefix(self._lead_text)

    def texts(self, tokens: Sequence[int]) -> list[str]:
        texts, first = [], 0
        for stop in range(1, len(tokens) + 1):
            text = self.text(tokens[first:stop])
            is_whole = not text.endswith("\ufffd") or stop == len(tokens)
            texts.append(text if is_whole else "")
            first = stop if is_whole else first
        return texts

    def as_plain_text(self, token: int, spelling: str) -> list[int] | None:
        name = self._controls.get(token)
        if name is None or name not in spelling:  # It may stand for a character that has no token.
            return None
        # Neither half is that token, and the tokenizer can match it only as a whole.
        middle = spelling.index(name) + 1
        return self.pieces(spelling[:middle]) + self.pieces(spelling[middle:])

    @cached_property
    def _controls(self) -> dict[int, str]:
        """The special tokens, and any other added one that the chat template knows."""
        source = self.template.source if self.template else ""
        return {
            token: added.content
            for token, added in self._tokenizer.get_added_tokens_decoder().items()
            if added.content.strip() and (added.special or added.content in source)
        }

    def encode(self, text: str) -> list[int]:
        try:
            text.encode()
            return self._tokenizer.encode(text, add_special_tokens=False).ids
        except UnicodeEncodeError as error:
            raise PathsumError(
                f"The text has a byte that is not UTF-8 at character {error.start}. Convert it."
            ) from None
        except Exception as error:  # tokenizers raises the bare class.
            raise PathsumError(f"The tokenizer cannot encode this text: {error}") from None

    def offsets(self, text: str) -> list[tuple[int, int]]:
        found = self._tokenizer.encode(text, add_special_tokens=False).offsets
        # Some tokenizers leave spaces out of their offsets, so that a lone space has none.
        return [(min(first, last - 1), last) for first, last in found]

    def pieces(self, text: str) -> list[int]:
        alone = self.encode(text)
        if [self.label(piece) for piece in alone] == [text]:
            return alone
        joined = self.encode("a\n" + text)
        return joined[len(self._lead) :] if joined[: len(self._lead)] == self._lead else alone

    def spaced(self, word: str) -> bool:
        if not word[:1].isalnum():
            return False
        pieces = self.pieces(" " + word)
        return len(pieces) == 1 and pieces != self.pieces(word)

    def _ordinary_tokens(self) -> dict[int, str]:
        added = self._tokenizer.get_added_tokens_decoder()
        spellings = self._tokenizer.get_vocab(with_added_tokens=False)
        return {token: text for text, token in spellings.items() if token not in added}

    def _decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=False)


def spans_of(texts: Sequence[str]) -> list[tuple[int, int]]:
    """Where each of a vocabulary's `texts` stands in the whole. Tokens that share one share its span."""
    spans = list(pairwise(accumulate(map(len, texts), initial=0)))
    for n in reversed(range(len(spans) - 1)):
        spans[n] = spans[n] if texts[n] else spans[n + 1]
    return spans


def is_written_id(text: str) -> bool:
    """Whether it is like "#123", which stands for the token of that id, or is several of those."""
    return re.fullmatch(r"(#[0-9]{1,9})+", text) is not None


def parse_ids(text: str, reason: str) -> list[int]:
    words = text.strip("[] \n").replace(",", " ").split()
    for word in words:
        if not re.fullmatch("[0-9]{1,9}", word):
            raise PathsumError(
                f'{reason}, so {quote(word[:80])} must be a token id. Write ids like "5 17 3".'
            )
    return [int(word) for word in words]
