"""Patching neurons and features, and circuits of neurons, against plain hooks on transformers."""

import random

import pytest
import torch
from test_patching import AIM, OTHER, Hooked, put

from pathsum import PathsumError

import tiny
from autoencoders import fitted

IDS = tiny.IDS


@pytest.fixture(scope="module")
def hooked():
    return Hooked()


def after(model, site, **options):
    return model.patch([IDS], site, **AIM, **options)[0].after


def neurons(hooked, seen, layer):
    return seen[hooked.blocks[layer].mlp.act][1]


def adding(change):
    return lambda x: x + change


def test_neurons_take_any_replacement(tiny_model, hooked):
    model, act = tiny_model("gpt2"), hooked.blocks[0].mlp.act
    own, other = (neurons(hooked, hooked.run(ids)[1], 0) for ids in (IDS, OTHER))
    replacements = {
        "zero": ({}, 0 * own),
        "contrast": ({"contrast": OTHER}, other),
        "mean": ({}, own[:, 1:].mean(1, keepdim=True).expand_as(own)),
        "set": ({"scale": 2.5}, 0 * own + 2.5),
        "add": ({"scale": -1.0}, own - 1),
    }
    for ablation, (options, values) in replacements.items():
        expected, _ = hooked.run(IDS, after={act: put((0, slice(1, 3), slice(3, 6)), values)})
        assert after(model, "M0N3-5@1..2", ablation=ablation, **options) == pytest.approx(expected)
    assert after(model, "M0N*", contrast=OTHER) == pytest.approx(after(model, "M0", contrast=OTHER))
    swept = model.patch([IDS], "M1N*@-1", each=True, **AIM)
    assert len(swept) == 10
    assert swept["M1N4@-1"].after == pytest.approx(after(model, "M1N4@-1"))


@pytest.mark.parametrize("name", ["gpt2", "gemma2", "gpt_neox"])
def test_the_frozen_effect_of_a_neuron_is_its_activation_times_its_covector(tiny_model, name):
    model = tiny_model(name)
    paths, (row,) = model.expand(IDS, **AIM), model.patch([IDS], "M0N3", **AIM)
    assert row.frozen == pytest.approx(-float(paths.activation("M0N3") @ paths.covector("M0N3")))
    assert row.direct == pytest.approx(-float(model.expand(IDS, mlp="source", **AIM).sum("M0N3")))


def test_edges_and_paths_of_neurons(tiny_model, hooked):
    model, (first, second) = tiny_model("gpt2"), hooked.blocks
    (whole, clean), (_, other) = hooked.run(IDS), hooked.run(OTHER)
    moved = (neurons(hooked, other, 0) - neurons(hooked, clean, 0))[
        ..., 3:4
    ] * first.mlp.c_proj.weight[3]
    expected, _ = hooked.run(IDS, before={second.ln_2: adding(moved)})
    assert after(model, "M0N3 -> M1", contrast=OTHER) == pytest.approx(expected)
    expected, _ = hooked.run(IDS, before={second.ln_1: adding(moved)})
    assert after(model, "M0N3 -> L1H*", contrast=OTHER) == pytest.approx(expected)

    def seen_by(numbers, change):
        fired = neurons(hooked, hooked.run(IDS, before={second.ln_2: adding(change)})[1], 1)
        return put((..., numbers), fired)

    from_head = hooked.head(other, 0, 1) - hooked.head(clean, 0, 1)
    edits = seen_by(slice(2, 4), from_head), seen_by(4, from_head + moved), seen_by(5, moved)
    expected, _ = hooked.run(IDS, after={second.mlp.act: lambda x: edits[2](edits[1](edits[0](x)))})
    assert after(model, "L0H1 -> M1N2-4, M0N3 -> M1N4-5", contrast=OTHER) == pytest.approx(expected)
    expected, _ = hooked.run(
        IDS, {second.ln_2: adding(moved)}, {second.mlp.act: seen_by(2, from_head + moved)}
    )
    assert after(model, "M0N3 -> M1, L0H1 -> M1N2", contrast=OTHER) == pytest.approx(expected)
    expected, _ = hooked.run(IDS, after={second.mlp.act: seen_by(4, moved)})
    assert after(model, "M0N3 > M1N4", contrast=OTHER) == pytest.approx(expected)
    assert expected != pytest.approx(whole)


