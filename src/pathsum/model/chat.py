"""A conversation in a model's own chat template, which is not trusted and so is sandboxed."""

import json
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from typing import Any, NamedTuple, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from pathsum.errors import PathsumError

Messages = Sequence[Mapping[str, Any]]
# Whether a prompt is a chat, or else that chat's "system", "opening" and template options.
Chat = bool | Mapping[str, Any]

SET_BY_US = frozenset({"messages", "add_generation_prompt", "continue_final_message"})

# One thing under three names. The first that a message has counts.
_REASONING = ("reasoning_content", "thinking", "reasoning")
_MOST_CHARACTERS = 1 << 22
_MOST_SECONDS = 2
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


class _Generation(Extension):
    """Some templates mark the assistant's turns for training. The marks print nothing."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def __init__(self, source: str) -> None:
        extensions: list[str | type[Extension]] = ["jinja2.ext.loopcontrols", _Generation]
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        self.globals |= {
            "raise_exception": _refuse,
            "strftime_now": lambda f: f"{datetime.now():{f}}",
        }
        self.filters["tojson"] = lambda value, **how: json.dumps(
            value, **{"ensure_ascii": False} | how
        )
        self._deadline = time.monotonic() + _MOST_SECONDS
        tree = self.parse(source)
        self.variables = frozenset(name.name for name in tree.find_all(nodes.Name))
        self._template = self.from_string(tree)

    def run(self, settings: Mapping[str, Any]) -> str:
        self._deadline = time.monotonic() + _MOST_SECONDS
        text = ""
        for piece in self._template.generate(settings):
            text += piece
            if len(text) > _MOST_CHARACTERS:
                _refuse("its text is too long")
        return text

    def call(self, context: Context, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if time.monotonic() > self._deadline:
            _refuse("it takes too long")
        return super().call(context, function, *arguments, **keywords)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        first, second = (abs(x) if isinstance(x, int | float) else len(x) for x in (left, right))
        if operator == "**" or first * second > _MOST_CHARACTERS:
            _refuse("it builds too large a value")
        return super().call_binop(context, operator, left, right)


@lru_cache(maxsize=4)
def _sandbox(source: str) -> _Sandbox:
    """Compiling takes far longer than rendering, and a file has many rows."""
    return _Sandbox(source)


def _refuse(reason: str) -> NoReturn:
    raise TemplateError(reason)
