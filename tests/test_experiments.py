"""Each kind of site, replacement and sweep, against plain hooks on transformers."""

import numpy as np
import pytest
import torch
from test_patching import AIM, OTHER, Hooked, put

from pathsum import PathsumError

import tiny

VECTOR = torch.linspace(-1, 2, 12).double()


@pytest.fixture(scope="module")
def hooked():
    return Hooked()


def assert_after(result, expected):
    assert [row.after for row in result] == pytest.approx(expected, abs=1e-9)
    assert min(abs(row.value) for row in result) > 1e-5


def test_the_stream_at_a_layer_and_position(tiny_model, hooked):
    other, expected = hooked.run(OTHER)[1], []
    for module, at in ((hooked.blocks[1], 2), (hooked.model.transformer.ln_f, 3)):
        expected.append(hooked.run(tiny.IDS, {module: put((0, at), other[module][0][0])})[0])
    assert_after(
        tiny_model("gpt2").patch(tiny.IDS, "R1@2", "R2@-1", **AIM, contrast=OTHER), expected
    )


@pytest.mark.parametrize("ablation", ["contrast", "zero", "mean"])
def test_a_heads_query_key_or_value(tiny_model, hooked, ablation):
    projection, expected = hooked.blocks[1].attn.c_attn, []
    other = hooked.run(OTHER)[1][projection][1]
    values = {"contrast": other, "zero": 0 * other, "mean": other[:, 1:].mean(1).expand_as(other)}
    for first, at in ((6, 3), (18, slice(1, 3)), (30, 2)):
        edit = put((0, at, slice(first, first + 6)), values[ablation])
        expected.append(hooked.run(tiny.IDS, after={projection: edit})[0])
    sites = "L1H1:Q@3", "L1H1:K@1..2", "L1H1:V@2"
    result = tiny_model("gpt2").patch(tiny.IDS, *sites, **AIM, contrast=OTHER, ablation=ablation)
    assert_after(result, expected)


@pytest.mark.parametrize("name", ["llama-biases", "gpt_oss", "olmoe", "gemma2", "bloom"])
def test_all_of_a_heads_ports_or_its_pattern_and_values_are_its_output(tiny_model, name):
    sites = "L1H1", "L1H1:QKV", "L1H1:AV"
    whole, *parts = tiny_model(name).patch(tiny.IDS, *sites, **AIM, contrast=OTHER)
    assert_after(parts, [whole.after] * 2)


def test_a_heads_pattern_and_its_whole_output(tiny_model, hooked):
    attention = hooked.blocks[0].attn
    clean, other = hooked.run(tiny.IDS)[1], hooked.run(OTHER)[1]
    z = clean[attention.c_proj][0][0].clone()
    z[0, :, 6:] = other[attention][1][1][0, 1] @ clean[attention.c_attn][1][0, :, 30:]
    mixed, zeroed = (put((0, 2, slice(6, 12)), each) for each in (z, 0 * z))
    expected = [hooked.run(tiny.IDS, {attention.c_proj: edit})[0] for edit in (mixed, zeroed)]
    model = tiny_model("gpt2")
    assert_after(model.patch(tiny.IDS, "L0H1:A@2", **AIM, contrast=OTHER), expected[:1])
    whole, usual = model.patch(tiny.IDS, "L0H1:O@2", "L0H1@2", **AIM)
    assert_after([whole], expected[1:])
    assert whole.after != pytest.approx(usual.after)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_blocked_attention_is_a_mask_before_the_softmax(tiny_model, name):
    mask = torch.full((1, 1, 4, 4), -torch.inf, dtype=torch.float64).triu(1)
    mask[..., 3, 1:3] = -torch.inf
    logits = (
        tiny.reference_model(name).double()(torch.tensor([tiny.IDS]), attention_mask=mask).logits
    )
    model = tiny_model(name)
    (row,) = model.patch(tiny.IDS, "head@-1 ignores @1..2", **AIM)
    assert row.after == pytest.approx(float(logits[0, -1, 7] - logits[0, -1, 2]), abs=1e-5)
    assert abs(row.value) > 1e-3
    blind, silent = model.patch(tiny.IDS, "L0H0 ignores @*", "L0H0:O", **AIM)
    assert blind.after == pytest.approx(silent.after)