@pytest.mark.parametrize("name", ["gpt2", "gpt_neox", "gemma2"])
@pytest.mark.parametrize(
    "site", ["M0{} -> L1H1:K", "L0H0@3 -> M1{}", "M0{} > L1H0", "input@2 > L0H1 > M1{}"]
)
def test_all_of_its_neurons_are_the_mlp(tiny_model, name, site):
    rows = tiny_model(name).patch([IDS], site.format("N*"), site.format(""), contrast=OTHER, **AIM)
    assert rows[0].value == pytest.approx(rows[1].value, abs=1e-12)
    if name != "gemma2":  # There, a frozen run holds the norm that comes after the neurons.
        assert rows[0].frozen == pytest.approx(rows[1].frozen, abs=1e-12)
    assert abs(rows[0].value) > 1e-9


@pytest.mark.parametrize(
    "site", ["R1", "blocks.0.hook_resid_mid", "L0H*", "L0H*:O", "M0", "M0N*", "transcoder"]
)
def test_a_feature_is_patched_and_the_error_is_kept(tiny_model, hooked, site):
    model, block = tiny_model("gpt2"), hooked.blocks[0]
    where = ("M0", "blocks.0.mlp.hook_in") if site == "transcoder" else (site, None)
    coder = fitted(model, *where)
    # The module that is read, whether that is its input, and the module whose output is changed.
    read, is_input, changed = {
        "R1": (block.mlp, None, block.mlp),
        "blocks.0.hook_resid_mid": (block.ln_2, True, block.attn.c_proj),
        "L0H*": (block.attn.c_proj, False, block.attn.c_proj),
        "L0H*:O": (block.attn.c_proj, True, None),
        "M0": (block.mlp, False, block.mlp),
        "M0N*": (block.mlp.act, False, block.mlp.act),
        "transcoder": (block.mlp, True, block.mlp),
    }[site]
    if site == "R1":
        read, is_input = hooked.blocks[1].ln_1, True
    seen = (hooked.run(ids)[1][read] for ids in (IDS, OTHER))
    own, other = (coder.encode(x[0] if is_input else y) for x, y in seen)
    dictionary = model.dictionary(coder, where[0], reads=where[1])
    layer = dictionary.layer
    mean = own[:, 1:].mean(1, keepdim=True).expand_as(own)
    for options, values in (
        ({"ablation": "zero"}, 0 * own),
        ({"contrast": OTHER}, other),
        ({"ablation": "mean"}, mean),
        ({"ablation": "add", "scale": 2.0}, own + 2),
    ):
        edit = adding((put((0, slice(1, 4), slice(1, 6)), values)(own.clone()) - own) @ coder.down)
        expected, _ = (
            hooked.run(IDS, after={changed: edit}) if changed else hooked.run(IDS, {read: edit})
        )
        sites = f"L{layer}F1-4@1..3, L{layer}F3-5@1..3"
        assert after(model, sites, dictionary=dictionary, **options) == pytest.approx(expected)


@pytest.mark.parametrize("name", ["gpt2", "gpt_neox", "gemma2"])
@pytest.mark.parametrize("site", ["R0", "L0H*", "M0", "h.0.mlp"])
def test_the_frozen_effect_of_a_feature_is_its_paths(tiny_model, name, site):
    model = tiny_model(name)
    dictionary = model.dictionary(fitted(model, site, poorly=True), site)
    paths = model.expand(IDS, dictionary=dictionary, **AIM)
    path = paths.top(1, matching="feature > L1H*")[0]
    feature = path.name.partition("@")[0]
    rows = model.patch([IDS], feature, path.name, dictionary=dictionary, **AIM)
    assert any("badly" in note for note in rows.notes)
    assert [row.frozen for row in rows] == pytest.approx(
        [-float(paths.sum(f"{feature} > ...")), -path.value]
    )


@pytest.mark.parametrize(
    ("site", "options", "words"),
    [
        ("M0N1:Q", {}, "only a head has ports"),
        ("M1N1 -> M0", {}, "no such edge"),
        ("M0 -> M1, M0N1 -> M1", {}, "overlaps"),
        ("M0N1-3 -> L1H0, M0N2 -> L1H0:K", {}, "overlaps"),
        ("M0N1", {"ablation": "set"}, "needs only `scale=`"),
        ("M0N1", {"ablation": "set", "vector": torch.ones(12)}, "a neuron or a feature: 1"),
        ("R1", {"ablation": "add", "scale": 2.0}, "`vector=` of 12"),
        ("L0F1", {}, "none was given"),
    ],
)
def test_bad_sites_are_refused(tiny_model, site, options, words):
    with pytest.raises(PathsumError, match=words):
        after(tiny_model("gpt2"), site, **options)


