"""The model as it was read, its path counts, and the memory that it needs."""

from pathsum.answers.about import AboutModel
from pathsum.answers.result import Row
from pathsum.linearised.cases import VIEWS
from pathsum.model.loading import Loaded
from pathsum.paths.counts import model_path_count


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
        super().__init__(model, rows)
        attention = [block.attention for block in weights.blocks]
        positions = {"learned"} if weights.positions is not None else set()
        self.family = model.family
        self.parameters = model.parameters
        self.layers = len(attention)
        self.width = weights.width
        self.heads = max((layer.heads for layer in attention), default=0)
        self.kv_heads = max((layer.heads // layer.group for layer in attention), default=0)
        self.head_width = max((layer.head_width for layer in attention), default=0)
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
        self.run_bytes = weights.run_bytes(length)
