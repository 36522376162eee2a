"""Why a head looked where it did.

A score is bilinear. With the keys held it is a linear target on the query's stream, and with the
query held, on the keys' streams. A softmax ignores a shift, so what is explained is the margin:
the score of one source less the mean score of the others, each weighted by its share of the
attention that remains. Under a softcap, these are the scores before the cap.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Float, Int
from torch import Tensor

from pathsum.errors import PathsumError
from pathsum.frozen.run import FrozenRun
from pathsum.frozen.targets import Target
from pathsum.frozen.units import Unit
from pathsum.model.attention import AttentionTrace

QUERY, KEY = 0, 1
SIDES = ("query", "key")


@dataclass(frozen=True, eq=False)
class Look:
    """One head, at the position `to`, looking at `source`."""

    trace: AttentionTrace
    head: Unit
    to: int
    source: int

    def __post_init__(self) -> None:
        if self.head.head in dict(self.trace.weights.given):
            raise PathsumError(f"{self.head} has a given pattern, so it has no scores to explain.")
        visible = self._visible
        if self.source not in visible:
            raise PathsumError(
                f"{self.head} at position {self.to} cannot see position {self.source}. It reads "
                f"positions {visible[0]} to {visible[-1]}."
            )
        if len(visible) == 1 and self.trace.weights.sinks is None:
            raise PathsumError(
                f"At position {self.to}, {self.head} has only one source, so it has no choice to "
                "explain. Pick a later position."
            )

    @property
    def weight(self) -> float:
        return float(self.trace.pattern[self.head.head, self.to, self.source])

    @property
    def margin(self) -> float:
        return float(self._scores @ self.contrast[:-1]) + sum(self.fixed_terms.values())

    @property
    def capped_margin(self) -> float:
        return float(self._softmax_inputs.nan_to_num(neginf=0) @ self.contrast)

    @cached_property
    def contrast(self) -> Float[Tensor, "pos_and_sink"]:
        """One for the source, and for each other one its negative share. The sink comes last."""
        others = self._softmax_inputs.clone()
        others[self.source] = -torch.inf
        contrast = -others.softmax(0)
        contrast[self.source] = 1
        return contrast

    @cached_property
    def fixed_terms(self) -> dict[str, float]:
        """The parts of the margin that no query or key gives."""
        weights, terms = self.trace.weights, {}
        if weights.slopes:
            terms["ALiBi"] = float(self._alibi @ self.contrast[:-1])
        if weights.sinks is not None:
            terms["sink"] = float(weights.sinks[self.head.head] * self.contrast[-1])
        return terms

    def target(self, side: int) -> Target:
        """The margin as a linear function of the stream that one side reads."""
        trace, weights, at = self.trace, self.trace.weights, self._positions(side)
        other = self._real(1 - side)
        worth = self._mixture(side)[:, None] * other * weights.scale
        by_head = torch.zeros_like(trace.values)
        by_head[:, self.head.head] = (
            weights.rotary.turn(worth, back=True) if weights.rotary else worth
        )
        wide = weights.by_head_transposed(by_head[at]) if side == KEY else by_head[at].flatten(-2)
        shaped = trace.shapings[side].transpose(wide, at)
        covectors = trace.norm.transpose((weights.query, weights.key)[side].transpose(shaped), at)
        biases = sum(float(vector @ other) for vector in self._biases(side).values())
        constant = biases * weights.scale + sum(self.fixed_terms.values())
        return Target(self.head.layer, at, covectors, self.margin, constant)

    def pairs(self, run: FrozenRun) -> tuple[list[str], list[str], Float[Tensor, "query key"]]:
        """The margin by the query's last writer and the key's, less the fixed terms."""
        queries, keys = (self._by_writer(run, side) for side in (QUERY, KEY))
        products = torch.stack(list(queries.values())) @ torch.stack(list(keys.values())).T
        return list(queries), list(keys), products * self.trace.weights.scale

    def _by_writer(self, run: FrozenRun, side: int) -> dict[str, Float[Tensor, "r"]]:
        at = self._positions(side)
        vectors: dict[str, Tensor] = {}
        for stage in (stage for stage in run.stages if stage.layer < self.head.layer):
            for branch in stage.branches:
                read = self._read(side, branch.real_outputs(at))
                vectors |= zip(map(str, branch.units), read, strict=True)
            for source in stage.sources:
                if (written := source.vectors(at)) is not None:
                    name, vector = str(source.unit), self._read(side, written.expand(len(at), -1))
                    vectors[name] = vectors[name] + vector if name in vectors else vector
        return vectors | self._biases(side)

    def _read(
        self, side: int, written: Float[Tensor, "*batch read d"]
    ) -> Float[Tensor, "*batch r"]:
        """The part of the query, or of the contrast of keys, that comes from these vectors."""
        weights, at = self.trace.weights, self._positions(side)
        linear = (weights.query, weights.key)[side]
        first = self.head.head // (weights.group if side else 1) * weights.head_width
        columns = slice(first, first + weights.head_width)
        projected = written.new_zeros(*written.shape[:-1], linear.weight.shape[1])
        projected[..., columns] = linear.columns(columns).forward(
            self.trace.norm.forward(written, at)
        )
        inner = written.new_zeros(*written.shape[:-2], len(self.trace.values), weights.head_width)
        inner[..., at, :] = self.trace.shapings[side].forward(projected, at)[..., columns]
        return self._mixed(side, inner)

    def _biases(self, side: int) -> dict[str, Float[Tensor, "r"]]:
        """What a zero stream gives, and apart from that, what shortformer positions do."""
        trace, weights = self.trace, self.trace.weights
        linear, shaping = (weights.query, weights.key)[side], trace.shapings[side]
        offset, length, biases = linear.offset(weights.norm), len(trace.values), {}
        if offset is not None or shaping.norm.norm.bias is not None:
            offset = trace.values.new_zeros(linear.weight.shape[1]) if offset is None else offset
            biases[f"{SIDES[side]} bias"] = shaping.affine(offset.expand(length, -1))
        if weights.positions is not None:
            located = linear.forward(weights.positions[:length].to(trace.values.dtype))
            biases[f"{SIDES[side]} position"] = shaping.forward(located)
        return {
            name: self._mixed(side, weights.by_head(wide)[:, self.head.head])
            for name, wide in biases.items()
        }

    def _mixed(self, side: int, inner: Float[Tensor, "*batch pos r"]) -> Float[Tensor, "*batch r"]:
        rotary = self.trace.weights.rotary
        return self._mixture(side) @ (rotary.turn(inner) if rotary else inner)

    def _real(self, side: int) -> Float[Tensor, "r"]:
        return self._mixture(side) @ (self.trace.queries, self.trace.keys)[side][self.head.head]

    def _mixture(self, side: int) -> Float[Tensor, "pos"]:
        if side == KEY:
            return self.contrast[:-1]
        mixture = torch.zeros_like(self.contrast[:-1])
        mixture[self.to] = 1
        return mixture

    def _positions(self, side: int) -> Int[Tensor, "read"]:
        return torch.tensor(self._visible if side else [self.to], device=self.trace.values.device)

    @property
    def _visible(self) -> range:
        return range(max(0, self.to + 1 - (self.trace.weights.window or self.to + 1)), self.to + 1)

    @cached_property
    def _scores(self) -> Float[Tensor, "pos"]:
        query, keys = self.trace.queries[self.head.head, self.to], self.trace.keys[self.head.head]
        return keys @ query * self.trace.weights.scale

    @property
    def _alibi(self) -> Float[Tensor, "pos"]:
        slopes = self.trace.weights.slopes
        offsets = torch.arange(len(self._scores), device=self._scores.device) - self.to
        return offsets.to(self._scores.dtype) * (slopes[self.head.head] if slopes else 0)

    @cached_property
    def _softmax_inputs(self) -> Float[Tensor, "pos_and_sink"]:
        weights, seen = self.trace.weights, slice(self._visible.start, self._visible.stop)
        cap = weights.softcap
        inputs = self._scores.new_full((len(self._scores) + 1,), -torch.inf)
        capped = (self._scores / cap).tanh() * cap if cap else self._scores
        inputs[seen] = (capped + self._alibi)[seen]
        if weights.sinks is not None:
            inputs[-1] = weights.sinks[self.head.head]
        return inputs


def strongest_source(trace: AttentionTrace, head: Unit, to: int, *, skip_first: bool) -> int:
    first = int(skip_first and to > 0)
    return first + int(trace.pattern[head.head, to, first : to + 1].argmax())
