"""Gemma 4. Its layers differ in their heads, and each multiplies the whole stream by a number.

The small models give each token an embedding for every layer, and their late layers use an earlier
one's keys and values. Another has experts beside its dense MLP. All that a layer adds after its heads
counts as its MLP.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from pathsum.errors import PathsumError
from pathsum.model.attention import Attention
from pathsum.model.checkpoint import Checkpoint
from pathsum.model.config import Config
from pathsum.model.families import llama_line, rope, settings
from pathsum.model.families.design import Design, Dimensions, Layer, Mixture
from pathsum.model.linear import Linear, Norm
from pathsum.model.mixer import Lender
from pathsum.model.mlp import Experts, Neurons
from pathsum.model.transformer import Block, Compound, Mlp, PerLayer

_NAMES = replace(llama_line.NORMED_TWICE, qk_norms=llama_line.QK_NORMS)
_TOWERS = ("vision_tower.", "audio_tower.", "embed_vision.", "embed_audio.", "vision_embedder.")
_FULL, _WINDOWED = "full_attention", "sliding_attention"
_ROTARY = {
    _WINDOWED: {"rope_type": "default", "rope_theta": 1e4},
    _FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


@dataclass(frozen=True)
class _Layout:
    """Each list has an entry for every layer."""

    sizes: list[Dimensions]
    lenders: list[int | None]
    keys_are_values: list[bool]
    per_layer_width: int
    mixture: Mixture | None


def gemma4_text(config: Config) -> Design:
    config.assume(vocab_size=262144, hidden_size=2304, intermediate_size=9216, num_hidden_layers=30)
    config.assume(num_attention_heads=8, num_key_value_heads=4, sliding_window=512)
    config.assume(max_position_embeddings=131072, hidden_size_per_layer_input=256)
    if config.get("use_bidirectional_attention") == "vision":  # Text is read in order all the same.
        config.values["use_bidirectional_attention"] = None
    design = llama_line.any_gemma(config, "hidden_activation")
    layers = design.sizes.layers
    config.fill(layer_types=[_WINDOWED if (n + 1) % 6 else _FULL for n in range(layers)])
    # transformers makes the last layer a full one, whatever the list says.
    kinds = config.values["layer_types"] = [*config.items("layer_types", layers, str)[:-1], _FULL]
    window, lenders = settings.windows(config, layers), _lenders(config, kinds)
    layout = _Layout(
        _sizes(config, design.sizes, kinds, lenders),
        lenders,
        [config.flag("attention_k_eq_v", default=False) and kind == _FULL for kind in kinds],
        config.size("hidden_size_per_layer_input", default=0, least=0),
        _mixture(config),
    )
    config.fill(rope_parameters=_ROTARY)
    section = config.section("rope_parameters")
    rotaries = {
        (kind, sizes): rope.read(config, section.section(kind), sizes, 1e4)
        for kind, sizes in dict.fromkeys(zip(kinds, layout.sizes, strict=True))
    }
    rows = config.size("vocab_size_per_layer_input", default=262144, least=0)
    if layout.per_layer_width and rows < design.sizes.vocab:
        raise config.unsupported("vocab_size_per_layer_input", rows)
    return replace(
        design,
        names=_NAMES,
        gain_offset=0.0,
        scale=lambda layer: 1.0,
        window=window,
        rotary=lambda layer: rotaries[kinds[layer], layout.sizes[layer]],
        logit_softcap=config.number("final_logit_softcapping", default=0) or None,
        block=partial(_block, layout),
        per_layer=partial(_per_layer, design, layout.per_layer_width, rows),
    )


def gemma4_unified_text(config: Config) -> Design:
    """It has neither per-layer embeddings nor experts."""
    config.assume(sliding_window=1024, max_position_embeddings=262144)
    config.values |= {"hidden_size_per_layer_input": 0, "enable_moe_block": False}
    return gemma4_text(config)


def _with_images(family: Callable[[Config], Design], config: Config) -> Design:
    config.ignore("audio_config", "vision_soft_tokens_per_image", "eoa_token_index")
    return llama_line.text_model(config, family, _TOWERS)


def _lenders(config: Config, kinds: list[str]) -> list[int | None]:
    """A late layer uses the keys and values of the last of its kind that has its own."""
    shared = config.size("num_kv_shared_layers", default=0, least=0, most=len(kinds))
    own = len(kinds) - shared
    last = {kind: layer for layer, kind in enumerate(kinds[:own])}
    if not set(kinds) <= last.keys():
        raise PathsumError(
            f"{config.where} has {shared} layers share keys and values that no layer of their kind "
            "makes. This may be a model that only drafts tokens for another. Use that one."
        )
    return [None if layer < own else last[kind] for layer, kind in enumerate(kinds)]


def _sizes(
    config: Config, usual: Dimensions, kinds: list[str], lenders: list[int | None]
) -> list[Dimensions]:
    """Published configs give the full layers' sizes. transformers saves them again layer by layer."""
    full = {"head_dim": config.size("global_head_dim", default=512)}
    shared = config.size("num_global_key_value_heads", default=usual.kv_heads)
    if config.flag("attention_k_eq_v", default=False):
        full["num_key_value_heads"] = shared
    if "per_layer_config" not in config.values:
        config.fill(
            per_layer_config={str(n): full for n, kind in enumerate(kinds) if kind == _FULL}
        )
    by_layer = config.section("per_layer_config")
    keys = {str(key).lstrip("0") or "0": key for key in by_layer.values}
    wide, found = config.flag("use_double_wide_mlp", default=False), list[Dimensions]()
    for layer, lender in enumerate(lenders):
        own = by_layer.section(keys.get(str(layer), ""))
        for key in own.values.keys() - {"head_dim", "num_key_value_heads"}:
            raise own.unsupported(key, own.values[key])
        sizes = replace(
            usual,
            head_width=own.size("head_dim", default=usual.head_width, most=1 << 16),
            kv_heads=own.size("num_key_value_heads", default=usual.kv_heads),
            mlp_width=usual.mlp_width * (2 if wide and lender is not None else 1),
        )
        if usual.heads % sizes.kv_heads or (
            lender is not None and sizes.head_width != found[lender].head_width
        ):
            raise config.unsupported(f"the heads of layer {layer}", own.values)
        found.append(sizes)
    return found


