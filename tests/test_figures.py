import os

import numpy as np
import pytest

import pathsum

import tiny

IDS = "3 17 5 11"
PROMPTS = [[3, 17, 5, 11], [4, 2, 9, 11], [8, 1, 6]]


def arrows(figure):
    """Less the two in the key."""
    return sum(type(patch).__name__ == "Polygon" for patch in figure.axes[0].patches) - 2


def caption(figure):
    return " ".join(text.get_text() for text in reversed(figure.texts))


def test_figures_draw_the_results_own_numbers(tiny_model):
    model = tiny_model("attn-only-2l")
    paths = model.expand(tiny.IDS, 7)
    top, heads, orders, loss = (
        paths.top(6),
        paths.split("head"),
        paths.split("order"),
        paths.importance(),
    )
    ribbons = [each for each in top.figure().axes[0].patches if type(each).__name__ == "PathPatch"]
    widths = [
        each.get_linewidth() / abs(row.value) for each, row in zip(ribbons[-6:], top, strict=True)
    ]
    assert widths == pytest.approx([widths[0]] * 6, rel=0.005)
    assert sorted(bar.get_width() for bar in orders.figure().axes[0].patches) == sorted(
        r.value for r in orders
    )
    assert heads.figure("heads").axes[0].images[0].get_array()[1, 3] == heads["L1H3"].value
    assert list(loss.figure().axes[0].lines[0].get_ydata()) == [
        loss.baseline,
        *(row.value for row in loss),
    ]
    scores = model.compose()
    assert (
        np.nanmax(scores.figure().axes[1].images[0].get_array())
        == model.compose(kind="K")[0].adjusted
    )
    circuit = model.circuit(tiny.IDS, edges=9)
    assert arrows(circuit.figure()) == arrows(circuit.figure("graph")) == 9
    with pytest.raises(pathsum.PathsumError, match="Choose from graph, faithfulness, bars, heads"):
        circuit.figure("circuit")
    with pytest.raises(pathsum.PathsumError, match="Choose from bars"):
        orders.figure("flow")


@pytest.mark.parametrize(
    ("suffix", "start"), [("svg", b"<?xml"), ("png", b"\x89PNG"), ("pdf", b"%PDF")]
)
def test_figures_from_the_command_line(shell, folder_of, tmp_path, suffix, start):
    shell.text("explain", folder_of("gpt2"), IDS, "--figure", tmp_path / f"a.{suffix}")
    assert (tmp_path / f"a.{suffix}").read_bytes().startswith(start)
    assert "cannot be written" in shell.error(
        "explain none a --figure", tmp_path / "missing" / f"a.{suffix}"
    )


def every_result(model):
    paths = model.expand(tiny.IDS, 7)
    contrasted = model.expand(tiny.IDS, 7, contrast=tiny.CONTRAST)
    yield from (
        paths.top(3),
        paths.split("order"),
        paths.graph(3),
        paths.tree(3),
        paths.path("L1H0"),
    )
    yield from (paths.swap(1, 9), paths.importance(), paths.attention("L1H0"), paths.unit("M0N1"))
    yield from (contrasted.split("neuron"), contrasted.graph(3), contrasted.explain(3))
    yield from (model.run(PROMPTS, target=7), model.graph(PROMPTS, target=7, top=3))
    yield model.patch([tiny.IDS], "stream@*", each=True, target=7)
    yield model.circuit([tiny.IDS], target=7, contrast=tiny.CONTRAST, edges=9)


def test_every_figure_names_its_model_prompt_and_target(tiny_model):
    model = tiny_model("gpt2")
    for result in every_result(model):
        words = caption(result.figure()).replace(" ", "")
        assert words.startswith(os.path.basename(result.model))
        assert "317511" in words
        assert "arget:" in words
        if getattr(result, "contrast", None) or hasattr(result, "faithfulness"):
            assert 'Contrast:"39520"' in words
    for result in (model.compose(), model.heads(), model.info()):
        words = caption(result.figure()).replace(" ", "")
        assert os.path.basename(result.model) in words
        assert result.model not in words


def test_a_figure_tells_an_answers_own_tokens_from_the_prompts(tiny_model):
    model, sides = tiny_model("gpt2"), {"target": "4 5 8", "versus": ["6 7", "4 9"]}
    whose = '4:"4" of both, 5:"5" of the target, 6:"6" of the versus.'
    paths = model.expand(tiny.IDS, **sides)
    for result in (paths.top(3), paths.graph(3), paths.split("token")):
        assert whose in result.figure().get_label()
        assert "read at positions 3, 4, 5, 6:" in result.figure().get_label()
    assert whose in model.patch([tiny.IDS], "stream@*", each=True, **sides).figure().get_label()
    texts = [text.get_text() for text in paths.top(3).figure().axes[0].texts]
    assert texts[texts.index('"6"') + 1] == "of the versus"


