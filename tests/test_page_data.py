"""What the page is given, against the library's own numbers."""

import base64

import pytest
import torch

from pathsum import PathsumError
from pathsum.draw.diagram import LAST, Box, Diagram, TokenLine
from pathsum.draw.graph_layout import graph_layout
from pathsum.draw.marks import spelt_out
from pathsum.draw.page import for_page
from pathsum.model.cases import VIEWS
from pathsum.questions.view import View

import tiny

FROZEN, CONTRAST = {}, {"contrast": tiny.CONTRAST}


def check_ribbons(paths, data):
    for path in data["paths"][::3]:
        apart = paths.path(path["name"])
        if paths.contrast is None:
            assert path["weight"] == pytest.approx(apart[0].weight)
        for way in ("up", "down"):
            assert path[way].split() == [f'"{token.name}"' for token in getattr(apart, way)[:6]]
    for step, value in list(data["steps"].items())[::2]:
        assert value == pytest.approx(float(paths.sum(f"... > {step} > ...")), abs=1e-9)


def check_scale(flow, top):
    """The ribbons, the band of the rest, and the bars at the far end. None is thinner than a pixel."""
    values = [row.value for row in top]
    widths = [edge["strokes"][0]["width"] for edge in flow["edges"]]
    bars = [one for one in flow["background"]["rectangles"] if one["fill"] != "band"]
    ends = [sum(v for v in values if v < 0), sum(v for v in values if v > 0)]
    scale, (rest, *heights) = widths[0] / abs(values[0]), [bar["height"] for bar in bars]
    drawn = [*values, *filter(None, ends), top.rest, sum(values) + top.rest]
    expected = [max(1, scale * abs(value)) for value in drawn]
    assert [*widths, *heights] == pytest.approx(expected, rel=0.005, abs=0.02)
    assert rest == pytest.approx(scale * abs(top.rest), rel=0.005, abs=0.02)


@pytest.mark.parametrize(
    ("name", "view", "other"),
    [
        *(("gpt2-deep", view, FROZEN) for view in VIEWS),
        ("gpt_neox", "step", FROZEN),
        ("gemma2", "source", FROZEN),
        ("mixtral", "carry", FROZEN),
        ("gpt_neox", "carry", CONTRAST),
        ("gemma2", "source", CONTRAST),
        ("mixtral", "step", CONTRAST),
    ],
)
def test_the_pages_data_is_the_librarys(tiny_model, name, view, other):
    paths = tiny_model(name).expand(tiny.IDS, 7, mlp=view, **other)
    data = View(paths._paths, 12).data(live=False)
    check_ribbons(paths, data)
    for unit in ("L0H1", "M0", "M1"):
        through = float(paths.sum(f"... > {unit} > ..."))
        assert data["through"][unit] == pytest.approx(through, abs=1e-9)
    check_scale(data["flow"], paths.top(12))
    for key in ("pattern", "contrast")[: 1 + len(other)]:
        pattern = paths.activation("L1H0:A", contrast=key == "contrast")
        stored = torch.tensor(list(base64.b64decode(data["heads"]["L1H0"][key]))).double()
        lower = pattern[*torch.tril_indices(4, 4)]
        torch.testing.assert_close((stored / 255) ** 2, lower, atol=0.005, rtol=0)


@pytest.mark.parametrize(
    ("unit", "view", "other"),
    [
        ("M1", "carry", FROZEN),
        ("M1N3", "carry", CONTRAST),
        ("M1N*", "step", FROZEN),
        ("M1N*", "source", FROZEN),
        ("M1N3", "source", CONTRAST),
    ],
)
def test_a_pattern_may_draw_mlps_and_neurons_in_any_view(tiny_model, unit, view, other):
    paths = tiny_model("gpt2-deep").expand(tiny.IDS, 7, mlp=view, **other)
    data = View(paths._paths, 4).ribbons(f"... > {unit} > ...", live=True)
    assert any(stop["name"].startswith(unit.rstrip("*")) for stop in data["flow"]["nodes"])
    check_ribbons(paths, data)


def test_opening_a_family_further_keeps_its_members_disjoint(tiny_model):
    paths = tiny_model("gpt2-deep").expand(tiny.IDS, 7)
    view = View(paths._paths, 3)
    before = view.tree()
    grown = view.open("...")
    assert len(grown["rows"]) > len(before["rows"])
    for family in (
        grown,
        view.open(next(r["name"] for r in grown["rows"][::-1] if r["name"].startswith("...@"))),
    ):
        whole, *members = paths.sum(family["name"], *(row["name"] for row in family["rows"]))
        assert [row["value"] for row in family["rows"]] == pytest.approx(
            [row.value for row in members], abs=1e-9
        )
        assert sum(row.count for row in members) == whole.count


