"""Llama and SmolLM: RMSNorm, rotary, grouped keys and values, and a gated MLP."""

from dataclasses import replace

from pathsum.model.config import Config
from pathsum.model.families import rope, settings
from pathsum.model.families.layout import Layout, Names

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


def llama(config: Config, base: float = 10000.0) -> Layout:
    config.ignore("is_llama_config")
    config.only("rope_interleaved", False)
    layout = without_positions(config)
    return replace(layout, rotary=rope.everywhere(config, layout.sizes, base=base))


def smollm3(config: Config) -> Layout:
    """Some layers have no rotary, and those are the ones that may have a window."""
    config.assume(num_key_value_heads=4, tie_word_embeddings=True, max_position_embeddings=32768)
    config.ignore("max_window_layers")
    layout = llama(config, base=2e6)
    layers, period = layout.sizes.layers, config.size("no_rope_layer_interval", default=4)
    config.assume(no_rope_layers=[(layer + 1) % period for layer in range(layers)])
    turns = config.items("no_rope_layers", layers, int)
    window = settings.windows(config, layers, lambda layer: not turns[layer])
    return replace(
        layout,
        rotary=lambda layer: layout.rotary(layer) if turns[layer] else None,
        window=window if config.flag("use_sliding_window", default=False) else layout.window,
    )


def without_positions(config: Config) -> Layout:
    """What most recent families start from."""
    config.ignore("pretraining_tp")
    return Layout(
        names=NAMES,
        sizes=settings.sizes(config, grouped=True),
        activation=settings.activation(config, "hidden_act", "silu"),
        eps=config.number("rms_norm_eps", default=1e-6),
        layer_norm=False,
        biases=settings.biases(config),
        tied=config.flag("tie_word_embeddings", default=False),
    )
