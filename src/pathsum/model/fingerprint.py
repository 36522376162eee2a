"""Hashes that tell one model from another: of every weight, of the config and of the tokenizer.

They are taken from the normal form, so they cover a model in memory too, and a change to a file
that changes no number does not count. Weights are hashed where they lie: SHA-256 sees only a sum
for each row.

Stored runs hold these hashes, so what is hashed is a file format. `_schema` spells it out. Its
strings and keywords must stay as they are, whatever the classes and fields come to be called.
"""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pathsum.model import mlp
from pathsum.model.attention import Attention
from pathsum.model.chat import ChatTemplate
from pathsum.model.deltanet import DeltaNet
from pathsum.model.linear import NO_NORM, Linear, Norm
from pathsum.model.loading import Loaded
from pathsum.model.mixer import Gate, Lender
from pathsum.model.mlp import Experts
from pathsum.model.positions import Angles, AnglesByLength, QueryGrowth, Rotary, StoredAngles
from pathsum.model.tokens import Subwords, Vocabulary
from pathsum.model.transformer import Block, Compound, Mlp, PerLayer, Transformer
from pathsum.model.watching import row_sums

Parts = Mapping[str, Any]


class Fingerprint(NamedTuple):
    weights: str
    config: str
    tokenizer: str


def fingerprint(model: Loaded) -> Fingerprint:
    """It is never kept, as weights can change in place: in a live model, or in a mapped file."""
    if model.hashes:
        return Fingerprint(*model.hashes)
    weights, config, tokenizer = hashlib.sha256(), hashlib.sha256(), hashlib.sha256()
    for place, leaf in _leaves(model.weights, "", _schema):
        if isinstance(leaf, Tensor):
            sums = row_sums(leaf, model.weights.dtype).cpu()
            weights.update(sums.numpy().astype("<i8").tobytes())
            leaf = list(leaf.shape)
        config.update(ascii((place, leaf)).encode())
    for place, leaf in _leaves(_how_text_is_read(model.vocabulary), "", _schema):
        tokenizer.update(f"{place} {leaf}\n".encode(errors="backslashreplace"))
    return Fingerprint(*(digest.hexdigest()[:16] for digest in (weights, config, tokenizer)))


def tensors_of(weights: Transformer) -> list[Tensor]:
    return [leaf for _, leaf in _leaves(weights, "", _schema) if isinstance(leaf, Tensor)]


def digest_of(value: object, dtype: torch.dtype) -> str:
    """One hash of the same kind for a dictionary. It goes by the names of classes and fields."""
    digest = hashlib.sha256()
    for place, leaf in _leaves(value, "", _own_names):
        if isinstance(leaf, Tensor):
            leaf = list(leaf.shape), row_sums(leaf, dtype).tolist()
        digest.update(ascii((place, leaf)).encode())
    return digest.hexdigest()[:16]


def _how_text_is_read(vocabulary: Vocabulary) -> list[object]:
    source = (
        vocabulary._tokenizer.to_str() if isinstance(vocabulary, Subwords) else vocabulary._names
    )
    return [vocabulary.size, vocabulary.bos, vocabulary.template, source]


def _leaves(value: Any, place: str, parts_of: Callable[[Any], Parts]) -> Iterator[tuple[str, Any]]:
    """Every tensor and plain value that can be reached, each with its place."""
    if isinstance(value, Tensor):
        yield place, value
    elif isinstance(value, float):
        # The last digits of a power or a logarithm depend on the machine.
        yield place, f"{value:.12g}"
    elif value is None or isinstance(value, str | int | torch.dtype):
        yield place, str(value)
    elif isinstance(value, list | tuple):
        for index, part in enumerate(value):
            yield from _leaves(part, f"{place}.{index}", parts_of)
    else:
        for name, part in (value if isinstance(value, dict) else parts_of(value)).items():
            yield from _leaves(part, f"{place}.{name}", parts_of)


