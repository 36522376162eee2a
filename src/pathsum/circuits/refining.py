"""Learn which edges to keep, by gradient descent on the real model.

Each candidate edge has a number, which starts from its strength. At each step the edges are kept by
the sigmoid of those numbers, shifted so that the shares add up to about the circuit's size. The loss
is the error in the target plus the KL divergence: a mask trained on the target alone can match it
while it breaks the rest of the prediction. The sigmoid steepens as training goes on, so that the
largest numbers, kept whole, behave at the end as the shares did.
"""

import random
from collections.abc import Iterator, Sequence
from itertools import islice

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from pathsum.circuits import patching
from pathsum.circuits.experiment import Experiment
from pathsum.edits.graph import grown
from pathsum.linear.run import freeze
from pathsum.many.batches import batches
from pathsum.model.cases import Case
from pathsum.model.forward import cost_of_passes
from pathsum.model.torch_settings import recording_gradients
from pathsum.progress import announce, track

STEPS = 200

_PROMPTS_A_STEP = 4
_CANDIDATES_AN_EDGE, _FEWEST_CANDIDATES = 8, 2000
_COPIES = 4
_RATE = 0.1
_FIRST_STEEPNESS, _LAST_STEEPNESS = 1.5, 4.0
_SIZE_SPREAD = 1.3


def check_cost(experiment: Experiment, steps: int) -> None:
    if not steps:
        return
    cases, edges = experiment.cases, int(experiment.graph.edges.sum())
    tokens = steps * _PROMPTS_A_STEP * sum(len(case.ids) for case in cases) / len(cases)
    rows = min(_PROMPTS_A_STEP, len(cases)) * max(len(case.ids) for case in cases)
    graph, weights = experiment.graph, experiment.model.weights
    # A gradient needs the whole run, with a stream and some weights for each end of a candidate.
    streams = _COPIES * min(len(graph.receivers) + len(graph.senders), 2 * _FEWEST_CANDIDATES)
    columns = max((block.mixer.head_width for block in weights.blocks), default=0) // _COPIES
    memory = (rows + columns) * streams * weights.width * weights.dtype.itemsize
    # A step is two plain passes, and one there and back. Three of those four carry every edge.
    cost = cost_of_passes(weights, 4 * tokens, edges=edges * 3 / 4, memory=memory)
    cost.check(f"Refining for {steps:,} steps", "Give fewer `steps=`, or shorter prompts.")
    announce(f"Refining for {steps:,} steps", cost.seconds)


def refine(
    experiment: Experiment,
    strengths: Float[Tensor, "receiver sender"],
    start: Bool[Tensor, "receiver sender"],
    scales: tuple[float, float],
    steps: int,
) -> Bool[Tensor, "receiver sender"]:
    """A circuit as large as `start`. `scales` are the target's error and the KL with no edges."""
    graph, size, choose = experiment.graph, int(start.sum()), random.Random(0)
    error_scale, divergence_scale = scales[0], max(scales[1], 1e-9)
    count = max(_CANDIDATES_AN_EDGE * size, _FEWEST_CANDIDATES)
    candidates = start | grown(graph, strengths, count)
    if int(candidates.sum()) <= size:
        return start
    numbers = strengths[candidates].clamp(min=strengths.max() * 1e-6).log().requires_grad_()
    optimiser = torch.optim.Adam([numbers], lr=_RATE)
    some = islice(_endless(experiment.cases, choose), steps)
    for step, cases in enumerate(track(some, "Refining", steps)):
        run = freeze(experiment.model, cases)
        replacement = experiment.ablation.on(run.real)
        steepness = _FIRST_STEEPNESS * (_LAST_STEEPNESS / _FIRST_STEEPNESS) ** (step / steps)
        wanted = min(size * _SIZE_SPREAD ** choose.uniform(-1, 1), len(numbers) - 0.5)
        with recording_gradients():
            shares = _shares(numbers * steepness, wanted)
            keep = torch.zeros_like(strengths).masked_scatter(candidates, shares)
            normed = patching.kept(run, graph, keep, replacement)
            error = (patching.targets(run, normed) - patching.targets(run)).abs().mean()
            divergence = patching.divergence(run, normed).mean()
            loss = error / error_scale + divergence / divergence_scale
            (numbers.grad,) = torch.autograd.grad(loss, numbers)
        optimiser.step()
    chosen = torch.zeros_like(numbers, dtype=torch.bool)
    chosen[numbers.topk(size).indices] = True
    return torch.zeros_like(start).masked_scatter(candidates, chosen)


def _shares(numbers: Float[Tensor, "edge"], total: float) -> Float[Tensor, "edge"]:
    """sigmoid(numbers - shift), with the shift that makes them add up to the total."""
    fixed = numbers.detach()
    low, high = fixed.min() - 20, fixed.max() + 20
    for _ in range(30):
        middle = (low + high) / 2
        too_many = (fixed - middle).sigmoid().sum() > total
        low, high = middle.where(too_many, low), high.where(too_many, middle)
    # To keep the total, the shift follows the numbers' mean, each weighted by its sigmoid's slope.
    slopes = (fixed - low).sigmoid() * (low - fixed).sigmoid() + 1e-12
    return (numbers - low - (numbers - fixed) @ slopes / slopes.sum()).sigmoid()


def _endless(cases: Sequence[Case], choose: random.Random) -> Iterator[Sequence[Case]]:
    """A few prompts of one length at a time, in a new order on each pass."""
    while True:
        shuffled = choose.sample(cases, len(cases))
        few = [
            alike[start : start + _PROMPTS_A_STEP]
            for alike in batches(shuffled, 10**9)
            for start in range(0, len(alike), _PROMPTS_A_STEP)
        ]
        yield from choose.sample(few, len(few))
