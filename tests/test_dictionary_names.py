"""Dictionaries by the names that people know them by: Gemma Scope, releases, aliases and sites."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from test_hub import hub  # noqa: F401

from pathsum import PathsumError
from pathsum.dictionaries.names import same_model

import tiny
from autoencoders import fitted

FIRST, SECOND = (
    "gemma-scope-2b-pt-{}/layer_1/width_16k/average_l0_9",
    "gemma-scope-2-1b-pt/{}/layer_1_width_16k_l0_big",
)
# Each folder, and the modules of transformers whose output or input it reads and reconstructs.
SCOPES = {
    FIRST.format("res"): ("blocks.1.hook_resid_post", None, "layers.1"),
    FIRST.format("mlp"): ("M1", None, "layers.1.post_feedforward_layernorm"),
    FIRST.format("att"): ("L1H*:O", None, "layers.1.self_attn.o_proj:input"),
    FIRST.format("transcoders"): (
        "M1",
        "blocks.1.ln2.hook_normalized",
        "layers.1.pre_feedforward_layernorm:bare",
    ),
    "gemma-scope-2b-pt-res/embedding/width_4k/average_l0_6": ("R0", None, "table"),
    SECOND.format("resid_post_all"): ("blocks.1.hook_resid_post", None, "layers.1"),
    SECOND.format("attn_out"): ("L1H*:O", None, "layers.1.self_attn.o_proj:input"),
    SECOND.format("mlp_out"): ("M1", None, "layers.1.post_feedforward_layernorm"),
    SECOND.format("transcoder"): (
        "M1",
        "blocks.1.mlp.hook_in",
        "layers.1.pre_feedforward_layernorm",
    ),
}


@torch.no_grad()
def read_by(name):
    model, ids, found = tiny.reference_model("gemma2"), torch.tensor([tiny.IDS]), []
    if name == "table":
        return model.model.embed_tokens.weight[ids[0]].double()
    module, _, which = name.partition(":")

    def keep(own, given, out):
        found.append(
            {"": out, "input": given[0]}.get(which) if which != "bare" else own._norm(given[0])
        )

    model.model.get_submodule(module).register_forward_hook(keep)
    model(ids)
    return found[0][0].double()


def save_scope(model, root, folder):
    site, reads, module = SCOPES[folder]
    own, scale = (
        fitted(model, site, reads),
        len(model.embed(tiny.IDS)[0]) ** 0.5 if module == "table" else 1,
    )
    arrays = {
        "W_enc": own.up * scale,
        "b_enc": own.threshold,
        "W_dec": own.down / scale,
        "b_dec": own.mean / scale,
    }
    arrays = {key: x.data for key, x in arrays.items()} | {
        "threshold": torch.full_like(own.threshold, 0.1)
    }
    (root / folder).mkdir(parents=True)
    if "scope-2-" in folder:
        skip = (
            {"affine_skip_connection": torch.eye(len(own.up)).roll(1, 0).double() / 50}
            if reads
            else {}
        )
        save_file(
            {key.lower(): x for key, x in (arrays | skip).items()},
            root / folder / "params.safetensors",
        )
        arrays |= skip
    else:
        np.savez(root / folder / "params.npz", **{key: x.numpy() for key, x in arrays.items()})
    return arrays


@pytest.mark.parametrize("folder", SCOPES)
def test_gemma_scope_gives_the_features_of_its_formula_on_transformers(
    tiny_model, tmp_path, folder
):
    model = tiny_model("gemma2")
    arrays, x = save_scope(model, tmp_path, folder), read_by(SCOPES[folder][2])
    before = x @ arrays["W_enc"] + arrays["b_enc"]
    expected = before * (before > arrays["threshold"])
    dictionary = model.dictionary(tmp_path / folder)
    paths = model.expand(tiny.IDS, 7, dictionary=dictionary)
    found = paths.activation(f"L{dictionary.layer}F*")
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert expected.any()
    assert paths.error == pytest.approx(0, abs=1e-9)
    if "affine_skip_connection" in arrays:
        torch.testing.assert_close(dictionary.coder.skip, arrays["affine_skip_connection"])


@pytest.mark.parametrize("folder", [FIRST.format("res"), SECOND.format("mlp_out")])
def test_gemma_scope_is_fetched_from_the_hub_once(hub, tiny_model, tmp_path, folder):  # noqa: F811
    model, repo = tiny_model("gemma2"), folder.partition("/")[0]
    save_scope(model, tmp_path, folder)
    hub.repos[repo, "main"] = tmp_path / repo
    with pytest.raises(PathsumError, match=f"as in me/{folder}"):
        model.dictionary(f"me/{repo}")
    assert model.dictionary(f"me/{folder}").layer == 1
    hub.requests.clear()
    assert model.dictionary(f"me/{folder}").layer == 1
    assert hub.requests == []


def test_a_folder_with_a_colon_is_fetched(hub, tiny_model, tmp_path):  # noqa: F811
    model = tiny_model("gpt2")
    fitted(model, "M1").save(tmp_path / "saes" / "mlp_out_24576:v1", "blocks.1.hook_mlp_out")
    hub.repos["saes", "main"] = tmp_path / "saes"
    assert model.dictionary("me/saes/mlp_out_24576:v1").layer == 1


def test_a_damaged_or_moved_one_says_what_to_do(tiny_model, tmp_path):
    model, folder = tiny_model("gemma2"), FIRST.format("res")
    save_scope(model, tmp_path, folder)
    moved = (tmp_path / folder).rename(tmp_path / "mine")
    with pytest.raises(PathsumError, match="Nothing says which vector"):
        model.dictionary(moved)
    assert model.dictionary(moved, "blocks.1.hook_resid_post").layer == 1
    (moved / "params.npz").write_bytes(b"PK\x03\x04 cut short")
    with pytest.raises(PathsumError, match="is damaged"):
        model.dictionary(moved)


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("gpt2-small-res-jb", "Give jbloom/GPT2-Small-SAEs-Reformatted for a list"),
        ("gpt2-small-res-jb/blocks.8.hook_resid_pre", "Reformatted/blocks.8.hook_resid_pre"),
        ("gpt2-small-mlp-out-v5-32k", "jbloom/GPT2-Small-OAI-v5-32k-mlp-out-SAEs"),
        (
            "gemma-scope-2b-pt-res-canonical/layer_0/width_16k/canonical",
            "google/gemma-scope-2b-pt-res for",
        ),
        ("gemma-scope-2-1b-it-res-all", "google/gemma-scope-2-1b-it for"),
        ("llama_scope_lxr_8x/l3r_8x", 'from_pretrained."llama_scope_lxr_8x", "l3r_8x"'),
    ],
)
def test_a_releases_name_gets_the_line_to_type(tiny_model, name, advice):
    with pytest.raises(PathsumError, match=advice):
        tiny_model("gpt2").dictionary(name)


def test_transformer_lens_aliases_are_the_same_model():
    same = {
        "gpt2-xs": "distilbert/distilgpt2",
        "pythia-19m-deduped": "EleutherAI/pythia-70m-deduped",
        "mistral-7b": "mistralai/Mistral-7B-v0.1",
        "gelu-1l": "NeelNanda/GELU_1L512W_C4_Code",
        "neo-small": "EleutherAI/gpt-neo-125m",
        "gemma-3-270m-pt": "google/gemma-3-270m",
    }
    for alias, name in same.items():
        assert [other for other in same.values() if same_model(alias, other)] == [name]
    assert not same_model("pythia-19m", "EleutherAI/pythia-70m-deduped")


@pytest.mark.parametrize(
    ("name", "site"),
    [
        ("blocks.1.attn.hook_out", "L1H*"),
        ("blocks.1.mlp.hook_out", "M1"),
        ("model.embed_tokens", "R0"),
    ],
)
def test_more_names_for_sites(tiny_model, name, site):
    model = tiny_model("llama")
    assert (
        model.dictionary(torch.eye(12)[:2], name).writes
        == model.dictionary(torch.eye(12)[:2], site).writes
    )
    with pytest.raises(PathsumError, match="adds positions"):
        tiny_model("gpt2").dictionary(torch.eye(12)[:2], "wte")