@pytest.mark.parametrize("other", [FROZEN, CONTRAST], ids=["frozen", "contrast"])
def test_a_view_that_never_showed_a_family_finds_it_again(tiny_model, other):
    paths = tiny_model("gpt2-deep").expand(tiny.IDS, 7, mlp="step", **other)
    first = View(paths._paths, 3)
    family = first.open("...", 12)
    for _ in range(2):
        deep = [row for row in family["rows"][:-1] if "> L0" not in row["name"]]
        name = next(row["name"] for row in deep[::-1] if row["name"].startswith("...@"))
        family = first.open(name, 0)
    again = View(paths._paths, 3).open(name, 0)
    assert [row["value"] for row in again["rows"]] == pytest.approx(
        [row["value"] for row in family["rows"]]
    )
    for unknown in ("...@9 > L1H0@9", "L1H0", "...@0" + " > L1H0@0" * 5000):
        with pytest.raises(PathsumError, match="not a family of this tree"):
            first.open(unknown)


def test_the_heads_that_are_explained_are_those_on_the_graph(tiny_model):
    paths = tiny_model("gpt2-deep").expand(tiny.IDS, 7)
    data = View(paths._paths, 1).data(live=False)
    explained = {f"{name}@{to}" for name, head in data["heads"].items() for to in head["why"]}
    assert explained == {row.name for row in paths.graph() if row.kind == "head"}


def test_view_takes_groups_as_graph_does(shell, folder_of, tmp_path):
    asked = ["view", folder_of("gpt2"), "3 17 5", "-o", tmp_path / "a.html", "--groups"]
    shell.text(*asked, "my heads=L1H0,L1H1")
    assert '"name":"my heads@' in (tmp_path / "a.html").read_text("utf-8")
    assert "L7H0 does not exist" in shell.error(*asked, "a=L7H0")


def test_bytes_that_spell_a_character_are_joined_in_running_text():
    tokens = [" <0xF0><0x9F>", "<0x98>", "<0x80>!", "<0xE8>", "<", "0xC3>", "é"]
    assert spelt_out(tokens) == [" ", "", "😀!", *tokens[3:]]
    rows = [TokenLine(n, f'"{token}"') for n, token in enumerate(["a", *tokens[:3], "b"])]
    diagram = Diagram([Box("b", 4, [LAST], None, ["b"], 1.0)], [], rows, "", {}, "")
    assert "a 😀!" in [label["text"] for label in graph_layout(diagram)["background"]["labels"]]


def test_a_caption_has_whole_characters(gpt2):
    paths = gpt2.expand("I love 東京 😀 and", contrast="I love 京都 😀 and")
    caption = "\n".join(paths.top(1)._caption())
    assert '"I love 東京 😀 and"' in caption
    assert '"I love 京都 😀 and"' in caption


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "olmo2"])
def test_a_value_weighted_map_has_the_size_of_what_is_added_to_the_stream(tiny_model, family):
    paths = tiny_model(family).expand(tiny.IDS, 7)
    sizes = View(paths._paths, 3).data(live=False)["heads"]["L1H0"]["sizes"]
    trace = paths._run.trace.attention(1)
    output = trace.weights.output_by_head(torch.float64)[0]
    biases = trace.weights.head_biases
    values = paths.activation("L1H0:V") - (0 if biases is None else biases[0])
    for source, value in enumerate(values):
        added = trace.out_norm.forward((value @ output).expand(1, len(tiny.IDS), -1))[0]
        shown = [sizes["norms"][source] / x for x in sizes["divisors"] or [1] * len(tiny.IDS)]
        assert shown == pytest.approx(added.norm(dim=-1).tolist(), rel=0.011)


def test_a_gated_head_has_no_value_weighted_map(tiny_model):
    paths = tiny_model("qwen3_5_text").expand(tiny.IDS, 7)
    heads = View(paths._paths, 3).data(live=False)["heads"]
    assert [head["sizes"] for head in heads.values()] == [None] * max(len(heads), 1)


def test_messages_advise_only_what_the_page_offers():
    text = 'It is 2 tokens. Use `prove=True`. Or give `blank="3"`, or `mlp="step"`.'
    assert for_page(text, live=True) == 'It is 2 tokens. Or give Blank "3", or MLPs "step".'
    assert for_page(text, live=False) == "It is 2 tokens."
    assert for_page("It takes no `raw=True`.", live=True) == "It takes no raw."