def test_a_vector_is_set_added_or_removed(tiny_model, hooked, shell, folder_of, tmp_path):
    unit = VECTOR / VECTOR.norm()
    changes = {
        "set": lambda x: 3 * VECTOR.expand_as(x),
        "add": lambda x: x + 3 * VECTOR,
        "remove": lambda x: x - 3 * (x @ unit)[..., None] * unit,
    }
    model, block = tiny_model("gpt2"), hooked.blocks[1]
    for ablation, change in changes.items():

        def edit(x, change=change):
            return put((0, slice(2, 4)), change(x))(x)

        # The second acts on what the first has made of the MLP's output.
        hooks = [({block: edit}, {}), ({}, {block.mlp: edit}), ({block: edit}, {block.mlp: edit})]
        sites = "R1@2..3", "M1@2..3", "R1@2..3, M1@2..3", "M1@2..3 -> logits"
        result = model.patch(tiny.IDS, *sites, **AIM, ablation=ablation, vector=VECTOR, scale=3)
        expected = [hooked.run(tiny.IDS, *each)[0] for each in hooks]
        assert_after(result, [*expected, expected[1]])
    given = model.patch(tiny.IDS, "R1@2..3", **AIM, ablation="set", vector=3 * VECTOR)[0].after
    with pytest.raises(PathsumError, match='as `vector=`, with `ablation="set"`'):
        model.patch(tiny.IDS, "R1@2..3", **AIM, ablation=VECTOR)
    np.save(tmp_path / "v.npy", VECTOR.numpy())
    options = [
        "--ids",
        "--target",
        "7",
        "--versus",
        "2",
        "--ablation",
        "set",
        "--scale",
        "3",
        "--vector",
    ]
    typed = shell.json(
        "patch", folder_of("gpt2"), "3 17 5 11", "R1@2..3", *options, tmp_path / "v.npy"
    )
    assert typed["rows"][0]["after"] == pytest.approx(given, abs=1e-4)
    (tmp_path / "v.npy").write_text("1 2 3")
    assert "numpy.save" in shell.error(
        "patch", folder_of("gpt2"), "3", *options, tmp_path / "v.npy"
    )


def test_noise_has_its_scale_and_its_seed_in_any_batch(tiny_model):
    model, direction = tiny_model("shortformer"), VECTOR / VECTOR.norm()

    def changes(prompts, seed):
        options = {"ablation": "noise", "scale": 2.0, "seed": seed}
        return model.patch(prompts, "R2@-1", target=direction, **options)[0].changes

    # With no final norm, the change in a unit direction is the noise along it.
    many = changes([tiny.IDS] * 300, 1)
    assert (np.mean(many), np.std(many)) == pytest.approx((0, 2), abs=0.3)
    assert changes([tiny.IDS, [1, 2], tiny.IDS], 1)[::2] == pytest.approx(many[:3:2])
    assert changes([tiny.IDS], 2) != pytest.approx(many[:1])


def test_reversed_the_prompt_is_patched_into_the_contrast(tiny_model, hooked):
    mlp, predicted = hooked.blocks[0].mlp, tiny_model("gpt2").expand(tiny.IDS).split().prediction
    expected = hooked.run(OTHER, after={mlp: put((0, 1), hooked.run(tiny.IDS)[1][mlp][1])})[0]
    model, options = tiny_model("gpt2"), {"contrast": OTHER, "reverse": True}
    assert_after(model.patch(tiny.IDS, 'M0@"17"', **AIM, **options), [expected])
    total = model.patch(tiny.IDS, "M0", **options).total
    assert total == pytest.approx(model.expand(OTHER, predicted.id).total)


