"""Prompts, targets, heads and positions, in each form that a caller may give them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pathsum.answers.about import position_of, target_words
from pathsum.circuits.margins import Margin, MarginChange, strongest_source
from pathsum.errors import PathsumError, check_count
from pathsum.linearised.cases import Case, Where, position_index
from pathsum.linearised.run import LinearRun
from pathsum.linearised.units import Unit
from pathsum.model.chat import Messages
from pathsum.model.loading import Loaded
from pathsum.paths.meaning import check_name
from pathsum.paths.parser import parse_heads, parse_where
from pathsum.paths.patterns import name_of
from pathsum.text import quote

Prompt = str | Sequence[int] | Messages | Tensor | np.ndarray
Blank = int | str | Sequence[int | str]
Tokens = str | int | Sequence[str | int]
# Some tokens, tokens with weights, or a direction in the stream.
TargetLike = Tokens | Mapping[str, float] | Mapping[int, float] | Tensor | np.ndarray

# No tokenizer packs more into a token, so a longer text is refused without being tokenized.
_MOST_CHARACTERS_A_TOKEN = 256


def prompt_ids(
    model: Loaded, prompt: object, *, bos: bool, chat: bool = False, role: str = "prompt"
) -> tuple[list[int], list[str]]:
    """The token ids, and any notes. Text gets one BOS; ids are used as given."""
    vocabulary, context = model.vocabulary, model.weights.context
    notes = []
    if chat:
        # A template writes the BOS that the model was tuned with, or none.
        prompt, bos = _conversation(model, prompt), False
    if isinstance(prompt, str):
        if len(prompt) > context * _MOST_CHARACTERS_A_TOKEN:
            raise _too_long(f"{len(prompt):,} characters", role, context)
        ids = vocabulary.encode(prompt)
        if ids and bos and vocabulary.bos is not None and ids[0] != vocabulary.bos:
            ids.insert(0, vocabulary.bos)
        if ids and prompt.endswith(" ") and vocabulary.label(ids[-1]).endswith(" "):
            notes.append(
                f"The {role} ends in a space, which changes the prediction: a word's token usually "
                "brings its own space. Leave it out unless you mean it."
            )
    elif isinstance(prompt, Tensor | np.ndarray) and prompt.ndim:
        # A tokenizer returns a batch of one.
        ids = (prompt[0] if prompt.ndim == 2 and len(prompt) == 1 else prompt).tolist()
    elif isinstance(prompt, Sequence) and not isinstance(prompt, bytes):
        ids = list(prompt)
    else:
        raise PathsumError(f"A {role} is text or a list of token ids, not {type(prompt).__name__}.")
    if not ids:
        raise PathsumError(f"The {role} is empty. Give at least one token.")
    if len(ids) > context:
        raise _too_long(f"{len(ids):,} tokens", role, context)
    return [vocabulary.checked_id(token) for token in ids], notes


def token_ids(model: Loaded, tokens: Any, role: str = "a target") -> tuple[list[int], list[str]]:
    """The ids of one token or of a set of them, and any notes."""
    if isinstance(tokens, Tensor | np.ndarray):
        tokens = tokens.tolist()
    several = isinstance(tokens, Iterable) and not isinstance(tokens, str | bytes)
    listed = list(tokens) if several else [tokens]
    if not listed:
        raise PathsumError(f"The list of tokens is empty, but {role} needs at least one.")
    ids = list(dict.fromkeys(model.vocabulary.token(token, role) for token in listed))
    notes = [
        f"{quote(word)} has no leading space. After another word, the token is {quote(' ' + word)}."
        for word in listed
        if isinstance(word, str) and model.vocabulary.spaced(word) and " " + word not in listed
    ]
    return ids, notes


def weighted(model: Loaded, target: object) -> dict[int, float]:
    """The weight of each token, by its id, if the target is a mapping. Otherwise there are none."""
    if not isinstance(target, Mapping):
        return {}
    weights: dict[int, float] = {}
    for token, weight in zip(target, plain(list(target.values())), strict=True):
        if not isinstance(weight, int | float) or not math.isfinite(weight):
            raise PathsumError(
                f"The weight of {token!r} is {str(weight)[:80]}, but it must be a number."
            )
        (own,), _ = token_ids(model, [token])
        weights[own] = weights.get(own, 0.0) + weight
    return weights


def one_token(model: Loaded, token: str | int | None) -> tuple[int | None, list[str]]:
    if token is None:
        return None, []
    ids, notes = token_ids(model, [token], "a row or column")
    return ids[0], notes


def heads(model: Loaded, text: object) -> list[Unit]:
    found = parse_heads(text)
    for unit in found:
        check_name(name_of(unit), model.weights)
    return found


def head(model: Loaded, text: object) -> Unit:
    first, *others = heads(model, text)
    if others:
        raise PathsumError(f"{str(text)[:80]!r} is not one head. Write a head like L9H9.")
    return first


def where(case: Case, text: str) -> Where:
    """The text that stands at some positions, or whatever may follow @ in a pattern."""
    return parse_where(text) if text.startswith("@") and text not in case.tokens else text


def position(case: Case, given: int | str) -> int:
    if not isinstance(given, str):
        return position_index(given, len(case.ids))
    first, *others = sorted(case.positions(where(case, given)))
    if others:
        places = ", ".join(map(str, (first, *others[:9])))
        raise PathsumError(
            f"{quote(given)} is at positions {places}, but one is needed. Give its number."
        )
    return first


def margin(run: LinearRun, name: str, to: int | str | None, source: int | str | None) -> Margin:
    unit = head(run.model, name)
    if unit.layer > run.target.layer:
        raise PathsumError(f"{unit} comes after {target_words(run)}. Ask about an earlier head.")
    to = position_of(run) if to is None else position(run.case, to)
    if source is None:
        source = strongest_source(run, unit, to)
    kind = MarginChange if run.contrasted else Margin
    return kind(run, unit, to, position(run.case, source))


def plain(value: Any) -> Any:
    """NumPy's and torch's numbers as Python's, and any collection as a list: what JSON can store."""
    if isinstance(value, Tensor | np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, Iterable) and not isinstance(value, str | bytes):
        return list(map(plain, value))
    return value


