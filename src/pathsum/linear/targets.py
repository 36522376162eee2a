"""The number that is explained: anything that is linear in the run's stream.

A named metric changes by a weighted sum of the logits' changes, by the softmax's secant. So it is a
direction in the final stream at each position read, like any other target. A contrast has two sets of
logits. A frozen run has only one, and takes the secant from logits that are all zero.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from pathsum.errors import PathsumError
from pathsum.linear.secants import change, logarithmic_mean, logsumexp_slopes, secant
from pathsum.linear.stages import Moment, Phase, Rules, Source, Stage
from pathsum.linear.weights import Weights
from pathsum.model.cases import Answer, Case
from pathsum.model.forward import EndTrace, Trace
from pathsum.model.loading import Loaded
from pathsum.model.maps import At
from pathsum.model.transformer import Transformer
from pathsum.model.units import WEIGHTS, Node, Unit

OF_PROBABILITIES = ("logprob", "prob")

Reads = Sequence[list[int]]  # as many positions for each prompt


def reads_of(cases: Sequence[Case]) -> Reads:
    return [case.reads for case in cases]


def at_reads(
    x: Float[Tensor, "*batch prompt pos n"], reads: Reads
) -> Float[Tensor, "*batch prompt read n"]:
    prompts = torch.arange(len(reads), device=x.device)[:, None]
    return x[..., prompts, torch.tensor(reads, device=x.device), :]


class Attending(NamedTuple):
    """The attention that a target explains: a head's port, at `to`, looking at `source`."""

    head: Unit
    to: int
    source: int
    capped: float | None  # the margin after a softcap
    weights: list[float]  # that attention, in each run


@dataclass(frozen=True, eq=False)
class Target:
    """constant + the sum of covector . stream over some rows, as the stream enters a layer.

    `totals` are its values in the forward pass. They and the constants are in float64 on the CPU.
    """

    layer: int
    rows: Int[Tensor, "read"]
    covectors: Float[Tensor, "prompt read d"]
    totals: Float[Tensor, "prompt"]
    constants: Float[Tensor, "prompt"]
    ends: Float[Tensor, "2 prompt"] | None = None  # In a contrast, the total is their difference.
    attending: Attending | None = None
    firing: Node | None = None  # a neuron or a feature, if that is what is explained
    phase: Phase = Phase.HEADS  # the first that the target does not see, within its layer
    own_weights: Stage | None = None  # a change in the weights that read the stream for it

    @property
    def moment(self) -> Moment:
        return Moment(self.layer, self.phase)

    def of_stream(self, stream: Float[Tensor, "prompt pos d"]) -> Float[Tensor, "prompt"]:
        """What a stream adds to the target."""
        return exact(stream[:, self.rows] * self.covectors).sum((1, 2))

    def unexplained(self, rules: Rules) -> Float[Tensor, "prompt"]:
        """What the change in the stream leaves of the total."""
        in_mlp = self.phase > Phase.MIDDLE
        stream = rules.trace.mlps[self.layer].stream if in_mlp else rules.trace.stream(self.layer)
        return self.totals - self.of_stream(rules.explained(stream))

    def of(self, prompts: slice, reads: list[int]) -> "Target":
        ends = None if self.ends is None else self.ends[:, prompts]
        return replace(
            self,
            rows=self.rows[reads],
            covectors=self.covectors[prompts][:, reads],
            totals=self.totals[prompts],
            constants=self.constants[prompts],
            ends=ends,
        )


