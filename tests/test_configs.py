"""A config means to pathsum what it means to transformers, and a key that both ignore gets a note."""

import dataclasses
import json
from pathlib import Path

import pytest
import torch
from transformers import CONFIG_MAPPING, AutoConfig

import pathsum
from pathsum import PathsumError

import tiny

IDS = [3, 17, 5, 11, 0, 22, 5, 9, 14]
MODEL_TYPES = sorted({model_type for model_type, _ in tiny.FAMILIES.values()})
# The settings of published models, read from copies of their config.json in other public projects.
# Sizes, quantisation and the vision settings are left out.
PUBLISHED = json.loads(Path(__file__).with_name("published_configs.json").read_text())
SIZES = {
    "vocab_size": tiny.VOCAB,
    "hidden_size": 12,
    "intermediate_size": 10,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8}
ALTERNATING = {"sliding_window": 2, "layer_types": ["full_attention", "sliding_attention"]}
EXPERTS = {"model_type": "qwen2_moe", "num_experts": 5, **tiny.SHARED}


def read_config(folder):
    return json.loads((folder / "config.json").read_text())


def save_as_written(folder, config):
    """Random weights for a config of tiny sizes. transformers does not get to respell the config."""
    if "text_config" in config:
        config = config | {"text_config": SIZES | config["text_config"]}
        config["vision_config"] = tiny.VISION
    else:
        config = SIZES | config
    (folder / "config.json").write_text(json.dumps(config))
    model = tiny.auto_class(config["model_type"]).from_config(AutoConfig.from_pretrained(folder))
    tiny.randomise(model.named_parameters())
    model.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def their_logits(folder):
    model = tiny.auto_class(read_config(folder)["model_type"]).from_pretrained(
        folder, attn_implementation="eager", experts_implementation="eager"
    )
    with torch.no_grad():
        return model(torch.tensor([IDS]), use_cache=False).logits[0]


def notes_of_same_model(folder):
    """pathsum's notes, once its logits have been found to be those of transformers."""
    model = pathsum.load(folder)
    paths = model.expand(IDS, 7)
    torch.testing.assert_close(paths.frozen(IDS, hold=()), their_logits(folder), atol=2e-4, rtol=0)
    return model.info().notes


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_settings_give_the_model_of_transformers_with_no_note(tmp_path, name):
    config = PUBLISHED[name]
    sizes = tiny.SHARED if config["model_type"] == "qwen2_moe" else {}
    assert notes_of_same_model(save_as_written(tmp_path, config | sizes)) == []


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_what_transformers_saves_needs_no_note(tiny_model, model_type):
    assert tiny_model(model_type).info().notes == []


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "mistral", "head_dim": 4, **ALTERNATING},
        {"model_type": "ministral", "head_dim": 4, "sliding_window": 2},
        {"model_type": "ministral3"},
        {"model_type": "granite"},
        {"model_type": "gemma2", "head_dim": 4, "hidden_activation": "gelu"},
        {"model_type": "smollm3", "pad_token_id": 0, **ALTERNATING},
        {"model_type": "llama", "rope_scaling": YARN | {"mscale": 0.5}},
        {
            "model_type": "olmo3",
            "rope_parameters": {kind: {"rope_theta": 9.0} for kind in ALTERNATING["layer_types"]},
            "rope_scaling": YARN,
            **ALTERNATING,
        },
        EXPERTS | {"qkv_bias": False, "norm_topk_prob": True, "decoder_sparse_step": 2},
        EXPERTS | {"use_sliding_window": True, "sliding_window": 2},
        pytest.param(
            EXPERTS | {"shared_expert_intermediate_size": 0},
            marks=pytest.mark.filterwarnings("ignore:Initializing zero-element"),
        ),
    ],
)
def test_defaults_and_rare_options_are_those_of_transformers(tmp_path, config):
    assert notes_of_same_model(save_as_written(tmp_path, config)) == []


def test_a_live_mistral_keeps_its_window_in_every_layer():
    """Only as it reads a file does transformers turn a Mistral with layer_types into a Ministral."""
    model = tiny.reference_model("mistral", **ALTERNATING)
    paths = pathsum.load(model).expand(IDS, 7)
    expected = model(torch.tensor([IDS])).logits[0]
    torch.testing.assert_close(paths.frozen(IDS, hold=()), expected, atol=2e-4, rtol=0)
    assert "sets layer_types" in pathsum.load(model).info().notes[0]


@pytest.mark.parametrize(
    ("name", "stray"),
    [
        ("llama", {"max_sequence_length": 4}),
        ("llama", {"sliding_window": 2}),
        ("llama", {"partial_rotary_factor": 0.5}),
        ("qwen3_moe", {"use_qk_norm": False, "shared_expert_intermediate_size": 0}),
        ("mixtral", {"attention_bias": True}),
        ("gpt2", {"intermediate_size": 3}),
    ],
)
def test_a_key_that_transformers_ignores_is_ignored_and_named(tmp_path, name, stray):
    folder = tiny.save(name, tmp_path)
    before = their_logits(folder)
    tiny.edit_config(folder, **stray)
    assert torch.equal(their_logits(folder), before)
    (note,) = notes_of_same_model(folder)
    assert f"config.json sets {', '.join(stray)}, which pathsum ignores" in note


