"""TransformerLens's own format: the toy checkpoints, and the state of a HookedTransformer.

There is one matrix a head, stored [in, out]. The configs are mostly training settings, so unknown
keys pass. A missing bias is zero and a missing gain is one, whatever the config calls the norm.
"""

import re

from jaxtyping import Float
from torch import Tensor

from pathsum.model.attention import Attention
from pathsum.model.checkpoint import Checkpoint
from pathsum.model.config import Config
from pathsum.model.families import settings
from pathsum.model.families.design import alibi_slopes
from pathsum.model.linear import NO_NORM, Linear, Norm
from pathsum.model.mlp import SOLU, Neurons
from pathsum.model.positions import Rotary, StoredAngles
from pathsum.model.transformer import Block, Mlp, Transformer

_PILE_VERSIONS = {1: 9, 2: 10, 4: 11, 6: 13, 8: 21, 10: 22, 12: 23}
_REPOSITORIES = {
    **{f"attn-only-{n}l": f"Attn_Only_{n}L512W_C4_Code" for n in range(1, 5)},
    **{f"gelu-{n}l": f"GELU_{n}L512W_C4_Code" for n in range(1, 5)},
    **{f"solu-{n}l": f"SoLU_{n}L{max(512, 128 * n)}W_C4_Code" for n in (1, 2, 3, 4, 6, 8, 10, 12)},
    **{f"solu-{n}l-wiki": f"SoLU_{n}L512W_Wiki_Finetune" for n in (1, 4)},
    **{f"solu-{n}l-pile": f"SoLU_{n}L_v{version}_old" for n, version in _PILE_VERSIONS.items()},
    "attn-only-2l-demo": "Attn-Only-2L512W-Shortformer-6B-big-lr",
}
ALIASES = {alias: f"NeelNanda/{name}" for alias, name in _REPOSITORIES.items()}


def recognises(config: Config) -> bool:
    return "d_model" in config.values and "n_layers" in config.values


def build(config: Config, checkpoint: Checkpoint) -> Transformer:
    config.only("positional_embedding_type", "standard", "shortformer", "rotary", "alibi")
    config.only("attention_dir", "causal")
    config.only("num_experts")
    reader = _Reader(config, checkpoint)
    vocab, width = config.size("d_vocab"), reader.width
    return Transformer(
        embed=reader.matrix("embed.W_E", vocab, width),
        embed_norm=reader.norm("embed.ln") if config.get("post_embedding_ln") else NO_NORM,
        positions=None if reader.shortformer else reader.positions,
        blocks=tuple(map(reader.block, range(reader.layers))),
        final_norm=reader.norm("ln_final", rms=config.flag("final_rms", default=False)),
        unembed=reader.linear("unembed", "U", width, vocab),
        softcap=reader.cap("output_logits_soft_cap"),
        context=config.size("n_ctx"),
        dtype=checkpoint.dtype,
    )


