"""Where a dictionary belongs, as pathsum, TransformerLens and transformers each write it."""

import re
from typing import NamedTuple

from pathsum.errors import PathsumError
from pathsum.model.transformer import Compound, Transformer
from pathsum.model.units import ADDED, DIVIDED, MIDDLE, NEURONS, NORMED, UNNORMED, Unit, in_words

_HOOK = r"blocks\.#\."
_MODULE = r"(?:\w+\.)*(?:h|layers)\.#"
_AFTER = "after"  # the stream that leaves the layer, which is the one that enters the next
_EMBEDDING = re.compile(r"(?:\w+\.)*(embed_tokens|embed_in|wte)|hook_embed|embed\.hook_out")
# Each name has the kind and the port of its unit, and # stands for its layer.
_NAMES = {
    rf"r#|{_HOOK}hook_(?:resid_pre|in)": ("stream", ""),
    rf"{_HOOK}hook_(?:resid_post|out)|{_MODULE}": (_AFTER, ""),
    rf"{_HOOK}hook_(?:resid_mid|mlp_in)": (MIDDLE, ""),
    rf"l#h\*|{_HOOK}hook_attn_out": ("head", ADDED),
    rf"{_MODULE}\.(?:attn|self_attn|attention|self_attention)|{_HOOK}attn\.hook_out": (
        "head",
        UNNORMED,
    ),
    rf"l#h\*:o|{_HOOK}attn\.hook_z": ("head", "O"),
    rf"m#|{_HOOK}hook_mlp_out": ("mlp", ""),
    rf"{_MODULE}\.mlp|{_HOOK}mlp\.hook_out": ("mlp", UNNORMED),
    rf"m#n\*|{_HOOK}mlp\.hook_post": ("mlp", NEURONS),
    rf"{_HOOK}ln2\.hook_normalized": ("mlp", DIVIDED),
    rf"{_HOOK}mlp\.hook_in": ("mlp", NORMED),
}


class DictionarySite(NamedTuple):
    """`layer` is the one in its name, which its features are known by."""

    layer: int
    part: Unit


def is_site(text: str) -> bool:
    return bool(_match(text) or _EMBEDDING.fullmatch(text))


def site_of(text: object, weights: Transformer, name: str) -> DictionarySite:
    if isinstance(text, str) and (embedding := _EMBEDDING.fullmatch(text[:200].strip().lower())):
        # Whether the module itself scales the embeddings differs between versions of transformers.
        is_scaled = weights.embed_scale != 1 and embedding[0] != "hook_embed"
        if weights.positions is not None or not weights.embed_norm.is_identity or is_scaled:
            raise PathsumError(
                f"The site of {name} is {text}, but this model adds positions to its embeddings, or "
                "scales or norms them, before the stream begins. The first site is R0."
            )
        return DictionarySite(0, Unit("stream", 0))
    if not isinstance(text, str) or (found := _match(text)) is None:
        raise PathsumError(
            f"The site of {name} is {str(text)[:80]!r}, where pathsum cannot put a dictionary. A site "
            "is the stream (R8), an MLP's output (M8) or neurons (M8N*), a layer's attention output "
            "(L8H*) or mixed values (L8H*:O), or a hook's name such as blocks.8.hook_resid_pre."
        )
    layer, kind, part = found
    layers = len(weights.blocks)
    if layer > (layers if kind == "stream" else layers - 1):
        raise PathsumError(
            f"The site of {name} is {text}, but this model has layers 0-{layers - 1}. It is for "
            "another model."
        )
    if kind in ("stream", _AFTER):
        return DictionarySite(layer, Unit("stream", layer + 1 if kind == _AFTER else layer))
    block = weights.blocks[layer]
    if kind in ("mlp", MIDDLE) and block.mlp is None:
        raise PathsumError(f"The site of {name} is {text}, but layer {layer} has no MLP.")
    if kind == "mlp" and block.mlp and isinstance(block.mlp.neurons, Compound):
        raise PathsumError(
            f"The site of {name} is {text}, but pathsum takes all that this layer adds after its heads "
            "as one MLP, and cannot put a dictionary there. Use one of the stream."
        )
    if kind == MIDDLE and block.parallel:
        if not text.endswith("hook_mlp_in"):
            raise PathsumError(
                f"The site of {name} is {text}, but in this model heads and MLPs run side by side, "
                "with no stream between them."
            )
        kind = "stream"
    if part == UNNORMED:
        out_norm = block.mlp.out_norm if block.mlp and kind == "mlp" else block.mixer.out_norm
        if out_norm.is_identity:
            part = "" if kind == "mlp" else ADDED
        elif kind == "head":
            raise PathsumError(
                f"The site of {name} is {text}, before this model's norm on attention's output, "
                "where pathsum cannot put a dictionary."
            )
    return DictionarySite(layer, Unit(kind, layer, port=part))


def module_input(output: DictionarySite, name: str) -> Unit:
    """What a module reads, given what it writes: the two ends of one of sparsify's transcoders."""
    kind, layer, *_ = output.part
    if kind == "stream" and layer:
        return Unit("stream", layer - 1)
    if kind == "mlp" and output.part.port != NEURONS:
        return Unit("mlp", layer, port=NORMED)
    raise PathsumError(
        f"{name} is a transcoder for {in_words(output.part)}, but pathsum takes one for an MLP or a "
        "whole layer."
    )


def _match(text: str) -> tuple[int, str, str] | None:
    for names, (kind, part) in _NAMES.items():
        if match := re.fullmatch(names.replace("#", "([0-9]{1,9})"), text[:200].strip().lower()):
            return int(next(filter(None, match.groups()))), kind, part
    return None
