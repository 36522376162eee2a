"""A context as pieces: the user's own, or the sentences or paragraphs of some documents."""

import os
import re
from bisect import bisect_right
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple

import sentencex

from pathsum.asking.arguments import check_characters
from pathsum.errors import PathsumError, check_choice
from pathsum.files import read_text
from pathsum.model.loading import Loaded
from pathsum.text import quote

ContextLike = (
    str | os.PathLike[str] | Sequence[str] | Sequence[os.PathLike[str]] | Mapping[str, str]
)

BLANK_LINE = "\n\n"
_BREAKS = {"paragraphs": r"\n\s*\n", "lines": r"\n", "documents": r"\Z"}
KINDS = ("sentences", *_BREAKS)
_FILE_NAME = re.compile(r".{1,255}\.\w{1,8}")


class Piece(NamedTuple):
    """A context's pieces are joined as they are, so each has the white space that follows it."""

    text: str
    document: str | None = None
    is_cut: bool = False  # from a longer text, and not given as a piece


def pieces_of(model: Loaded, context: ContextLike, kind: str | None) -> list[Piece]:
    if kind is not None:
        check_choice("kind of piece", kind, KINDS)
    given = _listed(context)
    if isinstance(context, Mapping):
        documents = [Piece(text, str(name)) for name, text in zip(context, given, strict=True)]
    elif given and all(isinstance(each, os.PathLike) for each in given):
        documents = [Piece(read_text(Path(each)).strip(), os.fspath(each)) for each in given]
    else:
        documents = [Piece(text) for text in given]
    for document in documents:
        _check_text(document)
    check_characters(model, sum(len(each.text) for each in documents), "context")
    if not any(each.text.strip() for each in documents):
        raise PathsumError("The context is empty. Give it some text.")
    if documents[0].document is None and not isinstance(context, str):
        if kind is not None:
            raise PathsumError(
                "A list of texts is already cut into pieces, so leave out `pieces=`. To have several "
                "documents cut, give a dict of them by name."
            )
        return documents
    apart = [each._replace(text=each.text.rstrip() + BLANK_LINE) for each in documents[:-1]]
    return [
        Piece(text, name, is_cut=True)
        for whole, name, _ in (*apart, documents[-1])
        for text in cut(whole, kind or "sentences")
    ]


def cut(text: str, kind: str) -> list[str]:
    """Texts that join to give it again. None is only white space, unless the whole is."""
    if kind == "sentences":
        # The library's English rules also know other scripts' full stops. Others add abbreviations.
        found = sentencex.get_sentence_boundaries("en", text)
        ends = [sentence["end_index"] for sentence in found]
    else:
        ends = [match.end() for match in re.finditer(_BREAKS[kind], text)]
    trimmed = ((stop, text[start:stop].lstrip()) for start, stop in pairwise([0, *ends, len(text)]))
    starts = [stop - len(own) for stop, own in trimmed if own]
    return [text[start:stop] for start, stop in pairwise([0, *starts[1:], len(text)])]


def without(pieces: Sequence[Piece], removed: Collection[int]) -> list[Piece]:
    """With those emptied. A paragraph or a text that loses its last sentence still ends as it did."""
    left, previous = list(pieces), None
    for number, piece in enumerate(pieces):
        if number not in removed:
            previous = number
            continue
        left[number] = piece._replace(text="")
        if piece.is_cut and previous is not None:
            words, gap = left[previous].text.rstrip(), piece.text[len(piece.text.rstrip()) :]
            breaks = left[previous].text[len(words) :].count("\n")
            if number == len(pieces) - 1 or gap.count("\n") > breaks:
                left[previous] = left[previous]._replace(text=words + gap)
    return left


def owners(pieces: Sequence[str], spans: Iterable[tuple[int, int]]) -> list[int]:
    """The piece that each span of their joined text belongs to: that of its first visible character.

    So a word's token goes with the word, though its space ends the sentence before.
    """
    text, ends = "".join(pieces), list(accumulate(map(len, pieces)))
    found = []
    for start, stop in spans:
        own = text[max(start, 0) : stop]
        first = max(start, 0) + (len(own) - len(own.lstrip()) if own.strip() else 0)
        found.append(bisect_right(ends, min(first, len(text) - 1)))
    return found


def _listed(context: object) -> list:  # type: ignore[type-arg]
    if isinstance(context, Mapping):
        return list(context.values())
    several = isinstance(context, Iterable) and not isinstance(context, str | bytes)
    return list(context) if several else [context]  # type: ignore[call-overload]


def _check_text(document: Piece) -> None:
    text, name, _ = document
    if not isinstance(text, str):
        raise PathsumError(
            f"The context has {str(text)[:80]}, of type {type(text).__name__}. Give a text, a list "
            "of its pieces, a dict of documents by name, or one or more files as `Path`s."
        )
    if name is not None and not text.strip():
        raise PathsumError(
            f"The context {name[:200]} is empty. Give it some text, or leave it out."
        )
    if name is None and _FILE_NAME.fullmatch(text) and os.path.isfile(text):
        raise PathsumError(
            f"The context {quote(text)} is the name of a file, but a string is the text itself. To "
            "read the file, give it as a `Path`."
        )
