"""Tiny random models on disk. Gains and biases are random too, or folding faults would pass unseen."""

import json

import torch

VOCAB = 23
IDS = [3, 17, 5, 11]
CONTRAST = [3, 9, 5, 20]

_COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": 12,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 32,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": 0,
}
_MLP = {"intermediate_size": 10}
_LLAMA = _MLP | {"num_key_value_heads": 1}
_LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 50.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 26,
}
_YARN = {
    "rope_type": "yarn",
    "factor": 2.0,
    "original_max_position_embeddings": 16,
    "rope_theta": 9.0,
}
_FACTORS = {"short_factor": [1.0, 1.5, 2.0], "long_factor": [2.0, 3.0, 5.0]}
_LONGROPE = {
    "original_max_position_embeddings": 6,
    "rope_parameters": {"rope_type": "longrope", "rope_theta": 100.0, **_FACTORS},
}
_WINDOWED = {"use_sliding_window": True, "sliding_window": 2}
_ALTERNATING = {"sliding_window": 2, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA = _LLAMA | {"head_dim": 4, "sliding_window": 2, "query_pre_attn_scalar": 5}
_GEMMA3 = (_GEMMA | _ALTERNATING) | {
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 2.0, "rope_theta": 80.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 9.0},
    }
}
_EXPERTS = _LLAMA | {"num_experts": 4, "num_experts_per_tok": 2}
_GPT_OSS = (_LLAMA | _ALTERNATING) | {
    "head_dim": 4,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "swiglu_limit": 1.0,
    "rope_parameters": _YARN | {"truncate": False},
}
_MINISTRAL3 = _LLAMA | {
    "head_dim": 4,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 9.0,
        "factor": 16.0,
        "original_max_position_embeddings": 2,
        "mscale": 0.5,
        "mscale_all_dim": 1.5,
        "llama_4_scaling_beta": 0.7,
    },
}
_GRANITE = _LLAMA | {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.7,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.7,
    "attention_bias": True,
    "mlp_bias": True,
    "tie_word_embeddings": True,
}
SHARED = {"moe_intermediate_size": 6, "shared_expert_intermediate_size": 7}
# The keys of a memory are wider than its values, and three taps span most of a short prompt.
_HYBRID = _LLAMA | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 5,
    "linear_value_head_dim": 3,
    "linear_conv_kernel_dim": 3,
    "rope_parameters": {"rope_type": "default", "rope_theta": 9.0, "partial_rotary_factor": 0.5},
}
_HYBRID_EXPERTS = (_HYBRID | _EXPERTS | SHARED) | {
    "linear_key_head_dim": 2,
    "linear_value_head_dim": 6,
}
_GEMMA4 = _LLAMA | {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 2,
    "head_dim": 4,
    "global_head_dim": 8,
    "vocab_size_per_layer_input": VOCAB,
    "hidden_size_per_layer_input": 5,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "final_logit_softcapping": 4.0,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 9.0},
        "full_attention": {
            "rope_type": "proportional",
            "partial_rotary_factor": 0.5,
            "rope_theta": 20.0,
        },
    },
}
_GEMMA4_DENSE = (_GEMMA4 | _ALTERNATING) | {
    "num_hidden_layers": 2,
    "num_key_value_heads": 2,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "num_kv_shared_layers": 0,
    "attention_bias": True,
}
_GEMMA4_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 6,
}
VISION = {
    "hidden_size": 4,
    "intermediate_size": 4,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
}

