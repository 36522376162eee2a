"""The Llama line: families with rotary, grouped keys and values, a gated MLP, and mostly RMSNorm."""

from collections.abc import Callable
from dataclasses import replace

from pathsum.model.config import Config
from pathsum.model.families import rope, settings
from pathsum.model.families.design import Design, Mixture, Names
from pathsum.model.mlp import Activation, capped_swish
from pathsum.model.positions import QueryGrowth

ALIASES = {
    f"smollm2-{size}{tuned}".lower(): f"HuggingFaceTB/SmolLM2-{size}{tuned}"
    for size in ("135M", "360M", "1.7B")
    for tuned in ("", "-Instruct")
}

NAMES = Names(
    prefixes=("model.",),
    layers="layers",
    embed="embed_tokens",
    final_norm="norm",
    head="lm_head",
    attention_norm="input_layernorm",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    attention_out="self_attn.o_proj",
    mlp_norm="post_attention_layernorm",
    mlp_in=("mlp.gate_proj", "mlp.up_proj"),
    mlp_out="mlp.down_proj",
    buffers=("self_attn.rotary_emb.inv_freq",),
)
QK_NORMS = ("self_attn.q_norm", "self_attn.k_norm")
QK_NORMED = replace(NAMES, qk_norms=QK_NORMS)


def llama(config: Config, base: float = 10000.0) -> Design:
    design = _without_biases(config, base)
    mlp = {"mlp"} if config.flag("mlp_bias", default=False) else set()
    return replace(design, biases=settings.attention_biases(config) | mlp)


def smollm3(config: Config) -> Design:
    """Some layers have no rotary, and those are the ones that may have a window."""
    config.assume(num_key_value_heads=4, tie_word_embeddings=True, max_position_embeddings=32768)
    config.ignore("max_window_layers")
    design = llama(config, base=2e6)
    layers, period = design.sizes.layers, config.size("no_rope_layer_interval", default=4)
    config.fill(no_rope_layers=[(layer + 1) % period for layer in range(layers)])
    turns = config.items("no_rope_layers", layers, int)
    sliding = config.flag("use_sliding_window", default=False)
    return replace(
        design,
        rotary=lambda layer: design.rotary(layer) if turns[layer] else None,
        window=settings.windows(config, layers, lambda layer: sliding and not turns[layer]),
    )


def _without_biases(config: Config, base: float = 10000.0) -> Design:
    design = bare(config)
    return replace(design, rotary=rope.everywhere(config, design.sizes, base=base))


def bare(
    config: Config, *, eps: float | None = None, activation: Activation | None = None
) -> Design:
    """What most recent families start from: no positions and no biases. What is given is not read."""
    config.ignore("pretraining_tp", "is_llama_config")
    config.implied(attention_bias=False, mlp_bias=False, rope_interleaved=False)
    return Design(
        names=NAMES,
        sizes=settings.sizes(config, grouped=True),
        activation=activation or settings.activation(config, "hidden_act", "silu"),
        eps=eps or config.number("rms_norm_eps", default=1e-6),
        layer_norm=False,
        biases=frozenset(),
        tied=config.flag("tie_word_embeddings", default=False),
    )


def granite(config: Config) -> Design:
    """Llama with a fixed scale on its embeddings, scores, outputs and logits."""
    scale = config.number("attention_multiplier", default=1)
    return replace(
        llama(config),
        embed_scale=config.number("embedding_multiplier", default=1),
        scale=lambda layer: scale,
        output_scale=config.number("residual_multiplier", default=1),
        logit_divisor=config.number("logits_scaling", default=1),
    )


_PHI3 = replace(NAMES, qkv=("self_attn.qkv_proj",), mlp_in=("mlp.gate_up_proj",), fused_gate=True)


def phi3(config: Config) -> Design:
    """Llama with fused matrices."""
    config.assume(rms_norm_eps=1e-5, max_position_embeddings=4096)
    config.assume(original_max_position_embeddings=4096)
    config.ignore("full_attn_mod", "interpolate_factor")
    config.implied(lm_head_bias=False)
    design = bare(config)
    return replace(
        design,
        names=_PHI3,
        rotary=rope.everywhere(config, design.sizes, fraction=1.0),
        window=settings.window(config),
    )


