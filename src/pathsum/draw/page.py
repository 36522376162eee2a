"""The interactive page as one file, and messages as it words them."""

import json
import re
from html import escape
from importlib import resources
from typing import Any

_SCRIPTS = {
    "page": "dom picture graph ribbons overview attention details saving asking live main",
    "sources": "dom sources",
}
_FIELDS = {
    "target": "Target",
    "versus": "Versus",
    "contrast": "Contrast",
    "blank": "Blank",
    "edit": "Edit",
    "metric": "Metric",
    "mlp": "MLPs",
    "matching": "Pattern",
    "prompt": "Prompt",
    "system": "System",
    "opening": "Opening",
    "token": "Swap",
}
# `prove=True`, `mlp="step"`, `matching=` and `key("L9H9")`
_OPTION = re.compile(r'`(\w+)(?:="([^"`]+)"|=\w*|\("\w+"\))`')
_ALTERNATIVE = re.compile(r",? or `(\w+)=[^`]*`(?=\.$)")
_SENTENCE_END = re.compile(r"(?<=\.)(?=\s+[A-Z`])")


def page(data: dict[str, Any], kind: str = "page") -> str:
    def read(name: str) -> str:
        return resources.files(__package__).joinpath("web", name).read_text("utf-8")

    # With no "<" left in it, no token can end the script element that holds the data.
    held = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    text = read("shell.html").replace("<!-- body -->", read(f"{kind}.html"))
    text = text.replace("/* style */", read("page.css"))
    text = text.replace(
        "/* script */", "\n".join(read(f"{name}.js") for name in _SCRIPTS[kind].split())
    )
    return text.replace('"data goes here"', held, 1)


def in_a_frame(text: str) -> str:
    """A page in a frame of its own, so that several can share a notebook."""
    return (
        '<iframe title="pathsum" style="width:100%;height:720px;border:0" allow="clipboard-write" '
        f'sandbox="allow-scripts allow-downloads" srcdoc="{escape(text)}"></iframe>'
    )


def for_page(text: str, *, live: bool) -> str:
    """A message names options as Python does, but a page has only its own fields to offer.

    So advice that cannot be followed there is left out. The first sentence says what is wrong.
    """
    fields = _FIELDS if live else {}

    def field(option: re.Match[str]) -> str:
        name = fields.get(option[1], option[1])
        return f'{name} "{option[2]}"' if option[2] else name

    first, *advice = _SENTENCE_END.split(text)
    advice = [_ALTERNATIVE.sub(lambda each: each[0] * (each[1] in fields), one) for one in advice]
    usable = [one for one in advice if all(name in fields for name, _ in _OPTION.findall(one))]
    return _OPTION.sub(field, "".join([first, *usable]))


def in_field(text: str, field: str) -> str:
    """A message under the name of the field at fault, with a next step if it has none."""
    first, *more = text.split("\n")
    step = "" if _SENTENCE_END.search(first) else " Change it, and press Enter."
    return "\n".join([f"{_FIELDS[field]}: {first}{step}", *more])