# Each is a model type of transformers, and the settings that it is made with.
FAMILIES = {
    "gpt2": ("gpt2", {"n_inner": 10}),
    "gpt2-deep": ("gpt2", {"num_hidden_layers": 3, "scale_attn_by_inverse_layer_idx": True}),
    "gpt2-untied": (
        "gpt2",
        {"tie_word_embeddings": False, "scale_attn_weights": False, "activation_function": "relu"},
    ),
    "gpt_neox": ("gpt_neox", _MLP | {"hidden_size": 16, "rotary_pct": 0.5}),
    "gpt_neox-serial": (
        "gpt_neox",
        _MLP | {"hidden_size": 16, "use_parallel_residual": False, "attention_bias": False},
    ),
    "llama": ("llama", _LLAMA | {"tie_word_embeddings": True}),
    "llama-biases": ("llama", _LLAMA | {"attention_bias": True, "mlp_bias": True, "head_dim": 4}),
    "llama-llama3": ("llama", _LLAMA | {"rope_parameters": _LLAMA3}),
    "llama-linear": (
        "llama",
        _LLAMA | {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 90.0}},
    ),
    "llama-dynamic": (
        "llama",
        _LLAMA | {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}},
    ),
    "llama-yarn": ("llama", _LLAMA | {"rope_parameters": _YARN}),
    "mistral": ("mistral", _LLAMA | {"sliding_window": 3}),
    "ministral": ("ministral", _LLAMA | _ALTERNATING | {"head_dim": 4}),
    "ministral3": ("ministral3", _MINISTRAL3),
    "mistral3": ("mistral3", _MINISTRAL3 | {"model_type": "ministral3"}),
    "granite": ("granite", _GRANITE),
    "qwen2": ("qwen2", _LLAMA | _WINDOWED | {"max_window_layers": 1}),
    "qwen3": ("qwen3", _LLAMA | {"head_dim": 4, "attention_bias": True}),
    "smollm3": ("smollm3", _LLAMA | _WINDOWED | {"no_rope_layer_interval": 2}),
    "phi3": ("phi3", _LLAMA | {"sliding_window": 3}),
    "phi3-longrope": ("phi3", _LLAMA | _LONGROPE),
    "gemma": ("gemma", _LLAMA | {"head_dim": 4}),
    "gemma2": ("gemma2", _GEMMA | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 4.0}),
    "gemma3_text": ("gemma3_text", _GEMMA3),
    "gemma3": ("gemma3", _GEMMA3),
    "olmo": ("olmo", _LLAMA | {"clip_qkv": 1.0, "attention_bias": True}),
    "olmo2": ("olmo2", _LLAMA | {"attention_bias": True}),
    "olmo3": ("olmo3", _LLAMA | _ALTERNATING),
    "gpt_neo": (
        "gpt_neo",
        _MLP | {"attention_types": [[["global", "local"], 1]], "window_size": 2},
    ),
    "gptj": ("gptj", {"rotary_dim": 4, "n_inner": 10}),
    "phi": ("phi", _LLAMA | {"hidden_size": 16, "qk_layernorm": True}),
    "opt": ("opt", {"ffn_dim": 10, "word_embed_proj_dim": 12}),
    "bloom": ("bloom", {"num_attention_heads": 3}),
    "mixtral": ("mixtral", _LLAMA | {"num_local_experts": 4}),
    "qwen2_moe": ("qwen2_moe", _EXPERTS | SHARED | _WINDOWED),
    "qwen3_moe": ("qwen3_moe", _EXPERTS | {"moe_intermediate_size": 6, "mlp_only_layers": [0]}),
    "olmoe": ("olmoe", _EXPERTS | {"clip_qkv": 1.0, "attention_bias": True}),
    "gpt_oss": ("gpt_oss", _GPT_OSS),
}
# The plain model has only softmax attention and one stream to read. These have a reference of their own.
RECENT = {
    "qwen3_5_text": ("qwen3_5_text", _HYBRID | {"attention_bias": True}),
    "qwen3_5_moe_text": ("qwen3_5_moe_text", _HYBRID_EXPERTS),
    "qwen3_next": ("qwen3_next", _HYBRID_EXPERTS | {"mlp_only_layers": [1]}),
    "qwen3_5": ("qwen3_5", _HYBRID),
    "qwen3_5_moe": ("qwen3_5_moe", _HYBRID_EXPERTS),
    "gemma4_text": ("gemma4_text", _GEMMA4),
    "gemma4_text-dense": ("gemma4_text", _GEMMA4_DENSE),
    "gemma4_text-experts": ("gemma4_text", _GEMMA4 | _GEMMA4_EXPERTS),
    "gemma4": ("gemma4", _GEMMA4),
    "gemma4_unified": ("gemma4_unified", _GEMMA4_DENSE),
}
TOYS = {
    "attn-only-1l": {"n_layers": 1, "n_heads": 8},
    "attn-only-2l": {"n_layers": 2, "n_heads": 8},
    "attn-only": {"n_layers": 3},
    "gelu": {"attn_only": False, "act_fn": "gelu"},
    "solu": {"attn_only": False},
    "shortformer": {"shortformer_pos": True, "normalization": None},
}
# Once read, these have no trait that another lacks, so they are only compared with transformers.
_NOTHING_NEW = ("ministral", "mistral3", "llama-llama3", "llama-linear", "llama-dynamic")
SMALL = [
    *(name for name in FAMILIES if name not in _NOTHING_NEW),
    *(name for name in TOYS if not name.startswith("attn-only-")),
]
# Between them, these have every kind of position, norm, clamp, cap, mask, neuron and block.
VARIED = [
    "gpt2",
    "gpt_neox",
    "phi3-longrope",
    "gemma2",
    "phi",
    "bloom",
    "olmoe",
    "gpt_oss",
    "solu",
    "shortformer",
]
WITH_EXPERTS = ["mixtral", "qwen2_moe", "qwen3_moe", "olmoe", "gpt_oss"]


