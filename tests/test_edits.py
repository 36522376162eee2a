"""An edited run against the plain one."""

import pytest
import torch

import pathsum
from pathsum import PathsumError

import tiny
from enumeration import assert_same, values_of
from two_run_checks import assert_consistent, assert_listed
from two_run_enumeration import Change, list_edit

IDS, CONTRAST = tiny.IDS, tiny.CONTRAST


def vector(width):
    return torch.linspace(-1, 2, width, dtype=torch.float64)


def maps(ablation, width):
    """The matrix and the vector of an ablation, at a scale of a half."""
    identity, v = torch.eye(width, dtype=torch.float64), vector(width)
    return {
        "zero": (0 * identity, 0 * v),
        "set": (0 * identity, v / 2),
        "add": (identity, v / 2),
        "remove": (identity - torch.outer(v, v) / (2 * v @ v), 0 * v),
    }[ablation]


def options(ablation, width):
    return {"ablation": ablation} | (
        {} if ablation == "zero" else {"vector": vector(width), "scale": 0.5}
    )


@pytest.mark.parametrize("ablation", ["zero", "add"])
@pytest.mark.parametrize("name", [name for name in tiny.VARIED if name != "phi3-longrope"])
def test_edits_of_heads_have_the_paths_of_enumeration(tiny_model, name, ablation):
    model = tiny_model(name)
    width = model._loaded.weights.attention(0).head_width
    changes = [
        Change(*where, *maps(ablation, width)) for where in ((1, 0, 1), (0, 0, 3), (0, 1, 3))
    ]
    edit = "L0H1:O@1, L0H0:O@3, L1H0:O@3"
    paths = model.expand(IDS, 7, raw=True, edit=edit, **options(ablation, width))
    assert_listed(paths, list_edit(model, IDS, changes, 7))


@pytest.mark.parametrize("ablation", ["zero", "set", "add", "remove"])
@pytest.mark.parametrize(
    ("name", "view"),
    [("gpt2", "carry"), ("gpt_neox", "step"), ("olmoe", "carry"), ("gemma2", "step")],
)
def test_edits_of_streams_and_mlps_have_the_paths_of_enumeration(tiny_model, name, view, ablation):
    model = tiny_model(name)
    width = model._loaded.weights.width
    places = [("stream", 0, 1), ("mlp", 0, 2), ("stream", 1, 1), ("mlp", 1, 3)]
    places += [("stream", 1, 3), ("stream", 2, 3)] * (ablation in ("add", "remove"))
    edit = ", ".join(f"{'R' if part == 'stream' else 'M'}{layer}@{j}" for part, layer, j in places)
    paths = model.expand(IDS, 7, raw=True, mlp=view, edit=edit, **options(ablation, width))
    changes = [Change(*where, *maps(ablation, width)) for where in places]
    assert_listed(paths, list_edit(model, IDS, changes, 7, view))


SITES = [
    *(
        "input@1",
        "R1@2",
        "R2",
        "M0",
        "M1N2-5@-1",
        "L0H1",
        "L1H0:O",
        "L0H0:Q",
        "L0H1:K@1",
        "L1H1:V@2",
    ),
    *("L0H0:A", "head@-1 ignores @1", "L0H0 -> L1H1:Q", "input@1 -> M0", "M0 -> logits"),
    *("M0N1 -> M1N2", "L0H0 -> M1N3", "M0N1-4 -> L1H0", "input@3 > L0H1@3", "M0N3 > L1H0"),
    "input@2, L0H0:QK, M0N1, L0H1 -> L1H0:V, M0 -> M1, L1H1:A, R1@2, L1H0 ignores @1",
]


@pytest.mark.parametrize("name", ["gpt2", "gpt_neox", "gemma2", "phi", "solu"])
@pytest.mark.parametrize("site", SITES)
def test_every_site_gives_what_patch_measures(tiny_model, name, site):
    model = tiny_model(name)
    for asked in ({}, {"contrast": CONTRAST}, {"contrast": [3, 2, 9, 4, 20]}):
        asked |= {"metric": "logprob"}
        for view in ("carry", "source"):
            patched = model.patch(IDS, site, target=7, mlp=view, **asked)
            paths = model.expand(IDS, 7, edit=site, mlp=view, **asked)
            assert paths.ends == pytest.approx([patched[0].after, patched.total], abs=1e-9)
            assert abs(paths.error) < 1e-9
            assert sum(row.value for row in paths.split("head")) == pytest.approx(
                paths.total, abs=1e-9
            )


@pytest.mark.parametrize("name", tiny.FAMILIES)
def test_both_ends_are_those_of_transformers(tiny_model, name):
    reference = tiny.reference_model(name)
    own, other = (
        reference(torch.tensor([IDS, CONTRAST])).logits[:, -1].log_softmax(-1)[:, 7].tolist()
    )
    paths = tiny_model(name).expand(IDS, 7, edit="input", contrast=CONTRAST, metric="logprob")
    assert paths.ends == pytest.approx([other, own], abs=1e-4)
    assert abs(paths.error) < 1e-9


