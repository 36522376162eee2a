"""One MLP: its weights, and the linear map that it is once its gates are held.

Every activation here is act(z) = gate(z) * z, with the gate in closed form. A plain neuron is
then linear in z. A gated neuron, gate(g) * g * u, is split half through g and half through u.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn import functional

from pathsum.model.linear import NO_NORM, FrozenNorm, Linear, Norm, Product, clamp_gate
from pathsum.model.maps import EVERYWHERE, At, Chain, Deferred, Map, Scale


@dataclass(frozen=True)
class Activation:
    """The function and its gate are written separately, so that `error` checks one by the other."""

    name: str
    function: Callable[[Tensor], Tensor]
    gate: Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class CappedSwish(Activation):
    slope: float
    cap: float


def _tanh_gate(z: Float[Tensor, "*batch"]) -> Float[Tensor, "*batch"]:
    return z.square().mul_(0.044715).add_(1).mul_(z).mul_(2 * math.sqrt(2 / math.pi)).sigmoid_()


def capped_swish(slope: float, cap: float) -> CappedSwish:
    def function(z: Tensor) -> Tensor:
        return functional.silu(slope * z.clamp(max=cap)) / slope

    def gate(z: Tensor) -> Tensor:
        return torch.sigmoid(slope * z.clamp(max=cap)) * clamp_gate(z, cap)

    return CappedSwish("capped SiLU", function, gate, slope, cap)


GELU = Activation("GELU", functional.gelu, torch.special.ndtr)
GELU_TANH = Activation("tanh GELU", partial(functional.gelu, approximate="tanh"), _tanh_gate)
RELU = Activation("ReLU", functional.relu, lambda z: (z > 0).to(z.dtype))
SILU = Activation("SiLU", functional.silu, torch.sigmoid)
SOLU = Activation("SoLU", lambda z: z * z.softmax(-1), lambda z: z.softmax(-1))


@dataclass(frozen=True, eq=False)
class Neurons:
    """One input matrix makes plain neurons. Two, the gate's and then the other, make gated ones.

    With `limit`, a gated neuron's u is clamped to that size and then has one added to it. Neurons that
    are gated `per_layer` have one matrix, and their u is the token's embedding for this layer.
    """

    inputs: tuple[Linear, ...]
    output: Linear
    activation: Activation
    inner_norm: Norm = NO_NORM
    limit: float | None = None
    per_layer: bool = False

    @property
    def size(self) -> int:
        """How many weights one position passes through."""
        return (len(self.inputs) + 1) * self.output.size

    @property
    def count(self) -> int:
        return self.output.shape[0]

    @property
    def description(self) -> str:
        if self.per_layer:
            return f"{self.count:,} neurons that gate a per-layer embedding"
        kind = "gated" if len(self.inputs) == 2 else "plain"
        return f"{self.count:,} {kind} {self.activation.name} neurons"

    def multiplier(self, u: Float[Tensor, "*rows neuron"]) -> Float[Tensor, "*rows neuron"]:
        """What a gated neuron's activation is multiplied by."""
        return u if self.limit is None else u.clamp(-self.limit, self.limit) + 1

    def activated(self, preactivations: Sequence[Tensor]) -> Float[Tensor, "*rows neuron"]:
        first, *others = preactivations
        hidden = self.activation.function(first)
        for u in others:
            hidden = hidden * self.multiplier(u)
        return hidden

    def activate(
        self,
        x: Float[Tensor, "*rows d"],
        product: Product = Linear.affine,
        per_layer: Tensor | None = None,
    ) -> tuple[Float[Tensor, "*#rows neuron"], "NeuronsTrace"]:
        """The activations, which are what the output matrix reads: after any inner norm."""
        preactivations = tuple(product(linear, x) for linear in self.inputs)
        if self.per_layer:
            assert per_layer is not None
            preactivations = tuple(torch.broadcast_tensors(*preactivations, per_layer))
        hidden, inner_norm = self.inner_norm.apply(self.activated(preactivations))
        return hidden, NeuronsTrace(self, preactivations, inner_norm)

    def fire(self, x: Float[Tensor, "*rows d"]) -> tuple[Float[Tensor, "*rows d"], "NeuronsTrace"]:
        hidden, trace = self.activate(x)
        return self.output.affine(hidden), trace


