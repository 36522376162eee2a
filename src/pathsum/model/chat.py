"""A conversation in a model's own chat template, which is not trusted and so is sandboxed."""

import json
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from pathsum.errors import PathsumError

Messages = Sequence[Mapping[str, str]]

_MOST_CHARACTERS = 1 << 22
_MOST_SECONDS = 2


@dataclass(frozen=True)
class ChatTemplate:
    source: str
    special_tokens: Mapping[str, str]

    def render(self, messages: Messages) -> str:
        """The text up to the assistant's reply, or up to the end of a reply that has been begun."""
        begun = messages[-1]["content"].strip() if messages[-1]["role"] == "assistant" else None
        text = ""
        try:
            template = _Sandbox().from_string(self.source)
            settings = {**self.special_tokens, "add_generation_prompt": begun is None}
            for piece in template.generate(settings, messages=messages):
                text += piece
                if len(text) > _MOST_CHARACTERS:
                    _refuse("its text is too long")
        except Exception as error:  # A template can fail in any way that Python's operators can.
            raise PathsumError(
                f"The model's chat template failed: {str(error)[:200]}. Write the conversation "
                "out yourself, and leave out `chat=True`."
            ) from None
        return text[: text.rindex(begun) + len(begun)] if begun and begun in text else text


class _Generation(Extension):
    """Some templates mark the assistant's turns for training. The marks print nothing."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def __init__(self) -> None:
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

    def call(self, context: Context, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if time.monotonic() > self._deadline:
            _refuse("it takes too long")
        return super().call(context, function, *arguments, **keywords)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        first, second = (abs(x) if isinstance(x, int | float) else len(x) for x in (left, right))
        if operator == "**" or first * second > _MOST_CHARACTERS:
            _refuse("it builds too large a value")
        return super().call_binop(context, operator, left, right)


def _refuse(reason: str) -> NoReturn:
    raise TemplateError(reason)
