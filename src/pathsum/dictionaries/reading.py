"""From whatever the user has to a dictionary that is known to fit the model."""

import os
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import PurePosixPath
from tokenize import TokenError
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pathsum.dictionaries.coders import Coder, Matrices
from pathsum.dictionaries.codes import code_of
from pathsum.dictionaries.dictionary import Dictionary, description
from pathsum.dictionaries.folders import read_folder
from pathsum.dictionaries.labels import Labels, labels_of
from pathsum.dictionaries.live import Live
from pathsum.dictionaries.saved import Saved, from_saelens, from_sparsify
from pathsum.dictionaries.site_names import Site, module_input, site_of
from pathsum.errors import PathsumError
from pathsum.model.forward import record
from pathsum.model.loading import Loaded
from pathsum.model.spots import DIVIDED, NORMED, Spot

_SAMPLE = (
    "The river rose in the spring of 1927, and the town council met twice a day. Nobody could say "
    "how high the water would come, so the baker moved her flour upstairs and waited for news."
)


class Options(NamedTuple):
    site: str | None = None
    reads: str | None = None
    labels: Labels | None = None
    centred: bool | None = None
    any_model: bool = False


def dictionary_of(model: Loaded, given: Any, options: Options) -> Dictionary:
    weights = model.weights
    name, saved = _saved(given)
    notes = _check_model(model, name, saved and saved.model, any_model=options.any_model)
    reads, (layer, writes) = _spots(model, name, saved, options)
    wanted = reads.width(weights), writes.width(weights)
    coder: Coder
    if saved:
        coder = saved.coder.to(weights.device, weights.dtype)
    else:
        coder = Live(
            given, name, torch.ones(1, wanted[0], dtype=weights.dtype, device=weights.device)
        )
    for own, width, spot in zip(coder.widths, wanted, (reads, writes), strict=True):
        if own != width:
            raise PathsumError(
                f"{name} is for vectors of width {own:,}, but in {model.name} {spot} has width "
                f"{width:,}. It is for another model or another site."
            )
    labels = {} if options.labels is None else labels_of(options.labels, coder.size)
    trained = saved is None or saved.coder.rule != "all"
    found = Dictionary(
        name,
        description(model),
        layer,
        reads,
        writes,
        coder,
        trained=trained,
        labels=labels,
        notes=notes,
    )
    centred = saved.centred if saved and options.centred is None else options.centred
    if centred is None and saved:
        return _better_centring(model, found)
    return replace(found, centred=bool(centred))


def _saved(given: Any) -> tuple[str, Saved | None]:
    """A name for it, and its matrices unless only its own methods can run it."""
    if isinstance(given, str | os.PathLike):
        name = os.fspath(given)
        if name.lower().endswith(".npy"):
            return name, _directions(_read_array(name), name)
        return name, read_folder(name)
    if isinstance(given, Tensor | np.ndarray):
        return "the directions", _directions(given, "The matrix of directions")
    name, library = type(given).__name__, type(given).__module__.partition(".")[0]
    if not all(callable(getattr(given, method, None)) for method in ("encode", "decode")):
        raise PathsumError(
            f"A dictionary is a folder, a hub id, a matrix of directions or an object with encode and "
            f"decode, not {name}."
        )
    if reader := {"sae_lens": from_saelens, "sparsify": from_sparsify}.get(library):
        # Some of their classes keep state between the two methods, so their weights are read.
        with suppress(PathsumError, AttributeError):
            return name, reader(given.cfg.to_dict(), given.state_dict(), name)
    return name, None


def _read_array(name: str) -> Any:
    try:
        # Mapped, so that a wrong and huge file is refused by its shape without being read.
        return np.lib.format.open_memmap(name, "r")
    except (OSError, ValueError, SyntaxError, TokenError) as error:  # A header is parsed as Python.
        cause = getattr(error, "strerror", None) or "it is not an array of numbers"
        raise PathsumError(f"{name} cannot be read: {cause}. Write it with numpy.save.") from None


