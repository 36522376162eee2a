"""From whatever the user has to a dictionary that is known to fit the model."""

import copy
import os
from contextlib import suppress
from dataclasses import replace
from itertools import product
from tokenize import TokenError
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pathsum.dictionaries import saved
from pathsum.dictionaries.coders import Coder, Folded, Live, Matrices
from pathsum.dictionaries.dictionary import Dictionary, description
from pathsum.dictionaries.fit import best_of, centred_if_so, projects, sample_run
from pathsum.dictionaries.folders import read_folder
from pathsum.dictionaries.labels import Labels, labels_of
from pathsum.dictionaries.names import same_model
from pathsum.dictionaries.processing import Processing, is_centred_by_lens, processed
from pathsum.dictionaries.saved import Record
from pathsum.dictionaries.site_names import DictionarySite, module_input, site_of
from pathsum.errors import PathsumError
from pathsum.model.loading import Loaded
from pathsum.model.units import DIVIDED, NORMED, Unit, in_words


class Options(NamedTuple):
    site: str | None = None
    reads: str | None = None
    labels: Labels | None = None
    centred: bool | None = None
    any_model: bool = False


def dictionary_of(model: Loaded, given: Any, options: Options) -> Dictionary:
    weights = model.weights
    name, source, record = _source(given)
    notes = _check_model(model, name, record.model, any_model=options.any_model)
    reads, (layer, writes) = _parts(
        model, name, record, options, transcodes=bool(record.transcodes)
    )
    wanted = weights.width_of(reads), weights.width_of(writes)
    coder: Coder
    if isinstance(source, Matrices):
        coder = source.to(weights.device, weights.dtype)
    else:
        like = torch.ones(1, wanted[0], dtype=weights.dtype, device=weights.device)
        coder = Live(source, name, like)
    for own, width, part in zip(coder.widths, wanted, (reads, writes), strict=True):
        if own != width:
            raise PathsumError(
                f"{name} is for vectors of width {own:,}, but in {model.name} {in_words(part)} has "
                f"width {width:,}. It is for another model or another site."
            )
    labels = {} if options.labels is None else labels_of(options.labels, coder.size)
    plain = Dictionary(
        name, description(model), layer, reads, writes, coder, labels=labels, notes=notes
    )
    readings = _readings(model, plain, record, options)
    first = next(iter(readings.values()))
    if isinstance(source, Matrices) and source.rule == "all":
        return first
    sample = sample_run(model)
    if isinstance(coder, Live) and record == Record() and projects(first, sample):
        return first
    if record.steps is None and options.centred is None and is_centred_by_lens(weights):
        readings = {words: centred_if_so(one, sample) for words, one in readings.items()}
    return best_of(readings, sample)


def _readings(
    model: Loaded, plain: Dictionary, record: Record, options: Options
) -> dict[str, Dictionary]:
    """Each different way to read it that its record leaves open, by its description."""
    found: dict[str, Dictionary] = {}
    kinds = [False, True] if record.transcodes is None else [record.transcodes]
    foldings = [Processing(), Processing(fold_ln=True, fold_value_biases=True)]
    for transcodes, steps in product(kinds, foldings if record.steps is None else [record.steps]):
        if options.centred is not None:
            steps = steps._replace(center_writing_weights=False)
        try:
            reads, _ = _parts(model, plain.name, record, options, transcodes=transcodes)
            one = processed(replace(plain, reads=reads), model.weights, steps)
        except PathsumError:
            if not found:
                raise
            continue  # It is only a guess, which this site or this model rules out.
        if options.centred is not None:
            one = replace(one, centred=bool(options.centred))
        found.setdefault(_described(one), one)
    return found


def _described(one: Dictionary) -> str:
    words = in_words(one.reads) + (" before its norm's gain" if one.reads.port == DIVIDED else "")
    if isinstance(one.coder, Folded):
        words += ", with the biases folded away"
    return words


