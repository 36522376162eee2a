"""Gemma: gains stored less one, and scaled embeddings. Gemma 2 and 3 norm each output too."""

from dataclasses import replace

from pathsum.model.config import Config
from pathsum.model.families import llama, rope, settings
from pathsum.model.families.layout import Layout
from pathsum.model.mlp import GELU_TANH

_NORMED_TWICE = replace(
    llama.NAMES,
    attention_out_norm="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    mlp_out_norm="post_feedforward_layernorm",
)


def gemma(config: Config) -> Layout:
    layout = _common(config)
    return replace(layout, rotary=rope.everywhere(config, layout.sizes))


def gemma2(config: Config) -> Layout:
    config.assume(attn_logit_softcapping=50.0, final_logit_softcapping=30.0)
    config.ignore("sliding_window_size")
    layout = _second(config)
    return replace(
        layout,
        rotary=rope.everywhere(config, layout.sizes),
        window=settings.windows(config, layout.sizes.layers, lambda layer: layer % 2 == 0),
        attention_softcap=config.number("attn_logit_softcapping", default=0) or None,
    )


def gemma3_text(config: Config) -> Layout:
    # The multimodal configs leave out whatever has its default value.
    config.assume(vocab_size=262208, num_attention_heads=8, max_position_embeddings=131072)
    config.ignore("attn_logit_softcapping")
    layout = _second(config)
    period = config.size("sliding_window_pattern", "_sliding_window_pattern", default=6)
    window = settings.windows(config, layout.sizes.layers, lambda layer: (layer + 1) % period > 0)
    return replace(
        layout,
        names=replace(layout.names, qk_norms=llama.QK_NORMS),
        rotary=rope.by_layer_kind(config, layout.sizes, window, bases=(1e6, 1e4)),
        window=window,
    )


def gemma3(config: Config) -> Layout:
    """The text model within the multimodal one."""
    config.ignore("vision_config", "mm_tokens_per_image", "tie_word_embeddings")
    config.ignore("boi_token_index", "eoi_token_index", "image_token_index")
    text = config.section("text_config")
    layout = gemma3_text(text)
    text.finish()
    prefixes = ("model.", "language_model.", "model.")
    unused = ("vision_tower.", "multi_modal_projector.")
    names = replace(layout.names, prefixes=prefixes, unused=unused)
    # transformers' multimodal model does not cap its logits, whatever the text config says.
    return replace(layout, names=names, logit_softcap=None)


def _second(config: Config) -> Layout:
    config.assume(sliding_window=4096, num_key_value_heads=4)
    scale = config.number("query_pre_attn_scalar", default=256) ** -0.5
    return replace(
        _common(config),
        names=_NORMED_TWICE,
        scale=lambda layer: scale,
        logit_softcap=config.number("final_logit_softcapping", default=0) or None,
    )


def _common(config: Config) -> Layout:
    config.assume(head_dim=256, tie_word_embeddings=True, max_position_embeddings=8192)
    config.only("use_bidirectional_attention", False)
    # The first configs say gelu, but every Gemma was trained with the tanh form.
    for key in ("hidden_act", "hidden_activation"):
        config.only(key, "gelu", "gelu_pytorch_tanh")
    layout = llama.without_positions(config)
    return replace(
        layout, activation=GELU_TANH, gain_offset=1.0, embed_scale=layout.sizes.width**0.5
    )
