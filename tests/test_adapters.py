"""LoRA adapters, saved and live, against the forward pass of peft."""

import json
import shutil
import warnings

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import pathsum
from pathsum import PathsumError, budget

import tiny
from adapters import adapted

# peft warns of every layer whose fan_in_fan_out it corrects, and of every embedding that it saves.
pytestmark = pytest.mark.filterwarnings("ignore:::peft")

QV = ["q_proj", "v_proj"]
OPTIONS = {
    "rslora": ("llama", {"use_rslora": True, "r": 3}),
    "patterns": (
        "llama",
        {
            "rank_pattern": {"q_proj": 4, r"^model\.layers\.1\.mlp\.up_proj": 1, "proj": 5},
            "alpha_pattern": {r"0\.self_attn\.[qv]_proj": 7, "v_proj": 0.5},
            "use_rslora": True,
        },
    ),
    "some layers": ("llama", {"target_modules": QV, "layers_to_transform": 1}),
    "a regex": ("llama", {"target_modules": r".*\.1\..*_proj", "exclude_modules": ["o_proj"]}),
    "square conv1d": ("gpt2", {"target_modules": ["attn.c_proj"], "fan_in_fan_out": False}),
    "square linear": ("llama", {"target_modules": ["o_proj"], "fan_in_fan_out": True}),
    "conv1d and head": ("gpt2", {"target_modules": ["c_proj", "lm_head"]}),
    "embeddings": ("gpt2", {"target_modules": ["wte", "wpe"]}),
    "scaled embedding": ("gemma", {"target_modules": ["embed_tokens"]}),
    "tied head": ("llama", {"target_modules": ["lm_head"]}),
    "both twins": ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
    "kept tied": ("llama", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "renamed head": ("gpt_neox", {"target_modules": ["lm_head", "embed_out", "embed_in"]}),
    "dora": ("llama-biases", {"use_dora": True}),
    "dora conv1d": ("gpt2", {"use_dora": True}),
    "dora embedding": ("gemma", {"use_dora": True, "target_modules": ["embed_tokens", "lm_head"]}),
    "saved head": ("llama", {"target_modules": QV, "modules_to_save": ["lm_head", "norm"]}),
    "saved embedding": ("llama", {"target_modules": QV, "modules_to_save": ["embed_tokens"]}),
    "saved and tied": (
        "llama",
        {"target_modules": QV, "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ),
    "saved mlp": ("gpt2", {"target_modules": ["c_attn"], "modules_to_save": ["mlp"]}),
    "all biases": ("gpt2", {"bias": "all"}),
    "own biases": ("gpt_neox", {"bias": "lora_only", "lora_bias": True}),
    **{
        start: ("llama", {"init_lora_weights": start})
        for start in ("gaussian", "orthogonal", "mica", "nora")
    },
}


def logits(model):
    return model(torch.tensor([tiny.IDS])).logits[0].double()


def ours(model):
    return model.expand(tiny.IDS).frozen(tiny.IDS, hold=()).double()


def assert_equal(model, reference):
    torch.testing.assert_close(ours(model), logits(reference), atol=2e-4, rtol=1e-4)


def saved(model, folder, base, **how):
    model.peft_config["default"].base_model_name_or_path = str(base)
    model.save_pretrained(folder, **how)
    return folder


def edit_settings(folder, **changes):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.fixture(scope="module")
def original(folder_of, tmp_path_factory):
    model = adapted("llama", target_modules=QV)
    return saved(model, tmp_path_factory.mktemp("lora"), folder_of("llama"))


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "lora")


def check(name, settings, base, folder):
    plain = tiny.reference_model(name)
    before = logits(plain)
    model = adapted(plain, **settings)
    assert (logits(model) - before).abs().max() > 0.05
    assert_equal(pathsum.load(saved(model, folder, base)), model)
    assert_equal(pathsum.load(model), model)


@pytest.mark.parametrize("name", {kind: name for name, (kind, _) in tiny.FAMILIES.items()}.values())
def test_an_adapter_on_any_family_gives_the_logits_of_peft(folder_of, tmp_path, name):
    check(name, {}, folder_of(name), tmp_path)


@pytest.mark.parametrize("option", OPTIONS)
def test_each_option_gives_the_logits_of_peft(folder_of, tmp_path, option):
    name, settings = OPTIONS[option]
    check(name, settings, folder_of(name), tmp_path)


@pytest.mark.parametrize("name", tiny.WITH_EXPERTS)
@pytest.mark.parametrize(
    "wrapped", [["down_proj"], ["gate_up_proj"], ["gate_up_proj", "down_proj"]]
)
def test_an_adapter_on_stacked_experts_gives_the_logits_of_peft(folder_of, tmp_path, name, wrapped):
    settings = {"target_modules": [], "target_parameters": [f"experts.{each}" for each in wrapped]}
    check(name, settings | {"rank_pattern": {"down_proj": 3}}, folder_of(name), tmp_path)
    against_base = pathsum.load(tmp_path, dtype="float64").expand(
        tiny.IDS, 7, contrast_model="base"
    )
    assert against_base.total != pytest.approx(0, abs=1e-4)
    assert against_base.error == pytest.approx(0, abs=1e-9)
    edit_settings(tmp_path, peft_version="0.18.1")
    with pytest.raises(PathsumError, match=r"saved before peft 0\.19"):
        pathsum.load(tmp_path)


def test_a_plain_start_may_be_in_any_letter_case(folder_of, tmp_path):
    check("llama", {"init_lora_weights": "Gaussian"}, folder_of("llama"), tmp_path)


def test_an_adapter_beside_its_base_is_merged_and_says_so(tmp_path, shell):
    model = adapted("gpt2")
    saved(model, tiny.save("gpt2", tmp_path), tmp_path, safe_serialization=False)
    edit_settings(tmp_path, base_model_name_or_path="/moved/since")
    assert_equal(pathsum.load(tmp_path), model)
    assert "LoRA adapter, merged into the weights beside it" in shell.text(
        "split", tmp_path, "3 17"
    )


def test_a_config_with_no_weights_beside_an_adapter_is_not_its_base(folder, folder_of):
    expected = ours(pathsum.load(folder))
    (folder / "config.json").write_bytes((folder_of("llama") / "config.json").read_bytes())
    assert ours(pathsum.load(folder)).equal(expected)


@pytest.mark.parametrize("name", ["llama", "qwen2"])
@pytest.mark.parametrize(
    "settings",
    [{}, {"modules_to_save": ["embed_tokens"]}, {"target_modules": ["embed_tokens", "lm_head"]}],
)
def test_an_adapter_that_added_tokens_brings_its_embedding(folder_of, tmp_path, name, settings):
    base = tiny.reference_model(name)
    base.resize_token_embeddings(tiny.VOCAB + 2, mean_resizing=False)
    base.get_input_embeddings().weight.mul_(1.5)
    model = adapted(base, **settings)
    loaded = pathsum.load(saved(model, tmp_path, folder_of(name)))
    assert loaded.info().vocabulary == tiny.VOCAB + 2
    assert_equal(loaded, model)


def test_a_small_update_to_narrow_weights_is_not_rounded_away(tmp_path):
    narrow = tiny.reference_model("llama").bfloat16()
    narrow.save_pretrained(tmp_path / "base")
    wide = tiny.reference_model("llama")
    wide.load_state_dict(narrow.state_dict())
    model = adapted(wide, lora_alpha=0.01)
    loaded = pathsum.load(saved(model, tmp_path / "lora", tmp_path / "base"))
    assert_equal(loaded, model)
    assert loaded.info().stored == ["bfloat16"]


def test_a_live_model_is_followed_through_its_adapters_switches():
    model = adapted("llama-biases", "a", target_modules=QV, modules_to_save=["lm_head"])
    adapted(model, "b", use_dora=True)
    loaded, seen = pathsum.load(model), []

    def follows(in_use):
        before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        with torch.no_grad():
            assert_equal(loaded, model)
            seen.append(round(float(logits(model)[-1, 7]), 3))
        assert f"LoRA adapters in use: {in_use}." in loaded.info().notes
        torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)

    follows("b")
    model.set_adapter("a")
    follows("a")
    with model.disable_adapter():
        follows("none")
    with peft.helpers.rescale_adapter_scale(model, 0.5):
        follows("a")
    model.base_model.set_adapter(["a", "b"])
    follows("a, b")
    assert len(set(seen)) == 5
    model.set_adapter("a")
    model.merge_adapter()
    follows("a")
    assert seen[-1] == seen[1]
    with model.disable_adapter(), pytest.raises(PathsumError, match="both merged and disabled"):
        loaded.info()
    plain = model.merge_and_unload()
    assert_equal(pathsum.load(plain), plain)
    assert_equal(loaded, plain)


def test_an_adapter_that_transformers_loaded_is_read(folder):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    assert_equal(pathsum.load(model), model)
    assert_equal(pathsum.load(folder), model)


@pytest.mark.parametrize("start", ["pissa", "olora"])
def test_an_adapter_that_changed_its_base_is_read_only_live(folder_of, tmp_path, start):
    model = adapted("llama", init_lora_weights=start)
    assert_equal(pathsum.load(model), model)
    with pytest.raises(PathsumError, match=f"init_lora_weights to {start}.*merge_and_unload"):
        pathsum.load(saved(model, tmp_path, folder_of("llama")))


def lora(**settings):
    return peft.LoraConfig(**{"target_modules": QV, "task_type": "CAUSAL_LM"} | settings)


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        ("llama", lambda: lora(trainable_token_indices=[3]), "sets trainable_token_indices"),
        ("llama", lambda: lora(layer_replication=[[0, 2], [1, 2]]), "sets layer_replication"),
        ("llama", lambda: lora(alora_invocation_tokens=[3]), "sets alora_invocation_tokens"),
        ("llama", lambda: lora(lora_bias=True), "sets lora_bias, but .* has no bias"),
        ("llama", lambda: peft.IA3Config(task_type="CAUSAL_LM"), "of type IA3.*merge_and_unload"),
        ("llama", lambda: peft.AdaLoraConfig(total_step=9, target_modules=QV), "of type ADALORA"),
        (
            "llama",
            lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
            "of type PROMPT_TUNING.*virtual tokens",
        ),
    ],
)
def test_other_adapters_are_refused_by_name(folder_of, tmp_path, name, config, message):
    with warnings.catch_warnings(action="ignore"):
        model = peft.get_peft_model(tiny.reference_model(name), config())
    for given in (model, saved(model, tmp_path, folder_of(name))):
        with pytest.raises(PathsumError, match=message):
            pathsum.load(given)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_next_years_lora": True}, "sets use_next_years_lora"),
        ({"task_type": "SEQ_CLS"}, "for the task SEQ_CLS"),
        ({"peft_type": None}, "no peft_type"),
        ({"r": 4}, r"shapes \[\[2, 12\], \[12, 2\]\].*rank 4"),
        ({"lora_alpha": "16"}, "'16' in lora_alpha, but it must be a number"),
        ({"alpha_pattern": {"(": 1}}, "alpha_pattern that is no regular expression"),
        ({"rank_pattern": [1]}, "rank_pattern.*must be an object"),
        ({"use_dora": True}, "settings imply down, magnitude, up"),
        ({"target_modules": ["q_proj"]}, "v_proj, which target_modules leaves out"),
        ({"exclude_modules": ".*v_proj"}, "v_proj, which exclude_modules leaves out"),
        ({"layers_to_transform": 0}, "which layers_to_transform leaves out"),
        ({"base_model_name_or_path": None}, "adapter with no base model"),
        ({"base_model_name_or_path": "/gone/base"}, "for /gone/base.*Set base_model_name_or_path"),
    ],
)
def test_settings_that_do_not_fit_are_refused(folder, changes, message):
    edit_settings(folder, **changes)
    with pytest.raises(PathsumError, match=message):
        pathsum.load(folder)


