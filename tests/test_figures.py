import numpy as np
import pytest

import pathsum

import tiny

IDS = "3 17 5 11"


def test_figures_draw_the_results_own_numbers(tiny_model):
    model = tiny_model("attn-only-2l")
    paths = model.expand(tiny.IDS, 7)
    top, heads, orders, loss = (
        paths.top(6),
        paths.split("head"),
        paths.split("order"),
        paths.importance(),
    )
    widths = [
        line.get_linewidth() / abs(row.value)
        for line, row in zip(top.figure().axes[0].lines, top, strict=True)
    ]
    assert widths == pytest.approx([widths[0]] * 6)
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
    assert sum(len(line.get_xdata()) > 0 for line in circuit.figure().axes[0].lines) == 9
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


def test_any_token_can_be_drawn(tmp_path):
    model = pathsum.from_matrices([[1], [2], [3]], [[1, 0, 0]], tokens=["$\\frac$", "語", "שלום"])
    for result in (model.expand([0, 1, 2]).top(), model.expand([0, 1, 2]).split("token")):
        result.save(tmp_path / "a.png")
        assert (tmp_path / "a.png").stat().st_size > 1000


def test_a_result_converts_to_a_data_frame(tiny_model):
    top = tiny_model("gpt2").expand(tiny.IDS).top(3)
    frame = top.to_pandas()
    assert list(frame["parts.bias"]) == [row.parts["bias"] for row in top]
