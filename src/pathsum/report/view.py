"""The interactive page: its data, and the one file that holds it."""

import base64
import json
from importlib import resources
from typing import Any

from pathsum.answers.result import Result, plain
from pathsum.answers.view import HeadView, Ribbons, View
from pathsum.report.blocks import Line
from pathsum.report.html import as_html
from pathsum.report.lines import blocks_of, tokens_of
from pathsum.report.ribbons import ribbon_layout

_SCRIPTS = ("dom.js", "flow.js", "tree.js", "details.js", "live.js", "main.js")


def page_data(view: View) -> dict[str, Any]:
    explained = view.explained
    keys = ("schema", "model", "mlp", "target", "position", "total", "constant", "error", "notes")
    return plain(
        {key: getattr(explained, key) for key in keys}
        | ribbon_data(view.ribbons())
        | {
            "capped": getattr(explained, "capped", None),
            "words": explained._words,
            "prediction": [tokens_of([explained.prediction]), explained.prediction.value],
            "by_token": [row.value for row in explained.by_token["rows"]],
            "source": str(view.source),
            "tree": view.tree(),
            "writers": {str(unit): value for unit, value in view.writers.items()},
            "heads": {str(unit): _head_data(head) for unit, head in view.heads().items()},
        }
    )


def ribbon_data(ribbons: Ribbons) -> dict[str, Any]:
    """The ribbons of some largest paths, with what a click on each one shows."""
    top, each = ribbons.top, zip(*ribbons, strict=True)
    return {
        "paths": [{**row, "weight": weight, "up": tokens_of(up)} for row, weight, up in each],
        "flow": ribbon_layout(top, top._words),
        "proven": top.proven,
        "matched": top.matched,
    }


def _head_data(head: HeadView) -> dict[str, Any]:
    return {
        "whole": head.whole,
        "pattern": base64.b64encode(head.pattern).decode(),
        "norms": [float(f"{norm:.3g}") for norm in head.norms],
        "look": head.attends,
        "why": None if head.why is None else table_html(head.why),
    }


def table_html(result: Result) -> str:
    """A result without its line of tokens, which the page has already."""
    blocks = blocks_of(result)
    return as_html([b for b in blocks if not isinstance(b, Line) or isinstance(b.text, str)])


def page(data: dict[str, Any]) -> str:
    def read(name: str) -> str:
        return resources.files(__package__).joinpath("page", name).read_text("utf-8")

    # With no "<" left in it, no token can end the script element that holds the data.
    held = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    text = read("page.html").replace("/* style */", read("page.css"))
    text = text.replace("/* script */", "\n".join(map(read, _SCRIPTS)))
    return text.replace('"data goes here"', held)