_MINISTRAL3_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


def mistral(config: Config, base: float = 10000.0) -> Design:
    """Llama with a window in every layer."""
    config.assume(num_key_value_heads=8, sliding_window=4096, max_position_embeddings=131072)
    return replace(_without_biases(config, base), window=settings.window(config))


def mixtral(config: Config) -> Design:
    config.assume(sliding_window=None, rms_norm_eps=1e-5, num_experts_per_tok=2)
    design = mistral(config, base=1e6)
    mixture = settings.mixture(config, design.sizes.mlp_width, renormalise=True)
    on_disk = replace(mixture, name="block_sparse_moe", matrices=("w1", "w3", "w2"))
    return replace(design, mixture=on_disk)


def ministral(config: Config) -> Design:
    """It may have its window in only some layers."""
    design = mistral(config)
    return replace(design, window=settings.windows(config, design.sizes.layers))


def ministral3(config: Config) -> Design:
    """Its queries grow with their position."""
    config.assume(num_key_value_heads=8, head_dim=128, rms_norm_eps=1e-5)
    config.assume(max_position_embeddings=262144)
    config.fill(rope_parameters=_MINISTRAL3_YARN)
    design, section = bare(config), rope.section_of(config)
    section.ignore("max_position_embeddings")
    rate = section.number("llama_4_scaling_beta", default=0, zero=True)
    period = rope.original_context(config, section, design.sizes)
    return replace(
        design,
        rotary=rope.everywhere(config, design.sizes, section=section),
        query_growth=QueryGrowth(rate, period) if rate else None,
        window=settings.window(config),
    )


def mistral3(config: Config) -> Design:
    config.ignore("spatial_merge_size", "vision_feature_layer")
    config.ignore("multimodal_projector_bias", "projector_hidden_act")
    return text_model(config, _any_mistral)


def _any_mistral(text: Config) -> Design:
    families: dict[str, Callable[[Config], Design]] = {
        "mistral": mistral,
        "ministral": ministral,
        "ministral3": ministral3,
    }
    text.only("model_type", *families)
    return families[text.text("model_type", default="mistral")](text)


def qwen2(config: Config) -> Design:
    """Llama with Q, K and V biases."""
    config.implied(use_mrope=False, attention_bias=True)
    return replace(_dense_qwen(config), biases=frozenset({"qkv"}))


def qwen3(config: Config) -> Design:
    """Llama with a norm on each query and key."""
    config.assume(head_dim=128)
    return replace(_dense_qwen(config), names=QK_NORMED, biases=settings.attention_biases(config))


def qwen2_moe(config: Config) -> Design:
    """Beside its experts it has a shared one, which serves every position."""
    config.assume(num_key_value_heads=16, num_experts_per_tok=4)
    design = _any_qwen(config)
    if config.flag("use_sliding_window", default=False):
        last = config.size("max_window_layers", default=28, least=0)
        window = settings.windows(
            config, design.sizes.layers, lambda layer: layer % 2 == 0 and layer < last
        )
        design = replace(design, window=window)
    shared_width = config.size("shared_expert_intermediate_size", default=5632, least=0)
    if not shared_width:  # transformers then stores an expert with no neurons, and its gate.
        parts = ("_gate", ".gate_proj", ".up_proj", ".down_proj")
        empty = tuple(f"mlp.shared_expert{part}.weight" for part in parts)
        design = replace(design, names=replace(design.names, buffers=design.names.buffers + empty))
    return replace(
        design,
        biases=frozenset({"qkv"} if config.flag("qkv_bias", default=True) else ()),
        mixture=replace(qwen_mixture(config), shared_width=shared_width),
    )


def qwen3_moe(config: Config) -> Design:
    config.assume(num_key_value_heads=4, num_experts_per_tok=8)
    design = _any_qwen(config)
    if config.flag("use_sliding_window", default=False):
        design = replace(design, window=settings.window(config))
    return replace(
        design,
        names=QK_NORMED,
        biases=settings.attention_biases(config),
        mixture=qwen_mixture(config),
    )


def _dense_qwen(config: Config) -> Design:
    design = _any_qwen(config)
    if not config.flag("use_sliding_window", default=False):
        return design
    first = config.size("max_window_layers", default=28, least=0)
    window = settings.windows(config, design.sizes.layers, lambda layer: layer >= first)
    return replace(design, window=window)


