"""Settings that many families share, in each of their spellings."""

import math

from pathsum.errors import PathsumError
from pathsum.model.config import Config
from pathsum.model.families.layout import Sizes
from pathsum.model.mlp import GELU, GELU_TANH, RELU, SILU, Activation
from pathsum.model.rotary import Rotary

MOST_LAYERS = 1000
_MOST_WIDTH = 1 << 20
_ACTIVATIONS = {
    "gelu": GELU,
    "gelu_new": GELU_TANH,
    "gelu_fast": GELU_TANH,
    "gelu_pytorch_tanh": GELU_TANH,
    "relu": RELU,
    "silu": SILU,
    "swish": SILU,
}


def sizes(config: Config, *, context: int, grouped: bool = False) -> Sizes:
    """`grouped` families may set their own head width and number of key and value heads."""
    width = config.size("hidden_size", "n_embd", most=_MOST_WIDTH)
    heads = config.size("num_attention_heads", "n_head", most=width)
    kv_heads, head_width = heads, width // heads
    if grouped:
        kv_heads = config.size("num_key_value_heads", default=heads)
        head_width = config.size("head_dim", default=head_width, most=_MOST_WIDTH)
    return Sizes(
        layers=config.size("num_hidden_layers", "n_layer", most=MOST_LAYERS),
        width=width,
        heads=heads,
        kv_heads=kv_heads,
        head_width=head_width,
        mlp_width=config.size("intermediate_size", "n_inner", default=4 * width),
        vocab=config.size("vocab_size"),
        context=config.size("max_position_embeddings", "n_positions", default=context),
    )


def activation(config: Config, key: str, default: str | None = None) -> Activation:
    name = config.text(key, default=default)
    if name not in _ACTIVATIONS:
        raise config.unsupported(key, name)
    return _ACTIVATIONS[name]


def rotary(config: Config, head_width: int, *, fraction: float | None = None) -> Rotary:
    """`fraction` is the default share of a head that turns, in families that let it vary."""
    inner = config.section("rope_scaling", "rope_parameters")
    base = inner.number(
        "rope_theta", default=config.number("rope_theta", "rotary_emb_base", default=10000.0)
    )
    if fraction is None:
        fraction = 1.0
        config.only("partial_rotary_factor", 1)
        inner.only("partial_rotary_factor", 1)
    else:
        outer = config.number("rotary_pct", "partial_rotary_factor", default=fraction)
        fraction = inner.number("partial_rotary_factor", default=outer)
    turned = int(head_width * fraction)
    if turned % 2 or turned > head_width:
        raise PathsumError(
            f"config.json turns {turned} of each head's {head_width} entries, but rotary "
            "needs whole pairs. Check the config."
        )
    frequencies = [base ** (-2 * n / turned) for n in range(turned // 2)]
    kind = inner.text("rope_type", "type", default="default")
    if kind == "linear":
        frequencies = [frequency / inner.number("factor") for frequency in frequencies]
    elif kind == "llama3":
        frequencies = [_llama3(inner, frequency) for frequency in frequencies]
    elif kind != "default":
        raise inner.unsupported("rope_type", kind)
    inner.finish()
    return Rotary(tuple(frequencies))


def _llama3(scaling: Config, frequency: float) -> float:
    """Slow rotations are slowed further, quick ones are kept, and those between are blended."""
    turns = scaling.size("original_max_position_embeddings") * frequency / (2 * math.pi)
    low, high = scaling.number("low_freq_factor"), scaling.number("high_freq_factor")
    kept = float(turns >= high) if not low < turns < high else (turns - low) / (high - low)
    return frequency * (kept + (1 - kept) / scaling.number("factor"))
