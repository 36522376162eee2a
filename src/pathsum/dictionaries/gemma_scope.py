"""Gemma Scope's JumpReLU dictionaries, whose names say where they belong.

    google/gemma-scope-2b-pt-res/layer_20/width_16k/average_l0_71        params.npz
    google/gemma-scope-2-1b-pt/resid_post/layer_13_width_16k_l0_medium   params.safetensors

The sites and scales are those that SAELens 6.61 gives them.
"""

import math
import re
import zipfile
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from pathsum.dictionaries.coders import Matrices
from pathsum.dictionaries.saved import Record, saelens_coder
from pathsum.errors import PathsumError
from pathsum.model.checkpoint import read_tensors
from pathsum.model.repository import Repository

FILES = ("params.npz", "params.safetensors")
_MLP_OUT = "blocks.{}.hook_mlp_out"
# What each kind reads, and what it writes if that differs.
_FIRST = {
    "res": ("blocks.{}.hook_resid_post", None),
    "att": ("blocks.{}.attn.hook_z", None),
    "mlp": (_MLP_OUT, None),
    "transcoders": ("blocks.{}.ln2.hook_normalized", _MLP_OUT),
}
_SECOND = {"resid_post": _FIRST["res"], "attn_out": _FIRST["att"], "mlp_out": _FIRST["mlp"]}
_SECOND["transcoder"] = "blocks.{}.mlp.hook_in", _MLP_OUT


def read_scope(name: str, place: str, home: Repository) -> tuple[Matrices, Record]:
    """`place` is its whole path, or its hub id and folder."""
    is_first = FILES[1] not in home.at_hand and home.has(FILES[0])
    file = home.file(FILES[0] if is_first else FILES[1])
    stored = _arrays(file) if is_first else read_tensors([file], mapped=False)
    tensors = {re.sub("^w_", "W_", key): tensor for key, tensor in stored.items()}
    if (skip := tensors.pop("affine_skip_connection", None)) is not None:
        tensors["W_skip"] = skip.transpose(0, -1)
    record = _record(place, is_first=is_first)
    if record.reads == "hook_embed" and {"W_enc", "W_dec", "b_dec"} <= tensors.keys():
        # These were trained on the embeddings before the model scales them.
        scale = math.sqrt(tensors["b_dec"].numel())
        tensors |= {"W_dec": tensors["W_dec"] * scale, "b_dec": tensors["b_dec"] * scale}
        tensors["W_enc"] = tensors["W_enc"] / scale
    kind = "jumprelu_transcoder" if record.transcodes else "jumprelu"
    kind = kind if skip is None else "jumprelu_skip_transcoder"
    return saelens_coder(
        {"architecture": kind, "apply_b_dec_to_input": False}, tensors, name
    ), record


def _record(place: str, *, is_first: bool) -> Record:
    """One that was moved out of its folders says nothing."""
    first = re.search(r"gemma-scope-(\w+)-(pt|it)-([a-z]+).*/(?:layer_(\d+)|embedding)/", place)
    second = re.search(rf"/({'|'.join(_SECOND)})(?:_all)?/layer_(\d+)_", place)
    if is_first and first and first[3] in _FIRST:
        size, tuned, kind, layer = first.groups()
        sites = ("hook_embed", None) if layer is None else _FIRST[kind]
        model = f"gemma-2-{size}" + ("-it" if tuned == "it" else "")
    elif second and not is_first:
        sites, layer = _SECOND[second[1]], second[2]
        named = re.search(r"gemma-scope-2-(\w+-(?:pt|it))", place)
        model = f"gemma-3-{named[1]}" if named else ""
    else:
        return Record()
    reads, writes = (site and site.format(layer) for site in sites)
    return Record(bool(writes), reads=reads, writes=writes, model=model or None)


def _arrays(file: Path) -> dict[str, Tensor]:
    try:
        with file.open("rb") as opened, np.load(opened, allow_pickle=False) as arrays:
            return {key: torch.from_numpy(arrays[key]) for key in arrays}
    except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile):
        raise PathsumError(
            f"{file} is damaged, or holds more than arrays of numbers. Download it again."
        ) from None
