"""The GPT-2 line: families with LayerNorm, biases and a plain MLP."""

from collections.abc import Callable
from dataclasses import replace

from pathsum.model.config import Config
from pathsum.model.families import llama_line, rope, settings
from pathsum.model.families.design import Design, Dimensions, Names
from pathsum.model.mlp import GELU_TANH
from pathsum.model.positions import Angles, Rotary

ALIASES = {
    "gpt2": "openai-community/gpt2",
    "gpt2-small": "openai-community/gpt2",
    **{f"gpt2-{size}": f"openai-community/gpt2-{size}" for size in ("medium", "large", "xl")},
    "distilgpt2": "distilbert/distilgpt2",
    **{f"gpt-neo-{n}".lower(): f"EleutherAI/gpt-neo-{n}" for n in ("125m", "1.3B", "2.7B")},
    **{
        f"pythia-{size}": f"EleutherAI/pythia-{size}"
        for size in ("14m", "31m", "70m", "160m", "410m", "1b", "1.4b", "2.8b", "6.9b", "12b")
    },
}

_GPT2 = Names(
    prefixes=("transformer.",),
    layers="h",
    embed="wte",
    positions="wpe",
    final_norm="ln_f",
    head="lm_head",
    attention_norm="ln_1",
    qkv=("attn.c_attn",),
    attention_out="attn.c_proj",
    mlp_norm="ln_2",
    mlp_in=("mlp.c_fc",),
    mlp_out="mlp.c_proj",
    buffers=("attn.bias", "attn.masked_bias"),
    transposed=True,
)


def gpt2(config: Config) -> Design:
    """Learned positions, and matrices stored [in, out]."""
    sizes = _gpt2_sizes(config, context=1024)
    scale = sizes.head_width**-0.5 if config.flag("scale_attn_weights", default=True) else 1.0
    by_depth = config.flag("scale_attn_by_inverse_layer_idx", default=False)
    return replace(
        _like_gpt2(config, sizes), scale=lambda layer: scale / (layer + 1) if by_depth else scale
    )


def _gpt2_sizes(config: Config, context: int) -> Dimensions:
    config.alias(hidden_size="n_embd", num_attention_heads="n_head", num_hidden_layers="n_layer")
    config.alias(max_position_embeddings="n_positions")
    return settings.sizes(config, context=context, mlp_key="n_inner")


def _like_gpt2(config: Config, sizes: Dimensions) -> Design:
    """What GPT-Neo and GPT-J share with GPT-2."""
    config.ignore("n_ctx", "reorder_and_upcast_attn", "n_special", "predict_special_tokens")
    config.ignore(*(key for key in config.values if key.startswith("summary_")))
    return Design(
        names=_GPT2,
        sizes=sizes,
        activation=settings.activation(config, "activation_function", "gelu_new"),
        eps=config.number("layer_norm_epsilon", default=1e-5),
        layer_norm=True,
        biases=settings.ALL_BIASES,
        tied=config.flag("tie_word_embeddings", default=True),
    )


_GPT_NEO = replace(
    _GPT2,
    qkv=("attn.attention.q_proj", "attn.attention.k_proj", "attn.attention.v_proj"),
    attention_out="attn.attention.out_proj",
    buffers=("attn.attention.bias", "attn.attention.masked_bias"),
    transposed=False,
)


def gpt_neo(config: Config) -> Design:
    """GPT-2 with unscaled scores, and a window in its local layers. TinyStories is one."""
    config.alias(num_attention_heads="num_heads", num_hidden_layers="num_layers")
    design = _like_gpt2(config, settings.sizes(config))
    kinds, size = (
        _attention_kinds(config, design.sizes.layers),
        config.size("window_size", default=256),
    )
    return replace(
        design,
        names=_GPT_NEO,
        biases=frozenset({"attention_out", "mlp"}),
        scale=lambda layer: 1.0,
        window=lambda layer: size if kinds[layer] == "local" else None,
    )


def _attention_kinds(config: Config, layers: int) -> list[str]:
    """Listed layer by layer, or as patterns that each repeat some number of times."""
    kinds, repeats = config.get("attention_layers"), config.get("attention_types")
    try:
        kinds = kinds or [k for pattern, times in repeats for k in pattern * min(times, layers)]
        if len(kinds) == layers and set(kinds) <= {"global", "local"}:
            return list(kinds)
    except (TypeError, ValueError):
        pass
    raise config.unsupported("attention_types", repeats)


_GPTJ = replace(
    _GPT2,
    positions=None,
    qkv=("attn.q_proj", "attn.k_proj", "attn.v_proj"),
    attention_out="attn.out_proj",
    mlp_norm="ln_1",
    mlp_in=("mlp.fc_in",),
    mlp_out="mlp.fc_out",
    transposed=False,
)


def gptj(config: Config) -> Design:
    """Parallel blocks with one norm, and rotary on neighbouring entries."""
    config.assume(tie_word_embeddings=False, rotary_dim=64)
    config.implied(rotary=True, scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False)
    design = _like_gpt2(config, _gpt2_sizes(config, context=2048))
    turned = config.size("rotary_dim", most=design.sizes.head_width)
    rotary = Rotary(Angles(rope.frequencies(10000.0, turned)), adjacent=True)
    return replace(
        design,
        names=_GPTJ,
        biases=frozenset({"mlp", "head"}),
        parallel=True,
        rotary=lambda layer: rotary,
    )


