"""Qwen 2 is Llama with Q, K and V biases. Qwen 3 trades those for a norm on each query and key."""

from dataclasses import replace

from pathsum.model.config import Config
from pathsum.model.families import llama, settings
from pathsum.model.families.layout import Layout


def qwen2(config: Config) -> Layout:
    config.only("use_mrope", False)
    return replace(_windowed(config), biases=frozenset({"qkv"}))


def qwen3(config: Config) -> Layout:
    config.assume(head_dim=128)
    return replace(_windowed(config), names=llama.QK_NORMED)


def qwen3_moe(config: Config) -> Layout:
    config.assume(num_key_value_heads=4, num_experts_per_tok=8)
    layout = _windowed(config, every_layer=True)
    width = config.size("moe_intermediate_size")
    mixture = settings.mixture(
        config, width, renormalise=config.flag("norm_topk_prob", default=False)
    )
    step, dense = (
        config.size("decoder_sparse_step", default=1),
        config.items("mlp_only_layers", None, int),
    )
    sparse = replace(mixture, in_layer=lambda layer: layer not in dense and (layer + 1) % step == 0)
    return replace(layout, names=llama.QK_NORMED, mixture=sparse)


def _windowed(config: Config, *, every_layer: bool = False) -> Layout:
    config.assume(sliding_window=4096, max_position_embeddings=32768)
    layout = llama.llama(config)
    first = config.size("max_window_layers", default=28, least=0) * (not every_layer)
    window = settings.windows(config, layout.sizes.layers, lambda layer: layer >= first)
    return (
        replace(layout, window=window)
        if config.flag("use_sliding_window", default=False)
        else layout
    )