def _source(given: Any) -> tuple[str, Any, Record]:
    """A name for it, its matrices or else an object whose methods run it, and its record."""
    if isinstance(given, str | os.PathLike):
        name = os.fspath(given)
        if name.lower().endswith(".npy"):
            return name, _directions(_read_array(name), name), Record()
        return name, *read_folder(name)
    if isinstance(given, Tensor | np.ndarray):
        return "the directions", _directions(given, "The matrix of directions"), Record()
    name = type(given).__name__
    if not all(callable(getattr(given, method, None)) for method in ("encode", "decode")):
        raise PathsumError(
            f"A dictionary is a folder, a hub id, a matrix of directions or an object with encode and "
            f"decode, not {name}."
        )
    own, *inherited = (each.__module__.partition(".")[0] for each in type(given).__mro__)
    if own == "sparsify":
        config = given.cfg.to_dict()
        coder = saved.sparsify_coder(config, given.state_dict(), name)
        return name, coder, saved.sparsify_record(config, name)
    if "sae_lens" not in (own, *inherited):
        return name, given, Record()
    config = given.cfg.to_dict()
    record = saved.saelens_record(config, name)
    # Some of its classes keep state between the two methods, so their weights are read. A class
    # that is not known here, or a user's subclass, may compute anything.
    if own == "sae_lens":
        with suppress(PathsumError):
            return name, saved.saelens_coder(config, given.state_dict(), name), record
    flat = copy.copy(given)  # It would take the rows for heads, and the caller's must not change.
    flat.turn_off_forward_pass_hook_z_reshaping()
    return name, flat, record


def _read_array(name: str) -> Any:
    try:
        # Mapped, so that a wrong and huge file is refused by its shape without being read.
        return np.lib.format.open_memmap(name, "r")
    except (OSError, ValueError, SyntaxError, TokenError) as error:  # A header is parsed as Python.
        cause = getattr(error, "strerror", None) or "it is not an array of numbers"
        raise PathsumError(f"{name} cannot be read: {cause}. Write it with numpy.save.") from None


def _directions(given: Any, name: str) -> Matrices:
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
    return Matrices.of_directions(torch.atleast_2d(matrix))


def _check_model(
    model: Loaded, name: str, trained_on: str | None, *, any_model: bool
) -> tuple[str, ...]:
    if not trained_on or same_model(trained_on, model.name):
        return ()
    mismatch = f"{name} was trained on {trained_on[:80]}, and this model is {model.name}."
    # Only a name on the hub says which model this is. A folder may be called anything.
    if model.revision and not any_model:
        raise PathsumError(f"{mismatch} To use it all the same, give `any_model=True`.")
    return (mismatch,)


def _parts(
    model: Loaded, name: str, record: Record, options: Options, *, transcodes: bool
) -> tuple[Unit, DictionarySite]:
    def chosen(given: str | None, recorded: str | None) -> DictionarySite | None:
        sites = [
            site_of(text, model.weights, name) for text in (recorded, given) if text is not None
        ]
        if sites and sites[0].part != sites[-1].part:
            raise PathsumError(
                f"{name} is for {in_words(sites[0].part)} ({recorded}), not for "
                f"{in_words(sites[-1].part)} ({given}). Leave the site out, or take another "
                "dictionary."
            )
        return sites[0] if sites else None

    writes = chosen(options.site, record.writes if transcodes else record.writes or record.reads)
    if writes is None:
        raise PathsumError(
            f"Nothing says which vector {name} reconstructs. Give `site=`: R8 for the stream that "
            "enters layer 8, M8 for an MLP's output, or a hook's name."
        )
    if writes.part.port in (DIVIDED, NORMED):
        raise PathsumError(
            f"{name} reconstructs {in_words(writes.part)}, which is added to nothing, so no path "
            "starts there. A transcoder may read it."
        )
    source = chosen(options.reads, record.reads if transcodes else None)
    if source is None:
        reads = module_input(writes, name) if transcodes else writes.part
        return reads, writes
    _check_order(name, source.part, writes)
    return source.part, writes


def _check_order(name: str, reads: Unit, writes: DictionarySite) -> None:
    """A transcoder stands in for an MLP, or for the step from one stream to the next."""
    kind, layer, *_ = writes.part
    is_input = reads.is_stream or reads.port in (DIVIDED, NORMED)
    own_mlp = kind == "mlp" and is_input and reads.layer == layer
    own_layer = kind == "stream" and reads == Unit("stream", layer - 1)
    if not (reads == writes.part or own_mlp or own_layer):
        raise PathsumError(
            f"{name} reads {in_words(reads)} and reconstructs {in_words(writes.part)}. A transcoder "
            "must go from the input of one MLP, or of one layer, to its output."
        )
