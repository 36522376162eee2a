"""Mistral is Llama with a window in every layer. Mixtral adds experts."""

from dataclasses import replace

from pathsum.model.config import Config
from pathsum.model.families import llama, settings
from pathsum.model.families.layout import Layout


def mistral(config: Config, base: float = 10000.0) -> Layout:
    config.assume(num_key_value_heads=8, sliding_window=4096, max_position_embeddings=131072)
    layout = llama.llama(config, base=base)
    return replace(layout, window=settings.windows(config, layout.sizes.layers))


def mixtral(config: Config) -> Layout:
    config.assume(sliding_window=None, rms_norm_eps=1e-5, num_experts_per_tok=2)
    layout = mistral(config, base=1e6)
    mixture = settings.mixture(config, layout.sizes.mlp_width, renormalise=True)
    on_disk = replace(mixture, name="block_sparse_moe", matrices=("w1", "w3", "w2"))
    return replace(layout, mixture=on_disk)
