"""GPT-J: parallel blocks with one norm, and rotary on neighbouring entries."""

from dataclasses import replace

from pathsum.model.config import Config
from pathsum.model.families import gpt2, rope
from pathsum.model.families.layout import Layout
from pathsum.model.positions import Angles, Rotary

_NAMES = replace(
    gpt2.NAMES,
    positions=None,
    qkv=("attn.q_proj", "attn.k_proj", "attn.v_proj"),
    attention_out="attn.out_proj",
    mlp_norm="ln_1",
    mlp_in=("mlp.fc_in",),
    mlp_out="mlp.fc_out",
    transposed=False,
)


def gptj(config: Config) -> Layout:
    config.assume(tie_word_embeddings=False, rotary_dim=64)
    config.implied(rotary=True, scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False)
    layout = gpt2.common(config, gpt2.read_sizes(config, context=2048))
    turned = config.size("rotary_dim", most=layout.sizes.head_width)
    rotary = Rotary(Angles(rope.frequencies(10000.0, turned)), adjacent=True)
    return replace(
        layout,
        names=_NAMES,
        biases=frozenset({"mlp", "head"}),
        parallel=True,
        rotary=lambda layer: rotary,
    )
