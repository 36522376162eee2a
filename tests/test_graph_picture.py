"""A graph's picture, by its geometry, and its exports, by the programs that read them."""

import json
import shutil
import subprocess
from itertools import combinations
from pathlib import Path

import networkx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pathsum
from pathsum.draw.graph_layout import graph_layout
from pathsum.questions.graph import diagram_of

import tiny

STORED = Path(__file__).parent / "released" / "graph-1.json"
HEADS = [f"L{layer}H{head}" for layer in range(4) for head in range(2)]
ODD = ['a"b\\', "$x$&lt;", "語\x1b[2J", "W" * 90]

needs_graphviz = pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    folder = tiny.save("gpt2", tmp_path_factory.mktemp("deep"), num_hidden_layers=4)
    return pathsum.load(folder, device="cpu", dtype="float64")


def layout_of(graph, edges=None):
    return graph_layout(diagram_of(graph, edges))


def box_of(node):
    return node["rectangles"][0]


def points_of(stroke):
    """Along its curve, no more than about a pixel apart."""
    curve, found = np.array(stroke["curve"]), []
    for a, b, c, d in zip(curve[:-1:3], curve[1::3], curve[2::3], curve[3::3], strict=True):
        t = np.linspace(0, 1, 8 + int(abs(d - a).sum()))[:, None]
        found.append(
            (1 - t) ** 3 * a + 3 * t * (1 - t) ** 2 * b + 3 * t**2 * (1 - t) * c + t**3 * d
        )
    return np.concatenate(found)


def distance(points, box):
    corner = np.array([box["x"], box["y"]])
    beyond = np.maximum(corner - points, points - corner - [box["width"], box["height"]])
    return np.linalg.norm(beyond.clip(0), axis=1)


def assert_well_drawn(layout):
    nodes = {node["name"]: node for node in layout["nodes"]}
    for a, b in combinations((box_of(node) for node in nodes.values()), 2):
        gaps = [
            max(a[x] - b[x] - b[w], b[x] - a[x] - a[w])
            for x, w in (("x", "width"), ("y", "height"))
        ]
        assert max(gaps) > 0
    for edge in layout["edges"]:
        stroke, sender, receiver = (
            edge["strokes"][0],
            nodes[edge["sender"]],
            nodes[edge["receiver"]],
        )
        points, (tip_x, tip_y) = points_of(stroke), stroke["arrow"][1]
        assert (points >= 0).all()
        assert (points <= [layout["width"], layout["height"]]).all()
        for node in nodes.values():
            if node is sender or node is receiver:
                assert (distance(points[1:], box_of(node)) > 0).all()
            else:
                assert distance(points, box_of(node)).min() > stroke["width"] / 2 + 1
        assert distance(points[:1], box_of(sender))[0] < 0.02
        assert distance(np.array([[tip_x, tip_y]]), box_of(receiver))[0] < 0.02
        if ports := receiver["rectangles"][1:]:
            letters = receiver["labels"][-len(ports) :]
            tabs = zip(ports, letters, strict=True)
            hit = [letter["text"] for tab, letter in tabs if 0 < tip_y - tab["y"] < tab["height"]]
            assert hit == list(edge["port"] or "")


@settings(max_examples=15)
@given(
    ids=st.lists(st.integers(1, 20), min_size=2, max_size=7),
    blank=st.sampled_from([None, 0, "all"]),
    view=st.sampled_from(["carry", "source", "step"]),
    top=st.integers(1, 20),
    edges=st.none() | st.integers(1, 40),
    groups=st.sampled_from([None, "auto"]) | st.permutations(HEADS),
)
def test_no_edge_passes_behind_a_node(deep, ids, blank, view, top, edges, groups):
    if isinstance(groups, list):  # Their layers interleave, so some edges run backwards.
        groups = {"one": groups[:3], "two": [*groups[3:6], *["M1"] * (view == "step")]}
    graph = deep.expand(ids, 7, blank=blank, mlp=view).graph(top, groups=groups)
    assert_well_drawn(layout_of(graph, edges))


