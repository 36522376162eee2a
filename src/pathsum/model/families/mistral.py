"""Mistral is Llama with a window in every layer. Mixtral adds experts.

Ministral may have its window in only some layers. Ministral 3's queries grow with their position.
"""

from collections.abc import Callable
from dataclasses import replace

from pathsum.model.config import Config
from pathsum.model.families import llama, multimodal, rope, settings
from pathsum.model.families.layout import Layout
from pathsum.model.positions import QueryGrowth

_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


def mistral(config: Config, base: float = 10000.0) -> Layout:
    config.assume(num_key_value_heads=8, sliding_window=4096, max_position_embeddings=131072)
    return replace(llama.without_biases(config, base), window=settings.window(config))


def mixtral(config: Config) -> Layout:
    config.assume(sliding_window=None, rms_norm_eps=1e-5, num_experts_per_tok=2)
    layout = mistral(config, base=1e6)
    mixture = settings.mixture(config, layout.sizes.mlp_width, renormalise=True)
    on_disk = replace(mixture, name="block_sparse_moe", matrices=("w1", "w3", "w2"))
    return replace(layout, mixture=on_disk)


def ministral(config: Config) -> Layout:
    layout = mistral(config)
    return replace(layout, window=settings.windows(config, layout.sizes.layers))


def ministral3(config: Config) -> Layout:
    config.assume(num_key_value_heads=8, head_dim=128, rms_norm_eps=1e-5)
    config.assume(max_position_embeddings=262144)
    config.fill(rope_parameters=_YARN)
    layout, section = llama.bare(config), rope.section_of(config)
    section.ignore("max_position_embeddings")
    rate = section.number("llama_4_scaling_beta", default=0, zero=True)
    period = rope.original_context(config, section, layout.sizes)
    return replace(
        layout,
        rotary=rope.everywhere(config, layout.sizes, section=section),
        query_growth=QueryGrowth(rate, period) if rate else None,
        window=settings.window(config),
    )


def mistral3(config: Config) -> Layout:
    """The text model within the multimodal one."""
    config.ignore("spatial_merge_size", "vision_feature_layer")
    config.ignore("multimodal_projector_bias", "projector_hidden_act")
    return multimodal.text_model(config, _by_model_type)


def _by_model_type(text: Config) -> Layout:
    families: dict[str, Callable[[Config], Layout]] = {
        "mistral": mistral,
        "ministral": ministral,
        "ministral3": ministral3,
    }
    text.only("model_type", *families)
    return families[text.text("model_type", default="mistral")](text)
