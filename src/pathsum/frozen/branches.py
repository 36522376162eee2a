"""Attention and MLPs as linear maps of one shape, each with its transpose.

    x  --values-->  [pos, head, r]  --mix-->  [pos, head, r]  --write-->  what is added to x

For attention, mix is the frozen pattern. An MLP is one head as wide as the stream that reads
only its own position. Any leading axes are a batch.
"""

from abc import ABC, abstractmethod

import torch
from jaxtyping import Float, Int
from torch import Tensor

from pathsum.frozen.units import Unit
from pathsum.model.attention import AttentionTrace
from pathsum.model.linear import EVERYWHERE, At, FrozenNorm
from pathsum.model.transformer import MlpTrace

Stream = Float[Tensor, "*batch pos d"]
Inner = Float[Tensor, "*batch pos head r"]


class Branch(ABC):
    units: tuple[Unit, ...]
    width: int  # of one unit's values
    reach: int  # how many positions a unit can read, its own included
    size: int  # how many weights one position passes through
    carried: bool = False  # part of the wire between steps, not a step

    @abstractmethod
    def values(self, x: Stream, at: At = EVERYWHERE) -> Inner: ...

    @abstractmethod
    def values_transposed(self, g: Inner, at: At = EVERYWHERE) -> Stream: ...

    @abstractmethod
    def mix(self, values: Inner) -> Inner: ...

    @abstractmethod
    def mix_transposed(self, g: Inner) -> Inner: ...

    @abstractmethod
    def write(self, mixed: Inner, at: At = EVERYWHERE) -> Stream: ...

    @abstractmethod
    def write_transposed(self, g: Stream, at: At = EVERYWHERE) -> Inner: ...

    @abstractmethod
    def pattern(self, at: At = EVERYWHERE) -> Float[Tensor, "head dst src"]: ...

    @abstractmethod
    def real_values(self, at: At = EVERYWHERE) -> Float[Tensor, "pos head r"]:
        """`values` of the real stream."""

    @abstractmethod
    def real_mixed(self, at: At = EVERYWHERE) -> Float[Tensor, "pos head r"]:
        """`mix` of the real stream's values."""

    @abstractmethod
    def real_outputs(self, at: At = EVERYWHERE) -> Float[Tensor, "head pos d"]:
        """What each unit adds to the real stream, less the bias."""

    @abstractmethod
    def bias(self, at: At) -> Float[Tensor, "#pos d"] | None:
        """What the branch adds to a zero stream."""

    @abstractmethod
    def value_matrix(self, position: int) -> Float[Tensor, "d head r"]: ...

    @abstractmethod
    def write_matrix(self, position: int) -> Float[Tensor, "head r d"]: ...


class Heads(Branch):
    def __init__(self, trace: AttentionTrace, layer: int) -> None:
        self.trace, self.weights = trace, trace.weights
        self.units = tuple(Unit("head", layer, head) for head in range(self.weights.heads))
        self.width = self.weights.head_width
        self._shaping = trace.shapings[2]
        self.reach = self.weights.window or len(trace.values)
        self.size = self.weights.value.weight.numel() + self.weights.output.weight.numel()

    def values(self, x: Stream, at: At = EVERYWHERE) -> Inner:
        values = self.weights.value.forward(self.trace.norm.forward(x, at))
        return self.weights.by_head(self._shaping.forward(values, at))

    def values_transposed(self, g: Inner, at: At = EVERYWHERE) -> Stream:
        shared = self._shaping.transpose(self.weights.by_head_transposed(g), at)
        return self.trace.norm.transpose(self.weights.value.transpose(shared), at)

    def mix(self, values: Inner) -> Inner:
        return torch.einsum("hij,...jhr->...ihr", self.trace.pattern, values)

    def mix_transposed(self, g: Inner) -> Inner:
        return torch.einsum("hij,...ihr->...jhr", self.trace.pattern, g)

    def write(self, mixed: Inner, at: At = EVERYWHERE) -> Stream:
        return self.trace.out_norm.forward(self.weights.output.forward(mixed.flatten(-2)), at)

    def write_transposed(self, g: Stream, at: At = EVERYWHERE) -> Inner:
        inner = self.weights.output.transpose(self.trace.out_norm.transpose(g, at))
        return inner.unflatten(-1, (-1, self.width))

    def pattern(self, at: At = EVERYWHERE) -> Float[Tensor, "head dst src"]:
        return self.trace.pattern_rows(at)

    def real_values(self, at: At = EVERYWHERE) -> Float[Tensor, "pos head r"]:
        values, bias = self.trace.values[at], self.weights.value_bias
        if bias is None:
            return values
        return values - self.weights.by_head(self._shaping.forward(bias, at))

    def real_mixed(self, at: At = EVERYWHERE) -> Float[Tensor, "pos head r"]:
        if self.weights.bias_varies:
            return (self.pattern(at) @ self.real_values().transpose(0, 1)).transpose(0, 1)
        return self.weights.without_bias(self.trace.mixed[at])

    def real_outputs(self, at: At = EVERYWHERE) -> Float[Tensor, "head pos d"]:
        mixed = self.real_mixed(at).transpose(0, 1)
        return self.trace.out_norm.forward(mixed @ self.weights.output_by_head(mixed.dtype), at)

    def output_norms(self) -> Float[Tensor, "head pos"]:
        """The size of what each head would write if it attended wholly to each position."""
        values = self.real_values().transpose(0, 1)
        weight = self.weights.output_by_head(values.dtype)
        return (values @ (weight @ weight.mT) * values).sum(-1).clamp(min=0).sqrt()

    def bias(self, at: At) -> Float[Tensor, "#pos d"] | None:
        weights = self.weights
        bias = None if weights.output_bias is None else weights.output_bias[None]
        if weights.value_bias is not None and weights.bias_varies:
            values = self._shaping.forward(weights.value_bias.expand(len(self.trace.values), -1))
            bias = weights.output.affine(self.mix(weights.by_head(values))[at].flatten(-2))
        return _normed_bias(bias, self.trace.out_norm, at)

    def value_matrix(self, position: int) -> Float[Tensor, "d head r"]:
        weight = self.weights.value.weight.to(self.trace.values.dtype)
        matrix = self.trace.norm.transpose(weight.T, _only(position)).T
        return self.weights.by_head(self._shaping.forward(matrix, _only(position)))

    def write_matrix(self, position: int) -> Float[Tensor, "head r d"]:
        weight = self.weights.output_by_head(self.trace.values.dtype)
        return self.trace.out_norm.forward(weight, _only(position))