@pytest.mark.parametrize(
    "asked",
    [
        {"ablation": "mean"},
        {"ablation": "mean", "contrast": CONTRAST},
        {"ablation": "noise", "scale": 0.3, "seed": 4},
        {"blank": "1..2"},
        {"metric": "prob"},
    ],
)
def test_every_replacement_gives_what_patch_measures(tiny_model, asked):
    model = tiny_model("llama")
    patched = model.patch(IDS, "L0H1, M0@2..3", **asked)
    assert model.expand(IDS, edit=["L0H1", "M0@2..3"], **asked).total == pytest.approx(
        patched[0].value
    )


@pytest.mark.parametrize("name", tiny.VARIED)
def test_putting_the_contrasts_embeddings_in_gives_the_paths_of_the_contrast(tiny_model, name):
    model = tiny_model(name)
    edited = model.expand(IDS, 7, edit="input", contrast=CONTRAST).top(40, prove=True)
    contrasted = model.expand(CONTRAST, 7, contrast=IDS).top(40, prove=True)
    assert edited.count == contrasted.count
    assert_same({r.name.replace("edit", "input"): r.value for r in edited}, values_of(contrasted))


@pytest.mark.parametrize(
    ("site", "through"),
    [
        ("L1H0", "L1H0"),
        ("L1H0:Q", "L1H0:Q"),
        ("L1H0:K", "L1H0:K"),
        ("L1H0:V", "L1H0:V"),
        ("M1", "M1"),
        ("M1N3", "M1N3"),
    ],
)
def test_a_replaced_site_passes_nothing_on_and_a_steered_one_does(tiny_model, site, through):
    model, pattern = tiny_model("llama"), f"... > {through} > ..."
    replaced = model.expand(IDS, 7, edit=f"L0H0, {site}")
    steered = model.expand(IDS, 7, edit=f"L0H0, {site}", ablation="noise", scale=0.5)
    assert float(replaced.sum(pattern)) == 0
    assert abs(float(steered.sum(pattern))) > 1e-5


@pytest.mark.parametrize("view", ["carry", "step", "source"])
def test_every_row_is_the_sum_of_its_pattern(tiny_model, view):
    model = tiny_model("gpt2")
    assert_consistent(model.expand(IDS, 7, mlp=view, edit="R0-2, M0@2", **options("remove", 12)))
    paths = model.expand(IDS, 7, mlp=view, edit="L0H0:V@1, M0N2, L1H1:Q, M1@2, M1N0-3")
    assert_consistent(paths)
    rows = paths.split("neuron", top=5)
    assert [float(paths.sum(r.pattern)) for r in rows] == pytest.approx([r.value for r in rows])


def test_activation_gives_either_runs_tensors(tiny_model):
    model = tiny_model("gpt_neox")
    paths, plain = (
        model.expand(IDS, 7, edit="L0H0:K, L0H1 ignores @1, M0N2, L1H0:O"),
        model.expand(IDS),
    )
    for site in ("L0H*:K", "L0H1:A", "M0N*", "L1H0", "R2", "logits"):
        assert torch.allclose(paths.activation(site, contrast=True), plain.activation(site))
        assert not torch.allclose(paths.activation(site), plain.activation(site))
    for site in ("L0H0:K", "M0N2", "L1H0"):
        assert paths.activation(site).abs().max() < 1e-12
    assert not paths.activation("L0H1:A")[:, 1].any()
    assert not paths.covector("L1H0:V").any()


def test_other_targets_can_be_explained(tiny_model):
    model = tiny_model("gpt2")
    for paths in (
        model.expand(IDS, "M1N2", edit="L0H0"),
        model.expand(IDS, "#7#2", edit="L0H0"),
        model.expand(IDS, 7, edit="R1, L0H0", layer=1, ablation="noise", scale=1),
        model.expand(IDS, edit="L0H0", metric="kl"),
        model.expand(IDS, edit="L0H0").query("L1H1"),
        *model.expand_answer(IDS, [7, 2], edit="L0H0@-1"),
    ):
        assert abs(paths.total) > 1e-5
        assert abs(paths.constant) + abs(paths.error) < 1e-9
        assert "Edit: " in str(paths.explain())
    own = model.expand(IDS, "M1N2", edit="M1N2")
    assert own.constant == pytest.approx(own.total)
    assert "the target's own sublayer" in str(own.explain())


def test_a_dictionary_names_the_features_to_edit_or_else_starts_paths(tiny_model):
    model, directions = tiny_model("gpt2"), torch.eye(12)[:5].double()
    for site in ("R1", "M0", "blocks.0.hook_resid_mid", "blocks.0.hook_attn_out"):
        dictionary = model.dictionary(directions, site)
        asked = {"target": 7, "dictionary": dictionary}
        feature = f"L{dictionary.layer}F2"
        paths = model.expand(IDS, edit=feature, **asked)
        assert paths.total == pytest.approx(model.patch(IDS, feature, **asked)[0].value)
        assert float(paths.sum("edit > ...")) == pytest.approx(paths.total)
    paths = model.expand(IDS, 7, edit="L0H0", dictionary=model.dictionary(directions, "R1"))
    assert sum(row.value for row in paths.split("feature")) == pytest.approx(paths.total)
    with pytest.raises(PathsumError, match="differs between the runs"):
        model.expand(IDS, 7, edit="M0", dictionary=model.dictionary(directions, "M0"))


