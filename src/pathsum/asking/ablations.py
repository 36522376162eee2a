"""The options that say what takes a site's place."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pathsum.edits.replacements import ABLATIONS, NOISE, WITH_A_VECTOR, Ablation
from pathsum.edits.sites import Place
from pathsum.errors import PathsumError, check_choice, check_count
from pathsum.model.loading import Loaded
from pathsum.model.units import NEURONS

_WIDEST = 1 << 20


def ablation_of(kind: Any, vector: Any, scale: float | None, seed: int | None) -> Ablation:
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
    if kind == "head":
        what, width = "a head", model.weights.blocks[layer].mixer.head_width
    if kind == "feature" or place.unit.port == NEURONS:
        what, width = "a neuron or a feature", 1
    elif len(ablation.vector) == 1 and width > 1:
        raise PathsumError(
            f"The site is as wide as {what}, so it needs a `vector=` of {width:,} entries. One number "
            "is enough only for a neuron or a feature."
        )
    if len(ablation.vector) != width:
        raise PathsumError(
            f"The vector has {len(ablation.vector):,} entries, but the site is as wide as {what}: "
            f"{width:,}. A direction in the stream goes with a site such as R5, M3 or input."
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
    if size > _WIDEST or size != max(given.shape, default=1):
        raise PathsumError(
            f"The vector has shape {list(given.shape)}, but it must have one axis, as wide as the site."
        )
    if isinstance(given, Tensor):
        vector = given.detach().cpu().double().flatten()
    else:
        vector = torch.tensor(given.astype(np.float64)).flatten()
    if not vector.isfinite().all():
        raise PathsumError("The vector has a NaN or an infinity, but it must be finite numbers.")
    if kind == "remove" and not vector.any():
        raise PathsumError(
            "The vector is all zeros, so it has no direction to remove. Give another."
        )
    return vector