@dataclass(frozen=True, eq=False)
class NeuronsTrace:
    weights: Neurons
    preactivations: tuple[Float[Tensor, "*rows neuron"], ...]
    inner_norm: FrozenNorm

    def activations(self) -> Float[Tensor, "*rows neuron"]:
        """Worked out again when asked for, as keeping them would add much to a run's memory."""
        return self.inner_norm.affine(self.weights.activated(self.preactivations))

    @cached_property
    def slopes(self) -> Deferred:
        # They do not refer back to this trace, so that it is freed as soon as it is dropped.
        find = partial(_held_slopes, self.weights, self.preactivations)
        return Deferred(find, self.preactivations[0].shape[-2])

    @cached_property
    def gated(self) -> Map:
        """From the normed stream to the activations, with the gates held at this run's values."""
        return Chain(Gates(self.weights, self.slopes), self.inner_norm)

    @property
    def held(self) -> Map:
        """The same, and on through the output matrix."""
        return Chain(self.gated, self.weights.output)


def _held_slopes(weights: Neurons, inputs: tuple[Tensor, ...], at: At) -> tuple[Tensor, ...]:
    g = inputs[0][at]
    gate = weights.activation.gate(g)
    if len(inputs) == 1:
        return (gate,)
    u, half = inputs[1][at], gate / 2
    if weights.limit is None:
        return half * u, half * g
    return half * weights.multiplier(u), half * g * clamp_gate(u.abs(), weights.limit), half * g


@dataclass(frozen=True, eq=False)
class Gates(Map):
    """From the stream to the neurons: each input matrix's output times a slope, added up.

    A third slope, if there is one, is a bias.
    """

    weights: Neurons
    slopes: Deferred

    @property
    def size(self) -> int:
        return sum(linear.size for linear in self.weights.inputs)

    def forward(self, x: Float[Tensor, "*rows d"], at: At = EVERYWHERE) -> Tensor:
        return self._sloped([linear.forward(x) for linear in self.weights.inputs], self.slopes[at])

    def transpose(self, g: Float[Tensor, "*rows neuron"], at: At = EVERYWHERE) -> Tensor:
        pairs = zip(self.weights.inputs, self.slopes[at], strict=False)
        first, *others = (linear.transpose(g * slope) for linear, slope in pairs)
        return sum(others, first)

    def offset(self, at: At = EVERYWHERE) -> Tensor | None:
        inputs = self.weights.inputs
        if self.weights.limit is None and all(linear.bias is None for linear in inputs):
            return None
        return self.affine(self.slopes[at][0].new_zeros(inputs[0].shape[0]), at)

    def affine(self, x: Float[Tensor, "*rows d"], at: At = EVERYWHERE) -> Tensor:
        slopes = self.slopes[at]
        hidden = self._sloped([linear.affine(x) for linear in self.weights.inputs], slopes)
        return hidden + slopes[2] if len(slopes) == 3 else hidden

    def matrix(self, at: At, identity: Float[Tensor, "d d"]) -> Float[Tensor, "d neuron"]:
        return self._sloped(
            [each.dense(identity.dtype) for each in self.weights.inputs], self.slopes[at]
        )

    def _sloped(self, inputs: list[Tensor], slopes: tuple[Tensor, ...]) -> Tensor:
        hidden = inputs[0] * slopes[0]
        return hidden if len(inputs) == 1 else hidden.addcmul_(inputs[1], slopes[1])


