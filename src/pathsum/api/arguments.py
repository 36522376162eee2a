"""Prompts, targets, heads and positions, in each form that a caller may give them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pathsum.api.chats import chat_text, is_chat
from pathsum.errors import PathsumError, check_count
from pathsum.grammar.parser import parse_heads, parse_where
from pathsum.grammar.patterns import check_name, name_of
from pathsum.linear.margins import Margin, MarginChange, strongest_source
from pathsum.linear.run import LinearRun
from pathsum.model.cases import Case, Where
from pathsum.model.chat import Chat, Messages
from pathsum.model.loading import Loaded
from pathsum.model.units import Unit
from pathsum.questions.about import position_of, target_words
from pathsum.text import quote

Prompt = str | Sequence[int] | Messages | Tensor | np.ndarray
Blank = int | str | Sequence[int | str]
Tokens = str | int | Sequence[str | int]
# Some tokens, tokens with weights, or a direction in the stream.
TargetLike = Tokens | Mapping[str, float] | Mapping[int, float] | Tensor | np.ndarray

# No tokenizer packs more into a token, so a longer text is refused without being tokenized.
_MOST_CHARACTERS_A_TOKEN = 256


def prompt_ids(
    model: Loaded, prompt: object, *, bos: bool, chat: Chat = False, role: str = "prompt"
) -> tuple[list[int], list[str]]:
    """The token ids, and any notes. Text gets one BOS if the model expects it. Ids are as given."""
    vocabulary, context = model.vocabulary, model.weights.context
    notes: list[str] = []
    if is_chat(chat):
        # A template writes the BOS that the model was tuned with, or none.
        (prompt, more), bos = chat_text(model, prompt, chat), False
        notes += more
    if isinstance(prompt, str):
        if len(prompt) > context * _MOST_CHARACTERS_A_TOKEN:
            raise _too_long(f"{len(prompt):,} characters", role, context)
        ids = vocabulary.encode(prompt)
        first = vocabulary.bos if bos and vocabulary.adds_bos else None
        if ids and first is not None and ids[0] != first:
            ids.insert(0, first)
            if not vocabulary.adds_bos_itself:
                notes.append(
                    f"{vocabulary.labels([first])} was put first as BOS, though the tokenizer adds "
                    "none. `bos=False` leaves it out."
                )
        if ids and prompt.endswith(" ") and vocabulary.label(ids[-1]).endswith(" "):
            notes.append(ends_in_a_space(role))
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


def ends_in_a_space(role: str) -> str:
    return (
        f"The {role} ends in a space, which changes the prediction: a word's token usually brings "
        "its own space. Leave it out unless you mean it."
    )


def listed_tokens(tokens: Any) -> list[Any]:
    """One token or several, as a list."""
    if isinstance(tokens, Tensor | np.ndarray):
        tokens = tokens.tolist()
    several = isinstance(tokens, Iterable) and not isinstance(tokens, str | bytes)
    return list(tokens) if several else [tokens]


def one_token(model: Loaded, token: str | int | None) -> tuple[int | None, list[str]]:
    """A table has no prompt to judge a spelling by, so either is taken, and the rarer is noted."""
    if token is None:
        return None, []
    notes = []
    if isinstance(token, str) and model.vocabulary.spaced(token):
        notes.append(
            f"{quote(token)} has no leading space. After another word, the token is "
            f"{quote(' ' + token)}."
        )
    return model.vocabulary.token(token, "a row or column"), notes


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
        return case.index(given)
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


def _too_long(size: str, role: str, context: int) -> PathsumError:
    return PathsumError(
        f"The {role} is {size}, but this model reads at most {context:,} tokens, BOS included. "
        "Shorten it."
    )
