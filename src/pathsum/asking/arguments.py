"""Prompts, chats, targets, heads and positions, in each form that a caller may give them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pathsum.errors import PathsumError, check_count, did_you_mean
from pathsum.grammar.parser import parse_heads, parse_where
from pathsum.grammar.patterns import check_name, name_of
from pathsum.model.cases import CONTRASTS_OWN, Case, Named, Where
from pathsum.model.chat import SET_BY_US, Chat, ChatTemplate, Messages
from pathsum.model.loading import Loaded
from pathsum.model.units import Unit
from pathsum.text import quote

# No tokenizer packs more into a token, so a longer text is refused without being tokenized.
_MOST_CHARACTERS_A_TOKEN = 256
_MESSAGES = ("system", "contrast_system", "opening", "opening_ids")


def prompt_ids(
    model: Loaded, prompt: object, *, bos: bool, chat: Chat = False, role: str = "prompt"
) -> tuple[list[int], list[str]]:
    """The token ids, and any notes. Text gets one BOS if the model expects it. Ids are as given."""
    vocabulary, context = model.vocabulary, model.context
    notes: list[str] = []
    if is_chat(chat):
        prompt, notes = chat_text(model, prompt, chat)
    if isinstance(prompt, str):
        check_characters(model, len(prompt), role)
        ids, first = vocabulary.encode(prompt), bos_for(model, bos=bos, chat=chat)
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
        if any(isinstance(item, Mapping) and "role" in item for item in ids[:1]):
            raise PathsumError(f"The {role} is a list of messages. Give `chat=True` with it.")
        if any(isinstance(item, str) for item in ids[:1]):
            raise PathsumError(f"The {role} is a list of texts. Give one text, or token ids.")
    else:
        raise PathsumError(f"A {role} is text or a list of token ids, not {type(prompt).__name__}.")
    if isinstance(chat, Mapping):
        ids += listed_tokens(chat.get("opening_ids", ()))
    if not ids:
        raise PathsumError(f"The {role} is empty. Give at least one token.")
    if len(ids) > context:
        raise _too_long(f"{len(ids):,} tokens", role, context)
    return [vocabulary.checked_id(token) for token in ids], notes


def bos_for(model: Loaded, *, bos: bool, chat: Chat) -> int | None:
    """What is put before a text. A template writes the BOS that the model was tuned with, or none."""
    return model.vocabulary.bos if bos and model.vocabulary.adds_bos and not is_chat(chat) else None


def check_characters(model: Loaded, count: int, role: str) -> None:
    if count > model.context * _MOST_CHARACTERS_A_TOKEN:
        raise _too_long(f"{count:,} characters", role, model.context)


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
    if text in case.tokens:
        return text
    if case.slots and CONTRASTS_OWN.fullmatch(text):
        return Named(text)
    return parse_where(text) if text.startswith("@") else text


def position(case: Case, given: int | str) -> int:
    if not isinstance(given, str):
        return case.index(given)
    found = case.positions(where(case, given))
    # A name may also take in tokens that only the contrast has. The prompt's own is meant.
    first, *others = sorted([j for j in found if j < case.shown] or found)
    if others:
        places = ", ".join(map(str, (first, *others[:9])))
        raise PathsumError(
            f"{quote(given)} is at positions {places}, but one is needed. Give its number."
        )
    return first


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


def is_chat(chat: Chat) -> bool:
    return isinstance(chat, Mapping) or bool(chat)


def contrast_chat(chat: Chat) -> Chat:
    """A contrast may have a system message of its own, or with "" none."""
    if not isinstance(chat, Mapping) or chat.get("contrast_system") is None:
        return chat
    return {**chat, "system": chat["contrast_system"] or None}


def last_text(prompt: object, chat: Chat) -> str:
    """The user's own text that an answer directly follows. In a chat, that is the reply's opening."""
    if not is_chat(chat):
        return prompt if isinstance(prompt, str) else ""
    last = messages_of(prompt, chat)[-1]
    return str(last["content"]) if last["role"] == "assistant" else ""


def without_last_space(prompt: Any, chat: Chat) -> tuple[Any, Chat]:
    """Taken off the `last_text`, wherever that is."""
    if isinstance(chat, Mapping) and chat.get("opening"):
        return prompt, {**chat, "opening": chat["opening"].removesuffix(" ")}
    if prompt is None or not last_text(prompt, chat).endswith(" "):
        return prompt, chat
    if isinstance(prompt, str):
        return prompt[:-1], chat
    *earlier, last = prompt
    return [*earlier, {**last, "content": last["content"][:-1]}], chat


def chat_text(model: Loaded, prompt: object, chat: Chat) -> tuple[str, list[str]]:
    """The conversation in the model's template, and any notes."""
    template, options = _template(model), _options(chat)
    # One script may serve several models, so an option that this one lacks is no fault. A slip is.
    lacking = [name for name in options if name not in template.variables]
    for name in lacking:
        if meant := did_you_mean(name, template.variables - SET_BY_US):
            raise PathsumError(f"This model's chat template has no option {name[:80]}.{meant}")
    notes = [
        f"This model's chat template has no option {name[:80]}, so that changes nothing."
        for name in lacking
    ]
    return template.render(messages_of(prompt, chat), options), notes