@dataclass(frozen=True, eq=False)
class Readout:
    """Each prompt's direction . stream + offset at its one position, in float64 on the CPU.

    It is read after the final norm, or else as the stream enters `layer`. Under the logit `lens`
    it is both: that stream goes through the final norm. `tokens` are each prompt's target, with the
    model's prediction where none was given.
    """

    positions: Reads
    layer: int | None
    tokens: list[tuple[int, ...]]
    directions: Float[Tensor, "prompt d"]
    offsets: Float[Tensor, "prompt"]
    lens: bool

    def end(self, trace: Trace) -> EndTrace | None:
        """The final norm's work on the stream that is read, unless that is read bare."""
        if self.layer is None:
            return trace.end
        if not self.lens:
            return None
        stream = trace.stream(self.layer)
        normed, norm = trace.weights.final_norm.apply(stream)
        return EndTrace(stream, norm, normed)

    def stream(self, trace: Trace) -> Float[Tensor, "*runs prompt pos d"]:
        end = self.end(trace)
        return end.output if end else trace.stream(self.layer or 0)

    def measure(
        self, stream: Float[Tensor, "*batch prompt pos d"]
    ) -> Float[Tensor, "*batch prompt"]:
        return (exact(at_reads(stream, self.positions)[..., 0, :]) * self.directions).sum(
            -1
        ) + self.offsets

    def covectors(
        self, rules: Rules, reads: Reads, directions: Float[Tensor, "prompt read d"]
    ) -> tuple[int, Int[Tensor, "row"], Float[Tensor, "prompt row d"]]:
        """The layer and the rows where the stream is read, and the directions as it sees them.

        They are zero at a row where only other prompts are read.
        """
        weights, positions = rules.trace.weights, list(dict.fromkeys(chain(*reads)))
        if any(own != positions for own in reads):
            places = torch.tensor(
                [list(map(positions.index, own)) for own in reads], device=directions.device
            )
            zeros = directions.new_zeros(len(reads), len(positions), weights.width)
            directions = zeros.scatter_(1, places[..., None].expand_as(directions), directions)
        rows = torch.tensor(list(map(rules.positions.index, positions)), device=weights.device)
        covectors = directions.to(weights.dtype).to(weights.device)
        if end := self.end(rules.trace):
            covectors = rules.norm(end.norm).transpose(covectors, At(positions=rows))
        return len(weights.blocks) if self.layer is None else self.layer, rows, covectors

    def frozen_target(self, rules: Rules) -> Target:
        constants, bias = self.offsets, rules.trace.weights.final_norm.bias
        if (self.layer is None or self.lens) and bias is not None:
            constants = constants + self.directions @ exact(bias)
        covectors = self.covectors(rules, self.positions, self.directions[:, None])
        return Target(*covectors, self.measure(self.stream(rules.trace)), constants)


def readout_of(
    model: Loaded, cases: Sequence[Case], normed: Float[Tensor, "prompt pos d"]
) -> Readout:
    """The cases' targets. The final normed stream gives the predictions, where they are needed."""
    weights, positions, layer = model.weights, [[case.position] for case in cases], cases[0].layer
    tokens = [case.target for case in cases]
    if any(not case.target and case.direction is None for case in cases):
        logits = weights.logits(at_reads(normed, positions)[:, 0])
        predictions = logits[:, : model.vocabulary.size].argmax(-1).tolist()
        tokens = [given or (best,) for given, best in zip(tokens, predictions, strict=True)]
    named = [
        token for case, own in zip(cases, tokens, strict=True) for token in (*own, *case.versus)
    ]
    logits_of = _Unembedding(weights, named)
    found = [logits_of.target(case, own) for case, own in zip(cases, tokens, strict=True)]
    directions = torch.stack([direction for direction, _ in found])
    offsets = directions.new_tensor([offset for _, offset in found])
    lens = layer is not None and cases[0].direction is None
    return Readout(positions, layer, tokens, directions, offsets, lens)


class _Unembedding:
    """The columns and biases of some tokens, brought to the CPU together."""

    def __init__(self, weights: Transformer, tokens: Sequence[int]) -> None:
        distinct, bias = sorted(set(tokens)), weights.unembed.bias
        self.weights, self.places = weights, {token: n for n, token in enumerate(distinct)}
        self.columns = exact(weights.unembed.columns(distinct).dense(weights.dtype))
        self.bias = None if bias is None else exact(bias)

    def target(self, case: Case, tokens: Sequence[int]) -> tuple[Float[Tensor, "d"], float]:
        """The mean logit of `tokens`, less that of the versus, or else of all rows unless raw.

        A weighted target is the weighted sum of its tokens' own targets.
        """
        if case.direction is not None:
            return exact(case.direction), 0.0
        direction, offset = self._summed(tokens, case.weights)
        if case.versus:
            other, other_offset = self._summed(case.versus)
            return direction - other, offset - other_offset
        if case.raw:
            return direction, offset
        mean_bias = 0.0 if self.bias is None else float(self.bias.mean())
        share = sum(case.weights) if case.weights else 1.0
        return direction - share * self.weights.mean_unembed, offset - share * mean_bias

    def _summed(self, tokens: Sequence[int], shares: Sequence[float] = ()) -> tuple[Tensor, float]:
        """With no shares, the mean."""
        each = self.columns.new_tensor(shares or [1 / len(tokens)] * len(tokens))
        direction = self.columns[:, [self.places[token] for token in tokens]] @ each
        return direction, 0.0 if self.bias is None else float(self.bias[list(tokens)] @ each)


