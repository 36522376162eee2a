"""Llama and SmolLM2: RMSNorm, rotary, grouped keys and values, and a gated MLP."""

from pathsum.model.config import Config
from pathsum.model.families import settings
from pathsum.model.families.layout import Layout, Names

ALIASES = {
    f"smollm2-{size}{tuned}".lower(): f"HuggingFaceTB/SmolLM2-{size}{tuned}"
    for size in ("135M", "360M", "1.7B")
    for tuned in ("", "-Instruct")
}

NAMES = Names(
    prefix="model.",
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


def layout(config: Config) -> Layout:
    config.ignore("pretraining_tp", "is_llama_config")
    config.only("rope_interleaved", False)
    sizes = settings.sizes(config, context=2048, grouped=True)
    biases = {"qkv", "attention_out"} if config.flag("attention_bias", default=False) else set()
    biases |= {"mlp"} if config.flag("mlp_bias", default=False) else set()
    return Layout(
        names=NAMES,
        sizes=sizes,
        activation=settings.activation(config, "hidden_act", "silu"),
        eps=config.number("rms_norm_eps", default=1e-6),
        layer_norm=False,
        biases=frozenset(biases),
        tied=config.flag("tie_word_embeddings", default=False),
        rotary=settings.rotary(config, sizes.head_width),
    )