class FeedForward(Branch):
    def __init__(self, trace: MlpTrace, layer: int, *, carried: bool) -> None:
        self.trace = trace
        self.units = (Unit("mlp", layer),)
        self.width = trace.output.shape[1]
        self.reach = 1
        self.size = trace.weights.neurons.size
        self.carried = carried
        self._biases: dict[tuple[int, ...] | None, Tensor | None] = {}

    def values(self, x: Stream, at: At = EVERYWHERE) -> Inner:
        output = self.trace.gates.forward(self.trace.norm.forward(x, at), at)
        return self.trace.out_norm.forward(output, at).unsqueeze(-2)

    def values_transposed(self, g: Inner, at: At = EVERYWHERE) -> Stream:
        output = self.trace.out_norm.transpose(g.squeeze(-2), at)
        return self.trace.norm.transpose(self.trace.gates.transpose(output, at), at)

    def mix(self, values: Inner) -> Inner:
        return values

    def mix_transposed(self, g: Inner) -> Inner:
        return g

    def write(self, mixed: Inner, at: At = EVERYWHERE) -> Stream:
        return mixed.squeeze(-2)

    def write_transposed(self, g: Stream, at: At = EVERYWHERE) -> Inner:
        return g.unsqueeze(-2)

    def pattern(self, at: At = EVERYWHERE) -> Float[Tensor, "head dst src"]:
        positions = self._positions()
        return (positions[at, None] == positions).to(self.trace.output.dtype)[None]

    def real_values(self, at: At = EVERYWHERE) -> Float[Tensor, "pos head r"]:
        output, bias = self.trace.output[at], self.bias(at)
        return (output if bias is None else output - bias).unsqueeze(-2)

    def real_mixed(self, at: At = EVERYWHERE) -> Float[Tensor, "pos head r"]:
        return self.real_values(at)

    def real_outputs(self, at: At = EVERYWHERE) -> Float[Tensor, "head pos d"]:
        return self.real_values(at).transpose(0, 1)

    def bias(self, at: At) -> Float[Tensor, "#pos d"] | None:
        # Each position costs half of the MLP, so only those that are asked for are worked out.
        if None in self._biases:
            bias = self._biases[None]
            return bias if bias is None or len(bias) == 1 else bias[at]
        key = None if at is EVERYWHERE else tuple(self._positions()[at].tolist())
        if key not in self._biases:
            bias = self.trace.gates.bias(self.trace.weights.norm, at)
            self._biases[key] = _normed_bias(bias, self.trace.out_norm, at)
        return self._biases[key]

    def value_matrix(self, position: int) -> Float[Tensor, "d head r"]:
        at = _only(position)
        matrix = self.trace.norm.transpose(self.trace.gates.matrix(position).T, at).T
        return self.trace.out_norm.forward(matrix, at).unsqueeze(-2)

    def write_matrix(self, position: int) -> Float[Tensor, "head r d"]:
        return torch.diag(self.trace.output.new_ones(self.width))[None]

    def _positions(self) -> Int[Tensor, "pos"]:
        return torch.arange(len(self.trace.output), device=self.trace.output.device)


def _normed_bias(
    bias: Float[Tensor, "#pos d"] | None, out_norm: FrozenNorm, at: At
) -> Float[Tensor, "#pos d"] | None:
    if bias is not None:
        return out_norm.affine(bias, at)
    return None if out_norm.norm.bias is None else out_norm.norm.bias[None]


def _only(position: int) -> slice:
    return slice(position, position + 1)
