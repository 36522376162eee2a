"""Two models of one shape, side by side: what they share, and the mean of their weights.

Whatever is equal in both becomes one object, so `is` tells whether a part differs. A matrix that
differs by an adapter's update is kept once, with that update's factors.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields, is_dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Float
from torch import Tensor

from pathsum.errors import PathsumError
from pathsum.model import loading
from pathsum.model.fingerprint import fingerprint, tensors_of
from pathsum.model.linear import Blend, Linear, Norm
from pathsum.model.loading import Loaded
from pathsum.model.mlp import Activation
from pathsum.model.positions import Rotary
from pathsum.model.precision import room_for_a_copy
from pathsum.progress import track

# These may differ as weights may. Any other setting is part of a model's shape.
_FREE_SETTINGS = ("eps", "rotary", "embed_scale")
_SPARE_RANK, _ROUNDINGS = 8, 16
BASE = "base"
# Comparing reads every weight, so each model remembers the one that it was last set against.
_latest = WeakKeyDictionary[Loaded, tuple[object, Loaded]]()


def against(model: Loaded, given: Loaded | str | torch.nn.Module) -> Loaded:
    """The model beside another: one that is loaded or in memory, a name, NAME@REVISION, or "base"."""
    if isinstance(given, torch.nn.Module):
        weights = model.weights
        return _beside(model, loading.adopt(given, model.tokenizer, weights.device, weights.dtype))
    if isinstance(given, str) and os.path.isdir(os.path.expanduser(given)):
        return _beside(model, _load(model, given, None))  # It may have been saved again.
    latest = _latest.get(model)
    if latest is None or latest[0] != given:
        _latest.pop(model, None)
        del latest  # so that its memory is free for the next
        latest = _latest[model] = given, _beside(model, _named(model, given))
    return latest[1]


def _named(model: Loaded, given: Loaded | str) -> Loaded:
    if isinstance(given, Loaded):
        return given
    if given != BASE:
        name, _, revision = given.partition("@")
        return _load(model, name, revision or None)
    live: Any = model.watch and model.watch.model
    if model.adapter_rank and hasattr(live, "disable_adapter"):
        with _without_adapter(live):
            base = loading.adopt(live, model.tokenizer, model.weights.device, model.weights.dtype)
        return replace(base, name=f"{base.name} with no adapter")
    if not model.adapter_rank or model.origin is None:
        raise PathsumError(
            f'The contrast model "{BASE}" is an adapter\'s own base, and {model.name} was not loaded '
            "as a LoRA adapter or a PeftModel. Give the other model's name."
        )
    base = _load(model, *model.origin[:2], with_adapter=False)
    return replace(base, origin=(BASE, None, *model.origin[2:]))


@contextmanager
def _without_adapter(model: Any) -> Iterator[None]:
    trained = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    try:
        with model.disable_adapter():
            yield
    finally:
        for parameter, wanted in trained:  # peft leaves every adapter set to be trained.
            parameter.requires_grad_(wanted)


def _load(model: Loaded, name: str, revision: str | None, *, with_adapter: bool = True) -> Loaded:
    weights = model.weights
    # A family's matrices are views of those that were read.
    read = [tensor if tensor._base is None else tensor._base for tensor in tensors_of(weights)]
    return loading.load(
        name, revision, weights.device, weights.dtype, sharing=read, with_adapter=with_adapter
    )


def _beside(model: Loaded, other: Loaded) -> Loaded:
    """The model, with its `other` one and the `mean` of the two."""
    own, rank = model.weights, model.adapter_rank + other.adapter_rank
    try:
        _check_alike(model, other)
        blocks = zip(own.blocks, other.weights.blocks, strict=True)
        shared = tuple(
            _shared(*both, rank, f"layer {layer}")
            for layer, both in enumerate(track(list(blocks), "Comparing the models"))
        )
        ends = replace(other.weights, blocks=own.blocks, context=own.context)
        weights = _shared(own, ends, rank, "the model")
    except _Unlike as unlike:
        raise PathsumError(
            f"{other.name} is not a version of {model.name}: {unlike}. A contrast model has the same "
            "shapes and vocabulary, as a fine-tune, an adapter or another revision does."
        ) from None
    same_blocks = all(a is b for a, b in zip(own.blocks, shared, strict=True))
    if same_blocks and weights is own:
        raise PathsumError(
            f"{model.name} and {other.name} have the same weights, so there is no difference to "
            "explain. Give another model or revision."
        )
    weights = replace(weights, blocks=shared)
    # Factors are rounded differently on each machine, so the matrices are hashed while they last.
    hashes, context = fingerprint(other) if rank else None, other.weights.context
    revision = other.origin and other.origin[1]
    name = f"{other.name}@{revision}" if revision else other.name
    other = replace(other, name=name, weights=replace(weights, context=context), hashes=hashes)
    has_room = room_for_a_copy(model.parameters * own.dtype.itemsize, own.device)
    mean = _mean(own, weights, _multiplied_out if has_room else _blended)
    return replace(model, other=other, mean=mean)


def mean_norm(a: Norm, b: Norm) -> Norm:
    return _mean(a, b, _blended)


def difference(own: Linear, other: Linear) -> Linear:
    """The first matrix less the second, with no bias."""
    if isinstance(other, Blend):
        return Blend(own.weight, own=0.0, share=-other.share, factors=other.factors)
    return Blend(own.weight, own=1.0, share=-1.0, factors=(other.weight,))


class _Unlike(Exception):
    """How the two differ."""


def _check_alike(model: Loaded, other: Loaded) -> None:
    a, b = model.weights, other.weights
    sizes = {
        "number of layers": (len(a.blocks), len(b.blocks)),
        "width": (a.width, b.width),
        "number of tokens": (len(a.embed), len(b.embed)),
    }
    for what, (own, theirs) in sizes.items():
        if own != theirs:
            raise _Unlike(f"its {what} is {theirs:,}, against {own:,}")
    if (a.dtype, a.device) != (b.dtype, b.device):
        raise PathsumError(
            f"{model.name} is in {a.dtype} on {a.device}, and {other.name} in {b.dtype} on "
            f"{b.device}. Load both with the same dtype and device."
        )
    if (token := model.vocabulary.first_unlike(other.vocabulary)) is not None:
        labels = (each.vocabulary.labels([token]) for each in (other, model))
        raise _Unlike("its token {} is {}, against {}".format(token, *labels))


def _shared(a: Any, b: Any, rank: int, where: str) -> Any:
    """b, with the parts of a wherever they are equal."""
    if a is b:
        return a
    if type(a) is not type(b) and not (isinstance(a, Tensor) and isinstance(b, Tensor)):
        raise _Unlike(f"{where} is of another kind, or is missing from one")
    if isinstance(a, Tensor):
        if a.shape != b.shape:
            raise _Unlike(f"{where} has shape {list(b.shape)}, against {list(a.shape)}")
        return a if a.is_set_to(b) or torch.equal(a, b) else b
    if isinstance(a, tuple) and len(a) == len(b):
        items = tuple(_shared(*both, rank, where) for both in zip(a, b, strict=True))
        return a if all(x is y for x, y in zip(a, items, strict=True)) else items
    if isinstance(a, Activation):
        return _shared(a.name, b.name, rank, where) and a
    if not _names(a):
        if a != b:
            raise _Unlike(f"{where} is {str(b)[:80]}, against {str(a)[:80]}")
        return a
    parts = {}
    for name in _names(a):
        own, other = getattr(a, name), getattr(b, name)
        try:
            parts[name] = _shared(own, other, rank, f"the {name.replace('_', ' ')} of {where}")
        except _Unlike:
            if name not in _FREE_SETTINGS or not _turn_the_same_entries(own, other):
                raise
            parts[name] = other
    if all(part is getattr(a, name) for name, part in parts.items()):
        return a
    if not isinstance(a, Linear):
        return replace(b, **parts)
    if parts["weight"] is not a.weight and (factors := _factors(a.weight, b.weight, rank)):
        return Blend(a.weight, parts["bias"], own=1.0, share=1.0, factors=factors)
    return Linear(**parts)


def _turn_the_same_entries(a: object, b: object) -> bool:
    if isinstance(a, Rotary) and isinstance(b, Rotary):
        return (a.width, a.adjacent) == (b.width, b.adjacent)
    return a is not None and b is not None


def _names(part: Any) -> list[str]:
    own = fields(part) if is_dataclass(part) else ()
    return [field.name for field in own if not field.name.startswith("_")]


def _factors(
    own: Float[Tensor, "m n"], other: Float[Tensor, "m n"], rank: int
) -> tuple[Tensor, ...]:
    """Of the other less this one, if that has a low rank to within rounding.

    A family cuts and reorders an adapter's matrices, so the factors are found again from a sample of
    the change's range, as in Halko et al. (2011).
    """
    dtype, columns = torch.promote_types(own.dtype, other.dtype), rank + _SPARE_RANK
    if not rank or dtype.itemsize < 4 or columns * sum(own.shape) >= own.numel():
        return ()
    change, random = other.to(dtype) - own, torch.Generator("cpu").manual_seed(0)
    probes = torch.randn(own.shape[1], columns, generator=random, device="cpu").to(change)
    basis = torch.linalg.qr(change @ probes).Q
    amounts = basis.T @ change
    rounding = _ROUNDINGS * torch.finfo(dtype).eps * (own.to(dtype).norm() + change.norm())
    return (basis, amounts) if change.addmm_(basis, amounts, alpha=-1).norm() <= rounding else ()


def _mean(a: Any, b: Any, of_matrices: Callable[[Linear, Linear], Linear]) -> Any:
    """Settings are the first one's, and so are the embeddings, through which no path goes."""
    if a is b:
        return a
    if isinstance(a, Tensor):
        return torch.lerp(a, b, 0.5) if a.dim() == 1 else a
    if isinstance(a, Linear):
        matrix = (
            Linear(a.weight) if b.weight is a.weight and type(b) is Linear else of_matrices(a, b)
        )
        return matrix if a.bias is None else matrix.with_bias(_mean(a.bias, b.bias, of_matrices))
    if isinstance(a, tuple):
        return tuple(_mean(*both, of_matrices) for both in zip(a, b, strict=True))
    if not _names(a) or isinstance(a, Rotary):
        return a
    parts = {name: _mean(getattr(a, name), getattr(b, name), of_matrices) for name in _names(a)}
    return replace(a, **parts)


def _blended(a: Linear, b: Linear) -> Linear:
    if isinstance(b, Blend):
        return Blend(a.weight, own=1.0, share=0.5, factors=b.factors)
    return Blend(a.weight, own=0.5, share=0.5, factors=(b.weight,))


def _multiplied_out(a: Linear, b: Linear) -> Linear:
    """This halves the work of every later pass."""
    dtype = torch.promote_types(a.weight.dtype, b.weight.dtype)
    if isinstance(b, Blend) or dtype.itemsize < 4:
        return _blended(a, b)
    return Linear(torch.lerp(a.weight.to(dtype), b.weight.to(dtype), 0.5))