def _mixture(config: Config) -> Mixture | None:
    keys = "num_experts", "top_k_experts", "moe_intermediate_size"
    config.ignore(*keys, "expert_intermediate_size")
    if not config.flag("enable_moe_block", default=False):
        return None
    count = config.size("num_experts", most=4096)
    chosen, width = config.size("top_k_experts", most=count), config.size("moe_intermediate_size")
    return Mixture(count, chosen, width, renormalise=True)


def _block(layout: _Layout, layer: Layer, earlier: Sequence[Block]) -> Block:
    layer.sizes, names = layout.sizes[layer.layer], layer.names
    attention, norm = _attention(layout, layer, earlier), layer.norm(names.mlp_norm)
    if layout.mixture:
        dense = Mlp(layer.neurons(), norm, layer.norm("post_feedforward_layernorm_1"))
        both = Compound(dense, _experts(layer, layout.mixture), in_turn=False)
        mlp = Mlp(both, out_norm=layer.norm(names.mlp_out_norm))
    else:
        mlp = Mlp(layer.neurons(), norm, layer.norm(names.mlp_out_norm))
    if hidden := layout.per_layer_width:
        gate = layer.linear("per_layer_input_gate", layer.sizes.width, hidden, "")
        output = layer.linear("per_layer_projection", hidden, layer.sizes.width, "")
        neurons = Neurons((gate,), output, layer.design.activation, per_layer=True)
        second = Mlp(neurons, out_norm=layer.norm("post_per_layer_input_norm"))
        mlp = Mlp(Compound(mlp, second, in_turn=True))
    scale = layer.take("layer_scalar", 1)
    return Block(attention, mlp, scale=1.0 if scale.is_meta else float(scale))


def _attention(layout: _Layout, layer: Layer, earlier: Sequence[Block]) -> Attention:
    sizes, (query_name, key_name, value_name) = layer.sizes, layer.names.qkv
    query = layer.linear(query_name, sizes.width, sizes.heads * sizes.head_width, "qkv")
    if (lender := layout.lenders[layer.layer]) is None:
        wide = sizes.kv_heads * sizes.head_width
        key = value = layer.linear(key_name, sizes.width, wide, "qkv")
        if not layout.keys_are_values[layer.layer]:
            value = layer.linear(value_name, sizes.width, wide, "qkv")
        value_norm = Norm(layer.design.eps, gain=layer.constant(1.0, sizes.head_width))
        return replace(layer.attention([query, key, value]), value_norm=value_norm)
    # The first checkpoints store matrices here too, which nothing reads.
    unused = (f"{layer.prefix}self_attn.{name}" for name in ("k_proj", "v_proj", "k_norm"))
    layer.checkpoint.drop(*(f"{name}.{part}" for name in unused for part in ("weight", "bias")))
    lent = earlier[lender].mixer
    assert isinstance(lent, Attention)
    return replace(
        lent,
        query=query,
        query_norm=layer.norm("self_attn.q_norm", sizes.head_width),
        output=layer.linear(
            layer.names.attention_out, query.shape[1], sizes.width, "attention_out"
        ),
        norm=layer.norm(layer.names.attention_norm),
        out_norm=layer.norm(layer.names.attention_out_norm),
        lender=Lender(lender, lent.norm),
    )


def _experts(layer: Layer, mixture: Mixture) -> Mlp:
    width = layer.sizes.width
    experts = Experts(
        layer.linear("router.proj", width, mixture.count, ""),
        tuple(layer.stacked(mixture, "experts")),
        mixture.chosen,
        renormalise=True,
        router_norm=Norm(layer.design.eps, gain=layer.take("router.scale", width) * width**-0.5),
        scales=layer.take("router.per_expert_scale", mixture.count),
    )
    norms = (layer.norm(f"{side}_feedforward_layernorm_2") for side in ("pre", "post"))
    return Mlp(experts, *norms)


def _per_layer(design: Design, width: int, rows: int, checkpoint: Checkpoint) -> PerLayer | None:
    if not width:
        return None
    wide = design.sizes.layers * width
    return PerLayer(
        checkpoint.take("embed_tokens_per_layer.weight", rows, wide),
        Linear(checkpoint.take("per_layer_model_projection.weight", wide, design.sizes.width).T),
        Norm(design.eps, gain=checkpoint.take("per_layer_projection_norm.weight", width)),
        width,
    )


DESIGNS: dict[str, Callable[[Config], Design]] = {
    "gemma4": partial(_with_images, gemma4_text),
    "gemma4_text": gemma4_text,
    "gemma4_unified": partial(_with_images, gemma4_unified_text),
    "gemma4_unified_text": gemma4_unified_text,
}
