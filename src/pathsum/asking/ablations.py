"""The options that say what the other run is: an edit, what takes a site's place, another model."""

import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pathsum.circuits.experiment import means_over
from pathsum.dictionaries.dictionary import Dictionary
from pathsum.edits.graph import Graph
from pathsum.edits.replacements import (
    ABLATIONS,
    BY_POSITION,
    MEANS,
    NOISE,
    WITH_A_VECTOR,
    Ablation,
    position_names,
)
from pathsum.edits.sites import Place, Site, site_of
from pathsum.errors import PathsumError, check_choice, check_count
from pathsum.many.question import Question
from pathsum.model.cases import GHOST, Case, Where
from pathsum.model.comparing import against
from pathsum.model.loading import Loaded
from pathsum.model.units import ADDED, ATTENTION, NEURONS, Unit

NO_CONTRAST = (
    "There is no contrast to patch from. Give `contrast=`, `blank=`, or a column of contrasts."
)
OF_AN_EDIT = ("ablation", "vector", "scale", "seed")
_LARGEST = 1 << 25


def with_contrast_model(model: Loaded, question: Question) -> Loaded:
    given = question.contrast_model
    if given is None:
        return model
    if question.has_contrast or question.blank is not None or question.pairs:
        raise PathsumError(
            "Both models run on the same tokens, so `contrast_model=` takes no `contrast=`, `blank=` "
            "or `pairs=True`. Ask about one difference at a time."
        )
    if hasattr(given, "_refresh"):  # a Model, which this layer does not know
        given = given._refresh()
    elif isinstance(given, os.PathLike):
        given = os.path.abspath(given)
    if not isinstance(given, Loaded | str | torch.nn.Module):
        raise PathsumError(
            f"A contrast model is a name, a folder or a loaded model, not {type(given).__name__}."
        )
    return against(model, given)


def site_to_edit(
    model: Loaded, question: Question, dictionaries: Sequence[Dictionary]
) -> tuple[Site | None, tuple[Dictionary, ...]]:
    """The site of any edit, and the dictionaries that start paths: those whose features it leaves be."""
    given, site = question.edit, None
    if given is not None:
        text = ", ".join(map(str, given)) if isinstance(given, list | tuple) else given
        site = site_of(text, Graph(model.weights), model.weights, dictionaries)
        site = as_wide_as(site, model, question.vector)
        if not site.places:
            raise PathsumError("This model has no heads to edit.")
    elif stray := [
        name for name in OF_AN_EDIT if getattr(_without_noise(question), name) is not None
    ]:
        raise PathsumError(
            f"`{stray[0]}=` says what an edit does, and there is none. Give `edit=` a site such as L9H9."
        )
    named = {place.dictionary for place in site.places} if site else set()
    others = tuple(one for one in dictionaries if one not in named)
    places = (part for place in site.places for part in (place, *place.parts)) if site else ()
    edited = {place.unit.sublayer for place in places}
    for one in others:
        if not one.writes.is_stream and (one.writes.sublayer in edited or model.other):
            raise PathsumError(
                f"{one.name} stands in for part of a sublayer that differs between the runs. Give a "
                "dictionary of the stream, or none."
            )
    return site, others


def ablation_for(
    model: Loaded, sites: Sequence[Site], question: Question, *, has_contrast: bool
) -> Ablation:
    """For an edit or a patch. Its means are still to be taken."""
    has_contrast |= question.has_contrast or question.blank is not None or model.other is not None
    kind = (
        ("contrast" if has_contrast else "zero") if question.ablation is None else question.ablation
    )
    seed = (
        question.seed if isinstance(kind, str) and kind == NOISE else _without_noise(question).seed
    )
    ablation = _ablation_of(kind, question.vector, question.scale, seed)
    if ablation.vector is not None and ablation.vector.dim() > 1:
        ablation = replace(ablation, where=_common_positions(sites))
    if model.other and kind != "contrast":
        raise PathsumError(
            f"The ablation {kind} takes nothing from another model. Leave out `ablation=` or "
            "`contrast_model=`."
        )
    for part in replaced_parts(sites):
        check_fits(model, ablation, part)
    if sites and not replaced_parts(sites):
        return Ablation("zero")  # Attention is only blocked, so nothing is taken from a contrast.
    if kind == "contrast" and not has_contrast:
        raise PathsumError(NO_CONTRAST)
    return ablation


