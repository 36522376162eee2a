"""A graph for other tools: Graphviz's DOT, and the node-link JSON that networkx reads."""

import json
import os
from collections.abc import Iterator, Mapping
from typing import Any

from pathsum.draw.captions import caption_of, without_folders
from pathsum.draw.diagram import diagram_of
from pathsum.draw.graph_figure import DOWN, QUIET, UP
from pathsum.files import check_output, replacing
from pathsum.questions.graph import Graph, node_sentence
from pathsum.text import visible

FORMAT, VERSION = "pathsum graph", 1
_WIDEST = 8


def export(result: Graph, path: str | os.PathLike[str]) -> None:
    file = check_output(path, ".dot", ".json")
    is_dot = file.suffix.lower() == ".dot"
    text = "\n".join(_dot(result)) if is_dot else json.dumps(_node_link(result), indent=1)
    with replacing(file) as temporary:
        temporary.write_text(text + "\n", "utf-8")


def _node_link(result: Graph) -> dict[str, Any]:
    """With every edge. Two nodes may be joined through several ports, so the port is the key."""
    facts = result.to_dict()
    nodes = [
        {"id": node.pop("name"), **node, "sentence": node_sentence(result, row)}
        for node, row in zip(facts.pop("rows"), result, strict=True)
    ]
    edges = [
        {"source": edge["sender"], "target": edge["receiver"], "key": edge["port"] or ""}
        | {key: edge[key] for key in ("port", "value", "interval")}
        for edge in facts.pop("edges")
    ]
    facts["model"] = without_folders(result, facts["model"])
    facts["notes"] = [without_folders(result, note) for note in facts["notes"]]
    for each in facts.get("dictionaries", ()):
        each["name"] = without_folders(result, each["name"])
    about = {"format": FORMAT, "version": VERSION, **facts}
    return {"directed": True, "multigraph": True, "graph": about, "nodes": nodes, "edges": edges}


def _dot(result: Graph) -> Iterator[str]:
    """The edges that the picture draws. All of them would be a thicket, and take Graphviz minutes."""
    diagram = diagram_of(result, None)
    caption = [*caption_of(result), diagram.summary]
    yield f"// {FORMAT}, version {VERSION}"
    yield "digraph pathsum {"
    label = '"' + "".join(f"{_escaped(line)}\\l" for line in caption) + '"'
    yield f'  graph [rankdir=LR, labeljust=l, fontname="sans-serif", fontsize=11, label={label}];'
    yield '  node [shape=box, fontname="sans-serif", fontsize=11];'
    yield '  edge [fontname="sans-serif", fontsize=9];'
    for box in diagram.boxes:
        lines = [box.name, *([" ".join(box.names)] if box.names[1:] else []), f"{box.value:+.3f}"]
        label = '"' + "\\n".join(map(_escaped, lines)) + '"'
        facts = {"group": box.position, "value": box.value, "tooltip": box.sentence}
        facts |= {"other_in": box.others[0], "other_out": box.others[1]}
        yield f"  {_quoted(box.name)} [label={label}, {_attributes(facts)}];"
    largest = max((abs(link.value) for link in diagram.links), default=0) or 1
    for link in diagram.links:
        style = {
            "label": f"{link.port or ''} {link.value:+.2f}".strip(),
            "value": link.value,
            "color": UP if link.value >= 0 else DOWN,
            "fontcolor": QUIET,
            "style": "solid" if link.value >= 0 else "dashed",
            "penwidth": round(max(0.6, _WIDEST * abs(link.value) / largest), 2),
        }
        yield f"  {_quoted(link.sender)} -> {_quoted(link.receiver)} [{_attributes(style)}];"
    yield "}"


def _attributes(facts: Mapping[str, object]) -> str:
    return ", ".join(f"{name}={_quoted(str(value))}" for name, value in facts.items())


def _quoted(text: str) -> str:
    return f'"{_escaped(text)}"'


def _escaped(text: str) -> str:
    """Graphviz also reads HTML entities in a label."""
    return visible(text).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")
