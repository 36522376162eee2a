"""A model that is already in memory: from transformers, or from TransformerLens.

Objects are recognised by their attributes, so neither library is imported. Nothing is written to
them. Their tensors are shared, and their logits are compared with ours each time they are read.

pathsum computes on one device. Weights on other devices are copied to that one if they fit.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from pathsum.budget import free_memory
from pathsum.errors import PathsumError
from pathsum.model.lora import Adapter, without_adapters
from pathsum.model.maps import At
from pathsum.model.recording import record
from pathsum.model.transformer import Transformer
from pathsum.model.watching import hooked_modules, modules_of
from pathsum.text import byte_size, some_of

_TEST_TOKENS = 9
_NAMES_SHOWN = 2


@dataclass(frozen=True)
class State:
    """A config and tensors, as a checkpoint on disk would hold them."""

    name: str
    config: dict[str, Any]
    tensors: dict[str, Tensor]
    notes: tuple[str, ...]
    wrapped: bool = False
    adapter: Adapter = field(default_factory=Adapter)  # what is still to be merged
    generation: dict[str, Any] = field(default_factory=dict)  # its generation config


def state_of(model: torch.nn.Module) -> State:
    inner = getattr(model, "original_model", model)
    notes = []
    if hooked := hooked_modules(model):
        notes.append(
            f"The model has hooks, on {some_of(hooked, 1)}. They did not change its logits on a few "
            "test tokens, and these numbers are for the model without them."
        )
    if hasattr(getattr(inner, "config", None), "model_type"):
        config = inner.config.to_dict()  # type: ignore[union-attr, operator]
        config.pop("auto_map", None)  # Its code is loaded already, and the logits will tell.
        # bitsandbytes may have reordered weights for this CPU, and would undo that in place, with loss.
        states = (getattr(weight, "quant_state", None) for weight in inner.parameters())
        with _switched_off("packing_format_for_cpu", states):
            tensors, adapter, in_use = without_adapters(inner)
        tensors = {n.replace("._original_component", ""): t for n, t in tensors.items()}
        if in_use is not None:
            notes.append(f"LoRA adapters in use: {', '.join(in_use) or 'none'}.")
        name = config.get("_name_or_path") or type(inner).__name__
        generation = dict(getattr(getattr(inner, "generation_config", None), "__dict__", {}))
        return State(name, config, tensors, tuple(notes), inner is not model, adapter, generation)
    if not hasattr(getattr(model, "cfg", None), "d_model"):
        raise PathsumError(
            f"A {type(model).__name__} is not a model that pathsum knows. Give a causal language "
            "model from transformers, a TransformerBridge or a HookedTransformer."
        )
    config = {key: value for key, value in vars(model.cfg).items() if key != "model_type"}
    tensors = dict(model.state_dict())
    if inner is not model:
        tensors = dict(_hooked_names(tensors, config["d_head"]))
    return State(config.get("model_name") or "the model", config, tensors, tuple(notes))


def compare(model: torch.nn.Module, weights: Transformer, tokens: int, *, quantised: bool) -> None:
    """Refuse a copy whose logits are not the object's: its hooks or its code are doing something."""
    random = torch.Generator("cpu").manual_seed(0)
    ids = torch.randint(
        tokens, (min(_TEST_TOKENS, weights.context),), generator=random, device="cpu"
    )
    parameter = next(model.parameters())  # The embedding comes first, and takes the ids.
    try:
        with (
            torch.no_grad(),
            _switched_off("training", model.modules()),
            # bitsandbytes would reorder and round its weights for this CPU, for good.
            _switched_off("support_avx512bf16_for_cpu", modules_of(model)),
        ):
            output = model(ids[None].to(parameter.device))
    except Exception as error:  # A hook that was written for one prompt can fail in any way.
        raise PathsumError(
            f"The model failed on {len(ids)} test tokens ({type(error).__name__}: "
            f"{str(error)[:200]}). Remove any hooks or patches from it and check that it runs as it "
            "is, or give pathsum its name."
        ) from error
    theirs = getattr(output, "logits", output)
    if not isinstance(theirs, Tensor):
        raise PathsumError("This model gives no logits. Load it with AutoModelForCausalLM.")
    theirs = theirs[0].cpu().double()
    ours = record(weights, weights.inputs([ids.tolist()])).logits(At(0)).cpu().double()
    # The object works in its own precision, and rounds its logits at their full size.
    least = (
        torch.bfloat16 if quantised else torch.float32
    )  # A packed layer may round what it reads.
    rounding = 8 * max(torch.finfo(parameter.dtype).eps, torch.finfo(least).eps)
    # Every layer rounds too, and those errors add up as a random walk.
    rounding *= max(1.0, math.sqrt(len(weights.blocks) / 12))
    allowed = 1e-3 * theirs.std(-1).mean() + rounding * theirs.square().mean().sqrt()
    difference = (ours - theirs).square().mean().sqrt()
    if not difference <= allowed:
        raise PathsumError(
            f"The model's logits differ from those of its own weights by {difference:.2g}, where "
            f"rounding would allow {allowed:.2g}. Remove any hooks or patches from it, or load it "
            "again, or give pathsum its name."
        )


