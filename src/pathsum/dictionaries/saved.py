"""Dictionaries as SAELens and sparsify store them: a config, and named tensors."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from pathsum.dictionaries.coders import Matrices
from pathsum.dictionaries.processing import Processing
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
    "topk_transcoder": "topk",
    "topk_skip_transcoder": "topk",
    "jumprelu_transcoder": "positive",
    "jumprelu_skip_transcoder": "positive",
}
_NORMALISATIONS = ("none", "layer_norm", "constant_norm_rescale")


class Record(NamedTuple):
    """Where a dictionary belongs, and how it was trained. None stands for no record."""

    transcodes: bool | None = False
    steps: Processing | None = Processing()
    reads: str | None = None
    writes: str | None = None
    model: str | None = None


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


def saelens_record(values: Mapping[str, Any], name: str) -> Record:
    config = Config(values, f"The config of {name}")
    # Before version 6, there was no section of its own for where a dictionary belongs.
    about = Config(config.values | config.section("metadata").values, config.where)
    if (head := about.get("hook_head_index", "hook_point_head_index")) is not None:
        raise PathsumError(
            f"{name} sets hook_head_index to {str(head)[:80]}, so it is for one head. pathsum takes "
            "a dictionary for all of a layer's heads together."
        )
    loading = about.section("model_from_pretrained_kwargs")
    steps = Processing(*(loading.flag(step, default=False) for step in Processing._fields))
    # SAELens takes only the steps that are named. But releases that name none were often trained
    # with TransformerLens's defaults, and the package's own list is all that says so.
    names_steps = any(loading.get(step) is not None for step in Processing._fields)
    never_processed = about.get("model_class_name") in ("TransformerBridge", "AutoModelForCausalLM")
    reads = about.text("hook_name", "hook_point", default="") or None
    writes = about.text("hook_name_out", "out_hook_point", default="") or None
    transcodes = "transcoder" in config.text("architecture", default="standard")
    return Record(
        transcodes or bool(reads and writes and reads != writes),
        steps if names_steps or never_processed else None,
        reads,
        writes,
        about.text("model_name", default="") or None,
    )


def saelens_coder(values: Mapping[str, Any], tensors: Mapping[str, Tensor], name: str) -> Matrices:
    config = Config(values, f"The config of {name}")
    kind, k = config.text("architecture", default="standard"), config.get("k")
    function = config.text("activation_fn", "activation_fn_str", default="relu")
    if function == "topk":
        kind, k = "topk", config.section("activation_fn_kwargs").get("k") or k
    normalise = config.get("normalize_activations") or "none"
    for key, value, known in (
        ("architecture", kind, tuple(_RULES)),
        ("activation_fn", function, ("relu", "topk")),
        ("normalize_activations", normalise, _NORMALISATIONS),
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
    return coder


def sparsify_record(values: Mapping[str, Any], name: str) -> Record:
    """Its site is recorded only in its folder's name.

    Older configs lack `transcode`, and sparsify sets it to false when it loads one. An autoencoder
    has no use for a skip connection, which could copy its input.
    """
    config = Config(values, f"The config of {name}")
    is_old, skips = config.get("transcode") is None, config.flag("skip_connection", default=False)
    if config.flag("transcode", default=False) or (is_old and skips):
        return Record(transcodes=True)
    return Record(transcodes=None if is_old or skips else False)


def sparsify_coder(values: Mapping[str, Any], tensors: Mapping[str, Tensor], name: str) -> Matrices:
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
    offset = held.take("b_dec", wide)
    coder = Matrices(
        encoder,
        held.take("W_dec", size, wide),
        rule,
        k=k,
        bias=held.take("encoder.bias", size),
        # A transcoder whose config does not call it one still takes the offset from its input.
        shift=None if config.flag("transcode", default=False) else offset,
        offset=offset,
        skip=held.take("W_skip", wide, wide).T if config.get("skip_connection") else None,
    )
    held.finish()
    return coder


def _gated(coder: Matrices, gate_bias: Tensor, log_gains: Tensor) -> Matrices:
    """The gate and the magnitude share an encoder, so the gate is a threshold on the magnitude."""
    assert coder.bias is not None
    gains = _wide(log_gains).exp()
    return replace(coder, gains=gains, thresholds=coder.bias - gate_bias * gains)


def _rescaled(coder: Matrices) -> Matrices:
    assert coder.bias is not None
    decoder = _wide(coder.decoder)
    norms = decoder.norm(dim=1)
    units = decoder / norms.where(norms > 0, 1)[:, None]
    return replace(coder, gains=norms, bias=coder.bias * norms, decoder=units)


def _wide(x: Tensor) -> Tensor:
    return x if x.dtype.itemsize >= 4 else x.float()