def _directions(given: Any, name: str) -> Saved:
    shape = list(given.shape)
    real = not given.is_complex() if isinstance(given, Tensor) else given.dtype.kind in "fiu"
    if not real:
        raise PathsumError(f"{name} holds {given.dtype}, but directions are made of real numbers.")
    few_rows = len(shape) == 1 or (len(shape) == 2 and shape[0] <= shape[1])
    if not few_rows or 0 in shape:
        raise PathsumError(
            f"{name} has shape {shape}, but it must have a direction in each row, and no more rows "
            "than columns. More directions than that need an encoder to choose among them."
        )
    matrix = given.detach() if isinstance(given, Tensor) else torch.tensor(np.array(given, "f8"))
    if not matrix.isfinite().all():
        raise PathsumError(f"{name} has a NaN or an infinity, but it must be finite numbers.")
    return Saved(Matrices.of_directions(torch.atleast_2d(matrix)), False, centred=False)


def _check_model(
    model: Loaded, name: str, trained_on: str | None, *, any_model: bool
) -> tuple[str, ...]:
    def plain(model_name: str) -> str:
        last = PurePosixPath(model_name.lower()).name
        return re.sub(r"^meta-|-small$|-hf$|[^a-z0-9]", "", last)

    if not trained_on or plain(trained_on) == plain(model.name):
        return ()
    mismatch = f"{name} was trained on {trained_on[:80]}, and this model is {model.name}."
    # Only a name on the hub says which model this is. A folder may be called anything.
    if model.revision and not any_model:
        raise PathsumError(f"{mismatch} To use it all the same, give `any_model=True`.")
    return (mismatch,)


def _spots(model: Loaded, name: str, saved: Saved | None, options: Options) -> tuple[Spot, Site]:
    def chosen(given: str | None, recorded: str | None) -> Site | None:
        sites = [
            site_of(text, model.weights, name) for text in (recorded, given) if text is not None
        ]
        if sites and sites[0].spot != sites[-1].spot:
            raise PathsumError(
                f"{name} is for {sites[0].spot} ({recorded}), not for {sites[-1].spot} ({given}). "
                "Leave the site out, or take another dictionary."
            )
        return sites[0] if sites else None

    transcodes = bool(saved and saved.transcodes)
    recorded = saved and (saved.writes if transcodes else saved.writes or saved.reads)
    writes = chosen(options.site, recorded)
    if writes is None:
        raise PathsumError(
            f"Nothing says which vector {name} reconstructs. Give `site=`: R8 for the stream that "
            "enters layer 8, M8 for an MLP's output, or a hook's name."
        )
    if writes.spot.part in (DIVIDED, NORMED):
        raise PathsumError(
            f"{name} reconstructs {writes.spot}, which is added to nothing, so no path starts there. "
            "A transcoder may read it."
        )
    source = chosen(options.reads, saved.reads if saved and transcodes else None)
    if source is None:
        reads = module_input(writes, name) if transcodes else writes.spot
        return reads, writes
    _check_order(name, source.spot, writes)
    return source.spot, writes


def _check_order(name: str, reads: Spot, writes: Site) -> None:
    """A transcoder stands in for an MLP, or for the step from one stream to the next."""
    kind, layer = writes.spot.sublayer
    is_input = reads.is_stream or reads.part in (DIVIDED, NORMED)
    own_mlp = kind == "mlp" and is_input and reads.sublayer.layer == layer
    own_layer = kind == "stream" and reads.sublayer == ("stream", layer - 1)
    if not (reads == writes.spot or own_mlp or own_layer):
        raise PathsumError(
            f"{name} reads {reads} and reconstructs {writes.spot}. A transcoder must go from the input "
            "of one MLP, or of one layer, to its output."
        )


def _better_centring(model: Loaded, plain: Dictionary) -> Dictionary:
    """SAELens keeps the centring of some releases outside their files, so both ways are tried."""
    centred, vocabulary = replace(plain, centred=True), model.vocabulary
    if not (model.weights.final_norm.centre and centred.centres(centred.writes)):
        return plain
    ids = vocabulary.encode(_SAMPLE) if vocabulary.reads_text else list(range(vocabulary.size))
    ids = [vocabulary.bos or 0, *ids][: min(model.weights.context, 64)]
    trace = record(model.weights, model.embed([ids]))
    as_is, less_mean = (code_of(each, trace).unexplained for each in (plain, centred))
    guess = "less its mean" if less_mean < as_is else "as it is"
    note = (
        f"{plain.name} does not record whether it was trained on centred vectors. Each is given to it "
        f"{guess}, which on a sample text leaves {min(as_is, less_mean):.1%} of the variance "
        f"unexplained, against {max(as_is, less_mean):.1%}."
    )
    return replace(centred if less_mean < as_is else plain, notes=(*plain.notes, note))