def exact(x: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    # A target is often a small difference of large logits. Not every device has float64.
    return x.cpu().double()


Logits = Float[Tensor, "2 read vocab"]
_TOKENS_IN_A_SUM = 512


def frozen_target(rules: Rules, cases: Sequence[Case], readout: Readout) -> Target:
    """An experiment may have a metric that no frozen run can. Its target is then the logit."""
    if cases[0].metric not in OF_PROBABILITIES and not cases[0].stretch:
        return readout.frozen_target(rules)
    logits = uncapped_logits(rules, cases, readout)
    ends, slopes = _between(rules, cases, readout, from_zero(logits))
    weights = rules.trace.weights
    directions = _in_the_stream(weights, slopes)
    biases = slopes.new_zeros(len(cases))
    if weights.unembed.bias is not None:
        biases += (slopes @ weights.unembed.bias.nan_to_num(neginf=0)).sum(-1)
    if weights.final_norm.bias is not None:
        biases += (directions @ weights.final_norm.bias).sum(-1)
    covectors = readout.covectors(rules, reads_of(cases), directions)
    return Target(*covectors, ends[0], ends[1] + biases.cpu())


def contrast_target(rules: Rules, cases: Sequence[Case], readout: Readout) -> Target:
    if _is_linear(rules, cases[0]):
        return uncapped_target(rules, readout)
    return secant_target(rules, cases, readout, uncapped_logits(rules, cases, readout))


def weights_target(rules: Weights, cases: Sequence[Case], own: Readout, other: Readout) -> Target:
    """Between two models, each of which has its own final norm and unembedding."""
    if _is_linear(rules, cases[0]):
        sides = zip((own, other), rules.runs.sides, strict=True)
        ends = torch.stack([readout.measure(readout.stream(side)) for readout, side in sides])
        directions = (own.directions + other.directions)[:, None] / 2
        covectors = own.covectors(rules, own.positions, directions)
        target = Target(*covectors, change(ends), torch.zeros_like(ends[0]), ends)
    else:
        target = contrast_target(rules, cases, own)
    if not rules.ends_differ or own.end(rules.trace) is None:
        return target
    # Their change is no vector in the stream. It stands there as the shortest that is worth as much.
    g = exact(target.covectors)
    size = g.square().sum((1, 2)).clamp(min=torch.finfo(g.dtype).tiny)
    vectors = target.covectors.new_zeros(len(cases), len(rules.positions), g.shape[-1])
    vectors[:, target.rows] = (g * (target.unexplained(rules) / size)[:, None, None]).to(vectors)
    return replace(target, own_weights=Stage(target.layer, sources=(Source.of(WEIGHTS, vectors),)))


def _is_linear(rules: Rules, case: Case) -> bool:
    """Whether the target is a direction in the normed stream."""
    return case.direction is not None or (
        case.metric == "logit" and not case.stretch and not rules.trace.weights.softcap
    )


def uncapped_target(rules: Rules, readout: Readout) -> Target:
    """The change in a direction, or in logits before any softcap."""
    ends = readout.measure(readout.stream(rules.trace))
    covectors = readout.covectors(rules, readout.positions, readout.directions[:, None])
    return Target(*covectors, change(ends), torch.zeros_like(ends[0]), ends)


def secant_target(
    rules: Rules,
    cases: Sequence[Case],
    readout: Readout,
    uncapped: Float[Tensor, "2 prompt read vocab"],
) -> Target:
    """The change in the metric between two sets of logits."""
    ends, slopes = _between(rules, cases, readout, uncapped)
    directions = _in_the_stream(rules.trace.weights, slopes)
    covectors = readout.covectors(rules, reads_of(cases), directions)
    return Target(*covectors, change(ends), torch.zeros_like(ends[0]), ends)


def _in_the_stream(
    weights: Transformer, slopes: Float[Tensor, "prompt read vocab"]
) -> Float[Tensor, "prompt read d"]:
    """In one long sum, the many unlikely tokens would each be lost in rounding."""
    directions = slopes.new_zeros(*slopes.shape[:-1], weights.width)
    for first in range(0, slopes.shape[-1], _TOKENS_IN_A_SUM):
        some = slice(first, first + _TOKENS_IN_A_SUM)
        directions += weights.unembed.columns(some).transpose(slopes[..., some])
    return directions


def uncapped_logits(
    rules: Rules, cases: Sequence[Case], readout: Readout
) -> Float[Tensor, "*runs prompt read vocab"]:
    return rules.runs.measure(
        lambda trace: trace.weights.unembed.affine(at_reads(readout.stream(trace), reads_of(cases)))
    )


def from_zero(logits: Float[Tensor, "*shape"]) -> Float[Tensor, "2 *shape"]:
    """Beside logits of zero. No secant reaches a token that is ruled out, so it stays ruled out."""
    return torch.stack([logits, logits.where(logits.isinf(), 0)])


def _between(
    rules: Rules,
    cases: Sequence[Case],
    readout: Readout,
    uncapped: Float[Tensor, "2 prompt read vocab"],
) -> tuple[Float[Tensor, "2 prompt"], Float[Tensor, "prompt read vocab"]]:
    """The metric at both ends, and the weights that take the logits' change to its change."""
    weights, ends, slopes = rules.trace.weights, [], []
    each = weights.capped(uncapped).cpu().unbind(1)
    for case, target, logits in zip(cases, readout.tokens, each, strict=True):
        logits = logits.double()
        ends.append(metric_values(case, target, logits, logits[0]))
        slopes.append(logit_slopes(case, target, logits).to(uncapped.dtype))
    on_logits = torch.stack(slopes).to(weights.device)
    if weights.softcap:
        on_logits *= secant(weights.capped, uncapped)
    measured = torch.stack(ends, 1)
    # With KL negated, the first end less the second is KL itself.
    return 0 - measured if cases[0].metric == "kl" else measured, on_logits


def metric_values(
    case: Case, target: Sequence[int], logits: Float[Tensor, "*batch read vocab"], own: Tensor
) -> Float[Tensor, "*batch"]:
    """The metric of any logits. For kl it is their divergence from the logits `own`."""
    if callable(case.metric):
        values = [_called(case.metric, row) for row in logits.reshape(-1, logits.shape[-1])]
        return torch.stack(values).view(logits.shape[:-2])
    if case.metric == "kl":
        return ((own.log_softmax(-1) - logits.log_softmax(-1)) * own.softmax(-1)).sum((-2, -1))
    if case.metric == "logit":
        scores = logits if case.raw or case.versus else logits - logits.mean(-1, keepdim=True)
    else:
        scores = logits.log_softmax(-1)

    def pooled(answers: Sequence[Answer]) -> Tensor:
        each = _summed(answers, scores)
        each = each.exp() if case.metric == "prob" else each
        if case.weights:
            return each @ each.new_tensor(case.weights)
        if case.metric == "logprob":
            return each.logsumexp(-1)
        return each.mean(-1) if case.metric == "logit" else each.sum(-1)

    targets, rivals = case.sides(target)
    return pooled(targets) - pooled(rivals) if rivals else pooled(targets)


def _called(function: Callable[[Tensor], object], logits: Float[Tensor, "vocab"]) -> Tensor:
    value = function(logits)
    if isinstance(value, Tensor | float | int):
        number = torch.as_tensor(value, dtype=logits.dtype)
        if number.numel() == 1 and number.isfinite():
            return number.reshape(())
    raise PathsumError(
        f"The metric gave {str(value)[:80]}, but it must take one prompt's logits, of shape "
        f"[{len(logits)}], to one finite number."
    )


def logit_slopes(case: Case, target: Sequence[int], logits: Logits) -> Float[Tensor, "read vocab"]:
    """The weights that take the logits' change to the metric's."""
    if case.metric == "kl":
        return logits[0].softmax(-1) - logsumexp_slopes(logits)
    log_p, slopes = logits.log_softmax(-1), torch.zeros_like(logits[0])
    for answers, sign in zip(case.sides(target), (1, -1), strict=True):
        if answers:
            owners, reads, tokens = _steps(answers)
            shares = _shares(case, _summed(answers, log_p))
            slopes.index_put_((reads, tokens), sign * shares[owners], accumulate=True)
    if case.metric == "logit":
        return slopes if case.raw else slopes - slopes.mean()
    # Every token's log-probability also changes by that of the softmax's denominator.
    return slopes - slopes.sum(-1, keepdim=True) * logsumexp_slopes(logits)


def _shares(case: Case, log_p: Float[Tensor, "2 answer"]) -> Float[Tensor, "answer"]:
    """What each answer's own logit or log-probability counts for in its set's metric."""
    if case.weights:
        shares = log_p.new_tensor(case.weights)
    elif case.metric == "logprob":
        shares = logsumexp_slopes(log_p)
    else:
        shares = torch.full_like(log_p[0], 1 / log_p.shape[1] if case.metric == "logit" else 1)
    return shares * logarithmic_mean(log_p) if case.metric == "prob" else shares


def _summed(
    answers: Sequence[Answer], scores: Float[Tensor, "*batch read vocab"]
) -> Float[Tensor, "*batch answer"]:
    """Each answer's tokens' scores, added up."""
    owners, reads, tokens = _steps(answers)
    sums = scores.new_zeros(*scores.shape[:-2], len(answers))
    return sums.index_add(-1, owners, scores[..., reads, tokens])


def _steps(answers: Sequence[Answer]) -> Int[Tensor, "3 step"]:
    """For each token of each answer: the answer's number, where it is read, and the token."""
    steps = [
        (owner, read, token)
        for owner, answer in enumerate(answers)
        for read, token in zip(answer.reads, answer.tokens, strict=True)
    ]
    return torch.tensor(steps, device="cpu").T
