"""The toy checkpoints of TransformerLens: one tensor a head, matrices stored [in, out].

Their configs are mostly training settings, so unknown keys pass. A missing bias is zero and a
missing gain is one, whatever the config calls the norm.
"""

from jaxtyping import Float
from torch import Tensor

from pathsum.model.attention import Attention
from pathsum.model.checkpoint import Checkpoint
from pathsum.model.config import Config
from pathsum.model.families import settings
from pathsum.model.linear import NO_NORM, Linear, Norm
from pathsum.model.mlp import Mlp
from pathsum.model.transformer import Block, Transformer

ALIASES = {
    **{f"attn-only-{n}l": f"NeelNanda/Attn_Only_{n}L512W_C4_Code" for n in range(1, 5)},
    **{f"gelu-{n}l": f"NeelNanda/GELU_{n}L512W_C4_Code" for n in range(1, 5)},
    "attn-only-2l-demo": "NeelNanda/Attn-Only-2L512W-Shortformer-6B-big-lr",
}


def recognises(config: Config) -> bool:
    return "d_model" in config.values and "n_layers" in config.values


def build(config: Config, checkpoint: Checkpoint) -> Transformer:
    config.only("positional_embedding_type", "standard", "shortformer")
    config.only("attention_dir", "causal")
    config.only("use_attn_scale", True)
    for option in ("use_local_attn", "parallel_attn_mlp", "scale_attn_by_inverse_layer_idx"):
        config.only(option, False)
    toy = _Toy(config, checkpoint)
    vocab, context = config.size("d_vocab"), config.size("n_ctx")
    positions = checkpoint.take("pos_embed.W_pos", context, toy.width)
    shortformer = config.flag(
        "shortformer_pos", default=config.get("positional_embedding_type") == "shortformer"
    )
    blocks = [
        toy.block(f"blocks.{layer}", positions if shortformer else None)
        for layer in range(config.size("n_layers", most=settings.MOST_LAYERS))
    ]
    return Transformer(
        embed=checkpoint.take("embed.W_E", vocab, toy.width),
        positions=None if shortformer else positions,
        blocks=tuple(blocks),
        final_norm=toy.norm("ln_final", rms=config.flag("final_rms", default=False)),
        unembed=toy.linear("unembed", "U", toy.width, vocab),
        context=context,
        dtype=checkpoint.dtype,
    )


class _Toy:
    def __init__(self, config: Config, checkpoint: Checkpoint) -> None:
        self.config, self.checkpoint = config, checkpoint
        self.width = config.size("d_model")
        self.heads, self.head_width = config.size("n_heads"), config.size("d_head")
        # A null under the first spelling means no norm, so it must not fall through to the second.
        key = "normalization" if "normalization" in config.values else "normalization_type"
        config.only(key, "LN", "LNPre", "RMS", "RMSPre")
        self.norm_kind = config.values.get(key, "LN")

    def block(self, name: str, positions: Float[Tensor, "context d"] | None) -> Block:
        self.checkpoint.drop(f"{name}.attn.mask")
        self.checkpoint.drop(f"{name}.attn.IGNORE")
        output = self.checkpoint.take(f"{name}.attn.W_O", self.heads, self.head_width, self.width)
        query, key, value = (self.projection(f"{name}.attn", letter) for letter in "QKV")
        attention = Attention(
            query=query,
            key=key,
            value=value,
            output=Linear(output.flatten(0, 1), self.optional(f"{name}.attn.b_O", self.width)),
            heads=self.heads,
            scale=self.head_width**-0.5,
            norm=self.norm(f"{name}.ln1"),
            positions=positions,
        )
        if self.config.flag("attn_only", default=False):
            return Block(attention)
        hidden = self.config.size("d_mlp")
        mlp = Mlp(
            activation=settings.activation(self.config, "act_fn"),
            inputs=(self.linear(f"{name}.mlp", "in", self.width, hidden),),
            output=self.linear(f"{name}.mlp", "out", hidden, self.width),
            norm=self.norm(f"{name}.ln2"),
        )
        return Block(attention, mlp)

    def projection(self, name: str, letter: str) -> Linear:
        weight = self.checkpoint.take(f"{name}.W_{letter}", self.heads, self.width, self.head_width)
        bias = self.optional(f"{name}.b_{letter}", self.heads, self.head_width)
        return Linear(weight.transpose(0, 1).flatten(1), None if bias is None else bias.flatten())

    def linear(self, name: str, suffix: str, reads: int, writes: int) -> Linear:
        weight = self.checkpoint.take(f"{name}.W_{suffix}", reads, writes)
        return Linear(weight, self.optional(f"{name}.b_{suffix}", writes))

    def norm(self, name: str, *, rms: bool = False) -> Norm:
        if self.norm_kind is None:
            return NO_NORM
        return Norm(
            eps=self.config.number("ln_eps", "eps", default=1e-5),
            centre=self.norm_kind.startswith("LN") and not rms,
            gain=self.optional(f"{name}.w", self.width),
            bias=self.optional(f"{name}.b", self.width),
        )

    def optional(self, name: str, *shape: int) -> Float[Tensor, "*shape"] | None:
        return self.checkpoint.take(name, *shape) if self.checkpoint.has(name) else None