def test_a_feature_has_noise_of_its_own_however_it_is_named(tiny_model):
    model = tiny_model("gpt2")
    noise = {
        "ablation": "noise",
        "scale": 1.0,
        "dictionary": model.dictionary(torch.eye(12)[:3], "R1"),
    }
    together = after(model, "L1F0-2", **noise)
    assert after(model, "L1F0, L1F1, L1F2", **noise) == pytest.approx(together)
    assert after(model, "L1F0-1, L1F1-2", **noise) == pytest.approx(together)


def test_zeroing_a_neuron_of_gpt2(gpt2):
    result = gpt2.patch(
        "When Anna and Tom met, Tom gave a pen to", "M0N5", target=" Anna", versus=" Tom"
    )
    assert result[0].after == pytest.approx(3.860, abs=1e-3)


def pairs(count):
    choose = random.Random(0)
    prompts = [
        [choose.randrange(tiny.VOCAB) for _ in range(choose.choice([3, 4]))] for _ in range(count)
    ]
    return [{"prompt": [3, *ids], "contrast": [9, *ids]} for ids in prompts]


def test_a_circuit_of_neurons_is_ranked_by_paths_and_measured_by_patching(tiny_model, hooked):
    model, rows = tiny_model("gpt2"), pairs(5)
    found = model.neurons(rows, top=4, **AIM)
    splits = [
        model.expand(r["prompt"], contrast=r["contrast"], **AIM).split("neuron") for r in rows
    ]
    assert [row.value for row in found] == pytest.approx(
        [sum(split[row.name].value for split in splits) / 5 for row in found]
    )

    def measured(replaced):
        total = 0
        for row in rows:
            other, edits = hooked.run(row["contrast"])[1], {}
            for layer, block in enumerate(hooked.blocks):
                numbers = [n for n in range(10) if replaced(f"M{layer}N{n}")]
                edits[block.mlp.act] = put((..., numbers), neurons(hooked, other, layer))
            total += hooked.run(row["prompt"], after=edits)[0]
        return total / 5

    whole, empty = measured(lambda _: False), measured(lambda _: True)
    assert (found.total, found.empty, found.held_out) == pytest.approx((whole, empty, 0))
    assert [size["neurons"] for size in found.curve] == [1, 3, 4]
    for size in found.curve:
        names = {row.name for row in found[: size["neurons"]]}
        kept, removed = (
            measured(lambda n, names=names: n not in names),
            measured(names.__contains__),
        )
        assert size["faithfulness"] == pytest.approx((kept - empty) / (whole - empty))
        assert size["lost"] == pytest.approx((whole - removed) / (whole - empty))
    for ablation in ("contrast", "mean", "zero"):
        assert model.neurons(rows, top=20, ablation=ablation, **AIM).faithfulness == pytest.approx(
            1
        )


def test_prompts_that_are_held_out_have_no_say_in_the_choice(tiny_model, shell, folder_of):
    model, rows = tiny_model("gpt2"), pairs(6)
    found = model.neurons(rows, top=5, holdout=0.5, **AIM)
    assert (found.prompts, found.held_out) == (6, 3)
    assert "3 prompts held out" in repr(found)
    unmoved = 0
    for n in range(6):
        changed = [
            *rows[:n],
            rows[n] | {"contrast": [20, *rows[n]["contrast"][1:]]},
            *rows[n + 1 :],
        ]
        other = model.neurons(changed, top=5, holdout=0.5, **AIM)
        if [row.value for row in other] == pytest.approx([row.value for row in found]):
            unmoved += 1
            assert other.empty != pytest.approx(found.empty)
    assert unmoved == 3
    asked = ["neurons", folder_of("gpt2"), "3 17 5", "--ids"]
    assert len(shell.json(*asked, "--contrast", "3 9 5", "--top", "7")["rows"]) == 7
    assert "no contrast" in shell.error(*asked)
    assert "from 1 to 20" in shell.error(*asked, "--contrast", "3 9 5", "--top", "21")
