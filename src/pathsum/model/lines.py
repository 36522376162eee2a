"""An order as plain lines of tokens, for a mixer that can only go from each token to the next.

There is a line for each answer, with the prompt before it, and one more if there are ghosts. A token may
be on several, and takes its result from the one that *owns* it.
"""

from functools import lru_cache
from itertools import zip_longest
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from pathsum.model.cache import UNSEEN, Cache
from pathsum.model.positions import Order

AtTokens = Float[Tensor, "*batch pos unit n"]
AtSteps = Float[Tensor, "*batch step unit n"]


class Line(NamedTuple):
    """With no `tokens`, it is the run as it stands. `take` and `put` are each other's transpose."""

    length: int  # of the run
    tokens: Int[Tensor, "*prompt step 1 1"] | None = None
    owned: Bool[Tensor, "*prompt step 1 1"] | None = None

    def of(self, prompts: int | slice) -> "Line":
        if self.tokens is None or self.owned is None or self.tokens.dim() == 3:
            return self
        return Line(self.length, self.tokens[prompts], self.owned[prompts])

    def take(self, x: AtTokens) -> AtSteps:
        if self.tokens is None:
            return x
        return x.gather(-3, self.tokens.expand(*x.shape[:-3], -1, *x.shape[-2:]))

    def put(self, y: AtSteps) -> AtTokens:
        if self.tokens is None:
            return y
        zeros = y.new_zeros(*y.shape[:-3], self.length, *y.shape[-2:])
        return zeros.scatter_add(-3, self.tokens.expand_as(y), y)

    def take_own(self, x: AtTokens) -> AtSteps:
        return x if self.owned is None else self.take(x) * self.owned

    def put_own(self, y: AtSteps) -> AtTokens:
        return y if self.owned is None else self.put(y * self.owned)


def lines_of(order: Order, device: torch.device) -> list[Line]:
    if not (order.forks or order.has_slots):
        return [Line(order.length)]
    each = tuple(
        (own.length, own.parents, own.slots, own.ghosts) for own in order.prompts or [order]
    )
    return _lines(each, order.length, device, by_prompt=bool(order.prompts))


def last_real_tokens(cache: Cache) -> Line:
    """Each prompt's real tokens, ending at the last step. Zeros before them leave a memory empty."""
    positions, tokens = cache.positions[:, : cache.first_new].sort(stable=True)
    return Line(cache.first_new, tokens[..., None, None], (positions != UNSEEN)[..., None, None])


@lru_cache(maxsize=4)
def _lines(
    orders: tuple[tuple[int, tuple[int, ...], tuple[int, ...], frozenset[int]], ...],
    length: int,
    device: torch.device,
    *,
    by_prompt: bool,
) -> list[Line]:
    """Every layer asks for the same. A shorter line is padded at its end, where no token looks."""
    lines = []
    for same in zip_longest(*(_of_prompt(Order(*each)) for each in orders), fillvalue=[]):
        steps = max(map(len, same))
        padded = [[*own, *[(0, False)] * (steps - len(own))] for own in same]
        table = torch.tensor(padded if by_prompt else padded[0], dtype=torch.long, device=device)
        lines.append(Line(length, table[..., :1, None], table[..., 1:, None].bool()))
    return lines


def _of_prompt(order: Order) -> list[list[tuple[int, bool]]]:
    """The tokens of each line, and whether it owns them. Only a ghost sees other ghosts."""
    lines, waiting = [], set(range(order.length))
    for last in reversed(order.by_slot):
        if last in waiting:
            is_ghost = last in order.ghosts
            tokens = [j for j in order.seen_from(last, None) if is_ghost or j not in order.ghosts]
            owned = {j for j in tokens if j in waiting and (j in order.ghosts) == is_ghost}
            lines.append([(j, j in owned) for j in tokens])
            waiting -= owned
    return lines
