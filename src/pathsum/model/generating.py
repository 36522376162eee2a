"""Greedy generation. After one pass over the prompts, each token takes a pass of one row.

An experiment may need the plain run and the contrast's beside its own. Each has its own cache.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from pathsum.budget import Cost
from pathsum.model.cache import UNSEEN, Cache
from pathsum.model.cases import GHOST, Case
from pathsum.model.forward import Hooks, Trace, cost_of_passes, forward
from pathsum.model.loading import Loaded
from pathsum.model.positions import NextToken, Order
from pathsum.model.recording import record
from pathsum.model.runs import Run, finite, not_finite
from pathsum.model.transformer import Transformer
from pathsum.progress import track

# One row takes as long as this many do in a long prompt, as it too must read every weight.
_ROWS_A_STEP = 12


@dataclass(frozen=True, eq=False)
class GrowingRun(Run):
    """Once tokens have been `added` to its caches, its only row is each prompt's last."""

    room: int = 0
    added: int = 0
    caches: dict[tuple[bool, bool], Cache] = field(default_factory=dict)
    of_contrasts: bool = False

    @cached_property
    def length(self) -> int:
        return 1 if self.added else self.seen.length

    @property
    def seen(self) -> Run:
        return Run(self.model, self.cases)

    def positions(self, case: Case) -> Sequence[int]:
        return [case.length - 1] if self.added else super().positions(case)

    @cached_property
    def order(self) -> Order:
        return self._order(edited=False)

    @property
    def embeddings(self) -> Float[Tensor, "prompt pos n"]:
        if not self.added:
            return self.seen.embeddings
        return self.model.embed([[case.ids[case.length - 1]] for case in self.cases])

    @cached_property
    def trace(self) -> Trace:
        trace = record(self.model.weights, self.embeddings, self.order, lean=self.lean)
        trace.finish()  # Later tokens need every layer's keys, whatever is read now.
        return finite(self.model, trace)

    def on_contrasts(self) -> Run:
        other = super().on_contrasts()
        return replace(self, model=other.model, cases=other.cases, of_contrasts=True)

    def output_under(
        self, edits: Hooks, hold: Collection[str] = (), first_layer: int = -1
    ) -> Float[Tensor, "*experiment prompt pos d"]:
        plain = self.trace if first_layer >= 0 else None
        x = plain.stream(first_layer) if plain else self.embeddings
        order = self._order(edited=True)
        return forward(self.model.weights, x, edits, plain, (), first_layer, order)

    def _order(self, *, edited: bool) -> Order:
        name, context = (self.of_contrasts, edited), self.model.weights.context
        if self.added:
            return NextToken(1, context=context, cache=self.caches[name], number=self.added)
        orders = [case.order(context) for case in self.cases]
        positions = [
            [UNSEEN if j in order.ghosts else at for j, at in enumerate(order.positions)]
            for order in orders
        ]
        self.caches[name] = Cache(positions, self.room, self.device)
        return replace(Order.of_batch(orders), cache=self.caches[name])


@torch.inference_mode()  # With one row, most of the time goes on torch's bookkeeping.
def generate(
    model: Loaded,
    cases: Sequence[Case],
    count: int,
    output: Callable[[Run], Tensor] = lambda run: run.output_under(Hooks()),
    *,
    cached: bool = True,
) -> list[tuple[int, ...]]:
    """Each prompt's next tokens, up to its first end token. A contrast is continued by the same ones.

    `output` gives a run's final normed stream, under any experiment.
    """
    weights, ends = model.weights, model.end_tokens()
    if len(cases) > 1 and not weights.begins_alike(max(case.size for case in cases) + count, 1):
        # Each prompt changes its angles when it grows long, and not when another does.
        return [generate(model, [case], count, output, cached=cached)[0] for case in cases]
    replies: list[list[int]] = [[] for _ in cases]
    run, going = None, list(range(len(cases)))
    for number in track(range(count), "Generating"):
        if run and cached and _keys_hold(model, cases[0]):
            run = replace(run, cases=cases, added=run.added + 1, lean=False)
        else:
            run = GrowingRun(model, cases, Run.of(model, cases, 2).lean, count - number - 1)
        tokens = _likeliest(run, output(run))
        for prompt in going:
            replies[prompt].append(tokens[prompt])
        if not (going := [prompt for prompt in going if tokens[prompt] not in ends]):
            break
        cases = [case.followed_by((n,), [""]) for case, n in zip(cases, tokens, strict=True)]
    return list(map(tuple, replies))


def rows_to_generate(length: int, count: int) -> int:
    """The work, in rows of a forward pass."""
    return length + _ROWS_A_STEP * count


def cost_of_generating(weights: Transformer, length: int, count: int) -> Cost:
    kept = 2 * sum(block.mixer.output.shape[0] for block in weights.blocks) * (length + count)
    rows, memory = rows_to_generate(length, count), kept * weights.dtype.itemsize
    return cost_of_passes(weights, rows, length=length, memory=memory)


def _keys_hold(model: Loaded, case: Case) -> bool:
    """Some models turn every key by other angles once a prompt passes some length."""
    lengths = [len(ids) - ids.count(GHOST) for ids in (case.ids, case.contrast or case.ids)]
    return all(each.weights.begins_alike(n - 1, n) for each in model.both for n in lengths)


def _likeliest(run: GrowingRun, normed: Float[Tensor, "*experiment prompt pos d"]) -> list[int]:
    last = [0 if run.added else case.length - 1 for case in run.cases]
    rows = normed[..., list(range(len(last))), last, :].reshape(len(last), -1)
    best = run.model.weights.logits(rows)[:, : run.model.vocabulary.size].max(-1)
    tokens = torch.where(best.values.isfinite(), best.indices, -1).tolist()
    if -1 in tokens:
        raise not_finite(run.model)
    return tokens