_GPT_NEOX = Names(
    prefixes=("gpt_neox.",),
    layers="layers",
    embed="embed_in",
    final_norm="final_layer_norm",
    head="embed_out",
    attention_norm="input_layernorm",
    qkv=("attention.query_key_value",),
    attention_out="attention.dense",
    mlp_norm="post_attention_layernorm",
    mlp_in=("mlp.dense_h_to_4h",),
    mlp_out="mlp.dense_4h_to_h",
    buffers=("attention.bias", "attention.masked_bias", "attention.rotary_emb.inv_freq"),
    fused_by_head=True,
)


def gpt_neox(config: Config) -> Design:
    """Parallel blocks, and rotary on part of each head. Pythia is one."""
    sizes = settings.sizes(config)
    config.only("head_dim", sizes.head_width)  # Only its rotary tables would follow another.
    base = config.number("rotary_emb_base", default=10000)
    fraction = config.number("rotary_pct", default=0.25)
    config.implied(rope_theta=base, partial_rotary_factor=fraction)
    rotary = rope.read(config, rope.section_of(config), sizes, base, fraction)
    biased = config.flag("attention_bias", default=True)
    return Design(
        names=_GPT_NEOX,
        sizes=sizes,
        activation=settings.activation(config, "hidden_act", "gelu"),
        eps=config.number("layer_norm_eps", default=1e-5),
        layer_norm=True,
        biases=settings.ALL_BIASES if biased else frozenset({"mlp"}),
        tied=config.flag("tie_word_embeddings", default=False),
        parallel=config.flag("use_parallel_residual", default=True),
        rotary=lambda layer: rotary,
    )


_BLOOM = replace(
    _GPT_NEOX,
    prefixes=("transformer.",),
    layers="h",
    embed="word_embeddings",
    embed_norm="word_embeddings_layernorm",
    final_norm="ln_f",
    head="lm_head",
    qkv=("self_attention.query_key_value",),
    attention_out="self_attention.dense",
)


def bloom(config: Config) -> Design:
    """ALiBi, and a norm on the embedding."""
    config.only("apply_residual_connection_post_layernorm", False)
    config.ignore("pretraining_tp", "slow_but_exact", "offset_alibi", "attention_softmax_in_fp32")
    config.ignore(
        "bias_dropout_fusion", "masked_softmax_fusion", "skip_bias_add", "skip_bias_add_qkv"
    )
    config.alias(hidden_size="n_embed", num_attention_heads="n_head", num_hidden_layers="n_layer")
    context = config.size("seq_length", default=2048)
    return Design(
        names=_BLOOM,
        sizes=settings.sizes(config, context=context, mlp_key=None),
        activation=GELU_TANH,
        eps=config.number("layer_norm_epsilon", default=1e-5),
        layer_norm=True,
        biases=settings.ALL_BIASES,
        tied=config.flag("tie_word_embeddings", default=True),
        alibi=True,
    )


_OPT = replace(
    llama_line.NAMES,
    prefixes=("model.", "decoder."),
    positions="embed_positions",
    final_norm="final_layer_norm",
    attention_norm="self_attn_layer_norm",
    attention_out="self_attn.out_proj",
    mlp_norm="final_layer_norm",
    mlp_in=("fc1",),
    mlp_out="fc2",
)


def opt(config: Config) -> Design:
    """Learned positions that start at row 2. Only the models that norm before each sublayer."""
    sizes = settings.sizes(config, mlp_key="ffn_dim")
    config.ignore("init_std")
    # A norm on the stream itself would leave no wire between the steps of a path.
    config.only("do_layer_norm_before", True)
    config.only("word_embed_proj_dim", sizes.width)
    config.only("_remove_final_layer_norm", False)
    config.only("layer_norm_elementwise_affine", True)
    return Design(
        names=_OPT,
        sizes=sizes,
        activation=settings.activation(config, "activation_function", "relu"),
        eps=1e-5,
        layer_norm=True,
        biases=settings.ALL_BIASES if config.flag("enable_bias", default=True) else frozenset(),
        tied=config.flag("tie_word_embeddings", default=True),
        position_offset=2,
    )


_PHI = replace(
    llama_line.NAMES,
    final_norm="final_layernorm",
    attention_out="self_attn.dense",
    mlp_norm="input_layernorm",
    mlp_in=("mlp.fc1",),
    mlp_out="mlp.fc2",
)


def phi(config: Config) -> Design:
    """Phi 1 and 2: parallel blocks with one norm."""
    sizes = settings.sizes(config, grouped=True)
    qk_norms = ("self_attn.q_layernorm", "self_attn.k_layernorm")
    return Design(
        names=replace(
            _PHI, qk_norms=qk_norms if config.flag("qk_layernorm", default=False) else None
        ),
        sizes=sizes,
        activation=settings.activation(config, "hidden_act", "gelu_new"),
        eps=config.number("layer_norm_eps", default=1e-5),
        layer_norm=True,
        biases=settings.ALL_BIASES | {"head"},
        tied=config.flag("tie_word_embeddings", default=False),
        parallel=True,
        rotary=rope.everywhere(config, sizes, fraction=0.5),
    )


# By the config's model_type.
DESIGNS: dict[str, Callable[[Config], Design]] = {
    "bloom": bloom,
    "gpt2": gpt2,
    "gpt_neo": gpt_neo,
    "gpt_neox": gpt_neox,
    "gptj": gptj,
    "opt": opt,
    "phi": phi,
}
