"""Qwen3-Next and Qwen3.5: layers of Gated DeltaNet, and among them some of gated attention."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch

from pathsum.errors import PathsumError
from pathsum.model.attention import Attention
from pathsum.model.config import Config
from pathsum.model.deltanet import DeltaNet
from pathsum.model.families import llama_line, rope, settings
from pathsum.model.families.design import Design, Layer
from pathsum.model.linear import Linear, Norm
from pathsum.model.mixer import Gate
from pathsum.model.mlp import SILU
from pathsum.model.transformer import Block

_KINDS = ("linear_attention", "full_attention")
_UNIT_LENGTH_EPS = 1e-6
# The layers that predict further tokens are for training and for speculative decoding.
_NAMES = replace(llama_line.QK_NORMED, unused=("mtp.",))


class _Memories(NamedTuple):
    """The sizes of a layer of Gated DeltaNet. `fused` matrices hold each group of heads together."""

    key_heads: int
    heads: int
    key_width: int
    value_width: int
    taps: int
    fused: bool


def qwen3_5_text(config: Config) -> Design:
    config.assume(num_key_value_heads=4)
    design = _hybrid(config, fused=False)
    # Text saved from the model that also reads images keeps that one's names.
    names = replace(
        design.names, prefixes=("model.", "language_model."), unused=("mtp.", "visual.")
    )
    return replace(design, names=names)


def qwen3_5_moe_text(config: Config) -> Design:
    config.assume(num_key_value_heads=2, num_experts=256, num_experts_per_tok=8)
    config.implied(norm_topk_prob=True, decoder_sparse_step=1)
    mixture = settings.mixture(
        config, config.size("moe_intermediate_size", default=512), renormalise=True
    )
    return replace(
        qwen3_5_text(config), mixture=replace(mixture, shared_width=_shared_width(config))
    )


def qwen3_next(config: Config) -> Design:
    config.assume(
        num_key_value_heads=2, num_experts=512, num_experts_per_tok=10, norm_topk_prob=True
    )
    config.assume(moe_intermediate_size=512, intermediate_size=5632)
    design = _hybrid(config, fused=True)
    if config.get("num_experts") == 0:
        return design
    mixture = replace(llama_line.qwen_mixture(config), shared_width=_shared_width(config))
    return replace(design, mixture=mixture)


def _with_images(family: Callable[[Config], Design], config: Config) -> Design:
    return llama_line.text_model(config, family, (), tied=False)


def _shared_width(config: Config) -> int:
    return config.size("shared_expert_intermediate_size", default=512)


def _hybrid(config: Config, *, fused: bool) -> Design:
    config.assume(head_dim=256, max_position_embeddings=32768)
    for key in ("hidden_act", "output_gate_type"):
        config.only(key, "silu", "swish")
    config.ignore("mtp_num_hidden_layers", "mtp_use_dedicated_embeddings", "mamba_ssm_dtype")
    config.implied(attn_output_gate=True, use_sliding_window=False, mlp_only_layers=[])
    design, section = llama_line.bare(config, activation=SILU), rope.section_of(config)
    # These share the angles out between an image's rows and columns, which are all alike for text.
    section.ignore("mrope_section", "mrope_interleaved")
    period, layers = config.size("full_attention_interval", default=4), design.sizes.layers
    config.fill(layer_types=[_KINDS[(layer + 1) % period == 0] for layer in range(layers)])
    kinds = config.items("layer_types", layers, str)
    for kind in set(kinds) - set(_KINDS):
        raise config.unsupported("layer_types", kind)
    sizes = _Memories(
        config.size("linear_num_key_heads", default=16, most=4096),
        config.size("linear_num_value_heads", default=32, most=4096),
        config.size("linear_key_head_dim", default=128, most=4096),
        config.size("linear_value_head_dim", default=128, most=4096),
        config.size("linear_conv_kernel_dim", default=4, most=64),
        fused,
    )
    if sizes.heads % sizes.key_heads:
        raise PathsumError(
            f"config.json gives {sizes.heads} linear value heads, which cannot share {sizes.key_heads} "
            "key heads evenly. Check the config."
        )

    def block(layer: Layer, earlier: Sequence[Block]) -> Block:
        attends = kinds[layer.layer] == "full_attention"
        return layer.block(_gated_attention(layer) if attends else _deltanet(layer, sizes))

    return replace(
        design,
        names=_NAMES,
        gain_offset=1.0,
        biases=settings.attention_biases(config),
        rotary=rope.everywhere(config, design.sizes, fraction=0.25, section=section),
        block=block,
    )


def _gated_attention(layer: Layer) -> Attention:
    """The queries' matrix holds each head's query, and then its gate."""
    sizes = layer.sizes
    counts = 2 * sizes.heads, sizes.kv_heads, sizes.kv_heads
    both, key, value = (
        layer.linear(name, sizes.width, count * sizes.head_width, "qkv")
        for name, count in zip(layer.names.qkv, counts, strict=True)
    )
    query, gate = _apart(both, sizes.heads, [sizes.head_width] * 2)
    return replace(layer.attention([query, key, value]), gate=Gate(gate))


def _deltanet(layer: Layer, sizes: _Memories) -> DeltaNet:
    keys, values = sizes.key_heads * sizes.key_width, sizes.heads * sizes.value_width
    groups = sizes.key_heads if sizes.fused else 1

    def matrices(name: str, *widths: int) -> list[Linear]:
        whole = layer.linear(f"linear_attn.in_proj_{name}", layer.sizes.width, sum(widths), "")
        return _apart(whole, groups, [width // groups for width in widths])

    if sizes.fused:
        query, key, value, gate = matrices("qkvz", keys, keys, values, values)
        write, decay = matrices("ba", sizes.heads, sizes.heads)
    else:
        query, key, value = matrices("qkv", keys, keys, values)
        (gate,), (write,) = matrices("z", values), matrices("b", sizes.heads)
        (decay,) = matrices("a", sizes.heads)
    taps = layer.take("linear_attn.conv1d.weight", 2 * keys + values, 1, sizes.taps)
    by_lag = taps[:, 0].T.flip(0).to(layer.checkpoint.dtype).contiguous()
    query_taps, key_taps, value_taps = map(tuple, by_lag.split([keys, keys, values], 1))

    def of_length(length: float) -> Norm:
        width = sizes.key_width
        return Norm(_UNIT_LENGTH_EPS / width, gain=layer.constant(length * width**-0.5, width))

    # Unlike the model's other gains, this one is stored as it is used.
    norm = Norm(layer.design.eps, gain=layer.take("linear_attn.norm.weight", sizes.value_width))
    return DeltaNet(
        query=query,
        key=key,
        value=value,
        write=write,
        decay=decay.with_bias(layer.take("linear_attn.dt_bias", sizes.heads)),
        output=layer.linear("linear_attn.out_proj", values, layer.sizes.width, ""),
        heads=sizes.heads,
        query_taps=query_taps,
        key_taps=key_taps,
        value_taps=value_taps,
        query_norm=of_length(sizes.key_width**-0.5),
        key_norm=of_length(1.0),
        log_rates=layer.take("linear_attn.A_log", sizes.heads),
        key_width=sizes.key_width,
        gate=Gate(gate, silu=True, norm=norm),
        norm=layer.norm(layer.names.attention_norm),
    )


def _apart(fused: Linear, groups: int, widths: list[int]) -> list[Linear]:
    """Its columns are in groups, each of which has so many for every part in turn."""
    spans = [slice(*ends) for ends in pairwise([0, *accumulate(widths)])]
    if groups == 1:
        return list(map(fused.columns, spans))
    columns = torch.arange(fused.shape[1], device="cpu").view(groups, -1)
    return [fused.columns(columns[:, span].flatten().tolist()) for span in spans]


DESIGNS: dict[str, Callable[[Config], Design]] = {
    "qwen3_5": partial(_with_images, qwen3_5_text),
    "qwen3_5_text": qwen3_5_text,
    "qwen3_5_moe": partial(_with_images, qwen3_5_moe_text),
    "qwen3_5_moe_text": qwen3_5_moe_text,
    "qwen3_next": qwen3_next,
}
