"""The model as it was read, its path counts, and the memory that it needs."""

from collections.abc import Iterator
from typing import Any

from pathsum.frozen.run import VIEWS
from pathsum.model.linear import Norm
from pathsum.model.loading import Loaded
from pathsum.model.transformer import Transformer
from pathsum.paths.sums import model_path_count
from pathsum.report.blocks import Block, Table, heading, note
from pathsum.report.result import Result, Row
from pathsum.report.subject import about, notes_of
from pathsum.text import big_number, byte_size, plural, quote


def info_result(model: Loaded, length: int) -> Result:
    weights, vocabulary = model.weights, model.vocabulary
    has_mlps = any(block.mlp for block in weights.blocks)
    rows = [
        Row(view, model_path_count(weights, view, length), terms=model_path_count(weights, view, 1))
        for view in (VIEWS if has_mlps else VIEWS[:1])
    ]
    facts = {
        **about(model),
        "family": model.family,
        "parameters": model.parameters,
        **_architecture(weights),
        "vocabulary": vocabulary.size,
        "vocabulary_rows": len(weights.embed),
        "bos": None if vocabulary.bos is None else vocabulary.label(vocabulary.bos),
        "stored": [_dtype(dtype) for dtype in model.stored],
        "dtype": _dtype(weights.dtype),
        "length": length,
        "weights_bytes": model.weights_bytes,
        "run_bytes": weights.run_bytes(length),
    }
    return Result(rows, facts, _show)


def _architecture(weights: Transformer) -> dict[str, Any]:
    attention = [block.attention for block in weights.blocks]
    mlps = [block.mlp for block in weights.blocks if block.mlp]
    positions = {"learned"} if weights.positions is not None else set()
    positions |= {kind for layer in attention for kind in layer.position_kinds}
    return {
        "layers": len(attention),
        "width": weights.width,
        "heads": max((layer.heads for layer in attention), default=0),
        "kv_heads": max((layer.heads // layer.group for layer in attention), default=0),
        "head_width": max((layer.head_width for layer in attention), default=0),
        "mlps": sorted({mlp.neurons.description for mlp in mlps}),
        "parallel": any(block.parallel for block in weights.blocks),
        "norm": _norm(weights.final_norm),
        "positions": sorted(positions),
        "context": weights.context,
        "softcap": weights.softcap,
    }


def _show(info: Result) -> Iterator[Block]:
    yield heading(info.model + (f" at {info.revision[:12]}" if info.revision else ""))
    padding = info.vocabulary_rows - info.vocabulary
    sharing = f", sharing {info.kv_heads} keys and values" * (info.kv_heads < info.heads)
    stored = f"stored as {', '.join(info.stored)}" if info.stored else "not downloaded yet"
    described = {
        "family": info.family,
        "weights": f"{info.parameters:,} parameters, {stored}; computed in {info.dtype}",
        "stream": f"{plural(info.layers, 'layer')}, {info.width:,} wide; norm: {info.norm}",
        "attention": f"{plural(info.heads, 'head')} of width {info.head_width}{sharing}",
        "MLPs": ("; ".join(info.mlps) or "none") + ", in parallel with attention" * info.parallel,
        "positions": f"{', '.join(info.positions) or 'none'}; up to {info.context:,} tokens",
        "tokens": f"{info.vocabulary:,}" + f", and {padding} rows of padding" * bool(padding),
        "BOS": "none" if info.bos is None else quote(info.bos),
        "memory": f"{byte_size(info.weights_bytes)} for the weights, and "
        f"{byte_size(info.run_bytes)} for a run of {info.length:,} tokens (estimated)",
    }
    yield Table(["trait", "as read"], list(described.items()))
    yield heading(f"Paths to the last of {plural(info.length, 'token')} (exact)")
    counts = [[row.name, big_number(row["value"]), big_number(row.terms)] for row in info]
    yield Table(["view", "paths", "terms"], counts)
    yield note("A term is a path with its positions summed out.")
    yield from notes_of(info)


def _norm(norm: Norm) -> str:
    return "none" if norm.eps is None else "LayerNorm" if norm.centre else "RMSNorm"


def _dtype(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")