def role_positions(
    model: Loaded, prompt: object, chat: Chat, offsets: Sequence[tuple[int, int]] = ()
) -> dict[str, frozenset[int]]:
    """The tokens of each role's own words, without the template's tags.

    `offsets` are needed only if the text was not cut into its usual tokens.
    """
    template, messages, options = _template(model), messages_of(prompt, chat), _options(chat)
    offsets = offsets or model.vocabulary.offsets(template.render(messages, options))
    positions: dict[str, set[int]] = defaultdict(set)
    for role, start, end in template.turns(messages, options):
        inside = (n for n, (first, last) in enumerate(offsets) if first < end and last > start)
        positions[role].update(inside)
    return {role: frozenset(found) for role, found in positions.items() if found}


def _template(model: Loaded) -> ChatTemplate:
    if model.vocabulary.template is None:
        raise PathsumError(
            f"{model.name} has no chat template. Leave out `chat=True`, and any system message or "
            "opening. If it should have one and came from the hub's cache, load it once with a "
            "connection."
        )
    return model.vocabulary.template


def _options(chat: Chat) -> dict[str, Any]:
    options = dict(chat) if isinstance(chat, Mapping) else {}
    for name in options:
        if not isinstance(name, str) or name in SET_BY_US:
            raise PathsumError(
                f"{str(name)[:80]} cannot be a template option. Give one such as enable_thinking. "
                "To begin the assistant's reply, give an opening."
            )
    return {name: value for name, value in options.items() if name not in _MESSAGES}


def messages_of(prompt: object, chat: Chat) -> Messages:
    given = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not isinstance(given, Sequence) or not given or not all(map(_is_message, given)):
        raise PathsumError(
            'A chat is some text, or a list like [{"role": "user", "content": "Hi"}].'
        )
    messages = list(given)
    if (system := _added(chat, "system", "system", beside=messages[0])) is not None:
        messages.insert(0, system)
    if (opening := _added(chat, "opening", "assistant", beside=messages[-1])) is not None:
        messages.append(opening)
    if messages[-1].get("content") is None:
        raise PathsumError("The chat's last message has no content. Give it some, or leave it out.")
    return messages


def _added(chat: Chat, key: str, role: str, beside: Mapping[str, str]) -> dict[str, str] | None:
    content = chat.get(key) if isinstance(chat, Mapping) else None
    if content is None:
        return None
    if not isinstance(content, str):
        raise PathsumError(f"The chat's {key} is {str(content)[:80]}, but it must be text.")
    if beside["role"] == role:
        raise PathsumError(f"The messages have their own {key}, and another was given. Give one.")
    return {"role": role, "content": content}


def _is_message(message: object) -> bool:
    """A reply that only reasons or calls a tool has no content."""
    return (
        isinstance(message, Mapping)
        and isinstance(message.get("role"), str)
        and (
            isinstance(message.get("content"), str)
            or (message.get("content") is None and message["role"] == "assistant")
        )
    )