def check_top(top: int | None, what: str = "top") -> None:
    if top is not None:
        check_count(what, top, 10**9)


def is_direction(target: object) -> bool:
    if isinstance(target, np.ndarray):
        return target.dtype.kind == "f"
    return isinstance(target, Tensor) and target.is_floating_point()


def direction(model: Loaded, target: Any, layer: int | None) -> Tensor:
    vector, width = torch.as_tensor(target, device="cpu").detach().clone(), model.weights.width
    if vector.shape != (width,) or not vector.isfinite().all():
        raise PathsumError(
            f"The direction has shape {list(vector.shape)}, but it must be {width} finite "
            "numbers, one for each entry of the residual stream."
        )
    if layer is not None:
        check_count("layer", layer, len(model.weights.blocks), least=0)
    return vector


def _conversation(model: Loaded, prompt: Any) -> str:
    if model.vocabulary.template is None:
        raise PathsumError(f"{model.name} has no chat template. Leave out `chat=True`.")
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not (prompt and isinstance(messages, Sequence)) or not all(
        isinstance(message, Mapping)
        and all(type(message.get(k)) is str for k in ("role", "content"))
        for message in messages
    ):
        raise PathsumError(
            'A chat is some text, or a list like [{"role": "user", "content": "Hi"}].'
        )
    return model.vocabulary.template.render(messages)


def _too_long(size: str, role: str, context: int) -> PathsumError:
    return PathsumError(
        f"The {role} is {size}, but this model reads at most {context:,} tokens, BOS included. "
        "Shorten it."
    )
