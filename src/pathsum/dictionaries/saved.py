"""Dictionaries as SAELens and sparsify store them: a config, and named tensors."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from pathsum.dictionaries.coders import Matrices
from pathsum.errors import PathsumError
from pathsum.model.config import Config

_RULES = {
    "standard": "positive",
    "gated": "positive",
    "jumprelu": "positive",
    "topk": "topk",
    "abstopk": "abstopk",
    "transcoder": "positive",
    "skip_transcoder": "positive",
    "jumprelu_transcoder": "positive",
    "jumprelu_skip_transcoder": "positive",
}
_NORMALISATIONS = ("none", "layer_norm", "constant_norm_rescale")


class Saved(NamedTuple):
    """A coder, and what is recorded of where it belongs. None stands for no record."""

    coder: Matrices
    transcodes: bool
    reads: str | None = None
    writes: str | None = None
    model: str | None = None
    centred: bool | None = None


class _Tensors:
    """Hands out tensors by name and shape, so that none is misread or left over."""

    def __init__(self, tensors: Mapping[str, Tensor], name: str) -> None:
        self._left, self._name = dict(tensors), name

    def take(self, key: str, *shape: int | None) -> Tensor:
        if key not in self._left:
            raise PathsumError(f"{self._name} has no tensor {key}, which its config calls for.")
        tensor = self._left.pop(key)
        fits = tensor.dim() == len(shape) and all(
            size in (None, own) and own for size, own in zip(shape, tensor.shape, strict=True)
        )
        if not fits or not tensor.is_floating_point():
            wanted = ", ".join("any" if size is None else str(size) for size in shape)
            raise PathsumError(
                f"In {self._name}, {key} is {tensor.dtype} of shape {list(tensor.shape)}, but it must "
                f"be floating point of shape [{wanted}]. Save the dictionary again."
            )
        return tensor.detach()

    def finish(self) -> None:
        factors = self._left.get("scaling_factor")
        if factors is not None and bool((factors == 1).all()):  # Early SAELens wrote these ones.
            del self._left["scaling_factor"]
        if self._left:
            raise PathsumError(
                f"{self._name} has the tensors {', '.join(list(self._left)[:5])}, which pathsum does "
                "not know. Load it with its own library, and give pathsum that object."
            )


def from_saelens(values: Mapping[str, Any], tensors: Mapping[str, Tensor], name: str) -> Saved:
    config = Config(values, f"The config of {name}")
    # Before version 6, there was no section of its own for where a dictionary belongs.
    about = config.section("metadata") if values.get("metadata") else config
    kind, k = config.text("architecture", default="standard"), config.get("k")
    function = config.text("activation_fn", "activation_fn_str", default="relu")
    if function == "topk":
        kind, k = "topk", config.section("activation_fn_kwargs").get("k") or k
    normalise = config.get("normalize_activations") or "none"
    for key, value, known in (
        ("architecture", kind, tuple(_RULES)),
        ("activation_fn", function, ("relu", "topk")),
        ("normalize_activations", normalise, _NORMALISATIONS),
        ("hook_head_index", about.get("hook_head_index", "hook_point_head_index"), (None,)),
    ):
        if value not in known:
            raise PathsumError(
                f"{name} sets {key} to {str(value)[:80]}, which pathsum does not read from a file. "
                "Load it with SAELens, fold in any scaling, and give pathsum that object."
            )
    transcodes, held = kind.endswith("transcoder"), _Tensors(tensors, name)
    encoder = held.take("W_enc", None, None)
    wide, size = encoder.shape
    decoder = held.take("W_dec", size, None if transcodes else wide)
    offset = held.take("b_dec", decoder.shape[1])
    shifts = not transcodes and config.flag("apply_b_dec_to_input", default=True)
    coder = Matrices(
        encoder,
        decoder,
        _RULES[kind],
        k=Config({"k": k}, config.where).size("k", most=size) if "topk" in kind else 0,
        bias=held.take("b_mag" if kind == "gated" else "b_enc", size),
        thresholds=held.take("threshold", size) if "jumprelu" in kind else None,
        shift=offset if shifts else None,
        offset=offset,
        skip=held.take("W_skip", decoder.shape[1], wide).T if "skip" in kind else None,
        normalise=normalise,
        restores=not transcodes,
    )
    if kind == "gated":
        coder = _gated(coder, held.take("b_gate", size), held.take("r_mag", size))
    if "topk" in kind and config.flag("rescale_acts_by_decoder_norm", default=False):
        coder = _rescaled(coder)
    held.finish()
    loading, centred = about.section("model_from_pretrained_kwargs"), None
    if loading.get("center_writing_weights") is not None:
        centred = loading.flag("center_writing_weights", default=False)
    return Saved(
        coder,
        transcodes,
        reads=about.text("hook_name", "hook_point", default="") or None,
        writes=about.text("hook_name_out", "out_hook_point", default="") or None,
        model=about.text("model_name", default="") or None,
        centred=centred,
    )


def from_sparsify(values: Mapping[str, Any], tensors: Mapping[str, Tensor], name: str) -> Saved:
    """Its site is recorded only in its folder's name."""
    config, held = Config(values, f"The config of {name}"), _Tensors(tensors, name)
    encoder = held.take("encoder.weight", None, None).T
    wide, size = encoder.shape
    rule, k = config.text("activation", default="topk"), config.size("k", most=size)
    if (
        rule not in ("topk", "groupmax")
        or (rule == "groupmax" and size % k)
        or config.get("signed")
    ):
        raise PathsumError(
            f"{name} has an activation that pathsum does not read from a file. It reads topk and "
            "groupmax, neither of them signed."
        )
    transcodes, offset = config.flag("transcode", default=False), held.take("b_dec", wide)
    coder = Matrices(
        encoder,
        held.take("W_dec", size, wide),
        rule,
        k=k,
        bias=held.take("encoder.bias", size),
        shift=None if transcodes else offset,
        offset=offset,
        skip=held.take("W_skip", wide, wide).T if config.get("skip_connection") else None,
    )
    held.finish()
    return Saved(coder, transcodes, centred=False)


def _gated(coder: Matrices, gate_bias: Tensor, log_gains: Tensor) -> Matrices:
    """The gate and the magnitude share an encoder, so the gate is a threshold on the magnitude."""
    assert coder.bias is not None
    gains = _wide(log_gains).exp()
    return replace(coder, gains=gains, thresholds=coder.bias - gate_bias * gains)


def _rescaled(coder: Matrices) -> Matrices:
    assert coder.bias is not None
    decoder = _wide(coder.decoder)
    norms = decoder.norm(dim=1)
    return replace(coder, gains=norms, bias=coder.bias * norms, decoder=decoder / norms[:, None])


def _wide(x: Tensor) -> Tensor:
    return x if x.dtype.itemsize >= 4 else x.float()
