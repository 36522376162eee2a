"""From text to token ids and back."""

import operator
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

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

# After these a word goes straight on: a bracket, a currency sign, an opening quote or a hyphen.
_OPEN_END = re.compile(r"""([\s(\[{$£€“‘]|\s["']|\w[-/_])\Z""")  # noqa: RUF001
EACH_PIECE = "To explain each piece in turn, use `Model.expand_answer`."
MOST_IN_AN_ANSWER = 1000  # characters


class Vocabulary:
    """Tokens that are named by a list, or else by their ids, and are written between spaces.

    `size` counts real tokens. The embedding may have padding rows beyond them.
    """

    template: ChatTemplate | None = None
    reads_text = False
    adds_bos = True  # whether the model's own tokenizer puts BOS before a text

    def __init__(self, size: int, bos: int | None = None, names: Sequence[str] = ()) -> None:
        self.size = size
        self.bos = bos
        self._names = names

    def label(self, token: int) -> str:
        return self._names[token] if self._names else str(token)

    def text(self, tokens: Sequence[int]) -> str:
        """What some tokens add to the text before them."""
        return " ".join(map(self.label, tokens))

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

    def token(self, token: object, role: str = "a target", advice: str = EACH_PIECE) -> int:
        """The id of one token, given as its text, as its id, or as text like "#123".

        `advice` is for a target of several tokens.
        """
        if not isinstance(token, str):
            return self.checked_id(token)
        if is_written_id(token):
            return self.checked_id(int(token[1:]))
        pieces = self.pieces(token) if len(token) < MOST_IN_AN_ANSWER else []
        if len(pieces) == 1:
            return self.checked_id(pieces[0])
        if not pieces:
            raise PathsumError(f"{quote(token[:80])} is not a token, but {role} must be one.")
        labels = [self.label(piece) for piece in pieces]
        message = (
            f"{quote(token)} is {len(pieces)} tokens ({', '.join(map(quote, labels))}), "
            f"but {role} must be one."
        )
        if self.spaced(token):
            message += f" Did you mean {quote(' ' + token)}?"
        if role == "a target":
            message += f" {advice}"
        raise PathsumError(message)

    def spaced(self, word: str) -> bool:
        """Whether the word would be a single, different token with a space before it."""
        return False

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
        self.adds_bos = tokenizer.encode("a").ids[:1] == [bos]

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

    def _decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=False)


def is_written_id(text: str) -> bool:
    """Whether it is like "#123", which stands for the token of that id."""
    return re.fullmatch(r"#[0-9]{1,9}", text) is not None


def needs_space(before: str, word: str) -> bool:
    """Whether a space belongs between some text and the word that continues it."""
    if not before or not word or _OPEN_END.search(before[-2:].rjust(2)):
        return False
    last, first = before[-1], word[0]
    return not (last.isdigit() and first.isdigit()) and not _written_without_spaces(last)


def _written_without_spaces(character: str) -> bool:
    scripts = ("CJK", "HIRAGANA", "KATAKANA", "IDEOGRAPHIC", "FULLWIDTH", "THAI")
    return unicodedata.name(character, "").startswith(scripts)


def parse_ids(text: str, reason: str) -> list[int]:
    words = text.strip("[] \n").replace(",", " ").split()
    for word in words:
        if not re.fullmatch("[0-9]{1,9}", word):
            raise PathsumError(
                f'{reason}, so {quote(word[:80])} must be a token id. Write ids like "5 17 3".'
            )
    return [int(word) for word in words]