def test_sweeps_of_edges_and_of_layers_by_position(tiny_model):
    model, options = tiny_model("gpt2"), {**AIM, "contrast": OTHER}
    sweeps = {
        "L0H* -> (M1|L1H0:K)": [f"L0H{h} -> {to}" for h in (0, 1) for to in ("M1", "L1H0:K")],
        "stream@*": [f"R{layer}@{j}" for layer in range(3) for j in range(4)],
        "L1H*:Q@*": [f"L1H{h}:Q@{j}" for h in (0, 1) for j in range(4)],
    }
    for site, names in sweeps.items():
        swept = model.patch(tiny.IDS, site, each=True, **options)
        alone = {name: model.patch(tiny.IDS, name, **options)[0].value for name in names}
        assert {row.name: row.value for row in swept} == pytest.approx(alone, abs=1e-9)
        assert abs(swept[0].value) > 1e-3
    grid = swept.figure().axes[0].images[0].get_array()
    assert grid.flatten().tolist() == pytest.approx(list(alone.values()), abs=1e-9)
    mixed = model.patch([tiny.IDS, [1, 2]], "M0@*", each=True)
    assert {row.name for row in mixed} == {"M0@0", "M0@-3.only", "M0@-2.only", "M0@-1"}


def test_generation_keeps_the_intervention_on(tiny_model):
    def greedy(edit):
        reference, ids = tiny.reference_model("gpt2").double(), list(tiny.IDS)
        reference.transformer.h[1].register_forward_pre_hook(lambda _, x: (edit(x[0]), *x[1:]))
        for _ in range(4):
            ids.append(int(reference(torch.tensor([ids])).logits[0, -1].argmax()))
        return " ".join(map(str, ids[4:]))

    def steer(x):
        return x - 4 * VECTOR

    expected = [
        greedy(edit) for edit in (lambda x: x, steer, lambda x: put((0, 3), steer(x))(x.clone()))
    ]
    options = {"ablation": "add", "vector": VECTOR, "scale": -4, "generate": 4}
    result = tiny_model("gpt2").patch([tiny.IDS, OTHER], "R1", "R1@-1", **options)
    assert [each.generated[0] for each in (result, *result)] == expected
    assert len(set(expected)) == 3
    assert expected[1] in str(result)


def test_run_takes_a_pattern_and_a_heads_attention(tiny_model):
    model, rows = (
        tiny_model("gpt2-deep"),
        [{"prompt": ids, "target": ids[1]} for ids in (tiny.IDS, OTHER)],
    )
    pattern = "... > L0H1 > ..."
    for side in ("query", "key"):
        run = model.run(rows, by="head", matching=pattern, source="@target", **{side: "L2H0"})
        alone = [getattr(model.expand(**row), side)("L2H0", source=1) for row in rows]
        splits = [paths.split("head", matching=pattern) for paths in alone]
        for read in (lambda r: r.total, lambda r: r.rest, lambda r: r["L1H0"].value):
            assert read(run) == pytest.approx(sum(map(read, splits)) / 2) != 0


def test_a_cluster_gives_what_one_process_does(tiny_model):
    from distributed import Client, LocalCluster

    model = tiny_model("gpt2")
    rows = [{"prompt": tiny.IDS[:n], "contrast": OTHER[:n]} for n in (4, 2, 3)]
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "n_workers": 1}
    with LocalCluster(**local, threads_per_worker=2) as cluster, Client(cluster) as client:
        for ask in (
            lambda **more: model.patch(
                rows, "M0", "L0H0 -> M1", ablation="mean", generate=2, **more
            ),
            lambda **more: model.circuit(rows, edges=9, **more),
        ):
            assert ask(client=client).to_dict() == ask().to_dict()