@contextmanager
def _switched_off(flag: str, owners: Iterable[object]) -> Iterator[None]:
    """Each is then as it was."""
    before = [(owner, value) for owner in owners if (value := getattr(owner, flag, False))]
    try:
        for owner, _ in before:
            setattr(owner, flag, False)
        yield
    finally:
        for owner, value in before:
            setattr(owner, flag, value)


def _hooked_names(tensors: dict[str, Tensor], head_width: int) -> Iterator[tuple[str, Tensor]]:
    """A native bridge's tensors, in the names and shapes of a HookedTransformer."""
    for name, tensor in tensors.items():
        module, _, kind = name.rpartition(".")
        owner, _, part = module.rpartition(".")
        letter = "W" if kind == "weight" else "b"
        matrix = tensor.T if tensor.dim() == 2 else tensor
        if module in ("embed", "pos_embed"):
            yield f"{module}.W_{'E' if module == 'embed' else 'pos'}", tensor
        elif re.fullmatch(r"ln\w*", part):
            yield f"{module}.{kind[0]}", tensor
        elif module == "unembed":
            yield f"unembed.{letter}_U", matrix
        elif part == "o":
            by_head = matrix.unflatten(0, (-1, head_width)) if letter == "W" else matrix
            yield f"{owner}.{letter}_O", by_head
        elif part in ("q", "k", "v"):
            by_head = matrix.unflatten(-1, (-1, head_width)).movedim(-2, 0)
            yield f"{owner}.{letter}_{part.upper()}", by_head
        else:
            yield f"{owner}.{letter}_{part}", matrix


def check_not_offloaded(tensors: Mapping[str, Tensor]) -> None:
    if any(tensor.is_meta for tensor in tensors.values()):
        raise PathsumError(
            f"This model has {_whereabouts(tensors)}. Weights on meta are offloaded or were never "
            "loaded, and cannot be read. Load the model on one device, with no offloading, or give "
            "pathsum its name or folder."
        )


def main_device(tensors: Mapping[str, Tensor]) -> torch.device:
    """The one that holds most of the weights, so that the least is copied."""
    held = _bytes_by_device(tensors)
    return max(held, key=held.__getitem__)


def notes_on_copying(tensors: Mapping[str, Tensor], device: torch.device) -> tuple[str, ...]:
    """Refuse weights that will not fit on the device. A model that is spread out gets a note."""
    device = torch.empty(0, device=device).device  # "cuda" becomes "cuda:0"
    held = _bytes_by_device(tensors)
    copied = sum(size for place, size in held.items() if place != device)
    if copied and copied > (free := free_memory(device)):
        raise PathsumError(
            f"This model has {_whereabouts(tensors)}. pathsum computes on one device, and copying "
            f"the weights to {device} needs {byte_size(copied)}, but {byte_size(free)} is free "
            'there. Give a device with more room, such as `device="cpu"`.'
        )
    if len(held) == 1:
        return ()
    return (
        f"This model has {_whereabouts(tensors)}. pathsum computes on one device, so "
        f"{byte_size(copied)} of them were copied to {device}.",
    )


def _bytes_by_device(tensors: Mapping[str, Tensor]) -> dict[torch.device, int]:
    # A tied matrix has two names.
    distinct = {(tensor.device, tensor.data_ptr()): tensor.nbytes for tensor in tensors.values()}
    held: dict[torch.device, int] = defaultdict(int)
    for (device, _), size in distinct.items():
        held[device] += size
    return held


def _whereabouts(tensors: Mapping[str, Tensor]) -> str:
    names: dict[torch.device, list[str]] = defaultdict(list)
    for name, tensor in tensors.items():
        names[tensor.device].append(name)
    places = [f"on {device} ({some_of(own, _NAMES_SHOWN)})" for device, own in names.items()]
    return "weights " + " and ".join(places)
