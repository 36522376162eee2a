"""The interactive page: its data, and the one file that holds it."""

import base64
import json
from importlib import resources
from typing import Any

from pathsum.draw.blocks import Line, as_html, reworded
from pathsum.draw.captions import without_folders
from pathsum.draw.graph_layout import graph_layout
from pathsum.draw.page_wording import for_page
from pathsum.draw.ribbons import ribbon_layout
from pathsum.questions.about import blocks_of, tokens_of
from pathsum.questions.graph import PathGraph
from pathsum.questions.largest import PathRow, Top
from pathsum.questions.result import Result, Row, plain
from pathsum.questions.story import frozen_sentence, story_blocks
from pathsum.questions.view import HeadView, Ribbon, Ribbons, View
from pathsum.text import quote, visible

_SCRIPTS = (
    "dom",
    "picture",
    "graph",
    "ribbons",
    "overview",
    "attention",
    "details",
    "saving",
    "asking",
    "live",
    "main",
)
_FACTS = (
    "schema",
    "mlp",
    "target",
    "metric",
    "position",
    "total",
    "constant",
    "error",
    "ends",
)


def page_data(view: View, *, live: bool = False) -> dict[str, Any]:
    explained = view.explained
    by_token = {row.position: row.value for row in explained.by_token["rows"]}
    return plain(
        {key: getattr(explained, key) for key in _FACTS}
        | ribbon_data(view.ribbons(), live=live)
        | {
            "model": without_folders(explained, explained.model),
            "capped": getattr(explained, "capped", None),
            "words": explained._words,
            "texts": list(map(visible, view.texts)),
            "is_margin": explained._attending is not None,
            "has_mlps": explained._has_mlps,
            "changes": {str(j): quote((explained.contrast or [])[j]) for j in explained._changed},
            "prediction": _prediction(explained.prediction),
            "contrast_prediction": _prediction(explained.contrast_prediction),
            "by_token": [by_token.get(position, 0.0) for position in range(len(explained.tokens))],
            "source": str(view.source),
            "graphs": list(map(_graph_data, view.graphs())),
            "tree": view.tree(),
            "writers": {str(unit): value for unit, value in view.writers.items()},
            "through": {str(unit): value for unit, value in view.through.items()},
            "heads": {str(unit): _head_data(head) for unit, head in view.heads().items()},
        }
    )


def ribbon_data(ribbons: Ribbons, *, live: bool) -> dict[str, Any]:
    """The ribbons of some largest paths, with what a click on each one shows."""
    top = ribbons.top
    return {
        "paths": [
            _path_data(top, row, ribbon) for row, ribbon in zip(top, ribbons.each, strict=True)
        ],
        "flow": ribbon_layout(top, top._words),
        "steps": {str(node): value for node, value in ribbons.through.items()},
        "matching": top.matching,
        "proven": top.proven,
        "matched": top.matched,
        "notes": [for_page(without_folders(top, note), live=live) for note in top.notes],
    }


def _path_data(top: Top, row: PathRow, ribbon: Ribbon) -> dict[str, Any]:
    if ribbon.story:
        _, *lines = story_blocks(top, ribbon.story, "")
        story = [line.text for line in lines if isinstance(line, Line) and line.text]
    else:
        sentence = frozen_sentence(top, row._item, row.value)
        story = [f"{sentence[0].upper()}{sentence[1:]}."]
    pushed = {"up": tokens_of(ribbon.up), "down": tokens_of(ribbon.down)}
    return {**row, "weight": ribbon.weight, "story": story, **pushed}


def _graph_data(graph: PathGraph) -> dict[str, Any]:
    layout = graph_layout(graph)
    nodes = [node | {"members": graph[node["name"]].members} for node in layout["nodes"]]
    return layout | {"nodes": nodes}


def _prediction(row: Row | None) -> tuple[str, float] | None:
    return None if row is None else (quote(row.name), row.value)


def _head_data(head: HeadView) -> dict[str, Any]:
    on_prompt, *on_contrast = (base64.b64encode(pattern).decode() for pattern in head.patterns)
    return {
        "whole": head.whole,
        "pattern": on_prompt,
        "contrast": on_contrast[0] if on_contrast else None,
        "norms": [float(f"{norm:.3g}") for norm in head.norms],
        "look": head.attends,
        "why": None if head.why is None else table_html(head.why, live=False),
    }


def table_html(result: Result, *, live: bool) -> str:
    """A result without its line of tokens, which the page has already."""
    blocks = reworded(
        blocks_of(result), lambda text: for_page(without_folders(result, text), live=live)
    )
    return as_html([b for b in blocks if not isinstance(b, Line) or isinstance(b.text, str)])


def page(data: dict[str, Any]) -> str:
    def read(name: str) -> str:
        return resources.files(__package__).joinpath("web", name).read_text("utf-8")

    # With no "<" left in it, no token can end the script element that holds the data.
    held = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    text = read("page.html").replace("/* style */", read("page.css"))
    text = text.replace("/* script */", "\n".join(read(f"{name}.js") for name in _SCRIPTS))
    return text.replace('"data goes here"', held, 1)
