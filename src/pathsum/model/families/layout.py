"""What a family declares about a model. `building` turns that and a checkpoint into weights."""

from collections.abc import Callable
from dataclasses import dataclass

from pathsum.model.mlp import Activation
from pathsum.model.positions import QueryGrowth, Rotary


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
class Layout:
    """`biases` says which of qkv, attention_out, mlp and head have one. Functions take a layer."""

    names: Names
    sizes: Sizes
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
