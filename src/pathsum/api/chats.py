"""A prompt as a conversation: its messages, the template's options, and where each role speaks."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from pathsum.errors import PathsumError, did_you_mean
from pathsum.model.chat import SET_BY_US, Chat, ChatTemplate, Messages
from pathsum.model.loading import Loaded


def is_chat(chat: Chat) -> bool:
    return isinstance(chat, Mapping) or bool(chat)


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
    return template.render(_messages(prompt, chat), options), notes


def role_positions(model: Loaded, prompt: object, chat: Chat) -> dict[str, frozenset[int]]:
    """The tokens of each role's own words, without the template's tags."""
    template, messages, options = _template(model), _messages(prompt, chat), _options(chat)
    offsets = model.vocabulary.offsets(template.render(messages, options))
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
    return {name: value for name, value in options.items() if name not in ("system", "opening")}


def _messages(prompt: object, chat: Chat) -> Messages:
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