def as_wide_as(site: Site, model: Loaded, vector: Any) -> Site:
    """With a direction in the stream, all the heads of a layer stand for attention's whole output."""
    weights, nodes = model.weights, dict.fromkeys(site.nodes)
    if tuple(getattr(vector, "shape", ()))[-1:] != (weights.width,):
        return site
    for place in site.nodes:
        if place.unit.kind == "head" and place.unit.number == 0 and place.is_output:
            mixer = weights.blocks[place.unit.layer].mixer
            heads = [place._replace(unit=unit) for unit in mixer.senders(place.unit.layer)]
            if mixer.head_width != weights.width and nodes.keys() >= set(heads):
                nodes = {each: None for each in nodes if each not in heads}
                nodes[Place(Unit(ATTENTION, place.unit.layer), place.where)] = None
    return replace(site, nodes=tuple(nodes))


def _without_noise(question: Question) -> Question:
    """The seed of a blank's noise is no edit's."""
    return question if question.noise is None else replace(question, seed=None)


def _common_positions(sites: Sequence[Site]) -> tuple[Where, ...]:
    first, *others = {place.where for site in sites for place in site.replaced} or {()}
    if others:
        raise PathsumError(
            "The vector has a row for each position, and the sites are at different positions. Give "
            "them all the same ones."
        )
    return first


def notes_on_patching(cases: Sequence[Case]) -> list[str]:
    """For replacements that come from a contrast."""
    if not any(GHOST in case.filled for case in cases):
        return []
    return [
        "A token that only the contrast has is not put into the run. It acts only through what is "
        "replaced at later positions."
    ]


def check_in_the_run(sites: Sequence[Site], case: Case, *, reverse: bool = False) -> None:
    """Of one prompt. Among many, a row that lacks a site's tokens counts as zero there."""
    for site in sites:
        named = [case.positions(where) for place in site.replaced for where in place.where]
        everywhere = any(not place.where for place in site.replaced)
        if any(named) and not everywhere and all(case.filled[j] == GHOST for j in chain(*named)):
            raise PathsumError(
                f"{site.name[:80]} is only at tokens that the {'contrast' if reverse else 'prompt'} "
                "lacks, so there is nothing to replace. Exchange the two prompts, which in `patch` "
                "is what `reverse=True` does."
            )


def replaced_parts(sites: Sequence[Site]) -> set[Place]:
    return {part for site in sites for place in site.replaced for part in place.parts}


def with_means(
    model: Loaded, ablation: Ablation, cases: Iterable[Case], parts: Iterable[Place]
) -> Ablation:
    """Over each case's contrast, or else its prompt. Any other ablation is left as it is."""
    if ablation.kind not in MEANS:
        return ablation
    cases, names = list(cases), dict[int | str, int]()
    if ablation.kind == BY_POSITION and len(cases) == 1 and cases[0].contrast is None:
        raise PathsumError(
            "One prompt's mean at each position is the prompt itself. Give several prompts, or "
            '`ablation="mean"`.'
        )
    if ablation.kind == BY_POSITION:
        distinct = dict.fromkeys(name for case in cases for name in position_names(case))
        names = {name: row for row, name in enumerate(distinct, 2)}
    return Ablation(ablation.kind, means=means_over(model, cases, parts, names), names=names)


