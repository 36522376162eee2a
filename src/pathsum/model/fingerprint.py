"""Hashes that tell one model from another: of every weight, of the config and of the tokenizer.

They are taken from the normal form, so they cover a model in memory too, and a change to a file
that changes no number does not count. Stored runs hold them. A field that is at its default is left
out, so the normal form can gain a trait without changing the hashes of the models that lack it.

Weights are hashed where they lie: SHA-256 sees only a sum for each row.
"""

import hashlib
import inspect
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pathsum.model.checksums import row_sums
from pathsum.model.loading import Loaded
from pathsum.model.tokens import Subwords, Vocabulary


class Fingerprint(NamedTuple):
    weights: str
    config: str
    tokenizer: str


def fingerprint(model: Loaded) -> Fingerprint:
    """It is never kept, as weights can change in place: in a live model, or in a mapped file."""
    weights, config, tokenizer = hashlib.sha256(), hashlib.sha256(), hashlib.sha256()
    for place, leaf in _leaves(model.weights, ""):
        if isinstance(leaf, Tensor):
            sums = row_sums(leaf, model.weights.dtype).cpu()
            weights.update(sums.numpy().astype("<i8").tobytes())
            leaf = list(leaf.shape)
        config.update(ascii((place, leaf)).encode())
    for place, leaf in _leaves(_how_text_is_read(model.vocabulary), ""):
        tokenizer.update(f"{place} {leaf}\n".encode(errors="backslashreplace"))
    return Fingerprint(*(digest.hexdigest()[:16] for digest in (weights, config, tokenizer)))


def digest_of(value: object, dtype: torch.dtype) -> str:
    """One hash of the same kind for anything else that a result depends on."""
    digest = hashlib.sha256()
    for place, leaf in _leaves(value, ""):
        if isinstance(leaf, Tensor):
            leaf = list(leaf.shape), row_sums(leaf, dtype).tolist()
        digest.update(ascii((place, leaf)).encode())
    return digest.hexdigest()[:16]


def _how_text_is_read(vocabulary: Vocabulary) -> list[object]:
    source = (
        vocabulary._tokenizer.to_str() if isinstance(vocabulary, Subwords) else vocabulary._names
    )
    return [vocabulary.size, vocabulary.bos, vocabulary.template, source]


def _leaves(value: Any, place: str) -> Iterator[tuple[str, Any]]:
    """Every tensor and plain value that can be reached, each with its place."""
    if isinstance(value, Tensor):
        yield place, value
    elif isinstance(value, float):
        # The last digits of a power or a logarithm depend on the machine.
        yield place, f"{value:.12g}"
    elif value is None or isinstance(value, str | int | range | slice | Enum | torch.dtype):
        yield place, str(value)
    else:
        for name, part in _parts(value).items():
            yield from _leaves(part, f"{place}.{name}")


def _parts(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, set | frozenset):
        return dict(enumerate(sorted(value)))
    if isinstance(value, Mapping):
        return {key: value[key] for key in sorted(value, key=str)}
    if isinstance(value, partial):
        return {"function": value.func, "arguments": value.args, "keywords": value.keywords}
    if hasattr(value, "__wrapped__"):
        return _parts(value.__wrapped__)
    if inspect.ismethod(value):
        return {"function": value.__name__, "of": value.__self__}
    if inspect.isfunction(value):
        # What a function was made with, such as rotary's frequencies, is in its closure.
        held = [cell.cell_contents for cell in value.__closure__ or ()]
        return {"function": value.__name__, "closure": held, "defaults": value.__defaults__}
    if callable(value) and hasattr(value, "__name__"):
        return {"function": value.__name__}
    if not is_dataclass(value):
        # Anything else may be given a new repr, or hold an address in it.
        raise TypeError(f"A {type(value).__name__} in the normal form has no fingerprint.")
    parts: dict[str, Any] = {"class": type(value).__name__}
    for field in sorted(fields(value), key=lambda field: field.name):
        part, is_cache = getattr(value, field.name), field.name.startswith("_")
        if not is_cache and not _is_default(part, field.default):
            parts[field.name] = part
    return parts


def _is_default(value: object, default: object) -> bool:
    plain = isinstance(value, str | int | float)
    return value is default or (plain and value == default)
