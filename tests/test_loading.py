"""Checkpoints in each format, and the ones that must be refused."""

import json
import os

import pytest
import torch
from safetensors.torch import load_file, save_file

import pathsum
from pathsum import PathsumError

import tiny
from enumeration import assert_same, values_of


def table(folder, **options):
    return values_of(pathsum.load(folder, **options).expand(tiny.IDS, 7).split("path", "token"))


def edit_weights(folder, change):
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    save_file(change(tensors), folder / "model.safetensors")


@pytest.fixture
def folder(tmp_path):
    return tiny.save("gpt2", tmp_path / "any name")


def test_shards_pickles_and_missing_prefixes_give_the_same_model(folder, tmp_path):
    expected, model = table(folder), tiny.reference_model("gpt2")
    model.save_pretrained(tmp_path / "shards", max_shard_size="2KB")
    assert len(list((tmp_path / "shards").glob("*.safetensors"))) > 2
    assert_same(table(tmp_path / "shards"), expected, 1e-5)
    edit_weights(folder, lambda t: {name.removeprefix("transformer."): t[name] for name in t})
    assert_same(table(folder), expected, 1e-5)
    (folder / "model.safetensors").unlink()
    for zipped in (True, False):
        file = folder / "pytorch_model.bin"
        torch.save(model.state_dict(), file, _use_new_zipfile_serialization=zipped)
        assert_same(table(folder), expected, 1e-5)
        file.unlink()


def test_a_stored_head_wins_over_the_flag_that_ties_it(tmp_path):
    folder = tiny.save("gpt2-untied", tmp_path)
    expected = table(folder)
    tiny.edit_config(folder, tie_word_embeddings=True)
    assert_same(table(folder), expected)


@pytest.mark.parametrize(
    ("name", "old"),
    [
        ("gpt_neox", {"rotary_pct": 0.5, "rotary_emb_base": 10000}),
        ("llama-linear", {"rope_theta": 90.0, "rope_scaling": {"type": "linear", "factor": 3.0}}),
    ],
)
def test_the_older_spelling_of_a_config_gives_the_same_model(tmp_path, name, old):
    folder = tiny.save(name, tmp_path)
    expected = table(folder)
    tiny.edit_config(folder, without=["rope_parameters", "dtype"], torch_dtype="float32", **old)
    assert_same(table(folder), expected)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_is_read(folder, encoding):
    expected, file = table(folder), folder / "config.json"
    file.write_text(file.read_text(), encoding, newline="\r\n")
    assert_same(table(folder), expected)


@pytest.mark.parametrize("name", ["gpt2", "llama-biases"])
@pytest.mark.parametrize("stored", [torch.float16, torch.bfloat16])
def test_narrow_weights_are_computed_in_float32_whenever_they_are_widened(
    tmp_path, monkeypatch, name, stored
):
    tiny.reference_model(name).to(stored).save_pretrained(tmp_path)
    exact = table(tmp_path, dtype="float64")
    proven = values_of(pathsum.load(tmp_path).expand(tiny.IDS, 7).top(prove=True))
    assert_same(table(tmp_path), exact, 1e-4)
    monkeypatch.setattr("pathsum.model.precision.free_memory", lambda device: 0)
    monkeypatch.setattr("pathsum.model.precision._WIDENED_ON_CPU", 50)
    model = pathsum.load(tmp_path)
    assert model._loaded.weights.blocks[0].mixer.value.weight.dtype == stored
    assert_same(table(tmp_path), exact, 1e-4)
    assert_same(values_of(model.expand(tiny.IDS, 7).top(prove=True)), proven, 1e-4)


