"""What an adapter does to a model's tensors, and the adapters of a model in memory.

LoRA (Hu et al., 2021) turns a matrix W [out, in] into W + scale * up @ down. DoRA (Liu et al., 2024)
then gives each row of that a learned length. Where peft's forward pass and its merge differ, as on
tied embeddings, this follows the forward pass: that is the model that was trained.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from pathsum.errors import PathsumError

PREFIX = "base_model.model."  # on every name within a PeftModel
MERGE_FIRST = "Merge it with peft's merge_and_unload(), and give pathsum the result."
# Any other setting that is switched on is refused. Most of these say where an adapter was put or
# how it was trained, and its tensors show the outcome.
_UNDERSTOOD = {
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "lora_bias"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    "target_parameters",
    *("bias", "modules_to_save", "fan_in_fan_out"),
    *("ensure_weight_tying", "modules_to_tie", "target_modules_to_tie"),
    *("base_model_name_or_path", "revision", "peft_type", "peft_version", "task_type"),
    *("auto_mapping", "inference_mode", "lora_dropout", "megatron_core", "qalora_group_size"),
    *("init_lora_weights", "loftq_config", "eva_config", "corda_config", "astra_config"),
    *("lora_ga_config", "runtime_config", "merge_weights"),
}
_LAYERS = tuple(
    f"peft.tuners.lora.layer.{name}" for name in ("Linear", "Embedding", "ParamWrapper")
)
_LAYERS += tuple(f"peft.tuners.lora.bnb.Linear{bits}" for bits in ("4bit", "8bitLt"))
# All of a layer's experts are in two parameters, which peft wraps in this order.
STACKED = ("gate_up_proj", "down_proj")


@dataclass(frozen=True, eq=False)
class Update:
    """One adapter's change to one matrix."""

    down: Float[Tensor, "r in"]
    up: Float[Tensor, "out r"]
    scale: float
    magnitude: Float[Tensor, "out"] | None = None  # DoRA's
    bias: Float[Tensor, "out"] | None = None
    of_embedding: bool = False  # An embedding is stored [in, out].

    def of_expert(self, number: int, count: int) -> "Update":
        """One that is for stacked experts has the ranks of them all."""
        return replace(self, down=self.down.chunk(count)[number], up=self.up[:, number::count])


@dataclass(frozen=True, eq=False)
class Adapter:
    """One adapter, or several that act together. Names are those of modules, or of stacked experts."""

    updates: dict[str, list[Update]] = field(default_factory=dict)
    # Whole tensors. Those of the `base` stay tied to any twin, and a module's own `copies` do not.
    base: dict[str, Tensor] = field(default_factory=dict)
    copies: dict[str, Tensor] = field(default_factory=dict)

    @property
    def rank(self) -> int:
        return max(
            (sum(len(one.down) for one in some) for some in self.updates.values()), default=0
        )


def is_stacked(name: str) -> bool:
    return name.endswith(tuple(f".experts.{parameter}" for parameter in STACKED))


def check_settings(settings: Mapping[str, Any], where: str) -> None:
    """Refuse, by name, an adapter that is anything more than a fixed change to some matrices."""
    kind, task = (_plain(settings.get(key)) for key in ("peft_type", "task_type"))
    if kind is None:
        raise PathsumError(f"{where} has no peft_type. Save the adapter again with peft.")
    if kind != "LORA":
        advice = (
            "It adds virtual tokens, which no weights can stand for."
            if "num_virtual_tokens" in settings
            else MERGE_FIRST
        )
        raise PathsumError(f"{where} is of type {kind[:40]}, but pathsum reads only LORA. {advice}")
    if task not in (None, "CAUSAL_LM"):
        raise PathsumError(
            f"{where} is for the task {task[:40]}, but pathsum explains only a language model's "
            "logits. Use an adapter for CAUSAL_LM."
        )
    if options := [key for key, value in settings.items() if value and key not in _UNDERSTOOD]:
        raise PathsumError(
            f"{where} sets {', '.join(options[:8])[:200]}, which pathsum does not support. If peft "
            "can merge it, give pathsum the result of merge_and_unload(). If it is no setting of "
            "peft's, remove it."
        )


def merged(
    weight: Float[Tensor, "out in"], updates: Sequence[Update], dtype: torch.dtype
) -> Float[Tensor, "out in"]:
    """A new matrix in `dtype`. In the 16 bits of most weights, much of a small update would be lost."""
    base = total = weight.to(dtype)
    for update in updates:
        change = update.scale * (update.up.to(base) @ update.down.to(base))
        total = total + change
        if update.magnitude is not None:
            # As in peft, the length that is divided out leaves out any earlier adapter.
            lengths = (base + change).norm(dim=1)
            total *= (update.magnitude.to(base) / lengths)[:, None]
    return total


def _plain(value: object) -> str | None:
    """In memory, peft's settings are members of enums."""
    return None if value is None else str(getattr(value, "value", value))


class Apart(NamedTuple):
    tensors: dict[str, Tensor]  # under the names that they would have without peft
    adapter: Adapter  # what is still to be merged into them
    in_use: list[str] | None  # the adapters that count, or None if the model has none at all