ROWS = [
    {"prompt": IDS, "contrast": CONTRAST, "target": 7},
    {"prompt": [3, 1, 5, 2], "contrast": [3, 1, 6, 2], "target": 8},
    {"prompt": [3, 2, 17, 5, 11], "contrast": [3, 11], "target": 8},
]


@pytest.mark.parametrize(
    "asked", [{}, {"ablation": "zero"}, {"ablation": "mean"}, {"ablation": "noise", "scale": 1}]
)
def test_a_file_gives_the_mean_that_patch_measures(tiny_model, tmp_path, asked):
    model, file = tiny_model("gpt2"), tmp_path / "run.parquet"
    wanted = model.patch(ROWS, "L0H0, M0@-1", **asked)[0].value
    run = model.run(ROWS, edit="L0H0, M0@-1", by="through,port", top=2, output=file, **asked)
    for result in (run, pathsum.open_run(file), model.graph(ROWS, edit="L0H0, M0@-1", **asked)):
        assert (result.total, result.prompts) == (pytest.approx(wanted), 3)
        assert result.edit["sites"] == "L0H0, M0@-1"
        assert "Edit: L0H0, M0@-1" in str(result)


def test_a_stored_run_resumes_only_under_its_own_edit(tiny_model, tmp_path):
    model = tiny_model("gpt2")
    asked = {"edit": "R1", "output": tmp_path / "run.csv", **options("add", 12)}
    assert model.run(ROWS, **asked).total == model.run(ROWS, **asked).total
    for other in ({"edit": "R0"}, {"scale": 1.0}, {"vector": -vector(12)}, {"ablation": "remove"}):
        with pytest.raises(PathsumError, match=r"other options \(edit\)"):
            model.run(ROWS, **asked | other)


def test_a_row_that_an_edit_leaves_alone_counts_as_zero(tiny_model):
    run = tiny_model("gpt2").run(ROWS[:2], edit="input@1")
    assert [row["total"] == 0 for row in run.totals] == [False, True]


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"edit": "L1H0@1"}, "changes nothing"),
        ({"edit": "input@0", "contrast": CONTRAST}, "changes nothing"),
        ({"edit": "M0", "contrast": IDS}, "changes nothing"),
        ({"edit": "R1", "ablation": "noise", "scale": 0}, "changes nothing"),
        ({"edit": "L9H9"}, "does not exist"),
        ({"edit": ""}, "cannot be read"),
        ({"edit": 3}, "is text"),
        ({"edit": "M0", "ablation": "contrast"}, "no contrast"),
        ({"edit": "M0", "ablation": "add", "vector": vector(3)}, "3 entries"),
        ({"ablation": "zero"}, "Give `edit=`"),
        ({"scale": 2, "contrast": CONTRAST}, "Give `edit=`"),
    ],
)
def test_a_meaningless_edit_is_refused(tiny_model, asked, message):
    with pytest.raises(PathsumError, match=message):
        tiny_model("gpt2").expand(IDS, 7, **asked)


def test_only_the_sources_of_a_run_can_be_named(tiny_model):
    model = tiny_model("gpt2")
    for name, message in (
        ("input", "write edit"),
        ("length", "`contrast=`"),
        ("weights", "`contrast_model=`"),
    ):
        with pytest.raises(PathsumError, match=message):
            model.expand(IDS, edit="M0").sum(f"{name} > ...")
    with pytest.raises(PathsumError, match="`edit=`"):
        model.expand(IDS).sum("edit > ...")


def test_the_command_line_takes_an_edit(tiny_model, shell, folder_of, tmp_path):
    import numpy as np

    np.save(tmp_path / "v.npy", vector(12).numpy())
    flags = [
        "--edit",
        "R1@2",
        "--edit",
        "M0",
        "--ablation",
        "add",
        "--vector",
        tmp_path / "v.npy",
        "--scale",
        "0.5",
    ]
    found = shell.json("explain", folder_of("gpt2"), "3 17 5 11", "--ids", "--target", "#7", *flags)
    wanted = tiny_model("gpt2").expand(IDS, 7, edit="R1@2, M0", **options("add", 12)).total
    assert found["total"] == pytest.approx(wanted, abs=1e-4)
    assert "Give --edit" in shell.error(
        "split", folder_of("gpt2"), "3 17", "--ids", "--ablation", "zero"
    )


def test_a_mean_is_over_the_prompt_and_not_the_answer(tiny_model):
    model, asked = tiny_model("gpt2"), {"edit": "M0", "ablation": "mean", "metric": "logprob"}
    first = model.expand_answer(IDS, [7, 2, 9], **asked)[0]
    assert first.total == pytest.approx(model.expand(IDS, 7, **asked).total)