def test_a_stray_key_within_a_section_is_named_with_its_place(tmp_path):
    text = {"model_type": "mistral", "rope_scaling": YARN | {"attn_factor": 0.88}}
    folder = save_as_written(tmp_path, {"model_type": "mistral3", "text_config": text})
    (note,) = notes_of_same_model(folder)
    assert note.startswith("rope_scaling in text_config in config.json sets attn_factor, which")


def keys_of_other_families(model_type):
    """Each setting that another family has and this one lacks, at a value that would show."""
    keys = ALTERNATING | {"clip_qkv": 0.5, "rope_local_base_freq": 3.0, "rope_interleaved": True}
    for other in MODEL_TYPES:
        for field in dataclasses.fields(CONFIG_MAPPING[other]):
            if type(field.default) is bool:
                keys[field.name] = not field.default
            elif type(field.default) in (int, float) and field.name not in keys:
                keys[field.name] = type(field.default)(3.5)
    own = CONFIG_MAPPING[model_type]
    known = {field.name for field in dataclasses.fields(own)} | set(own.attribute_map)
    # These are refused, or are read though the class does not declare them, and change a shape.
    known |= {"add_cross_attention", "use_bidirectional_attention", "head_dim", "num_local_experts"}
    known.add("max_position_embeddings")  # BLOOM has none, and pathsum takes it for its limit.
    lacking = {key: value for key, value in keys.items() if key not in known}
    return lacking | {"sliding_window": 2}  # so that layer_types would show


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_a_family_acts_on_the_keys_of_other_families_just_as_transformers_does(
    tmp_path, model_type
):
    folder = tiny.save(model_type, tmp_path)
    if text := read_config(folder).get("text_config"):
        tiny.edit_config(folder, text_config=text | keys_of_other_families(text["model_type"]))
    else:
        tiny.edit_config(folder, **keys_of_other_families(model_type))
    (note,) = notes_of_same_model(folder)
    assert "more, which pathsum ignores" in note


def test_a_key_that_changes_any_family_is_refused(tmp_path):
    folder = tiny.save("llama", tmp_path)
    config, before = read_config(folder), their_logits(folder)
    (folder / "config.4.0.0.json").write_text(json.dumps(config | {"rms_norm_eps": 1.0}))
    other = tiny.reference_model("llama")
    tiny.randomise(other.named_parameters(), seed=1)
    other.save_pretrained(folder / "other")
    for key, value in {
        "is_causal": False,
        "configuration_files": ["config.4.0.0.json"],
        "transformers_weights": "other/model.safetensors",
    }.items():
        (folder / "config.json").write_text(json.dumps(config | {key: value}))
        assert (their_logits(folder) - before).abs().max() > 0.1
        with pytest.raises(PathsumError, match=f"sets {key} to"):
            pathsum.load(folder)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("llama", {"per_layer_config": {"0": {"rms_norm_eps": 1.0}}}, "sets per_layer_config"),
        ("llama-yarn", {"partial_rotary_factor": 0.5}, "partial_rotary_factor to 0.5"),
        ("llama", {"rope_scaling": {"rope_type": "axial"}}, 'rope_type to "axial"'),
        ("gpt_neox", {"head_dim": 4}, "head_dim to 4"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("mistral3", {"text_config": {"model_type": "mistral4"}}, 'model_type to "mistral4"'),
        ("granite", {"logits_scaling": 0}, "logits_scaling to 0, but it must be a positive"),
        ("olmo", {"clip_qkv": 1e308}, "clip_qkv .* must be a positive number up to"),
    ],
)
def test_a_setting_that_pathsum_cannot_follow_is_refused(
    folder_of, tmp_path, name, changes, message
):
    (tmp_path / "config.json").write_text(json.dumps(read_config(folder_of(name)) | changes))
    with pytest.raises(PathsumError, match=message):
        pathsum.load(tmp_path)


def test_only_info_names_a_key_that_is_ignored(tmp_path, shell):
    folder = tiny.save("gpt2", tmp_path)
    tiny.edit_config(folder, my_seed=3)
    assert "sets my_seed, which" in shell.text("info", folder)
    assert pathsum.load(folder).expand(IDS, 7).split("head").notes == []


def test_a_models_own_code_is_never_run_and_a_known_family_is_read_without_it(tmp_path):
    folder = tiny.save("phi", tmp_path)
    (folder / "modeling_phi.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    tiny.edit_config(folder, auto_map={"AutoModelForCausalLM": "modeling_phi.PhiForCausalLM"})
    (note,) = notes_of_same_model(folder)
    assert "ships its own code (auto_map in config.json), which was not run" in note
    assert pathsum.load(folder).expand(IDS, 7).split("head").notes == [note]
    tiny.edit_config(folder, model_type="phi-msft")
    with pytest.raises(PathsumError, match="ships its own code"):
        pathsum.load(folder)
    assert not (folder / "ran").exists()
