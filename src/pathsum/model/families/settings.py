"""Settings that many families share, in each of their spellings."""

from collections.abc import Callable

from pathsum.errors import PathsumError
from pathsum.model.config import Config
from pathsum.model.families.design import Dimensions, Mixture
from pathsum.model.mlp import GELU, GELU_TANH, RELU, SILU, Activation

MOST_LAYERS = 1000
ALL_BIASES = frozenset({"qkv", "attention_out", "mlp"})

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


def sizes(
    config: Config,
    *,
    context: int = 2048,
    grouped: bool = False,
    mlp_key: str | None = "intermediate_size",
) -> Dimensions:
    """`grouped` families may set their own head width and number of key and value heads."""
    width = config.size("hidden_size", most=_MOST_WIDTH)
    heads = config.size("num_attention_heads", most=width)
    kv_heads, head_width = heads, width // heads
    if grouped:
        kv_heads = config.size("num_key_value_heads", default=heads)
        head_width = config.size("head_dim", default=head_width, most=_MOST_WIDTH)
    return Dimensions(
        layers=config.size("num_hidden_layers", most=MOST_LAYERS),
        width=width,
        heads=heads,
        kv_heads=kv_heads,
        head_width=head_width,
        mlp_width=config.size(mlp_key, default=4 * width) if mlp_key else 4 * width,
        vocab=config.size("vocab_size"),
        context=config.size("max_position_embeddings", default=context),
    )


def activation(config: Config, key: str, default: str | None = None) -> Activation:
    name = config.text(key, default=default)
    if name not in _ACTIVATIONS:
        raise config.unsupported(key, name)
    return _ACTIVATIONS[name]


def attention_biases(config: Config) -> frozenset[str]:
    biased = config.flag("attention_bias", default=False)
    return frozenset({"qkv", "attention_out"} if biased else ())


def window(config: Config) -> Callable[[int], int | None]:
    """The same in every layer, whatever `layer_types` says."""
    size = config.size("sliding_window", default=0) or None
    return lambda layer: size


def windows(
    config: Config, layers: int, windowed: Callable[[int], bool] = lambda layer: True
) -> Callable[[int], int | None]:
    """Each layer's window. A `layer_types` list overrules the family's own choice of layers."""
    size = config.size("sliding_window", default=0) or None
    if config.get("layer_types") is None:
        return lambda layer: size if windowed(layer) else None
    kinds = config.items("layer_types", layers, str)
    for kind in set(kinds) - {"full_attention", "sliding_attention"}:
        raise config.unsupported("layer_types", kind)
    return lambda layer: size if kinds[layer] == "sliding_attention" else None


def mixture(config: Config, width: int, *, renormalise: bool) -> Mixture:
    config.ignore("output_router_logits", "router_aux_loss_coef", "router_jitter_noise")
    count = config.size("num_local_experts", "num_experts", most=4096)
    chosen = config.size("num_experts_per_tok")
    config.implied(experts_per_token=chosen)
    if chosen > count:
        raise PathsumError(f"config.json chooses {chosen} of only {count} experts. Check it.")
    return Mixture(count, chosen, width, renormalise)
