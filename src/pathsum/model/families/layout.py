"""What a family declares about a model, and how that turns a checkpoint into the normal form."""

from collections.abc import Callable
from dataclasses import dataclass

from pathsum.errors import PathsumError
from pathsum.model.attention import Attention
from pathsum.model.checkpoint import Checkpoint
from pathsum.model.linear import Linear, Norm
from pathsum.model.mlp import Activation, Mlp
from pathsum.model.rotary import Rotary
from pathsum.model.transformer import Block, Transformer


@dataclass(frozen=True)
class Names:
    """Tensor names, less `.weight` and `.bias`. Those from `attention_norm` on are in a layer."""

    prefix: str
    layers: str
    embed: str
    final_norm: str
    head: str
    attention_norm: str
    qkv: tuple[str, ...]  # three matrices, or one that holds them all
    attention_out: str
    mlp_norm: str
    mlp_in: tuple[str, ...]  # one matrix, or the gate's and then the other
    mlp_out: str
    buffers: tuple[str, ...] = ()  # saved with the weights, but computed afresh
    positions: str | None = None
    transposed: bool = False  # a layer's matrices are stored [in, out]
    fused_by_head: bool = False  # one matrix holds Q, K and V head by head


@dataclass(frozen=True)
class Sizes:
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_width: int
    mlp_width: int
    vocab: int
    context: int


@dataclass(frozen=True)
class Layout:
    """`biases` lists which of qkv, attention_out and mlp have one."""

    names: Names
    sizes: Sizes
    activation: Activation
    eps: float
    layer_norm: bool
    biases: frozenset[str]
    tied: bool
    parallel: bool = False
    rotary: Rotary | None = None
    scale: Callable[[int], float] | None = None  # by layer; the default is head_width ** -0.5


def build(layout: Layout, checkpoint: Checkpoint) -> Transformer:
    names, sizes = layout.names, layout.sizes
    if sizes.heads % sizes.kv_heads:
        raise PathsumError(
            f"config.json gives {sizes.heads} heads, which cannot share {sizes.kv_heads} key and "
            "value heads evenly. Check the config."
        )
    checkpoint.strip(names.prefix)
    embed = checkpoint.take(f"{names.embed}.weight", sizes.vocab, sizes.width)
    # As in transformers, a stored head wins over the flag that ties it.
    stored = [name for name in (names.head, "lm_head") if checkpoint.has(f"{name}.weight")]
    head = embed
    if stored or not layout.tied:
        head = checkpoint.take(f"{(*stored, names.head)[0]}.weight", sizes.vocab, sizes.width)
    positions = None
    if names.positions:
        positions = checkpoint.take(f"{names.positions}.weight", sizes.context, sizes.width)
    return Transformer(
        embed=embed,
        positions=positions,
        blocks=tuple(_Layer(layout, checkpoint, layer).block() for layer in range(sizes.layers)),
        final_norm=_norm(layout, checkpoint, names.final_norm),
        unembed=Linear(head.T),
        context=sizes.context,
        dtype=checkpoint.dtype,
    )


def _norm(layout: Layout, checkpoint: Checkpoint, name: str) -> Norm:
    gain = checkpoint.take(f"{name}.weight", layout.sizes.width)
    bias = checkpoint.take(f"{name}.bias", layout.sizes.width) if layout.layer_norm else None
    return Norm(layout.eps, layout.layer_norm, gain, bias)


class _Layer:
    def __init__(self, layout: Layout, checkpoint: Checkpoint, layer: int) -> None:
        self.layout, self.names, self.sizes = layout, layout.names, layout.sizes
        self.checkpoint = checkpoint
        self.layer = layer
        self.prefix = f"{layout.names.layers}.{layer}."

    def block(self) -> Block:
        for buffer in self.names.buffers:
            self.checkpoint.drop(self.prefix + buffer)
        return Block(self.attention(), self.mlp(), self.layout.parallel)

    def attention(self) -> Attention:
        layout, sizes = self.layout, self.sizes
        query, key, value = self.qkv()
        wide = sizes.heads * sizes.head_width
        return Attention(
            query=query,
            key=key,
            value=value,
            output=self.linear(self.names.attention_out, wide, sizes.width, "attention_out"),
            heads=sizes.heads,
            scale=layout.scale(self.layer) if layout.scale else sizes.head_width**-0.5,
            norm=self.norm(self.names.attention_norm),
            rotary=layout.rotary,
        )

    def qkv(self) -> list[Linear]:
        sizes = self.sizes
        widths = [n * sizes.head_width for n in (sizes.heads, sizes.kv_heads, sizes.kv_heads)]
        if len(self.names.qkv) == 3:
            pairs = zip(self.names.qkv, widths, strict=True)
            return [self.linear(name, sizes.width, wide, "qkv") for name, wide in pairs]
        fused = self.linear(self.names.qkv[0], sizes.width, sum(widths), "qkv")
        if self.names.fused_by_head:
            weight = fused.weight.T.unflatten(0, (sizes.heads, 3, -1)).transpose(0, 1).flatten(0, 2)
            bias = fused.bias
            if bias is not None:
                bias = bias.view(sizes.heads, 3, -1).transpose(0, 1).flatten()
            fused = Linear(weight.T, bias)
        return [fused.columns(sum(widths[:n]), sum(widths[: n + 1])) for n in range(3)]

    def mlp(self) -> Mlp:
        width, hidden = self.sizes.width, self.sizes.mlp_width
        return Mlp(
            inputs=tuple(self.linear(name, width, hidden, "mlp") for name in self.names.mlp_in),
            output=self.linear(self.names.mlp_out, hidden, width, "mlp"),
            activation=self.layout.activation,
            norm=self.norm(self.names.mlp_norm),
        )

    def norm(self, name: str) -> Norm:
        return _norm(self.layout, self.checkpoint, self.prefix + name)

    def linear(self, name: str, reads: int, writes: int, kind: str) -> Linear:
        take, name = self.checkpoint.take, self.prefix + name
        if self.names.transposed:
            weight = take(f"{name}.weight", reads, writes)
        else:
            weight = take(f"{name}.weight", writes, reads).T
        return Linear(weight, take(f"{name}.bias", writes) if kind in self.layout.biases else None)
