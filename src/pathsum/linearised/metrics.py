"""The target of a contrast: how some function of the logits differs between the two runs.

Each metric changes by a weighted sum of the logits' changes, by the softmax's secant. So it is a
direction in the final stream, like any other target.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from pathsum.linearised.cases import Case
from pathsum.linearised.secants import change, logarithmic_mean, logsumexp_slopes, secant
from pathsum.linearised.stages import Rules
from pathsum.linearised.targets import Readout, Target, exact

Logits = Float[Tensor, "2 vocab"]
# A value on each run, and the weights that take the logits' change to its change.
Metric = tuple[Float[Tensor, "2"], Float[Tensor, "vocab"]]


def contrast_target(rules: Rules, cases: Sequence[Case], readout: Readout) -> Target:
    weights, case = rules.trace.weights, cases[0]
    if case.direction is not None or (case.metric == "logit" and not weights.softcap):
        return uncapped_target(rules, readout)
    uncapped = weights.unembed.affine(rules.trace.end.output[:, :, case.position])
    each = zip(cases, readout.tokens, exact(weights.capped(uncapped)).unbind(1), strict=True)
    found = [_metric(one, list(tokens), logits) for one, tokens, logits in each]
    ends = torch.stack([values for values, _ in found], 1)
    on_logits = torch.stack([slopes for _, slopes in found]).to(uncapped.dtype).to(weights.device)
    if weights.softcap:
        on_logits *= secant(weights.capped, uncapped)
    readout = replace(readout, directions=weights.unembed.transpose(on_logits))
    return _target(rules, readout, ends)


def uncapped_target(rules: Rules, readout: Readout) -> Target:
    """The change in a direction, or in logits before any softcap."""
    return _target(rules, readout, readout.measure(readout.stream(rules.trace)))


def _target(rules: Rules, readout: Readout, ends: Float[Tensor, "2 prompt"]) -> Target:
    return Target(*readout.covectors(rules), change(ends), torch.zeros_like(ends[0]), ends)


def _metric(case: Case, target: list[int], logits: Logits) -> Metric:
    everything = list(range(logits.shape[1]))
    if case.metric == "kl":
        return _divergence(logits)
    of = {"logit": _mean_logit, "logprob": _logsumexp, "prob": _probability}[case.metric]
    values, slopes = of(logits, target)
    if not case.versus and (case.raw or case.metric == "prob"):
        return values, slopes
    other_values, other_slopes = of(logits, list(case.versus) or everything)
    return values - other_values, slopes - other_slopes


def _mean_logit(logits: Logits, tokens: list[int]) -> Metric:
    slopes = torch.zeros_like(logits[0])
    slopes[tokens] = 1 / len(tokens)
    return logits @ slopes, slopes


def _logsumexp(logits: Logits, tokens: list[int]) -> Metric:
    """The log-probability of a set of tokens is its logsumexp less that of all tokens."""
    slopes = torch.zeros_like(logits[0])
    slopes[tokens] = logsumexp_slopes(logits[:, tokens])
    return logits[:, tokens].logsumexp(-1), slopes


def _probability(logits: Logits, tokens: list[int]) -> Metric:
    log_p = logits.log_softmax(-1)
    own = logarithmic_mean(log_p[:, tokens])
    slopes = -own.sum() * logsumexp_slopes(logits)
    slopes[tokens] += own
    return log_p[:, tokens].exp().sum(-1), slopes


def _divergence(logits: Logits) -> Metric:
    """Each run's value is minus its KL divergence from the prompt's run, so the change is KL itself."""
    log_p = logits.log_softmax(-1)
    return (log_p - log_p[0]) @ log_p[0].exp(), log_p[0].exp() - logsumexp_slopes(logits)
