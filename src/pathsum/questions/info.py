"""The model as it was read, its path counts, and the memory that it needs."""

from collections import Counter
from collections.abc import Iterator

from pathsum.draw.blocks import TextBlock, TextTable, heading, note
from pathsum.errors import check_count
from pathsum.model.cases import VIEWS
from pathsum.model.loading import Loaded
from pathsum.model.memory import run_bytes
from pathsum.paths.total import model_path_count
from pathsum.questions.about import AboutModel
from pathsum.questions.result import Row
from pathsum.text import big_number, byte_size, plural, quote


def info(model: Loaded, length: int | None = None) -> "Info":
    """The model's sizes, and how many paths and how much memory `length` tokens would take."""
    context = model.weights.context
    length = min(15, context) if length is None else length
    check_count("length", length, context)
    return Info(model, length)


class CountRow(Row):
    value: int
    terms: int


class Info(AboutModel[CountRow]):
    def __init__(self, model: Loaded, length: int) -> None:
        weights, vocabulary, norm = model.weights, model.vocabulary, model.weights.final_norm
        rows = [
            CountRow(v, model_path_count(weights, v, length), terms=model_path_count(weights, v, 1))
            for v in (VIEWS if weights.has_mlps else VIEWS[:1])
        ]
        super().__init__(model, rows, model.unused_keys)
        attention = list(weights.attention_layers.values())
        positions = {"learned"} if weights.positions is not None else set()
        self.family = model.family
        self.parameters = model.parameters
        self.layers = len(weights.blocks)
        self.width = weights.width
        self.heads = max((layer.heads for layer in attention), default=0)
        self.kv_heads = max(
            (layer.heads // layer.queries_per_key for layer in attention), default=0
        )
        self.head_width = max((layer.head_width for layer in attention), default=0)
        self.mixers = [block.mixer.description for block in weights.blocks]
        self.mlps = sorted({block.mlp.neurons.description for block in weights.blocks if block.mlp})
        self.parallel = any(block.parallel for block in weights.blocks)
        self.norm = "none"
        if norm.eps is not None:
            self.norm = "LayerNorm" if norm.centre else "RMSNorm"
        self.positions = sorted(positions.union(*(layer.position_kinds for layer in attention)))
        self.context = weights.context
        self.softcap = weights.softcap
        self.vocabulary = vocabulary.size
        self.vocabulary_rows = len(weights.embed)
        self.bos = None if vocabulary.bos is None else vocabulary.label(vocabulary.bos)
        self.stored = [str(dtype).removeprefix("torch.") for dtype in model.stored]
        self.dtype = str(weights.dtype).removeprefix("torch.")
        self.length = length
        self.weights_bytes = model.weights_bytes
        self.run_bytes, self.contrast_bytes = (run_bytes(weights, length, runs) for runs in (1, 2))

    def _blocks(self) -> Iterator[TextBlock]:
        yield heading(self._model_words())
        padding = self.vocabulary_rows - self.vocabulary
        padded = f", and {padding} rows of padding" if padding else ""
        mixers = [
            f"{kind} ({plural(count, 'layer')})" if count < self.layers else kind
            for kind, count in Counter(self.mixers).items()
        ]
        parallel = ", in parallel with attention" if self.parallel else ""
        stored = f"stored as {', '.join(self.stored)}" if self.stored else "not downloaded yet"
        described = {
            "family": self.family,
            "weights": f"{self.parameters:,} parameters, {stored}; computed in {self.dtype}",
            "stream": f"{plural(self.layers, 'layer')}, {self.width:,} wide; norm: {self.norm}",
            "attention": "; ".join(mixers) or "none",
            "MLPs": ("; ".join(self.mlps) or "none") + parallel,
            "positions": f"{', '.join(self.positions) or 'none'}; up to {self.context:,} tokens",
            "tokens": f"{self.vocabulary:,}{padded}",
            "BOS": "none" if self.bos is None else quote(self.bos),
            "memory": f"{byte_size(self.weights_bytes)} of weights; {self.length:,} tokens take "
            f"{byte_size(self.run_bytes)}, or {byte_size(self.contrast_bytes)} in a contrast "
            "(estimated)",
        }
        yield TextTable(["trait", "as read"], list(described.items()))
        yield heading(f"Paths to the last of {plural(self.length, 'token')} (exact)")
        counts = [[row.name, big_number(row.value), big_number(row.terms)] for row in self]
        yield TextTable(["mlp", "paths", "terms"], counts)
        yield note(
            "There is a row for each choice of `mlp=`: MLPs are inside a path's value (carry), "
            "start paths (source), or are listed as steps (step). A term is all paths with the "
            "same steps."
        )
        yield from self._note_lines()

    def _measure(self) -> str:
        return "paths"
