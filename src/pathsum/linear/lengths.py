"""A contrast between prompts of unequal length.

Each head's secant is between the two attentions as they would be on the slots: with ghosts seen, and
slots as positions. Hiding a ghost cannot be part of a secant, as its score would change by infinity.
What the real heads do beyond that is the source `length`. So is any change in a position's embedding.
"""

from functools import partial

from jaxtyping import Float
from torch import Tensor

from pathsum.linear.contrast import Contrast
from pathsum.linear.stages import Linearised, Source
from pathsum.model.mixer import MixerTrace
from pathsum.model.units import LENGTH, TOKEN, Unit


class Lengths(Contrast):
    remainder = LENGTH

    def mixer(self, layer: int) -> MixerTrace:
        real, slots = self.trace.mixers[layer], self.trace.order.on_slots
        return self.trace.memo(layer, "on slots", partial(real.in_order, slots))

    def inputs(self) -> tuple[Source, ...]:
        start, positions = self.trace.start, self.trace.weights.embed_positions(self.trace.order)
        if positions is None:
            return super().inputs()
        tokens = self.explained(start.norm.affine(start.input))
        return Source.of(TOKEN, tokens), Source.of(
            LENGTH, self.explained(positions).expand_as(tokens)
        )

    def heads(self, layer: int) -> Linearised:
        source = Source.deferred(LENGTH, partial(self._beyond_slots, layer))
        return super().heads(layer)._replace(sources=(source,))

    def by_head(self, layer: int) -> Float[Tensor, "prompt pos head r"]:
        """The part of the change in each head's mixed values that is `length`."""
        return self.explained(self.trace.mixers[layer].mixed - self.mixer(layer).mixed_again())

    def _beyond_slots(self, layer: int) -> Float[Tensor, "prompt pos d"]:
        return self.writer(Unit("head", layer, port="O")).forward(self.by_head(layer).flatten(-2))