def test_figures_from_plain_hooks_on_gpt2(gpt2):
    prompt, aim = "When Anna and Tom met, Tom gave a pen to", {"target": " Anna", "versus": " Tom"}
    blocked, zeroed = gpt2.patch(prompt, "head@-1 ignores @2", "L0H10:O", **aim)
    (stream,) = gpt2.patch(prompt, "R5@7", **aim, contrast=prompt.replace(", Tom", ", Bob"))
    (kl,) = gpt2.patch(prompt, "input", contrast=prompt.replace("Anna", "Kate"), metric="kl")
    found = [row.after for row in (blocked, zeroed, stream, kl)]
    assert found == pytest.approx([-5.620, 1.890, 1.411, 5.923], abs=2e-3)


@pytest.mark.parametrize(
    ("site", "options", "message"),
    [
        ("R3", {}, "R2 is the last"),
        ("M0:Q", {}, "Only a head has ports"),
        ("M0 ignores @1", {}, "no scores to block"),
        ("head ignores @9", {}, "positions 0 to 3"),
        ("R1 -> M1", {}, "cannot start an edge"),
        ("L0H0:A", {"ablation": "mean"}, "A pattern is replaced"),
        ("L0H0", {"ablation": "set", "vector": VECTOR}, "as wide as a head: 6"),
        ("M0", {"ablation": "add"}, "need one"),
        ("M0", {"vector": VECTOR}, "goes with set"),
        ("M0", {"ablation": "add", "vector": torch.ones(2, 12)}, "2 rows, one for each position"),
        ("M0", {"ablation": "remove", "vector": 0 * VECTOR}, "all zeros"),
        ("M0", {"ablation": "noise"}, "needs `scale=`"),
        ("M0", {"scale": 2}, "no size"),
        ("M0", {"seed": 2}, "not random"),
        ("M0", {"reverse": True}, "no contrast"),
        ("M0", {"generate": 2, "at": 1}, "after the last position"),
        ("M0", {"generate": 40}, "past the model's 32"),
        ("M0", {"ablation": "add", "vector": torch.full([12], torch.nan)}, "has a NaN"),
        ("M0", {"ablation": "add", "vector": np.ones(12, complex)}, "real numbers"),
        ("input -> L1H0:QA", {}, "does not read input"),
        ("input > L1H0:QO", {}, "comes after the one before"),
        ("M0", {"keep": "L0H0 -> M1N3"}, "cannot be part of a circuit"),
    ],
)
def test_bad_experiments_are_refused(tiny_model, site, options, message):
    with pytest.raises(PathsumError, match=message):
        tiny_model("gpt2").patch(tiny.IDS, site, **options)


def test_a_circuit_is_not_written_over_its_prompts(tiny_model, tmp_path):
    (file := tmp_path / "prompts.json").write_text('["3 17 5"]')
    with pytest.raises(PathsumError, match="holds the prompts"):
        tiny_model("gpt2").circuit(file, output=tmp_path / "." / file.name)
    assert file.read_text() == '["3 17 5"]'


def test_an_option_is_never_passed_over_in_silence(tiny_model):
    model, own = tiny_model("gpt2"), {"prompt": tiny.IDS, "target": 7}
    assert "Not used: target" in model.run([own], target=2).notes[-1]
    with pytest.raises(PathsumError, match="head"):
        model.run([own], query="")
    with pytest.raises(PathsumError, match="none was given"):
        model.expand(tiny.IDS).graph(groups={"a": "L0F1"})


def test_the_heading_says_what_was_done(tiny_model):
    model = tiny_model("gpt2")
    assert "these is blocked\n" in str(model.patch(tiny.IDS, "L0H0 ignores @1", **AIM))
    both = model.patch(tiny.IDS, "L0H0 ignores @1", "L1H0", **AIM)
    assert "these is replaced by zeros, or blocked\n" in str(both)
    backwards = model.patch(tiny.IDS, "L1H0", **AIM, contrast=OTHER, reverse=True)
    assert "replaced by its value on the prompt\n" in str(backwards)
