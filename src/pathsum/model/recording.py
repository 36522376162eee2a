"""A forward pass that leaves a trace. A lean one runs each layer when something of it is read."""

from collections.abc import Mapping
from functools import partial

from jaxtyping import Float
from torch import Tensor

from pathsum.model.forward import (
    Earlier,
    EndTrace,
    Hooks,
    MlpTrace,
    SublayerTrace,
    Trace,
    UnitValues,
    entering,
    run_end,
    run_layer,
    run_start,
)
from pathsum.model.linear import Linear
from pathsum.model.memory import ByLayer, Found, Memo, is_lean
from pathsum.model.mixer import MixerTrace, Reading
from pathsum.model.positions import Order
from pathsum.model.transformer import Transformer
from pathsum.model.units import Unit
from pathsum.progress import track


def record(
    weights: Transformer,
    embeddings: Float[Tensor, "*batch pos n"],
    order: Order | None = None,
    edits: Hooks | None = None,
    *,
    lean: bool | None = None,
) -> Trace:
    """In a lean run, the edits must do the same each time that a layer is run."""
    order, edits = order or Order(embeddings.shape[-2]), edits or Hooks()
    lean = is_lean(weights, embeddings.shape[:-1].numel()) if lean is None else lean
    start = run_start(weights, embeddings, order, edits)
    return _Recording(weights, order, edits, Memo(lean=lean), start, {0: start.output}).trace()


def record_from(plain: Trace, first_layer: int, edits: Hooks) -> Trace:
    """The same run under edits that begin at a layer. It shares all that comes before."""
    weights, order, lean = plain.weights, plain.order, plain.memo.lean
    if first_layer < 0:
        return record(weights, plain.stream(-1), order, edits, lean=lean)
    known = {n: plain.stream(n) for n in (*weights.lenders, first_layer) if n <= first_layer}
    own = _Recording(weights, order, edits, Memo(lean=lean), plain.start, known).trace()

    def joined(before: Mapping[int, Found], after: Mapping[int, Found]) -> ByLayer[Found]:
        return ByLayer(list(before), lambda n: (before if n < first_layer else after)[n])

    streams, mlps = joined(plain.streams, own.streams), joined(plain.mlps, own.mlps)
    mixers = joined(plain.mixers, own.mixers)
    return Trace(weights, order, plain.start, streams, mixers, mlps, own.finish, own.memo)


class _Recording:
    def __init__(
        self,
        weights: Transformer,
        order: Order,
        edits: Hooks,
        memo: Memo,
        start: EndTrace,
        streams: dict[int, Tensor],
    ) -> None:
        """It begins at the last of the `streams` that are known."""
        self.weights, self.order, self.edits, self.memo = weights, order, edits, memo
        self.start, first = start, max(streams)
        self._streams = streams | {first: entering(edits, first, streams[first])}
        self._end: EndTrace | None = None

    def trace(self) -> Trace:
        if not self.memo.lean:
            self.end()
        layers = range(len(self.weights.blocks))
        mixers = ByLayer(layers, lambda layer: self._layer(layer).mixer)
        mlps = ByLayer(
            [n for n in layers if self.weights.blocks[n].mlp], lambda n: self._layer(n).mlp
        )
        streams = ByLayer(layers, self._stream)
        return Trace(
            self.weights, self.order, self.start, streams, mixers, mlps, self.end, self.memo
        )

    def end(self) -> EndTrace:
        if self._end is None:
            self._end = run_end(self.weights, self._stream(len(self.weights.blocks)), self.edits)
        return self._end

    def _stream(self, layer: int) -> Tensor:
        if layer not in self._streams:
            for earlier in track(range(max(self._streams), layer), "Running the model"):
                self._layer(earlier)
        return self._streams[layer]

    def _layer(self, layer: int) -> "_Layer":
        return self.memo(layer, "trace", partial(self._run, layer, self._stream(layer)))

    def _run(self, layer: int, x: Tensor) -> "_Layer":
        found = _Layer(self.edits)
        earlier = Earlier(self._streams, self.start.per_layer)
        after = run_layer(self.weights, layer, x, earlier, self.order, found)
        if layer + 1 not in self._streams:
            self._streams[layer + 1] = entering(self.edits, layer + 1, after)
        return found


class _Layer(Hooks):
    """Passes everything on to the edits, and keeps what each sublayer leaves behind."""

    mixer: MixerTrace
    mlp: MlpTrace

    def __init__(self, edits: Hooks) -> None:
        self.edits = edits

    def read(self, sublayer: Unit, stream: Tensor) -> Reading:
        return self.edits.read(sublayer, stream)

    def write(self, part: Unit, inner: UnitValues) -> Tensor:
        return self.edits.write(part, inner)

    def product(self, linear: Linear, x: Tensor) -> Tensor:
        return self.edits.product(linear, x)

    def ran(self, sublayer: Unit, trace: SublayerTrace) -> None:
        self.edits.ran(sublayer, trace)
        if isinstance(trace, MlpTrace):
            self.mlp = trace
        elif isinstance(trace, MixerTrace):
            self.mixer = trace
