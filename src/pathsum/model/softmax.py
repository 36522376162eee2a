"""From queries and keys to attention patterns.

A pattern is worked out a tile at a time, and is whole only where it is asked for or is small.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from pathsum.model.mixer import Blocked
from pathsum.model.positions import Order, Tile

ByHead = Float[Tensor, "*batch head _ r"]  # for the tokens that look, or for those looked at


def by_rows(parts: Iterable[Tensor], axis: int = -3) -> Tensor:
    """What each tile gave its own rows, put together."""
    first, *others = parts
    return torch.cat([first, *others], axis) if others else first


@dataclass(frozen=True, eq=False)
class Softmax:
    """The settings of `Attention` that its patterns depend on."""

    scale: float
    window: int | None
    softcap: float | None
    slopes: tuple[float, ...] | None
    sinks: Float[Tensor, "head"] | None
    given: tuple[tuple[int, Float[Tensor, "_ _"]], ...]

    def of(self, heads: slice) -> "Softmax":
        """For some heads, which it numbers from 0."""
        given = (each for each in self.given if heads.start <= each[0] < heads.stop)
        return replace(
            self,
            slopes=self.slopes and self.slopes[heads],
            sinks=None if self.sinks is None else self.sinks[heads],
            given=tuple((head - heads.start, pattern) for head, pattern in given),
        )

    def capped(self, scores: Tensor) -> Tensor:
        return torch.tanh(scores / self.softcap) * self.softcap if self.softcap else scores

    def scores(
        self, queries: ByHead, keys: ByHead, tile: Tile
    ) -> Float[Tensor, "*batch head dst src"]:
        return (queries[..., tile.rows, :] * self.scale) @ keys[..., tile.columns, :].mT

    def inputs(
        self,
        order: Order,
        scores: Float[Tensor, "*batch head dst src"],
        tile: Tile,
        hidden: float = -torch.inf,
    ) -> Float[Tensor, "*batch head dst _"]:
        """Scores, which may be overwritten, after the softcap, ALiBi and the mask. A sink comes last."""
        # In place where it can be: at long prompts, touching fresh memory costs more than the softmax.
        masked = scores = self.capped(scores)
        rows, columns, _ = tile
        only_causal = not (order.forks or self.slopes or self.window or scores.requires_grad)
        if only_causal and isinstance(rows, slice) and isinstance(columns, slice) and rows.start:
            # Every row sees all that comes before the first.
            masked, tile = scores[..., rows.start :], Tile(rows, slice(rows.start, columns.stop))
        back = order.distances(tile, scores.device)
        if self.slopes:
            masked -= scores.new_tensor(self.slopes)[:, None, None] * back
        masked += scores.new_zeros(back.shape).masked_fill_(self._hidden(order, back), hidden)
        if self.sinks is None:
            return scores
        return torch.cat([scores, self.sinks[:, None, None].expand(*scores.shape[:-1], 1)], -1)

    def put_given(self, order: Order, tile: Tile, pattern: Tensor) -> None:
        """Write the patterns that replace the softmax into a tile."""
        for head, given in self.given:
            positions = torch.arange(len(given), device=given.device)[:, None]
            rows, columns = order.rows_of(positions), order.columns_of(positions)
            if rows.dim() > 2:
                rows, columns = (each[tile.prompts].unsqueeze(-3) for each in (rows, columns))
            own = given[rows[..., tile.rows, :], columns[..., tile.columns, :].mT]
            pattern[..., head : head + 1, :, :] = own * (order.distances(tile, given.device) >= 0)

    def pattern(
        self,
        order: Order,
        queries: ByHead,
        keys: ByHead,
        tile: Tile,
        blocked: Sequence[Blocked] = (),
    ) -> Float[Tensor, "*rows head dst src"]:
        """The queries and keys are those of the tile's prompts."""
        scores = self.scores(queries, keys, tile)
        sources, scores = scores.shape[-1], self.inputs(order, scores, tile)
        for heads, ignored in blocked:
            rows = heads[..., tile.prompts, :, :][..., tile.rows, None]
            columns = ignored[tile.prompts][..., tile.columns]
            columns = functional.pad(columns, (0, scores.shape[-1] - sources))
            scores = torch.where(rows & columns[..., None, None, :], -torch.inf, scores)
        if scores.requires_grad:
            pattern = scores.softmax(-1).clone()[..., :sources]
        else:
            pattern = torch.softmax(scores, -1, out=scores)[..., :sources]
        self.put_given(order, tile, pattern)
        # A row with every source blocked reads nothing.
        return pattern.nan_to_num(0) if blocked else pattern

    def mix(
        self,
        order: Order,
        queries: ByHead,
        keys: ByHead,
        values: ByHead,
        blocked: Sequence[Blocked] = (),
    ) -> Float[Tensor, "*rows pos head r"]:
        """The values, weighted by attention. A plain softmax needs no pattern to be built."""
        plain = not (self.softcap or self.slopes or self.given or blocked) and self.sinks is None
        no_window = (self.window or order.length) >= order.length
        causal = no_window and not order.forks
        # Elsewhere, torch's kernel would build the whole pattern.
        tiles_itself = keys.is_cpu or (keys.is_cuda and keys.dtype == torch.float32)
        if plain and (order.sees_all(self.window) or (causal and tiles_itself)):
            return self._fused(queries, keys, values, causal=causal).transpose(-3, -2)
        tiles = order.tiles(slice(None), self.window, keys.device)
        if len(tiles) > 1 and plain and no_window and tiles_itself and order.lines(keys.device):
            # The kernel is several times slower with a mask.
            mixed = torch.empty_like(values)
            for line in order.lines(keys.device):
                own = (x.index_select(-2, line) for x in (queries, keys, values))
                mixed = mixed.index_copy(-2, line, self._fused(*own, causal=True))
            return mixed.transpose(-3, -2)
        if len(tiles) > 1:
            keys, values = keys.contiguous(), values.contiguous()

        def of_tile(tile: Tile) -> Tensor:
            read = values[..., tile.columns, :]
            if not plain:
                return self.pattern(order, queries, keys, tile, blocked) @ read
            seen = ~self._hidden(order, order.distances(tile, keys.device))
            return self._fused(queries[..., tile.rows, :], keys[..., tile.columns, :], read, seen)

        return by_rows(of_tile(tile).transpose(-3, -2) for tile in tiles)

    def _fused(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        seen: Tensor | None = None,
        *,
        causal: bool = False,
    ) -> Tensor:
        """The kernel takes exactly four axes."""
        q, k, v = (x.reshape(-1, *x.shape[-3:]) for x in (queries, keys, values))
        if seen is not None and seen.dim() > 2:
            seen = seen.repeat(len(q) // len(seen), 1, 1, 1)
        mixed = functional.scaled_dot_product_attention(
            q, k, v, seen, is_causal=causal, scale=self.scale
        )
        return mixed.view(queries.shape)

    def _hidden(self, order: Order, back: Tensor) -> Tensor:
        return (back < 0) | (back >= (self.window or order.columns))
