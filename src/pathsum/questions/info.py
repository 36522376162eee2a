"""The model as it was read, its path counts, and the memory that it needs."""

from collections.abc import Iterator

from pathsum.draw.blocks import Block, Table, heading, note
from pathsum.linear.cases import VIEWS
from pathsum.model.loading import Loaded
from pathsum.paths.total import model_path_count
from pathsum.questions.about import AboutModel, blocks_of, notes_of
from pathsum.questions.result import Row
from pathsum.text import big_number, byte_size, plural, quote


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


@blocks_of.register
def _info(info: Info) -> Iterator[Block]:
    yield heading(info.model + (f" at {info.revision[:12]}" if info.revision else ""))
    padding = info.vocabulary_rows - info.vocabulary
    padded = f", and {padding} rows of padding" if padding else ""
    sharing = f", sharing {info.kv_heads} keys and values" if info.kv_heads < info.heads else ""
    parallel = ", in parallel with attention" if info.parallel else ""
    stored = f"stored as {', '.join(info.stored)}" if info.stored else "not downloaded yet"
    described = {
        "family": info.family,
        "weights": f"{info.parameters:,} parameters, {stored}; computed in {info.dtype}",
        "stream": f"{plural(info.layers, 'layer')}, {info.width:,} wide; norm: {info.norm}",
        "attention": f"{plural(info.heads, 'head')} of width {info.head_width}{sharing}",
        "MLPs": ("; ".join(info.mlps) or "none") + parallel,
        "positions": f"{', '.join(info.positions) or 'none'}; up to {info.context:,} tokens",
        "tokens": f"{info.vocabulary:,}{padded}",
        "BOS": "none" if info.bos is None else quote(info.bos),
        "memory": f"{byte_size(info.weights_bytes)} for the weights, and "
        f"{byte_size(info.run_bytes)} for a run of {info.length:,} tokens (estimated)",
    }
    yield Table(["trait", "as read"], list(described.items()))
    yield heading(f"Paths to the last of {plural(info.length, 'token')} (exact)")
    counts = [[row.name, big_number(row.value), big_number(row.terms)] for row in info]
    yield Table(["mlp", "paths", "terms"], counts)
    yield note(
        "There is a row for each choice of `mlp=`: MLPs are inside a path's value (carry), start paths "
        "(source), or are listed as steps (step). A term is all paths with the same steps."
    )
    yield from notes_of(info)