def randomise(tensors, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in tensors:
        is_gain = tensor.dim() == 1 and name.endswith((".weight", ".w"))
        tensor.data = 0.4 * torch.randn(tensor.shape, generator=generator) + is_gain
        if name.endswith("A_log"):  # A memory that fades at once would hide a faulty recurrence.
            tensor.data -= 2
        if name.endswith("layer_scalar"):
            tensor.data = 0.3 + tensor.data.abs()


def auto_class(model_type):
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    with_images = model_type in ("mistral3", "qwen3_5", "qwen3_5_moe")
    return AutoModelForImageTextToText if with_images else AutoModelForCausalLM


def reference_model(name, **changes):
    """The transformers model of that name."""
    from transformers import AutoConfig

    model_type, settings = (FAMILIES | RECENT)[name]
    settings = json.loads(json.dumps(_COMMON | settings | changes))
    if model_type in ("gemma3", "mistral3"):
        settings = {"text_config": settings, "vision_config": VISION}
    if model_type in ("qwen3_5", "qwen3_5_moe"):
        vision = {
            "depth": 1,
            "hidden_size": 4,
            "intermediate_size": 4,
            "num_heads": 1,
            "out_hidden_size": 12,
        }
        settings = {"text_config": settings, "vision_config": vision}
    if model_type in ("gemma4", "gemma4_unified"):
        settings = {"text_config": settings}
    config = AutoConfig.for_model(model_type, **settings)
    model = auto_class(model_type).from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    )
    randomise(
        [*model.named_parameters(), *(b for b in model.named_buffers() if "layer_scalar" in b[0])]
    )
    return model.eval().requires_grad_(False)


def toy_checkpoint(**changes):
    """A config and tensors in the format of the TransformerLens toy models."""
    config = {
        "n_layers": 2,
        "d_model": 12,
        "n_heads": 2,
        "d_head": 4,
        "d_mlp": 10,
        "n_ctx": 32,
        "d_vocab": VOCAB,
        "attn_only": True,
        "act_fn": "solu_ln",
        "normalization": "LN",
        "ln_eps": 1e-5,
        "shortformer_pos": False,
        "lr_hidden": 0.002,
    } | changes
    width, heads, inner, hidden = (config[key] for key in ("d_model", "n_heads", "d_head", "d_mlp"))
    shapes = {
        "embed.W_E": (config["d_vocab"], width),
        "pos_embed.W_pos": (config["n_ctx"], width),
        "unembed.W_U": (width, config["d_vocab"]),
        "unembed.b_U": (config["d_vocab"],),
    }
    norms, buffers = {"ln_final": width}, {}
    for block in (f"blocks.{layer}" for layer in range(config["n_layers"])):
        for letter in "QKV":
            shapes[f"{block}.attn.W_{letter}"] = (heads, width, inner)
            shapes[f"{block}.attn.b_{letter}"] = (heads, inner)
        shapes |= {f"{block}.attn.W_O": (heads, inner, width), f"{block}.attn.b_O": (width,)}
        buffers[f"{block}.attn.mask"] = torch.ones(config["n_ctx"], config["n_ctx"]).tril().bool()
        buffers[f"{block}.attn.IGNORE"] = torch.tensor(-1e5)
        norms[f"{block}.ln1"] = width
        if not config["attn_only"]:
            shapes |= {f"{block}.mlp.W_in": (width, hidden), f"{block}.mlp.b_in": (hidden,)}
            shapes |= {f"{block}.mlp.W_out": (hidden, width), f"{block}.mlp.b_out": (width,)}
            norms[f"{block}.ln2"] = width
            norms |= {f"{block}.mlp.ln": hidden} if config["act_fn"] == "solu_ln" else {}
    if config["normalization"]:
        shapes |= {f"{norm}.{part}": (size,) for norm, size in norms.items() for part in "wb"}
    tensors = {name: torch.empty(shape) for name, shape in shapes.items()}
    randomise(tensors.items())
    return config, tensors | buffers


def save_toy(folder, config, tensors):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    torch.save(tensors, folder / "model_final.pth")
    return folder


def save(name, folder, **changes):
    if name in TOYS:
        return save_toy(folder, *toy_checkpoint(**TOYS[name] | changes))
    reference_model(name, **changes).save_pretrained(folder)
    return folder


def edit_config(folder, *, without=(), **changes):
    file = folder / "config.json"
    config = {
        key: value for key, value in json.loads(file.read_text()).items() if key not in without
    }
    file.write_text(json.dumps(config | changes))
