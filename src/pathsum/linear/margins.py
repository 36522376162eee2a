"""Why a head looked where it did.

A score is bilinear. With the keys held it is a linear target on the query's stream, and with the
query held, on the keys' streams. A softmax ignores a shift, so what is explained is the margin:
the score of one source less the mean score of the others, each weighted by its share of the
attention that remains. Under a softcap, these are the scores before the cap.

In a contrast, what is explained is the change in the log-odds of that attention. It is the sum of
two sides: the query's change against the mean keys, and the keys' change against the mean query.
"""

from dataclasses import replace
from functools import cached_property

import torch
from jaxtyping import Float, Int
from torch import Tensor

from pathsum.errors import PathsumError
from pathsum.linear.attention import ToHeads
from pathsum.linear.branches import Branch
from pathsum.linear.run import LinearRun
from pathsum.linear.secants import change, logsumexp_slopes, mean, secant
from pathsum.linear.targets import Attending, Target, exact
from pathsum.model.maps import At, Chain
from pathsum.model.positions import Tile
from pathsum.model.units import Unit

SIDES = {"Q": "query", "K": "key"}


class Margin:
    """One head, at the position `to`, looking at `source`, in the run's first prompt."""

    def __init__(self, run: LinearRun, head: Unit, to: int, source: int) -> None:
        self.run, self.head, self.to, self.source = run, head, to, source
        self.trace = run.rules.attention(head.layer)
        self.weights, self.prompt = self.trace.weights, _first_prompt(run)
        self.visible = self.trace.order.seen_from(to, self.weights.window)
        if head.number in dict(self.weights.given):
            raise PathsumError(f"{head} has a given pattern, so it has no scores to explain.")
        if source not in self.visible:
            raise PathsumError(
                f"{head} at position {to} cannot see position {source}. It reads positions "
                f"{self.visible[0]} to {to}."
            )
        if len(self.visible) == 1 and self.weights.sinks is None:
            raise PathsumError(
                f"At position {to}, {head} has only one source, so it has no choice to explain. "
                "Pick a later position."
            )
        row = Tile(slice(to, to + 1))
        raw = self.weights.softmax.scores(self.trace.queries, self.trace.keys, row)
        self.scores: Float[Tensor, "*runs pos"] = raw[..., self.prompt, head.number, 0, :]
        inputs = self.weights.softmax.inputs(self.trace.order, raw.clone(), row)
        self.inputs = inputs[..., self.prompt, head.number, 0, :]

    @property
    def attention(self) -> list[float]:
        """The weight that the head gives the source, in each run."""
        return attention_from(self.run, self.head, self.to)[:, self.source].tolist()

    @property
    def total(self) -> float:
        return float(self.scores @ self._mixture("K")) + sum(self.fixed_terms.values())

    @property
    def capped(self) -> float | None:
        capped = self.inputs.nan_to_num(neginf=0) @ self.coefficients
        return float(capped) if self.weights.softcap else None

    @cached_property
    def coefficients(self) -> Float[Tensor, "pos_and_sink"]:
        """One for the source, and for each other one its negative share. Any sink comes last."""
        others = self.inputs.clone()
        others[self.source] = -torch.inf
        coefficients = -others.softmax(0)
        coefficients[self.source] = 1
        return coefficients

    @cached_property
    def fixed_terms(self) -> dict[Unit, float]:
        """The parts of the margin that no query or key gives."""
        terms, mixture = {}, self._mixture("K")
        if self.weights.slopes:
            (back,) = self.trace.order.distances(Tile(slice(self.to, self.to + 1)), mixture.device)
            ahead = -back.to(mixture)
            terms[Unit("ALiBi")] = self.weights.slopes[self.head.number] * float(ahead @ mixture)
        if self.weights.sinks is not None:
            terms[Unit("sink")] = float(self.inputs[-1] * self.coefficients[-1])
        return terms

    def aimed(self, port: str) -> LinearRun:
        return self.run.aimed_within(self.target(port))

    def target(self, port: str) -> Target:
        """The margin as a linear function of the stream that the query or the keys read."""
        other = self._other(port)
        biases = sum(float(vector @ other) for vector in self._biases(port).values())
        constant = biases * self.weights.scale + sum(self.fixed_terms.values())
        return self._target(port, other, self.total, constant)

    def pairs(self) -> tuple[list[Unit], list[Unit], Float[Tensor, "query key"]]:
        """The margin by the query's last writer and the key's, less the fixed terms."""
        # Whatever the view, an MLP is one writer here, with its biases.
        run = self.run.viewed("source")
        queries, keys = (self._by_writer(run, port) for port in SIDES)
        products = torch.stack(list(queries.values())) @ torch.stack(list(keys.values())).T
        return list(queries), list(keys), products * self.weights.scale

    def _target(self, port: str, other: Tensor, total: float, constant: float) -> Target:
        run, rows = self.run, self._rows(port)
        shares = self._mixture(port)[run.alignment.index][rows, None] * self.weights.scale
        by_head = run.zeros(len(rows), self.weights.heads, self.weights.head_width)
        by_head[:, self.head.number] = shares * other
        reader = Chain(
            run.rules.norm(self.trace.norm_before(port)), run.rules.port(self.head.layer, port)
        )
        covectors = reader.transpose(by_head.flatten(-2), run.at(rows))
        head = self.head._replace(port=port)
        attending = Attending(head, self.to, self.source, self.capped, self.attention)
        totals, constants = run.target.totals.new_tensor([[total], [constant]])
        return Target(self._layer(port), rows, covectors[None], totals, constants, None, attending)

    def _by_writer(self, run: LinearRun, port: str) -> dict[Unit, Float[Tensor, "r"]]:
        at = run.at(self._rows(port))
        vectors: dict[Unit, Tensor] = {}
        layer = self._layer(port)
        for stage in (
            stage for stage in run.stages if stage.layer < layer and not stage.acts_on_stream
        ):
            carried = run.model.weights.carried(stage.layer, layer)
            for branch in stage.branches:
                read = self._read(port, _outputs(run, branch, at), at) * carried
                vectors |= zip(branch.units, read, strict=True)
            for source in stage.sources:
                if (written := source.vectors(at)) is not None:
                    vector = self._read(port, written, at) * carried
                    vectors[source.unit] = vector + vectors.get(source.unit, 0)
        return vectors | self._biases(port)

    def _read(
        self, port: str, written: Float[Tensor, "*batch read d"], at: At
    ) -> Float[Tensor, "*batch r"]:
        """The part of the query, or of the mixture of keys, that comes from these vectors."""
        linear, columns = self.weights.ports[port][0], self._columns(port)
        projected = written.new_zeros(*written.shape[:-1], linear.shape[1])
        reader = Chain(self.trace.norm_before(port), linear.columns(columns))
        projected[..., columns] = reader.forward(written, at)
        return self._mixed(port, self.trace.ports[port].held.forward(projected, at), at)

    def _biases(self, port: str) -> dict[Unit, Float[Tensor, "r"]]:
        """What a zero stream gives, and apart from that, what shortformer positions do."""
        at, parts = self.run.at(self._rows(port)), {}
        matrix = Chain(self.weights.ports[port][0], self.trace.ports[port].held)
        if (bias := Chain(self.trace.norm_before(port), matrix).offset(at)) is not None:
            parts["bias"] = bias.expand(len(self._rows(port)), -1)
        if self.weights.positions is not None:
            positions = self.weights.positions[self.trace.order.index][at.positions].to(self.scores)
            parts["position"] = matrix.forward(positions, at)
        return {
            Unit(f"{SIDES[port]} {name}"): self._mixed(port, wide, at)
            for name, wide in parts.items()
        }

    def _mixed(self, port: str, wide: Float[Tensor, "*batch read _"], at: At) -> Tensor:
        own = wide[..., None, self._columns(port)]
        turned = ToHeads(self.trace, port, self.run.alignment).turned(own, at)
        return self._mixture(port)[at.positions] @ turned.squeeze(-2)

    def _layer(self, port: str) -> int:
        return self.weights.layer_read(self.head.layer, port)

    def _columns(self, port: str) -> slice:
        head, width = self.head.number, self.weights.head_width
        first = (head if port == "Q" else head // self.weights.queries_per_key) * width
        return slice(first, first + width)

    def _other(self, port: str) -> Float[Tensor, "*runs r"]:
        """What one side is multiplied by: the mixture of keys, or the query."""
        if port == "Q":
            return self._mixture("K") @ self.trace.keys[..., self.prompt, self.head.number, :, :]
        return self.trace.queries[..., self.prompt, self.head.number, self.to, :]

    def _mixture(self, port: str) -> Float[Tensor, "pos"]:
        keys = self.coefficients[: self.scores.shape[-1]]
        if port == "K":
            return keys
        query = torch.zeros_like(keys)
        query[self.to] = 1
        return query

    def _rows(self, port: str) -> Int[Tensor, "read"]:
        read = self.visible if port == "K" else [self.to]
        positions = self.run.positions
        return self.run.index([positions.index(j) for j in read if j in positions])


class MarginChange(Margin):
    def __init__(self, run: LinearRun, head: Unit, to: int, source: int) -> None:
        super().__init__(run, head, to, source)
        run.alignment.row(head, to)  # refuses a position at which both runs are the same

    @property
    def capped(self) -> None:
        return None

    @cached_property
    def coefficients(self) -> Float[Tensor, "pos_and_sink"]:
        others = self.inputs.clone()
        others[:, self.source] = -torch.inf
        coefficients = -logsumexp_slopes(others)
        coefficients[self.source] = 1
        if self.weights.softcap:
            coefficients[: self.scores.shape[-1]] *= secant(
                self.weights.softmax.capped, self.scores
            )
        return coefficients

    def target(self, port: str) -> Target:
        other, own = mean(self._other(port)), self._other("K" if port == "Q" else "Q")
        ends = exact(own) @ exact(other) * self.weights.scale
        return replace(self._target(port, other, float(change(ends)), 0.0), ends=ends[:, None])


def attention_from(run: LinearRun, head: Unit, to: int) -> Float[Tensor, "run src"]:
    """A head's measured weights on every position, in the run's first prompt."""
    at = run.at(slice(to, to + 1))
    return run.by_run(lambda trace: trace.attention(head.layer).pattern_rows(at))[:, head.number, 0]


def strongest_source(run: LinearRun, head: Unit, to: int) -> int:
    """On the prompt, and other than BOS if there is another."""
    on_prompt = attention_from(run, head, to)[0, : to + 1]
    first = 1 if run.case.has_bos and to > 0 else 0
    return first + int(on_prompt[first:].argmax())


def _first_prompt(run: LinearRun) -> int:
    """Its place in the trace, which may hold a whole batch."""
    return run.prompts.start or 0


def _outputs(run: LinearRun, branch: Branch, at: At) -> Float[Tensor, "head read d"]:
    """What each head of a layer added to the stream, less the bias."""
    trace, mixed = run.trace.mixers[branch.units.layer], run.measured[branch].mixed(at)
    return trace.weights.head_outputs(mixed, trace.out_norm, at).transpose(0, 1)