def test_circuits_and_means_are_drawn_as_well(deep):
    prompts = [
        {"prompt": tiny.IDS, "contrast": tiny.CONTRAST},
        {"prompt": [4, 2], "contrast": [5, 2]},
    ]
    assert_well_drawn(layout_of(deep.graph(prompts, target=7, pairs=True, neurons=3)))
    for some in (prompts, prompts[:1]):
        assert_well_drawn(deep.circuit(some, target=7, edges=30)._graph(20).picture)


def texts_by_height(picture):
    labels = sorted(picture["background"]["labels"], key=lambda label: (label["y"], label["x"]))
    return [label["text"] for label in labels]


@pytest.mark.parametrize("many", [False, True])
@pytest.mark.parametrize("kind", ["graph", "circuit"])
def test_a_target_that_is_read_at_several_positions_stands_below_them_all(deep, kind, many):
    sides = {"target": "4 5", "versus": "6 7"} | ({"edges": 20} if kind == "circuit" else {})
    prompts = [tiny.IDS, tiny.CONTRAST][: 1 + many]
    if many or kind == "circuit":
        result = getattr(deep, kind)(prompts, **sides)
    else:
        result = deep.expand(tiny.IDS, **sides).graph()
    picture = result._graph().picture
    assert_well_drawn(picture)
    *others, lowest = sorted(picture["nodes"], key=lambda node: box_of(node)["y"])
    assert lowest["name"] in ("target", "logits")
    assert all(box_of(n)["y"] + box_of(n)["height"] < box_of(lowest)["y"] for n in others)
    assert "all positions" in texts_by_height(picture)


def test_two_answers_are_never_drawn_as_one_text(deep):
    sides = {"target": "4 5", "versus": "6 7"}
    texts = texts_by_height(layout_of(deep.expand(tiny.IDS, **sides).graph(1)))
    whose = [text for text in texts if "of the target" in text or "of the versus" in text]
    assert [text.split()[-1] for text in whose] == ["target", "versus"]
    mean = deep.graph([tiny.IDS, tiny.CONTRAST], **sides)
    assert mean.positions[-1] == {"position": "answer", "word": '"4" "6"', "example": '"4" "6"'}


def test_an_edge_behind_a_node_would_be_noticed(deep):
    layout = layout_of(deep.expand(tiny.IDS, 7).graph(6))
    edge = layout["edges"][0]
    other = next(n for n in layout["nodes"] if n["name"] not in (edge["sender"], edge["receiver"]))
    x, y = np.median(points_of(edge["strokes"][0]), 0)
    other["rectangles"][0] |= {"x": x - 1, "y": 0, "width": 2, "height": y + layout["height"]}
    with pytest.raises(AssertionError):
        assert_well_drawn(layout | {"edges": [edge]})


def test_every_drawn_node_balances_to_scale(deep):
    graph = deep.expand(tiny.IDS, 7, contrast=tiny.CONTRAST).graph(8)
    layout = layout_of(graph, 12)
    widest = layout["edges"][0]
    scale = widest["strokes"][0]["width"] / abs(widest["value"])
    for node, row in zip(layout["nodes"], graph, strict=True):
        for end, is_left, apart in (("receiver", True, row.starts), ("sender", False, 0)):
            if is_left or row.kind != "target":
                drawn = sum(edge["value"] for edge in layout["edges"] if edge[end] == row.name)
                stubs = [
                    s for s in node["strokes"] if (s["curve"][0][0] < box_of(node)["x"]) == is_left
                ]
                signed = sum(s["width"] * (1 if s["tone"] == "up" else -1) for s in stubs)
                assert signed == pytest.approx((row.value - apart - drawn) * scale, abs=0.55)


def test_tokens_run_down_and_layers_across(deep):
    graph = deep.expand(tiny.IDS, 7, blank="all").graph(15)
    placed = [
        (row, box_of(node)) for row, node in zip(graph, layout_of(graph)["nodes"], strict=True)
    ]
    for (first, a), (second, b) in combinations(placed, 2):
        assert a["x"] <= b["x"]
        if first.position != second.position:
            assert (a["y"] < b["y"]) == (first.position < second.position)