def without_adapters(model: torch.nn.Module) -> Apart:
    """peft's layers are recognised by their attributes.

    What counts is what the next forward pass would do: the adapters that are active, enabled and
    not yet merged, at the scale that each has now.
    """
    tensors = model.state_dict()
    wrappers = [module for module in model.modules() if _wraps(module)]
    # merge_and_unload() may leave the settings behind, so they count only if something is wrapped.
    if not wrappers and not hasattr(model, "prompt_encoder"):
        return Apart({key.removeprefix(PREFIX): tensors[key] for key in tensors}, Adapter(), None)
    for name, config in getattr(model, "peft_config", {}).items():
        check_settings(config.to_dict(), f"The adapter {name!r}")
    adapter, plain_paths, in_use = Adapter(), {}, []
    for path, plain, module in _in_use(model, "", ""):
        plain_paths[path] = plain.removeprefix(PREFIX)
        if "base_layer" in module._modules:
            names = _to_merge(module, plain_paths[path])
            in_use += [*names, *module.merged_adapters]
            if names:
                changed = plain_paths[path] + getattr(module, "parameter_name", "weight")
                adapter.updates[changed.removesuffix(".weight")] = [
                    _update(module, n) for n in names
                ]
    plain_tensors = {}
    for key, tensor in tensors.items():
        # bitsandbytes keeps a weight's scales under that weight's own name.
        leaf = key[key.index(".weight.") + 1 :] if ".weight." in key else key.rpartition(".")[2]
        if (path := key.removesuffix(leaf)) in plain_paths:
            plain_tensors[plain_paths[path] + leaf] = tensor
    return Apart(plain_tensors, adapter, list(dict.fromkeys(in_use)))


def switches(module: Any) -> str | None:
    """What decides a layer's part in a forward pass, other than its tensors."""
    if not _wraps(module):
        return None
    keys = ("active_adapters", "disable_adapters", "merged_adapters", "scaling")
    return repr([getattr(module, key, None) for key in keys])


def _wraps(module: torch.nn.Module) -> bool:
    wrapped = {"base_layer", "original_module", "token_adapter"} & module._modules.keys()
    return bool(wrapped) and hasattr(module, "disable_adapters")


def _in_use(module: Any, path: str, plain: str) -> Iterator[tuple[str, str, Any]]:
    """Each module that holds the model's own tensors, with its path, and that path without peft."""
    yield path, plain, module
    if not _wraps(module):
        for name, child in module._modules.items():
            if child is not None:
                yield from _in_use(child, f"{path}{name}.", f"{plain}{name}.")
        return
    inner = "base_layer" if "base_layer" in module._modules else _chosen_copy(module, plain)
    yield from _in_use(module.get_submodule(inner), f"{path}{inner}.", plain)


def _chosen_copy(module: Any, path: str) -> str:
    """A module in modules_to_save has a copy for each adapter that trains it."""
    if "modules_to_save" not in module._modules:
        raise _unknown_layer(module, path)
    active = [name for name in module.active_adapters if name in module.modules_to_save]
    if module.disable_adapters or not active:
        return "original_module"
    return f"modules_to_save.{active[0]}"


def _to_merge(layer: Any, path: str) -> list[str]:
    if f"{type(layer).__module__}.{type(layer).__name__}" not in _LAYERS:
        raise _unknown_layer(layer, path)
    # Before version 0.19, peft took stacked experts to be [expert, in, out] in every model.
    turned = getattr(layer.get_base_layer(), "is_transposed", False)
    if getattr(layer, "num_experts", 1) > 1 and not (
        turned or hasattr(layer, "_did_swap_in_out_features")
    ):
        raise _unknown_layer(layer, path)
    if layer.merged_adapters and layer.disable_adapters:
        raise PathsumError(
            "This model's adapters are both merged and disabled, so its next run would change its "
            "weights. Call unmerge_adapter() first."
        )
    if layer.merged_adapters or layer.disable_adapters:
        return []
    return [n for n in layer.active_adapters if n in layer.lora_A or n in layer.lora_embedding_A]


def _update(layer: Any, name: str) -> Update:
    scale = layer.scaling[name]
    magnitudes = layer.lora_magnitude_vector
    magnitude = magnitudes[name].weight.detach() if name in magnitudes else None
    if name in layer.lora_embedding_A:
        down, up = layer.lora_embedding_A[name], layer.lora_embedding_B[name]
        return Update(down.detach(), up.detach(), scale, magnitude, of_embedding=True)
    down, up = layer.lora_A[name], layer.lora_B[name]
    bias = None if up.bias is None else up.bias.detach()
    return Update(down.weight.detach(), up.weight.detach(), scale, magnitude, bias)


def _unknown_layer(layer: object, path: str) -> PathsumError:
    kind = f"{type(layer).__module__}.{type(layer).__name__}"
    return PathsumError(
        f"{path.rstrip('.')} is a {kind}, and pathsum reads only LoRA on linear layers, experts "
        f"and embeddings. {MERGE_FIRST}"
    )
