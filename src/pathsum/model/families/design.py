"""What a family declares about a model, and how that and a checkpoint give the normal form."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from pathsum.errors import PathsumError
from pathsum.model.attention import Attention
from pathsum.model.checkpoint import Checkpoint
from pathsum.model.linear import NO_NORM, Linear, Norm
from pathsum.model.mixer import Mixer
from pathsum.model.mlp import Activation, Experts, Neurons
from pathsum.model.positions import QueryGrowth, Rotary
from pathsum.model.transformer import Block, Mlp, PerLayer, Transformer


@dataclass(frozen=True)
class Names:
    """Tensor names, less `.weight` and `.bias`. None means that there is no such part."""

    prefixes: tuple[str, ...]  # taken off where they are found
    layers: str
    embed: str
    final_norm: str
    head: str
    # Within a layer:
    attention_norm: str | None
    qkv: tuple[str, ...]  # three matrices, or one that holds them all
    attention_out: str
    mlp_norm: str | None
    mlp_in: tuple[str, ...]  # one matrix, or the gate's and then the other
    mlp_out: str
    attention_out_norm: str | None = None
    mlp_out_norm: str | None = None
    qk_norms: tuple[str, str] | None = None
    sinks: str | None = None
    buffers: tuple[str, ...] = ()  # saved with the weights, but computed afresh
    # Outside the layers again:
    positions: str | None = None
    embed_norm: str | None = None
    unused: tuple[str, ...] = ()  # prefixes of tensors that text never passes through
    # How matrices are stored:
    transposed: bool = False  # a layer's are [in, out]
    fused_by_head: bool = False  # the one that holds Q, K and V does so head by head
    fused_gate: bool = False  # the MLP's one input matrix holds the gate's and then the other


@dataclass(frozen=True)
class Dimensions:
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_width: int
    mlp_width: int
    vocab: int
    context: int


@dataclass(frozen=True)
class Mixture:
    """Experts. On disk they are under `name`; in memory, transformers stacks them under `mlp`."""

    count: int
    chosen: int
    width: int
    renormalise: bool
    name: str = "mlp"
    matrices: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    in_layer: Callable[[int], bool] = lambda layer: True
    # Set for experts that are always stacked, with the two inputs interleaved and clamped.
    limit: float | None = None
    shared_width: int = 0  # of one more expert that serves every position, if there is one


@dataclass(frozen=True)
class Design:
    """`biases` says which of qkv, attention_out, mlp and head have one. Functions take a layer."""

    names: Names
    sizes: Dimensions
    activation: Activation
    eps: float
    layer_norm: bool
    biases: frozenset[str]
    tied: bool
    parallel: bool = False
    rotary: Callable[[int], Rotary | None] = lambda layer: None
    window: Callable[[int], int | None] = lambda layer: None
    scale: Callable[[int], float] | None = None  # the default is head_width ** -0.5
    alibi: bool = False
    query_growth: QueryGrowth | None = None
    qk_norm_across_heads: bool = False
    clamp: float | None = None
    attention_softcap: float | None = None
    logit_softcap: float | None = None
    norm_weights: bool = True  # Without them, a norm has no gain and no bias.
    gain_offset: float = 0.0
    embed_scale: float = 1.0
    output_scale: float = 1.0  # on what attention and MLPs add to the stream, if it is not normed
    logit_divisor: float = 1.0
    position_offset: int = 0
    mixture: Mixture | None = None
    # For a family whose layers have parts of their own. It is also given the blocks so far.
    block: "Callable[[Layer, Sequence[Block]], Block]" = lambda layer, earlier: layer.block(
        layer.attention()
    )
    per_layer: Callable[[Checkpoint], PerLayer | None] = lambda checkpoint: None


def build(design: Design, checkpoint: Checkpoint) -> Transformer:
    names, sizes = design.names, design.sizes
    if sizes.heads % sizes.kv_heads:
        raise PathsumError(
            f"config.json gives {sizes.heads} heads, which cannot share {sizes.kv_heads} key and "
            "value heads evenly. Check the config."
        )
    for prefix in names.prefixes:
        checkpoint.rename(lambda name, prefix=prefix: name.removeprefix(prefix))  # type: ignore[misc]
    checkpoint.drop(*(name for name in checkpoint.names if name.startswith(names.unused)))
    embed = checkpoint.take(f"{names.embed}.weight", sizes.vocab, sizes.width)
    positions = None
    if names.positions:
        rows = design.position_offset + sizes.context
        positions = checkpoint.take(f"{names.positions}.weight", rows, sizes.width)
        positions = positions[design.position_offset :]
    embed_norm, blocks = _norm(design, checkpoint, names.embed_norm, sizes.width), list[Block]()
    for layer in range(sizes.layers):
        blocks.append(design.block(Layer(design, checkpoint, layer), blocks))
    return Transformer(
        embed=embed,
        embed_scale=design.embed_scale,
        embed_norm=embed_norm,
        per_layer=design.per_layer(checkpoint),
        positions=positions,
        blocks=tuple(blocks),
        final_norm=_norm(design, checkpoint, names.final_norm, sizes.width),
        unembed=_head(design, checkpoint, embed),
        softcap=design.logit_softcap,
        context=sizes.context,
        dtype=checkpoint.dtype,
    )


def alibi_slopes(heads: int) -> tuple[float, ...]:
    power = 1 << (heads.bit_length() - 1)
    first = [2 ** (-8 * n / power) for n in range(1, power + 1)]
    return (*first, *(2 ** (-4 * n / power) for n in range(1, 2 * (heads - power), 2)))


def _head(design: Design, checkpoint: Checkpoint, embed: Float[Tensor, "vocab d"]) -> Linear:
    # As in transformers, a stored head wins over the flag that ties it.
    name = "lm_head" if checkpoint.has("lm_head.weight") else design.names.head
    if checkpoint.has(f"{name}.weight") or not design.tied:
        embed = checkpoint.take(f"{name}.weight", *embed.shape)
    biased = "head" in design.biases or checkpoint.has_extra(f"{name}.bias")
    # The final norm's gain would be cheaper to divide, but a direction reads that norm's output.
    weight = checkpoint.divided(embed, design.logit_divisor).T
    if not biased:
        return Linear(weight)
    bias = checkpoint.take(f"{name}.bias", len(embed))
    return Linear(weight, checkpoint.divided(bias, design.logit_divisor))


def _norm(design: Design, checkpoint: Checkpoint, name: str | None, width: int) -> Norm:
    if name is None:
        return NO_NORM
    if not design.norm_weights:
        return Norm(design.eps, design.layer_norm)
    gain = checkpoint.take(f"{name}.weight", width)
    bias = checkpoint.take(f"{name}.bias", width) if design.layer_norm else None
    gain = gain + design.gain_offset if design.gain_offset else gain
    return Norm(design.eps, design.layer_norm, gain, bias)


class Layer:
    def __init__(self, design: Design, checkpoint: Checkpoint, layer: int) -> None:
        self.design, self.names, self.sizes = design, design.names, design.sizes
        self.checkpoint = checkpoint
        self.layer = layer
        self.prefix = f"{design.names.layers}.{layer}."

    def block(self, mixer: Mixer) -> Block:
        names, mixture = self.names, self.design.mixture
        self.checkpoint.drop(*(self.prefix + buffer for buffer in names.buffers))
        shared = names.mlp_norm == names.attention_norm
        mlp = Mlp(
            self.experts(mixture) if mixture and mixture.in_layer(self.layer) else self.neurons(),
            norm=mixer.norm if shared else self.norm(names.mlp_norm),
            out_norm=self.out_norm(names.mlp_out_norm),
        )
        return Block(mixer, mlp, self.design.parallel)

    def attention(self, qkv: Sequence[Linear] = ()) -> Attention:
        design, names, sizes = self.design, self.names, self.sizes
        query, key, value = qkv or self.qkv()
        query_name, key_name = names.qk_norms or (None, None)
        query_norm, key_norm = self.qk_norm(query_name, query), self.qk_norm(key_name, key)
        return Attention(
            query=query,
            key=key,
            value=value,
            output=self.linear(
                names.attention_out, query.weight.shape[1], sizes.width, "attention_out"
            ),
            heads=sizes.heads,
            scale=design.scale(self.layer) if design.scale else sizes.head_width**-0.5,
            norm=self.norm(names.attention_norm),
            out_norm=self.out_norm(names.attention_out_norm),
            query_norm=query_norm,
            key_norm=key_norm,
            clamp=design.clamp,
            rotary=design.rotary(self.layer),
            query_growth=design.query_growth,
            window=design.window(self.layer),
            softcap=design.attention_softcap,
            slopes=alibi_slopes(sizes.heads) if design.alibi else None,
            sinks=self.take(names.sinks, sizes.heads) if names.sinks else None,
        )

    def qk_norm(self, name: str | None, linear: Linear) -> Norm:
        across_heads = self.design.qk_norm_across_heads
        return self.norm(name, linear.weight.shape[1] if across_heads else self.sizes.head_width)

    def qkv(self) -> list[Linear]:
        sizes = self.sizes
        widths = [n * sizes.head_width for n in (sizes.heads, sizes.kv_heads, sizes.kv_heads)]
        if len(self.names.qkv) == 3:
            pairs = zip(self.names.qkv, widths, strict=True)
            return [self.linear(name, sizes.width, wide, "qkv") for name, wide in pairs]
        if apart := self.unfused(self.names.qkv[0], ["q", "k", "v"], widths):
            return apart
        fused = self.linear(self.names.qkv[0], sizes.width, sum(widths), "qkv")
        if self.names.fused_by_head:
            weight = fused.weight.T.unflatten(0, (sizes.heads, 3, -1)).transpose(0, 1).flatten(0, 2)
            bias = fused.bias
            if bias is not None:
                bias = bias.view(sizes.heads, 3, -1).transpose(0, 1).flatten()
            fused = Linear(weight.T, bias)
        return [fused.columns(slice(sum(widths[:n]), sum(widths[: n + 1]))) for n in range(3)]

    def neurons(self) -> Neurons:
        names, width, hidden = self.names, self.sizes.width, self.sizes.mlp_width
        if not names.fused_gate:
            inputs = [self.linear(name, width, hidden, "mlp") for name in names.mlp_in]
        elif not (inputs := self.unfused(names.mlp_in[0], ["gate", "in"], [hidden, hidden])):
            inputs = _halves(self.linear(names.mlp_in[0], width, 2 * hidden, "mlp"))
        output = self.linear(names.mlp_out, hidden, width, "mlp")
        return Neurons(tuple(inputs), output, self.design.activation)

    def unfused(self, fused: str, parts: list[str], widths: list[int]) -> list[Linear]:
        """TransformerLens cuts a fused matrix up, and after that keeps only the pieces current."""
        names = [f"{fused.rpartition('.')[0]}.{part}" for part in parts]
        if not self.checkpoint.has_extra(f"{self.prefix}{names[0]}.weight"):
            return []
        pieces = []
        for name, wide in zip(names, widths, strict=True):
            weight = self.take(f"{name}.weight", wide, self.sizes.width).T
            biased = self.checkpoint.has(f"{self.prefix}{name}.bias")
            pieces.append(Linear(weight, self.take(f"{name}.bias", wide) if biased else None))
        return pieces

    def experts(self, mixture: Mixture) -> Experts:
        width = self.sizes.width
        router = "mlp.router" if mixture.limit else "mlp.gate"
        if mixture.limit:
            experts = self.interleaved(mixture)
        elif self.checkpoint.has(f"{self.prefix}mlp.experts.gate_up_proj"):
            experts = self.stacked(mixture, "mlp.experts")
        else:
            router = f"{mixture.name}.gate"
            experts = [
                self.expert(mixture, f"experts.{index}", mixture.width)
                for index in range(mixture.count)
            ]
        routing, shared_gate = self.linear(router, width, mixture.count, "mlp"), None
        if mixture.shared_width:
            experts.append(self.expert(mixture, "shared_expert", mixture.shared_width))
            shared_gate = self.linear(f"{mixture.name}.shared_expert_gate", width, 1, "mlp")
        return Experts(routing, tuple(experts), mixture.chosen, mixture.renormalise, shared_gate)

    def stacked(self, mixture: Mixture, name: str) -> list[Neurons]:
        count, width = mixture.count, self.sizes.width
        inputs = self.take(f"{name}.gate_up_proj", count, 2 * mixture.width, width)
        outputs = self.take(f"{name}.down_proj", count, width, mixture.width)
        return [
            Neurons(tuple(_halves(Linear(both.T))), Linear(output.T), self.design.activation)
            for both, output in zip(inputs, outputs, strict=True)
        ]

    def expert(self, mixture: Mixture, which: str, hidden: int) -> Neurons:
        *inputs, output = (f"{mixture.name}.{which}.{name}" for name in mixture.matrices)
        return Neurons(
            tuple(self.linear(name, self.sizes.width, hidden, "mlp") for name in inputs),
            self.linear(output, hidden, self.sizes.width, "mlp"),
            self.design.activation,
        )

    def interleaved(self, mixture: Mixture) -> list[Neurons]:
        def stacked(name: str, reads: int, writes: int) -> list[Linear]:
            weights = self.take(f"mlp.experts.{name}", mixture.count, reads, writes)
            biases = self.take(f"mlp.experts.{name}_bias", mixture.count, writes)
            return list(map(Linear, weights, biases.to(self.checkpoint.dtype)))

        inputs = stacked("gate_up_proj", self.sizes.width, 2 * mixture.width)
        outputs = stacked("down_proj", mixture.width, self.sizes.width)
        return [
            Neurons(
                (both.columns(slice(0, None, 2)), both.columns(slice(1, None, 2))),
                output,
                self.design.activation,
                limit=mixture.limit,
            )
            for both, output in zip(inputs, outputs, strict=True)
        ]

    def norm(self, name: str | None, width: int | None = None) -> Norm:
        name = name and self.prefix + name
        return _norm(self.design, self.checkpoint, name, width or self.sizes.width)

    def constant(self, value: float, width: int) -> Float[Tensor, "n"]:
        return torch.full(
            [width], value, dtype=self.checkpoint.dtype, device=self.checkpoint.device
        )

    def out_norm(self, name: str | None) -> Norm:
        """A scale on the output is a norm that is only a gain, so that no matrix is copied."""
        scale = self.design.output_scale
        return self.norm(name) if scale == 1 else Norm(gain=self.constant(scale, self.sizes.width))

    def linear(self, name: str, reads: int, writes: int, kind: str) -> Linear:
        if self.names.transposed:
            weight = self.take(f"{name}.weight", reads, writes)
        else:
            weight = self.take(f"{name}.weight", writes, reads).T
        added_later = self.checkpoint.has_extra(f"{self.prefix}{name}.bias")
        biased = kind in self.design.biases or added_later
        return Linear(weight, self.take(f"{name}.bias", writes) if biased else None)

    def take(self, name: str, *shape: int) -> Float[Tensor, "*shape"]:
        return self.checkpoint.take(self.prefix + name, *shape)


def _halves(fused: Linear) -> list[Linear]:
    half = fused.weight.shape[1] // 2
    return [fused.columns(slice(half)), fused.columns(slice(half, None))]