class _Reader:
    def __init__(self, config: Config, checkpoint: Checkpoint) -> None:
        self.config, self.checkpoint = config, checkpoint
        self.layers = config.size("n_layers", most=settings.MOST_LAYERS)
        self.width = config.size("d_model")
        self.heads, self.head_width = config.size("n_heads"), config.size("d_head")
        # A null under the first spelling means no norm, so it must not fall through to the second.
        key = "normalization" if "normalization" in config.values else "normalization_type"
        config.only(key, "LN", "LNPre", "RMS", "RMSPre")
        self.norm_kind = config.values.get(key, "LN")
        self.norms_after = str(config.get("original_architecture")).startswith(("Olmo2", "Olmo3"))
        # The oldest files say norm for ln, and the smaller of them store matrices [out, in].
        self.old = any(".norm1." in name for name in checkpoint.names)
        if self.old:
            checkpoint.rename(lambda name: re.sub(r"^norm\.", "ln_final.", name))
            checkpoint.rename(lambda name: name.replace("norm", "ln"))
        self.kind = config.get("positional_embedding_type") or "standard"
        self.shortformer = config.flag("shortformer_pos", default=self.kind == "shortformer")
        self.positions = None
        if self.kind == "alibi":
            checkpoint.drop("pos_embed.W_pos")  # A HookedTransformer makes one, and never reads it.
        elif self.kind != "rotary":
            self.positions = self.matrix("pos_embed.W_pos", config.size("n_ctx"), self.width)

    def block(self, layer: int) -> Block:
        name = f"blocks.{layer}"
        attention = self.attention(layer, f"{name}.attn", *self.norms(f"{name}.ln1"))
        if self.config.flag("attn_only", default=False):
            return Block(attention)
        mlp = Mlp(self.neurons(f"{name}.mlp"), *self.norms(f"{name}.ln2"))
        return Block(attention, mlp, self.config.flag("parallel_attn_mlp", default=False))

    def attention(self, layer: int, name: str, norm: Norm, out_norm: Norm) -> Attention:
        config = self.config
        self.checkpoint.drop(f"{name}.mask", f"{name}.IGNORE")
        output = self.matrix(f"{name}.W_O", self.heads, self.head_width, self.width)
        query, key, value = (self.projection(name, letter) for letter in "QKV")
        divisor = self.cap("attn_scale") or self.head_width**0.5
        divisor = divisor if config.flag("use_attn_scale", default=True) else 1.0
        local = (
            config.get("use_local_attn") and config.items("attn_types", None, str)[layer] == "local"
        )
        return Attention(
            query=query,
            key=key,
            value=value,
            output=Linear(output.flatten(0, 1), self.optional(f"{name}.b_O", self.width)),
            heads=self.heads,
            scale=1 / divisor / (layer + 1 if config.get("scale_attn_by_inverse_layer_idx") else 1),
            norm=norm,
            out_norm=out_norm,
            query_norm=self.head_norm(f"{name}.q_norm.w"),
            key_norm=self.head_norm(f"{name}.k_norm.w"),
            rotary=self.rotary(name) if self.kind == "rotary" else None,
            window=config.size("window_size") if local else None,
            softcap=self.cap("attn_scores_soft_cap"),
            slopes=alibi_slopes(self.heads) if self.kind == "alibi" else None,
            positions=self.positions if self.shortformer else None,
        )

    def projection(self, name: str, letter: str) -> Linear:
        # Keys and values that several heads share have an underscore before their names.
        shared = "_" if self.checkpoint.has(f"{name}._W_{letter}") else ""
        heads = self.heads
        if letter != "Q":
            heads = self.config.size("n_key_value_heads", default=heads)
        weight = self.matrix(f"{name}.{shared}W_{letter}", heads, self.width, self.head_width)
        bias = self.optional(f"{name}.{shared}b_{letter}", heads, self.head_width)
        return Linear(weight.transpose(0, 1).flatten(1), None if bias is None else bias.flatten())

    def rotary(self, name: str) -> Rotary:
        """From the stored tables, which already hold any scaling."""
        adjacent = self.config.flag("rotary_adjacent_pairs", default=False)
        pairs = slice(0, None, 2) if adjacent else slice(self.config.size("rotary_dim") // 2)
        cos, sin = (
            self.checkpoint.buffer(f"{name}.rotary_{half}")[:, pairs] for half in ("cos", "sin")
        )
        return Rotary(StoredAngles(cos, sin), adjacent)

    def neurons(self, name: str) -> Neurons:
        hidden, kind = self.config.size("d_mlp"), self.config.text("act_fn")
        activation = (
            SOLU if kind in ("solu", "solu_ln") else settings.activation(self.config, "act_fn")
        )
        inner_norm = self.norm(f"{name}.ln", hidden) if kind == "solu_ln" else NO_NORM
        first = self.linear(name, "in", self.width, hidden)
        output = self.linear(name, "out", hidden, self.width)
        if not self.config.get("gated_mlp"):
            return Neurons((first,), output, activation, inner_norm)
        gate = self.linear(name, "gate", self.width, hidden)
        # Here the input's bias is added after the product, so it belongs with the output's.
        bias = output.bias if first.bias is None else output.affine(first.bias)
        return Neurons((gate, Linear(first.weight)), Linear(output.weight, bias), activation)

    def norms(self, name: str) -> tuple[Norm, Norm]:
        """The norms before and after a sublayer."""
        if self.norms_after:
            return NO_NORM, self.norm(name)
        twice = self.config.get("use_normalization_before_and_after")
        return self.norm(name), self.norm(f"{name}_post") if twice else NO_NORM

    def norm(self, name: str, width: int | None = None, *, rms: bool = False) -> Norm:
        if self.norm_kind is None:
            return NO_NORM
        gain, bias = (self.optional(f"{name}.{part}", width or self.width) for part in "wb")
        eps = self.config.number("ln_eps", "eps", default=1e-5)
        return Norm(eps, self.norm_kind.startswith("LN") and not rms, gain, bias)

    def head_norm(self, name: str) -> Norm:
        if not self.checkpoint.has(name):
            return NO_NORM
        return Norm(self.config.number("eps", default=1e-5), gain=self.checkpoint.buffer(name))

    def linear(self, name: str, suffix: str, reads: int, writes: int) -> Linear:
        weight = self.matrix(f"{name}.W_{suffix}", reads, writes)
        return Linear(weight, self.optional(f"{name}.b_{suffix}", writes))

    def matrix(self, name: str, *shape: int) -> Float[Tensor, "*shape"]:
        if self.old and self.layers <= (8 if name.endswith("W_pos") else 6):
            return self.checkpoint.take(name, *shape[:-2], shape[-1], shape[-2]).mT
        return self.checkpoint.take(name, *shape)

    def optional(self, name: str, *shape: int) -> Float[Tensor, "*shape"] | None:
        present = self.checkpoint.has(name)
        return self.checkpoint.take(name, *shape).to(self.checkpoint.dtype) if present else None

    def cap(self, key: str) -> float | None:
        """A positive number. TransformerLens writes -1 for none."""
        value = self.config.get(key)
        return float(value) if isinstance(value, int | float) and value > 0 else None