def test_each_token_of_an_answer_is_captioned_with_its_contrast(shell, folder_of, tmp_path):
    options = "--answer", "4 5", "--contrast", "3 9 5 11", "--figure", tmp_path / "a.svg"
    shell.text("explain", folder_of("gpt2"), IDS, *options)
    text = (tmp_path / "a.svg").read_text()
    assert "Contrast:" in text
    assert "a frozen run" not in text


def test_a_saved_figure_keeps_its_pattern_even_with_no_caption(tiny_model, tmp_path):
    top = tiny_model("gpt2").expand(tiny.IDS, 7).top(3, matching="... > L1H0")
    assert "... > L1H0" in caption(top.figure())
    assert "... > L1H0" in caption(tiny_model("gpt2").run(PROMPTS, matching="... > L1H0").figure())
    assert not top.figure(caption=False).texts
    top.save(tmp_path / "a.png", caption=False)
    assert b"Only the paths that match: ... > L1H0" in (tmp_path / "a.png").read_bytes()


def test_a_grid_of_heads_drops_no_row_silently(tiny_model):
    model = tiny_model("gpt2")
    split = model.expand(tiny.IDS, 7, mlp="source").split("head")
    figure = split.figure("heads")
    grid = figure.axes[0].images[0].get_array()
    assert (grid[1, 1], grid[0, 2], grid[1, 2]) == tuple(
        split[n].value for n in ("L1H1", "M0", "M1")
    )
    assert figure.axes[0].get_xticklabels()[-1].get_text() == "MLP"
    assert f"Not drawn: input {split['input'].value:+.3f}" in caption(figure)
    with pytest.raises(pathsum.PathsumError, match="Choose from bars"):
        model.patch([tiny.IDS], "L0H0:Q", "L0H0:K").figure("heads")
    means = model.run(PROMPTS, target=7, mlp="step", by="through")
    assert means.figure("heads").axes[0].images[0].get_array()[1, 2] == means["M1"].value


def test_means_are_drawn_with_their_intervals(tiny_model):
    means = tiny_model("gpt2").run(PROMPTS, target=7)
    figure = means.figure("bars", top=3)
    (lines,) = figure.axes[0].collections
    assert [list(line[:, 0]) for line in lines.get_segments()] == [r.interval for r in means[:3]]
    assert f"The 3 largest of {len(means)} rows" in caption(figure)
    assert (figure.axes[0].get_xlabel(), figure.axes[0].get_ylabel()) == (
        "mean part of the target",
        "head",
    )
    doubtful = [r for r in means if r.name[0] in "LM" and r.interval[0] < 0 < r.interval[1]]
    assert 0 < len(doubtful) == len(means.figure("heads").axes[0].collections[0].get_offsets())


def test_figures_take_their_options(tiny_model, shell, folder_of, tmp_path):
    graph = tiny_model("gpt2").expand(tiny.IDS, 7, contrast=tiny.CONTRAST).graph()
    assert arrows(graph.figure(edges=5)) == 5
    for options, message in [
        ({"edges": 0}, "whole number from 1"),
        ({"top": 3}, "Choose from edges, caption"),
        ({"caption": "no"}, "true or false"),
        ({"kind": "heads"}, "Choose from graph, bars"),
    ]:
        with pytest.raises(pathsum.PathsumError, match=message):
            graph.figure(**options)
    with pytest.raises(pathsum.PathsumError, match="are for a figure"):
        graph.save(tmp_path / "a.json", edges=5)
    command = "graph", folder_of("gpt2"), IDS, "--figure", tmp_path / "a.svg", "--figure-option"
    shell.text(*command, "edges=4", "--figure-option", "caption=false")
    assert "Drawn: 4 of" in (tmp_path / "a.svg").read_text()
    assert "Did you mean edges?" in shell.error(*command, "edge=4")
    assert "like edges=15" in shell.error(*command, "4")
    assert "Give --figure" in shell.error("graph none a --figure-option edges=4")


def test_any_token_can_be_drawn(tmp_path):
    model = pathsum.from_matrices([[1], [2], [3]], [[1, 0, 0]], tokens=["$\\frac$", "語", "שלום"])
    for result in (model.expand([0, 1, 2]).top(), model.expand([0, 1, 2]).split("token")):
        result.save(tmp_path / "a.png")
        assert (tmp_path / "a.png").stat().st_size > 1000


def test_a_result_converts_to_a_data_frame(tiny_model):
    top = tiny_model("gpt2").expand(tiny.IDS).top(3)
    frame = top.to_pandas()
    assert list(frame["parts.bias"]) == [row.parts["bias"] for row in top]
