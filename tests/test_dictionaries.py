"""Reading dictionaries and their labels, and refusing those that do not fit."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import pathsum
from pathsum import PathsumError
from pathsum.dictionaries.dictionary import encode

import tiny
from autoencoders import SIZE, Autoencoder, fitted
from enumeration import assert_same, values_of

# The libraries wrote these themselves: see tests/peers/test_saved_dictionaries.py.
SAVED = Path(__file__).parent / "dictionaries"
HOOK = "blocks.1.hook_resid_pre"


def features(model, dictionary):
    return values_of(model.expand(tiny.IDS, 7, dictionary=dictionary).split("feature"))


@pytest.mark.parametrize(
    "file", sorted(SAVED.rglob("cfg.json")), ids=lambda f: f.relative_to(SAVED).parts[0]
)
def test_a_saved_dictionary_gives_what_its_library_gave(tiny_model, file):
    name, expected = file.relative_to(SAVED).parts[0], load_file(SAVED / "expected.safetensors")
    dictionary = tiny_model("gpt2").dictionary(file.parent, centred=False)
    x = expected["inputs"].double()
    code = encode(dictionary, x, x)
    found = {"activations": code.dense(range(dictionary.size)), "reconstructions": x - code.errors}
    for what, tensor in found.items():
        torch.testing.assert_close(tensor.float(), expected[f"{name} {what}"], rtol=1e-4, atol=1e-4)
    assert 0 < found["activations"].count_nonzero() < found["activations"].numel()
    # These random weights reconstruct nothing, so no question would take them.
    pair = torch.stack([x[:4], x[4:8]])
    values, covectors = dictionary.coder.preactivation(3, pair)
    torch.testing.assert_close(((pair[0] - pair[1]) * covectors).sum(-1), values[0] - values[1])
    active = found["activations"][:8, 3]
    torch.testing.assert_close(values.flatten().where(active != 0, 0), active)


def test_a_file_an_object_and_its_named_decoder_agree(tiny_model, tmp_path):
    model = tiny_model("gpt2")
    coder = fitted(model, "R1")
    expected = features(model, model.dictionary(coder, "R1"))
    assert_same(features(model, coder.save(tmp_path, HOOK)), expected)
    assert_same(features(model, model.dictionary(coder.float(), HOOK)), expected, 1e-4)
    coder.W_dec = coder.down
    assert model.dictionary(coder, "R1").coder._decoder is not None
    assert_same(features(model, model.dictionary(coder, "R1")), expected, 1e-4)
    # A matrix of that name which decode does not use as it is must not be believed.
    coder.W_dec = torch.nn.Parameter(2 * coder.down)
    assert_same(features(model, model.dictionary(coder, "R1")), expected, 1e-4)


def test_an_object_made_and_used_in_inference_mode_gives_the_same(tiny_model):
    def fed():
        model = tiny_model("gpt2")
        dictionary = model.dictionary(fitted(model, "R1"), "R1")
        number = int(model.expand(tiny.IDS, dictionary=dictionary).activation("L1F*@-1").argmax())
        return values_of(
            model.expand(tiny.IDS, f"L1F{number}", dictionary=dictionary).split("head")
        )

    with torch.inference_mode(), torch.autocast("cpu"):
        found = fed()
    assert_same(found, fed())


def test_a_config_from_before_version_6_is_flat(tiny_model, tmp_path):
    model = tiny_model("gpt2")
    new = Autoencoder(12).save(
        tmp_path / "new", HOOK, architecture="topk", k=2, apply_b_dec_to_input=True
    )
    old = shutil.copytree(new, tmp_path / "old")
    flat = {"d_sae": SIZE, "hook_point": HOOK, "hook_point_head_index": None, "lr": 0.1}
    flat |= {"activation_fn_str": "topk", "activation_fn_kwargs": {"k": 2}}
    (old / "cfg.json").write_text(json.dumps(flat | {"normalize_activations": False}))
    weights = load_file(old / "sae_weights.safetensors")
    save_file(weights | {"scaling_factor": torch.ones(SIZE)}, old / "sae_weights.safetensors")
    x = model.expand(tiny.IDS).activation("R1")
    a, b = (encode(model.dictionary(each, centred=False), x, x) for each in (old, new))
    assert a.activations.any()
    torch.testing.assert_close((a.activations, a.errors), (b.activations, b.errors))


@pytest.mark.parametrize("centred", [False, True])
def test_a_centring_that_is_not_recorded_is_found_by_trying(tiny_model, tmp_path, centred):
    model = tiny_model("gpt2")
    vectors = model.expand([0, *range(23)]).activation("R1@1..-1")
    vectors = vectors - vectors.mean(1, keepdim=True) if centred else vectors
    # It keeps all but their least direction, and goes far astray on any vector that has more of that.
    mean = vectors.mean(0)
    decoder, least = torch.linalg.svd(vectors - mean).Vh.split(11)
    encoder = decoder.T + 3 * least.T
    both = {"W_enc": torch.cat([encoder, -encoder], 1), "W_dec": torch.cat([decoder, -decoder])}
    settings = {"apply_b_dec_to_input": True, "metadata": {"model_from_pretrained_kwargs": {}}}
    folder = Autoencoder(12).save(tmp_path, HOOK, **settings)
    save_file(both | {"b_enc": torch.zeros(22), "b_dec": mean}, folder / "sae_weights.safetensors")
    dictionary = model.dictionary(folder)
    assert dictionary.centred == centred
    (note,) = dictionary.notes
    assert ("less its mean" in note) == centred
    assert note in model.expand(tiny.IDS, dictionary=dictionary).split("feature").notes


LABELS = {1: "years, or dates", 5: "Größe"}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", json.dumps(LABELS)),
        ("a.json", json.dumps([None, LABELS[1], "", None, None, LABELS[5]])),
        (
            "a.json",
            json.dumps([{"index": str(n), "description": text} for n, text in LABELS.items()]),
        ),
        (
            "a.jsonl",
            "\n".join(json.dumps({"feature": f"L1F{n}", "label": t}) for n, t in LABELS.items()),
        ),
        ("a.csv", 'feature,label\n1,"years, or dates"\n5,Größe\n6,\n\n'),
        ("a.csv", 'Feature\n# by layer, 9\n,\nfeature,label\n1,"years, or dates"\n5,Größe\n'),
        ("a.csv", "\ufeffsep=;\r\nLabel;Feature\r\nyears, or dates;1.0\r\nGröße;5\r\n"),
        ("a.tsv", "feature\tlabel\n1\tyears, or dates\n5\tGröße\n"),
    ],
)
def test_labels_are_read_from_each_kind_of_file(tiny_model, tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert (
        tiny_model("gpt2").dictionary(Autoencoder(12), "R1", labels=tmp_path / name).labels
        == LABELS
    )


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("feature,label\n7,a\n", "has 0-6"),
        ("feature,label\n1,years, or dates\n", "more cells"),
        ("1,years\n2,dates\n", "a header such as feature,label"),
        ("number,label\n1,years\n", "no feature or index"),
        ("", "no rows"),
    ],
)
def test_bad_labels_are_refused(tiny_model, tmp_path, text, words):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(PathsumError, match=words):
        tiny_model("gpt2").dictionary(Autoencoder(12), "R1", labels=tmp_path / "a.csv")


@pytest.mark.parametrize(
    ("save", "site", "words"),
    [
        (lambda f: Autoencoder(16).save(f, HOOK), None, "width 16, but .* layer 1 has width 12"),
        (lambda f: Autoencoder(12).save(f, "blocks.0.mlp.hook_post"), None, "has width 10"),
        (lambda f: Autoencoder(12).save(f, "blocks.7.hook_mlp_out"), None, "layers 0-1"),
        (lambda f: Autoencoder(12).save(f, "blocks.0.attn.hook_q"), None, "cannot put"),
        (lambda f: Autoencoder(12).save(f, HOOK), "M1", "is for the stream that enters layer 1"),
        (lambda f: Autoencoder(12).save(f, None), None, "Nothing says"),
        (
            lambda f: Autoencoder(12).save(f, "blocks.0.ln2.hook_normalized"),
            None,
            "added to nothing",
        ),
        (lambda f: Autoencoder(12).save(f, "M1", "M0"), None, "A transcoder must"),
        (lambda f: Autoencoder(12).save(f, HOOK, architecture="temporal"), None, "temporal"),
        (
            lambda f: Autoencoder(12).save(f, HOOK, architecture="jumprelu"),
            None,
            "no tensor threshold",
        ),
        (lambda f: Autoencoder(12).save(f, HOOK, architecture="topk", k=99), None, "from 1 to 7"),
        (
            lambda f: Autoencoder(12).save(
                f, HOOK, normalize_activations="expected_average_only_in"
            ),
            None,
            "fold in any scaling",
        ),
        (lambda f: Autoencoder(12).save(f / "layer1", HOOK).parent, None, "in folders: layer1"),
        (lambda f: f, None, "has no cfg.json"),
        (lambda f: f / "missing", None, "is not a folder"),
        (lambda f: Autoencoder(12).save(f, HOOK) / "cfg.json", None, "is a file"),
        (lambda f: Autoencoder(16), "R1", "encode failed on rows of width 12"),
        (lambda f: Autoencoder(12, 16), "R1", "width 16"),
        (lambda f: Autoencoder(12), None, "Nothing says"),
        (lambda f: torch.ones(2, 12), "R1", "not independent"),
        (lambda f: torch.randn(13, 12), "R1", "no more rows than columns"),
        (lambda f: np.full(12, np.nan), "R1", "finite"),
        (lambda f: np.ones(11), "R1", "width 11"),
        (lambda f: {"W_dec": 1}, "R1", "not dict"),
    ],
)
def test_a_dictionary_that_does_not_fit_is_refused_by_name(tiny_model, tmp_path, save, site, words):
    with pytest.raises(PathsumError, match=words):
        tiny_model("gpt2").dictionary(save(tmp_path), site)


def test_damaged_weights_are_refused(tiny_model, tmp_path):
    model, coder = tiny_model("gpt2"), Autoencoder(12)
    file = coder.save(tmp_path, HOOK) / "sae_weights.safetensors"
    file.write_bytes(file.read_bytes()[:200])
    with pytest.raises(PathsumError, match="truncated"):
        model.dictionary(tmp_path)
    coder.up[3, 2] = torch.nan
    for settings in ({}, {"architecture": "topk", "k": 2}):
        with pytest.raises(PathsumError, match="not finite"):
            features(model, coder.save(tmp_path, HOOK, **settings))


def test_a_decoder_that_is_not_affine_is_refused(tiny_model):
    model, coder = tiny_model("gpt2"), Autoencoder(12)
    coder.decode = lambda activations: (activations @ coder.down).tanh()
    with pytest.raises(PathsumError, match="not a sum of fixed directions"):
        features(model, model.dictionary(coder, "R1"))


def test_a_dictionary_is_for_one_model_and_one_layer(tiny_model, gpt2, tmp_path):
    model = tiny_model("gpt2")
    dictionary = model.dictionary(Autoencoder(12), "R1")
    with pytest.raises(PathsumError, match="another model"):
        features(tiny_model("llama"), dictionary)
    with pytest.raises(PathsumError, match="same layer"):
        features(model, [dictionary, model.dictionary(Autoencoder(12), "M1")])
    other = Autoencoder(768).save(tmp_path / "a", HOOK, metadata={"model_name": "opt-125m"})
    with pytest.raises(PathsumError, match="trained on opt-125m, and this model is openai"):
        gpt2.dictionary(other)
    assert "opt-125m" in gpt2.dictionary(other, any_model=True).notes[0]
    own = Autoencoder(768).save(tmp_path / "b", HOOK, metadata={"model_name": "gpt2-small"})
    assert not gpt2.dictionary(own).notes


def test_the_commands_take_dictionaries_neurons_and_a_layer(shell, folder_of, tmp_path):
    model, ids = pathsum.load(folder_of("gpt2")), "3 17 5 11"
    folder, directions = fitted(model, HOOK).save(tmp_path / "sae", HOOK), tmp_path / "two.npy"
    np.save(directions, np.eye(12)[:2])
    (tmp_path / "labels.json").write_text('{"1": "second"}')
    asked = [folder_of("gpt2"), ids, "--ids", "--target", "#7"]
    rows = shell.json("split", *asked, "--by", "feature", "--dictionary", folder)["rows"]
    assert_same({row["name"]: row["value"] for row in rows}, features(model, folder), 1e-6)
    own = ["--dictionary", directions, "--site", "M0", "--labels", tmp_path / "labels.json"]
    assert "second" in shell.text("unit", *asked, "L0F1@2", *own)
    assert shell.json("patch", *asked, "L0F1", *own, "--ablation", "set", "--scale", "3")["rows"][
        0
    ]["value"]
    assert shell.json("explain", *asked, "--layer", "1")["total"] == pytest.approx(
        model.expand(tiny.IDS, 7, layer=1).total
    )
    assert "M1N3" in shell.json("tree", *asked[:3], "--target", "M1N3")["target"]
    assert "Give --site" in shell.error("split", *asked, "--dictionary", directions)
    assert "once for each" in shell.error("split", *asked, "--site", "R1")
    assert "Give --dictionary" in shell.error("split", *asked, "--by", "feature")


def test_an_array_with_a_damaged_header_is_refused(tiny_model, tmp_path):
    np.save(file := tmp_path / "directions.npy", np.eye(12)[:2])
    file.write_bytes(file.read_bytes().replace(b"12), }", b"12 , {"))
    with pytest.raises(PathsumError, match="cannot be read"):
        tiny_model("gpt2").dictionary(file, "R1")