@dataclass(frozen=True, eq=False)
class Experts:
    """With `shared_gate`, the last expert is not routed. It serves every row, by that gate.

    With `router_norm`, the router reads the stream by that norm, and not by the experts' own.
    """

    router: Linear
    experts: tuple[Neurons, ...]
    chosen: int
    renormalise: bool
    shared_gate: Linear | None = None
    router_norm: Norm | None = None
    scales: Float[Tensor, "expert"] | None = None  # on the shares

    @property
    def size(self) -> int:
        """How many weights one position passes through."""
        shared = self.experts[-1].size if self.shared_gate else 0
        return self.chosen * self.experts[0].size + shared

    @property
    def description(self) -> str:
        count = self.router.shape[1]
        routed = f"{self.chosen} of {count} experts, each {self.experts[0].description}"
        if self.shared_gate is None:
            return routed
        return f"{routed}, and a shared one of {self.experts[-1].description}"

    def route(
        self, x: Float[Tensor, "*rows d"]
    ) -> tuple[Bool[Tensor, "*rows expert"], Float[Tensor, "*rows expert"]]:
        """The experts that each row is sent to, and their shares. The others have none."""
        chances = self.router.affine(x).softmax(-1)
        sent = torch.zeros_like(chances, dtype=torch.bool)
        sent.scatter_(-1, chances.topk(self.chosen).indices, True)
        shares = chances * sent
        if self.renormalise:
            shares = shares / shares.sum(-1, keepdim=True)
        if self.scales is not None:
            shares = shares * self.scales
        if self.shared_gate:
            share = self.shared_gate.affine(x).sigmoid()
            sent = torch.cat([sent, torch.ones_like(share, dtype=torch.bool)], -1)
            shares = torch.cat([shares, share], -1)
        return sent, shares

    def fire(
        self, x: Float[Tensor, "*rows d"], stream: Float[Tensor, "*rows d"]
    ) -> tuple[Float[Tensor, "*rows d"], "ExpertsTrace"]:
        sent, shares = self.route(self.router_norm.apply(stream)[0] if self.router_norm else x)
        output, routes = torch.zeros_like(x), []
        for expert, served in busy_experts(sent):
            written, trace = self.experts[expert].fire(x[served][None])
            share = shares[..., expert, None][served][None]
            output = output.index_put((served,), (written * share)[0], accumulate=True)
            routes.append(ExpertRoute.of(Chain(trace.held, Scale(share)), served))
        return output, ExpertsTrace(Routed(self, routes), sent, shares)


def busy_experts(sent: Bool[Tensor, "*rows expert"]) -> Iterator[tuple[int, Bool[Tensor, "*rows"]]]:
    """Each expert that serves any rows, with those rows."""
    for expert in sent.flatten(0, -2).any(0).nonzero()[:, 0].tolist():
        yield expert, sent[..., expert]


class ExpertRoute(NamedTuple):
    """An expert's map treats the rows that it served as one prompt. `slots` finds them, or is -1."""

    map: Map
    slots: Int[Tensor, "prompt pos"]

    @classmethod
    def of(cls, expert: Map, served: Bool[Tensor, "*batch pos"]) -> "ExpertRoute":
        counted = served.flatten().cumsum(0).view(served.shape) - 1
        return cls(expert, counted.where(served, -1))


@dataclass(frozen=True, eq=False)
class Routed(Map):
    """The sum of the maps of the experts that each row was sent to."""

    weights: Experts
    routes: list[ExpertRoute]

    @property
    def size(self) -> int:
        return self.weights.size

    def forward(self, x: Tensor, at: At = EVERYWHERE) -> Tensor:
        return self._summed(lambda expert: expert.forward, x, at)

    def transpose(self, g: Tensor, at: At = EVERYWHERE) -> Tensor:
        return self._summed(lambda expert: expert.transpose, g, at)

    def affine(self, x: Tensor, at: At = EVERYWHERE) -> Tensor:
        return self._summed(lambda expert: expert.affine, x, at)

    def offset(self, at: At = EVERYWHERE) -> Tensor | None:
        # The experts are alike, so the first one served says whether they have biases.
        first = self.routes[0].map.offset(At(0, slice(1)))
        return None if first is None else self.affine(first.new_zeros(first.shape[-1]), at)

    def matrix(self, at: At, identity: Tensor) -> Tensor:
        served = [route for route in self.routes if route.slots[at] >= 0]
        first, *others = (each.map.matrix(At(0, each.slots[at]), identity) for each in served)
        return sum(others, first)

    def _summed(
        self, method: Callable[[Map], Callable[[Tensor, At], Tensor]], x: Tensor, at: At
    ) -> Tensor:
        rows = self.routes[0].slots[at].shape
        x = x.expand(torch.broadcast_shapes(x.shape, (*rows, 1)))
        total = x.new_zeros(x.shape)
        for expert, slots in self.routes:
            served = slots[at] >= 0
            if served.any():
                total[..., served, :] += method(expert)(x[..., served, :], At(0, slots[at][served]))
        return total


class ExpertsTrace(NamedTuple):
    held: Routed
    sent: Bool[Tensor, "*rows expert"]
    shares: Float[Tensor, "*rows expert"]
