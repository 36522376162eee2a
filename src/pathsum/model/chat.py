"""A conversation in a model's own chat template, which is not trusted and so is sandboxed."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from pathsum.errors import PathsumError

if TYPE_CHECKING:
    from pathsum.model.sandbox import Sandbox

Messages = Sequence[Mapping[str, Any]]
# Whether a prompt is a chat, or else that chat's "system", "opening" and template options.
Chat = bool | Mapping[str, Any]

SET_BY_US = frozenset({"messages", "add_generation_prompt", "continue_final_message"})

# One thing under three names. The first that a message has counts.
_REASONING = ("reasoning_content", "thinking", "reasoning")
# Put in a message to see where the template writes it. Unicode keeps these two out of all text.
_START, _END = "\ufdd0", "\ufdd1"


class Turn(NamedTuple):
    """Where a message's own words stand in the text, in characters."""

    role: str
    start: int
    end: int


@dataclass(frozen=True)
class ChatTemplate:
    source: str
    special_tokens: Mapping[str, str]

    @property
    def variables(self) -> frozenset[str]:
        """The names that the template reads."""
        try:
            return _sandbox(self.source).variables
        except Exception as error:  # Even parsing can fail in many ways.
            raise _failed(error) from None

    def render(self, messages: Messages, options: Mapping[str, Any] | None = None) -> str:
        """The text up to the assistant's reply, or up to the end of a reply that has been begun."""
        *earlier, last = messages
        settings = {"tools": None, "documents": None, **self.special_tokens, **(options or {})}
        if last["role"] != "assistant":
            return self._text(messages, settings | {"add_generation_prompt": True})
        # As in transformers, the space after the mark shows whether the template trims messages.
        mark = _END + _START
        marked = [*earlier, {**last, "content": f"{last['content']}{mark} "}]
        text = self._text(marked, settings | {"add_generation_prompt": False})
        begun, found, rest = text.rpartition(mark)
        if not found or last["content"].strip() not in begun:
            raise _failed("it rewrites or leaves out the assistant's opening")
        return begun if rest.startswith(" ") else begun.rstrip()

    def turns(self, messages: Messages, options: Mapping[str, Any]) -> Iterator[Turn]:
        """Each message that the template writes as it was given, and its own system message."""
        text = self.render(messages, options)
        if messages[0]["role"] != "system":
            probe = [{"role": "system", "content": _START}, *messages]
            if span := self._in_place_of_mark(text, probe, options):
                yield Turn("system", *span)
        for index, message in enumerate(messages):
            content, begun = message.get("content") or "", index == len(messages) - 1
            if not (words := content.strip()):
                continue
            marked = {**message, "content": content.replace(words, _START, 1)}
            probe = [*messages[:index], marked, *messages[index + 1 :]]
            if span := self._in_place_of_mark(text, probe, options):
                end = len(text) if begun and message["role"] == "assistant" else span[1]
                yield Turn(message["role"], span[0], end)

    def _in_place_of_mark(
        self, text: str, probe: Messages, options: Mapping[str, Any]
    ) -> tuple[int, int] | None:
        """The span of `text` where the probe has its mark, if the two differ in nothing else."""
        try:
            before, found, after = self.render(probe, options).partition(_START)
        except PathsumError:  # Some templates refuse a system message.
            return None
        start, end = len(before), len(text) - len(after)
        same_around = text.startswith(before) and text.endswith(after)
        return (start, end) if found and same_around and start < end else None

    def _text(self, messages: Messages, settings: Mapping[str, Any]) -> str:
        try:
            return _sandbox(self.source).run(
                {**settings, "messages": list(map(_as_read, messages))}
            )
        except Exception as error:  # A template can fail in any way that Python's operators can.
            raise _failed(error) from None


def _as_read(message: Mapping[str, Any]) -> dict[str, Any]:
    """As in transformers, a null is no key, and reasoning goes under the names that templates read."""
    given = {key: value for key, value in message.items() if value is not None}
    for name in _REASONING:
        if name in given:
            return {"thinking": given[name]} | given | {"reasoning_content": given[name]}
    return given


def _failed(cause: object) -> PathsumError:
    return PathsumError(
        f"The model's chat template failed: {str(cause)[:200]}. Write the conversation out "
        "yourself, and leave out `chat=True`."
    )


@lru_cache(maxsize=4)
def _sandbox(source: str) -> "Sandbox":
    """Compiling takes far longer than rendering, and a file has many rows."""
    from pathsum.model.sandbox import Sandbox  # Only a chat pays for importing Jinja.

    return Sandbox(source)