def test_shared_key_and_value_heads_equal_a_copy_with_them_duplicated(tmp_path):
    sizes = {"num_attention_heads": 6, "head_dim": 4}
    folder = tiny.save("llama", tmp_path, num_key_value_heads=2, **sizes)
    expected = table(folder, dtype="float64")

    def duplicated(name, tensor):
        shared = "k_proj" in name or "v_proj" in name
        return tensor.view(2, 4, -1).repeat_interleave(3, 0).flatten(0, 1) if shared else tensor

    edit_weights(folder, lambda tensors: {name: duplicated(name, t) for name, t in tensors.items()})
    tiny.edit_config(folder, num_key_value_heads=6)
    assert_same(table(folder, dtype="float64"), expected)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_pickle_with_more_than_tensors_is_refused_and_nothing_runs(folder):
    (folder / "model.safetensors").unlink()
    for held in ({"wte.weight": Trap(folder / "ran")}, {"step": 3}, [torch.ones(1)]):
        torch.save(held, folder / "pytorch_model.bin")
        with pytest.raises(PathsumError, match="could run code"):
            pathsum.load(folder)
    assert not (folder / "ran").exists()


@pytest.mark.parametrize("name", ["gpt2", "gelu"])
@pytest.mark.parametrize("share", [0, 0.01, 0.6])
def test_a_truncated_weights_file_is_named(tmp_path, name, share):
    folder = tiny.save(name, tmp_path)
    (file,) = folder.glob("model*")
    file.write_bytes(file.read_bytes()[: int(share * file.stat().st_size)])
    with pytest.raises(PathsumError, match=f"{file.name} is truncated.*download or save it again"):
        pathsum.load(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "bert"}, "bert is an encoder"),
        ({"model_type": "mamba"}, "mamba is unsupported"),
        ({"model_type": None}, "no model_type"),
        ({"is_causal": False}, "is_causal to false"),
        ({"activation_function": "mish"}, 'activation_function to "mish"'),
        ({"add_cross_attention": True}, "add_cross_attention"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config.*gptq"),
        ({"n_layer": 10**9}, "from 1 to 1,000"),
        ({"n_layer": "2"}, "whole number"),
        ({"n_layer": 3}, "no tensor h.2"),
        ({"n_layer": 1}, "hold h.1.*gives no place"),
        ({"n_inner": 11}, r"has shape \[12, 10\], but the config implies \[12, 11\]"),
    ],
)
def test_a_config_that_is_not_understood_is_refused_by_name(folder, changes, message):
    tiny.edit_config(folder, **changes)
    with pytest.raises(PathsumError, match=message):
        pathsum.load(folder)


def test_weights_that_are_quantised_or_not_finite_are_refused(folder):
    name = "transformer.h.0.mlp.c_fc.weight"
    edit_weights(folder, lambda tensors: tensors | {name: tensors[name] * torch.nan})
    with pytest.raises(PathsumError, match="not finite"):
        table(folder)
    edit_weights(folder, lambda tensors: tensors | {name: tensors[name].to(torch.int8)})
    with pytest.raises(PathsumError, match=r"stored as torch\.int8"):
        table(folder)


def test_a_shard_index_cannot_point_outside_its_folder(folder):
    (folder / "model.safetensors").rename(folder.parent / "elsewhere.safetensors")
    index = {"weight_map": {"wte.weight": "../elsewhere.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(PathsumError, match="files beside it"):
        pathsum.load(folder)


def test_bad_names_and_options_are_refused(folder, tmp_path):
    cases = [
        ("pythia70m", {}, "Did you mean pythia-70m"),
        ("", {}, "not a folder"),
        (tmp_path / "missing", {}, "not a folder"),
        (tmp_path, {}, "no config.json"),
        (folder / "config.json", {}, "is a file"),
        (folder, {"revision": "main"}, "no revisions"),
        (folder, {"dtype": "bfloat16"}, "would not add up"),
        (folder, {"device": "cuda:99"}, "not available"),
        (folder, {"device": "tpu"}, "not a known device"),
        (3, {}, "not int"),
    ]
    for name, options, message in cases:
        with pytest.raises(PathsumError, match=message):
            pathsum.load(name, **options)
    (folder / "config.json").write_text("{")
    with pytest.raises(PathsumError, match=r"config\.json cannot be read"):
        pathsum.load(folder)