def test_labels_stay_in_their_boxes_as_matplotlib_sets_them(deep):
    groups = dict(zip((odd[:60] for odd in ODD), (f"L{n}H*" for n in range(4)), strict=True))
    graph = deep.graph([tiny.IDS, tiny.CONTRAST], target=7, blank="all", groups=groups, top=40)
    figure, layout = graph.figure(caption=False), layout_of(graph)
    texts = iter(figure.axes[0].texts[len(layout["background"]["labels"]) :])
    for node in layout["nodes"]:
        for _, text in zip(node["labels"], texts, strict=False):
            if "語" not in text.get_text():  # The default font lacks it, and warns.
                corners = figure.axes[0].transData.inverted().transform(text.get_window_extent())
                assert distance(corners, box_of(node)).max() == 0, text


def test_a_graph_with_no_paths_can_be_drawn(tmp_path):
    graph = pathsum.from_matrices([[1], [2]], [[0, 0]]).expand([0, 1], 0).graph()
    assert ([row.name for row in graph], graph.share) == (["target"], None)
    graph.save(tmp_path / "a.svg")
    graph.export(tmp_path / "a.dot")
    assert "target" in str(graph)


def toy_graph(tokens=("a", "b", "="), **options):
    head = {"ov": [[0, 1], [1, 0]], "qk": [[1, 0], [0, 2]]}
    embed, unembed = [[1, 0], [0, 1], [1, 1]], [[1, 0, 0], [0, 1, 0]]
    model = pathsum.from_matrices(embed, unembed, [[head], [head]], tokens=tokens)
    return model.expand([0, 1, 2], 0, contrast=[1, 1, 2]).graph(**options)


def read_by_networkx(file):
    return networkx.node_link_graph(json.loads(file.read_text("utf-8")), edges="edges")


def test_networkx_reads_every_edge_and_every_node_balances(deep, tmp_path):
    graph = deep.expand(tiny.IDS, 7, contrast=tiny.CONTRAST).graph(groups="auto")
    graph.export(tmp_path / "a.json")
    read = read_by_networkx(tmp_path / "a.json")
    assert read.number_of_edges() == len(graph.edges)
    assert (read.graph["share"], read.graph["contrast"]) == (graph.share, graph.contrast)
    for name, node in read.nodes.items():
        entering = node["starts"] + node["other_in"] + read.in_degree(name, "value")
        assert entering == pytest.approx(graph[name].value)


def test_the_export_still_holds_what_its_first_version_did(tmp_path):
    toy_graph().export(tmp_path / "a.json")
    stored, fresh = map(read_by_networkx, (STORED, tmp_path / "a.json"))
    assert (stored.graph["format"], stored.graph["version"]) == ("pathsum graph", 1)
    assert stored.graph.keys() <= fresh.graph.keys()
    for old, new in ((stored.nodes, fresh.nodes), (stored.edges, fresh.edges)):
        for key, facts in old.items():
            assert facts.keys() <= new[key].keys()
            assert facts["value"] == pytest.approx(new[key]["value"])


def read_by_graphviz(file):
    return json.loads(
        subprocess.run(["dot", "-Tjson", file], capture_output=True, check=True).stdout
    )


@needs_graphviz
def test_the_dot_file_still_holds_what_its_first_version_did(tmp_path):
    toy_graph().export(tmp_path / "a.dot")
    files = STORED.with_suffix(".dot"), tmp_path / "a.dot"
    assert {file.read_text().splitlines()[0] for file in files} == {"// pathsum graph, version 1"}
    stored, fresh = map(read_by_graphviz, files)
    for kind in ("objects", "edges"):
        assert stored[kind]
        for old, new in zip(stored[kind], fresh[kind], strict=True):
            assert old.keys() <= new.keys()
            assert old.get("name") == new.get("name")
            assert float(old["value"]) == pytest.approx(float(new["value"]))


@needs_graphviz
def test_graphviz_reads_any_token_as_text(tmp_path):
    graph = toy_graph(ODD[:3], groups={ODD[0]: "L0H0", ODD[1]: "L1H0"})
    graph.export(tmp_path / "a.dot")
    read = read_by_graphviz(tmp_path / "a.dot")
    texts = [[op["text"] for op in node["_ldraw_"] if op["op"] == "T"] for node in read["objects"]]
    assert [lines[0] for lines in texts] == [row.name for row in graph]
    assert sorted(float(edge["value"]) for edge in read["edges"]) == sorted(
        edge["value"] for edge in layout_of(graph)["edges"]
    )
    assert b"\x1b" not in (tmp_path / "a.dot").read_bytes()