def _ablation_of(kind: Any, vector: Any, scale: float | None, seed: int | None) -> Ablation:
    if isinstance(kind, Tensor | np.ndarray):
        raise PathsumError(
            "The ablation is an array, but it must be a word. Give the array as `vector=`, with "
            '`ablation="set"`.'
        )
    check_choice("ablation", kind, (*ABLATIONS, NOISE, *WITH_A_VECTOR))
    if vector is None and kind in ("set", "add") and scale is not None:
        vector = torch.ones(1)  # A neuron or a feature is one number, which the scale gives.
    if (vector is not None) != (kind in WITH_A_VECTOR):
        raise PathsumError(
            f"The ablation is {kind}, but `vector=` goes with set, add and remove, and they need one. "
            "A neuron or a feature needs only `scale=`."
        )
    if scale is not None and kind in ABLATIONS:
        raise PathsumError(f"The ablation {kind} has no size, so leave out `scale=`.")
    if seed is not None and kind != NOISE:
        raise PathsumError(f"The ablation {kind} is not random, so leave out `seed=`.")
    if scale is None and kind == NOISE:
        raise PathsumError(
            "Noise needs `scale=`, its standard deviation: no one size suits every site."
        )
    scale = 1.0 if scale is None else scale
    if not isinstance(scale, int | float) or not math.isfinite(scale):
        raise PathsumError(f"scale is {str(scale)[:80]}, but it must be a finite number.")
    check_count("seed", seed or 0, 2**32, least=0)
    return Ablation(kind, None if vector is None else _vector(vector, kind), scale, seed or 0)


def check_fits(model: Loaded, ablation: Ablation, place: Place) -> None:
    if place.unit.port == "A" and ablation.kind not in ("zero", "contrast"):
        raise PathsumError(
            f"A pattern is replaced by zeros or by the contrast's, not by {ablation.kind}."
        )
    if ablation.vector is None:
        return
    kind, layer, *_ = place.unit
    what, width = "the stream", model.weights.width
    if kind == "head" and place.unit.port != ADDED:
        what, width = "a head", model.weights.blocks[layer].mixer.width_of(place.unit.port)
    if kind == "feature" or place.unit.port == NEURONS:
        what, width = "a neuron or a feature", 1
    elif ablation.vector.shape[-1] == 1 and width > 1:
        raise PathsumError(
            f"The site is as wide as {what}, so it needs a `vector=` of {width:,} entries. One number "
            "is enough only for a neuron or a feature."
        )
    if ablation.vector.shape[-1] != width:
        raise PathsumError(
            f"The vector has {ablation.vector.shape[-1]:,} entries, but the site is as wide as {what}: "
            f"{width:,}. A direction in the stream goes with a site such as R5, A5, M3 or input."
        )


def _vector(given: Any, kind: str) -> Tensor:
    if isinstance(given, Tensor):
        real = not given.is_complex()
    else:
        real = isinstance(given, np.ndarray) and given.dtype.kind in "fiu"
    if not real:
        held = getattr(given, "dtype", type(given).__name__)
        raise PathsumError(
            f"The vector is of type {held}, but it must be a tensor or an array of real numbers."
        )
    size = math.prod(given.shape)
    shape = [length for length in given.shape if length != 1] or [1]
    if size > _LARGEST or len(shape) > 1 + (kind != "remove"):
        by_position = "" if kind == "remove" else " It may also have a row for each position."
        raise PathsumError(
            f"The vector has shape {list(given.shape)}, but it must have one axis, as wide as the "
            f"site.{by_position}"
        )
    if isinstance(given, Tensor):
        vector = given.detach().cpu().double().reshape(shape)
    else:
        vector = torch.tensor(given.astype(np.float64)).reshape(shape)
    if not vector.isfinite().all():
        raise PathsumError("The vector has a NaN or an infinity, but it must be finite numbers.")
    if kind == "remove" and not vector.any():
        raise PathsumError(
            "The vector is all zeros, so it has no direction to remove. Give another."
        )
    return vector