def _any_qwen(config: Config) -> Design:
    config.assume(sliding_window=4096, max_position_embeddings=32768)
    config.ignore("max_window_layers")
    design = _without_biases(config)
    config.implied(layer_types=["full_attention"] * design.sizes.layers)
    return design


def qwen_mixture(config: Config) -> Mixture:
    width = config.size("moe_intermediate_size")
    renormalise = config.flag("norm_topk_prob", default=False)
    step = config.size("decoder_sparse_step", default=1)
    dense = config.items("mlp_only_layers", None, int)
    return replace(
        settings.mixture(config, width, renormalise=renormalise),
        in_layer=lambda layer: layer not in dense and (layer + 1) % step == 0,
    )


_TANH = "gelu_pytorch_tanh"
NORMED_TWICE = replace(
    NAMES,
    attention_out_norm="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    mlp_out_norm="post_feedforward_layernorm",
)


def gemma(config: Config) -> Design:
    """Gains stored less one, and scaled embeddings."""
    # The first configs say gelu, but every Gemma was trained with the tanh form.
    if config.get("hidden_act") == "gelu":
        config.values["hidden_act"] = _TANH
    design = any_gemma(config, "hidden_act")
    return replace(design, rotary=rope.everywhere(config, design.sizes))


def gemma2(config: Config) -> Design:
    config.assume(attn_logit_softcapping=50.0, final_logit_softcapping=30.0)
    config.ignore("sliding_window_size")
    design = _later_gemma(config)
    return replace(
        design,
        rotary=rope.everywhere(config, design.sizes),
        window=settings.windows(config, design.sizes.layers, lambda layer: layer % 2 == 0),
        attention_softcap=config.number("attn_logit_softcapping", default=0) or None,
    )


def gemma3_text(config: Config) -> Design:
    # The multimodal configs leave out whatever has its default value.
    config.assume(vocab_size=262208, num_attention_heads=8, max_position_embeddings=131072)
    design = _later_gemma(config)
    period = config.size("sliding_window_pattern", "_sliding_window_pattern", default=6)
    window = settings.windows(config, design.sizes.layers, lambda layer: (layer + 1) % period > 0)
    bases = 1e6, config.number("rope_local_base_freq", default=1e4)
    return replace(
        design,
        names=replace(design.names, qk_norms=QK_NORMS),
        rotary=rope.by_layer_kind(config, design.sizes, window, bases=bases),
        window=window,
    )


def gemma3(config: Config) -> Design:
    config.ignore("mm_tokens_per_image", "boi_token_index", "eoi_token_index")
    # transformers' multimodal model does not cap its logits, whatever the text config says.
    return replace(text_model(config, gemma3_text), logit_softcap=None)


def _later_gemma(config: Config) -> Design:
    """Gemma 2 and 3 norm each sublayer's output too."""
    config.assume(sliding_window=4096, num_key_value_heads=4)
    scale = config.number("query_pre_attn_scalar", default=256) ** -0.5
    return replace(
        any_gemma(config, "hidden_activation"),
        names=NORMED_TWICE,
        scale=lambda layer: scale,
        logit_softcap=config.number("final_logit_softcapping", default=0) or None,
    )


def any_gemma(config: Config, activation_key: str) -> Design:
    config.assume(head_dim=256, tie_word_embeddings=True, max_position_embeddings=8192)
    config.only("use_bidirectional_attention", False)
    config.implied(hidden_act=_TANH, hidden_activation=_TANH)
    design = bare(config, activation=settings.activation(config, activation_key, _TANH))
    return replace(
        design,
        biases=settings.attention_biases(config),
        gain_offset=1.0,
        embed_scale=design.sizes.width**0.5,
    )


_NORMED_AFTER = replace(
    QK_NORMED,
    attention_norm=None,
    mlp_norm=None,
    attention_out_norm="post_attention_layernorm",
    mlp_out_norm="post_feedforward_layernorm",
)


def olmo(config: Config) -> Design:
    """Llama with a LayerNorm that has no weights."""
    design = bare(config, eps=1e-5)
    return replace(
        design,
        layer_norm=True,
        norm_weights=False,
        biases=settings.attention_biases(config),
        rotary=rope.everywhere(config, design.sizes),
        clamp=config.number("clip_qkv", default=0) or None,
    )