def test_an_adapter_on_the_wrong_base_is_refused(folder, folder_of):
    cases = {
        folder_of("gpt2"): "which this model does not have",
        folder_of("llama-biases"): r"shape \[12, 12\], and do not fit this model's \[8, 12\]",
        folder_of("gelu"): "this one is from TransformerLens",
        folder: "That is an adapter too",
    }
    for base, message in cases.items():
        edit_settings(folder, base_model_name_or_path=str(base))
        with pytest.raises(PathsumError, match=message):
            pathsum.load(folder)


def test_tensors_that_do_not_fit_are_refused(folder):
    file = folder / "adapter_model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    first = min(tensors)
    cases = [
        ({}, "holds no LoRA matrices"),
        ({name: tensors[name] for name in tensors if name != first}, "has the parts up for"),
        (tensors | {first: torch.empty(0)}, r"shapes \[\[0\], "),
        (tensors | {first.replace("A.weight", "E"): torch.ones(1)}, "lora_E, which is no part"),
        (tensors | {"base_model.model.score.weight": torch.ones(1)}, "score.weight.*no place"),
    ]
    for held, message in cases:
        file.unlink()
        save_file(held, file)
        with pytest.raises(PathsumError, match=message):
            pathsum.load(folder)
    file.unlink()
    with pytest.raises(PathsumError, match=r"but no adapter_model\.safetensors"):
        pathsum.load(folder)


def test_a_merge_that_would_not_fit_in_memory_is_refused(folder, monkeypatch):
    monkeypatch.setattr(budget, "free_memory", lambda device: 100)
    with pytest.raises(PathsumError, match=r"Merging the adapter would take.*merge_and_unload"):
        pathsum.load(folder)
