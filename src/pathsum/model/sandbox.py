"""Jinja for a chat template, which is not trusted: no access to Python, and limited time and size."""

import json
import time
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

_MOST_CHARACTERS = 1 << 22
_MOST_SECONDS = 2


class _Generation(Extension):
    """Some templates mark the assistant's turns for training. The marks print nothing."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class Sandbox(ImmutableSandboxedEnvironment):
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


def _refuse(reason: str) -> NoReturn:
    raise TemplateError(reason)