def olmo2(config: Config) -> Design:
    design = _later_olmo(config)
    return replace(design, rotary=rope.everywhere(config, design.sizes))


def olmo3(config: Config) -> Design:
    config.assume(sliding_window=4096)
    design = _later_olmo(config)
    window = settings.windows(config, design.sizes.layers, lambda layer: (layer + 1) % 4 > 0)
    rotary = rope.by_layer_kind(config, design.sizes, window, bases=(5e5, 5e5))
    return replace(design, rotary=rotary, window=window)


def olmoe(config: Config) -> Design:
    """It norms Q and K as OLMo 2 does, but each sublayer's input as Llama does."""
    config.assume(num_experts_per_tok=8, max_position_embeddings=4096)
    design = olmo2(config)
    renormalise = config.flag("norm_topk_prob", default=False)
    return replace(
        design,
        names=QK_NORMED,
        clamp=config.number("clip_qkv", default=0) or None,
        mixture=settings.mixture(config, design.sizes.mlp_width, renormalise=renormalise),
    )


def _later_olmo(config: Config) -> Design:
    """OLMo 2 and 3 norm Q and K across heads, and each sublayer's output in place of its input."""
    config.assume(rms_norm_eps=1e-5)
    return replace(
        bare(config),
        names=_NORMED_AFTER,
        biases=settings.attention_biases(config),
        qk_norm_across_heads=True,
    )


_GPT_OSS_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


def gpt_oss(config: Config) -> Design:
    """Experts with clamped neurons, attention sinks, and a window in every other layer."""
    config.assume(head_dim=64, num_key_value_heads=8, rms_norm_eps=1e-5, attention_bias=True)
    config.assume(sliding_window=128, max_position_embeddings=131072, num_experts_per_tok=4)
    config.fill(rope_parameters=_GPT_OSS_YARN)
    config.ignore("initial_context_length")
    design = _without_biases(config, base=150000.0)
    limit = config.number("swiglu_limit", default=7)
    mixture = settings.mixture(config, design.sizes.mlp_width, renormalise=True)
    return replace(
        design,
        names=replace(design.names, sinks="self_attn.sinks"),
        activation=capped_swish(config.number("swiglu_alpha", default=1.702), limit),
        biases=settings.attention_biases(config) | {"mlp"},
        window=settings.windows(config, design.sizes.layers, lambda layer: layer % 2 == 0),
        mixture=replace(mixture, limit=limit),
    )


def text_model(
    config: Config,
    family: Callable[[Config], Design],
    towers: tuple[str, ...] = ("vision_tower.", "multi_modal_projector."),
    *,
    tied: bool = True,
) -> Design:
    """The text model within one that also reads images, by the tensors of its `towers`."""
    config.ignore("vision_config", "image_token_index")
    text = config.section("text_config")
    design = family(text)
    text.finish()
    names = replace(
        design.names,
        # On disk the layers are under language_model.model, and in memory the other way round.
        prefixes=("model.", "language_model.", "model."),
        unused=(*design.names.unused, *towers),
    )
    # transformers 5 reads the outer flag, and transformers 4 the inner one.
    tied = config.flag("tie_word_embeddings", default=tied) or design.tied
    return replace(design, names=names, tied=tied)


# By the config's model_type.
DESIGNS: dict[str, Callable[[Config], Design]] = {
    "gemma": gemma,
    "gemma2": gemma2,
    "gemma3": gemma3,
    "gemma3_text": gemma3_text,
    "gpt_oss": gpt_oss,
    "granite": granite,
    "llama": llama,
    "ministral": ministral,
    "ministral3": ministral3,
    "mistral": mistral,
    "mistral3": mistral3,
    "mixtral": mixtral,
    "olmo": olmo,
    "olmo2": olmo2,
    "olmo3": olmo3,
    "olmoe": olmoe,
    "phi3": phi3,
    "qwen2": qwen2,
    "qwen2_moe": qwen2_moe,
    "qwen3": qwen3,
    "qwen3_moe": qwen3_moe,
    "smollm3": smollm3,
}