def _schema(part: object) -> Parts:
    """Leave a new field out for the models that lack its trait, so that they keep their hashes."""
    match part:
        case Transformer():
            return _record(
                "Transformer",
                embed=part.embed,
                blocks=part.blocks,
                unembed=part.unembed,
                context=part.context,
                dtype=part.dtype,
                final_norm=part.final_norm,
                positions=part.positions,
                embed_scale=_unless(part.embed_scale, 1.0),
                embed_norm=part.embed_norm,
                softcap=part.softcap,
                per_layer=part.per_layer,
            )
        case Block():
            parallel, scale = _unless(part.parallel, False), _unless(part.scale, 1.0)
            return _record(
                "Block", attention=part.mixer, mlp=part.mlp, parallel=parallel, scale=scale
            )
        case Attention():
            return _record(
                "Attention",
                query=part.query,
                key=part.key,
                value=part.value,
                output=part.output,
                heads=part.heads,
                scale=part.scale,
                norm=part.norm,
                out_norm=part.out_norm,
                query_norm=part.query_norm,
                key_norm=part.key_norm,
                clamp=part.clamp,
                rotary=part.rotary,
                query_growth=part.query_growth,
                window=part.window,
                softcap=part.softcap,
                slopes=part.slopes,
                sinks=part.sinks,
                positions=part.positions,
                given=part.given,
                value_norm=part.value_norm,
                gate=part.gate,
                lender=part.lender,
            )
        case DeltaNet():
            return _record(
                "DeltaNet",
                inputs=[part.query, part.key, part.value, part.write, part.decay],
                output=part.output,
                heads=part.heads,
                taps=[part.query_taps, part.key_taps, part.value_taps],
                norms=[part.norm, part.query_norm, part.key_norm, part.out_norm],
                log_rates=part.log_rates,
                key_width=part.key_width,
                gate=part.gate,
            )
        case Gate():
            return _record("Gate", linear=part.linear, silu=part.silu, norm=part.norm)
        case Lender():
            return _record("Lender", layer=part.layer, norm=part.norm)
        case PerLayer():
            return _record(
                "PerLayer",
                table=part.table,
                projection=part.projection,
                norm=part.norm,
                width=part.width,
            )
        case Compound():
            return _record("Compound", first=part.first, second=part.second, in_turn=part.in_turn)
        case Mlp():
            return _record("Mlp", neurons=part.neurons, norm=part.norm, out_norm=part.out_norm)
        case mlp.Neurons():
            return _record(
                "Neurons",
                inputs=part.inputs,
                output=part.output,
                activation=part.activation,
                inner_norm=part.inner_norm,
                limit=part.limit,
                per_layer=_unless(part.per_layer, False),
            )
        case Experts():
            return _record(
                "Experts",
                router=part.router,
                experts=part.experts,
                chosen=part.chosen,
                renormalise=part.renormalise,
                shared_gate=part.shared_gate,
                router_norm=part.router_norm,
                scales=part.scales,
            )
        case Linear():
            return _record("Linear", weight=part.weight, bias=part.bias)
        case Norm():
            return _record(
                "Norm",
                eps=part.eps,
                centre=_unless(part.centre, False),
                gain=part.gain,
                bias=part.bias,
                pieces=_unless(part.pieces, 1),
            )
        case Rotary():
            return _record("Rotary", table=part.table, adjacent=_unless(part.adjacent, False))
        case Angles():
            return {
                "function": _function("angles"),
                "arguments": [part.frequencies, part.multiplier],
            }
        case AnglesByLength():
            return _function("<lambda>", part.long, part.multiplier, part.original, part.short)
        case StoredAngles():
            return _function("<lambda>", part.cos, part.sin)
        case QueryGrowth():
            return _record("QueryGrowth", rate=part.rate, period=part.period)
        case mlp.CappedSwish():
            function, gate = (
                _function(name, part.cap, part.slope) for name in ("function", "gate")
            )
            return _activation("capped SiLU", function, gate)
        case mlp.Activation() if part.name in _ACTIVATIONS:
            return _ACTIVATIONS[part.name]
        case ChatTemplate():
            tokens = dict(sorted(part.special_tokens.items()))
            return _record("ChatTemplate", source=part.source, special_tokens=tokens)
    raise TypeError(
        f"A {type(part).__name__} in the normal form is not in the fingerprint's schema."
    )


def _record(kind: str, **parts: object) -> Parts:
    """None and NO_NORM are left out."""
    present = [name for name, part in parts.items() if part is not None and part is not NO_NORM]
    return {"class": kind} | {name: parts[name] for name in sorted(present)}


def _unless(value: object, usual: object) -> object:
    return None if value == usual else value


def _function(name: str, *constants: object) -> Parts:
    return {"function": name, "closure": constants, "defaults": None}


def _activation(name: str, function: Parts, gate: Parts) -> Parts:
    return _record("Activation", name=name, function=function, gate=gate)


_ACTIVATIONS = {
    mlp.GELU.name: _activation("GELU", {"function": "gelu"}, {"function": "special_ndtr"}),
    mlp.GELU_TANH.name: _activation(
        "tanh GELU",
        {"function": {"function": "gelu"}, "keywords": {"approximate": "tanh"}},
        _function("_tanh_gate"),
    ),
    mlp.RELU.name: _activation(
        "ReLU", {"function": "relu", "defaults": [False]}, _function("<lambda>")
    ),
    mlp.SILU.name: _activation(
        "SiLU", {"function": "silu", "defaults": [False]}, {"function": "sigmoid"}
    ),
    mlp.SOLU.name: _activation("SoLU", _function("<lambda>"), _function("<lambda>")),
}


def _own_names(value: Any) -> Parts:
    """A dataclass's fields, other than its caches and those that are at their defaults."""
    parts: dict[str, Any] = {"class": type(value).__name__}
    for field in sorted(fields(value), key=lambda field: field.name):
        part = getattr(value, field.name)
        plain = isinstance(part, str | int | float)
        at_default = part is field.default or (plain and part == field.default)
        if not field.name.startswith("_") and not at_default:
            parts[field.name] = part
    return parts
