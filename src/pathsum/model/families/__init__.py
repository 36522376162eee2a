"""Model families. Each file reads one kind of config and says where its tensors are."""

from collections.abc import Callable

from pathsum.errors import PathsumError
from pathsum.model.checkpoint import Checkpoint
from pathsum.model.config import Config
from pathsum.model.families import gpt2, gpt_neox, llama, toy
from pathsum.model.families.layout import Layout, build
from pathsum.model.transformer import Transformer

_LAYOUTS: dict[str, Callable[[Config], Layout]] = {
    "gpt2": gpt2.layout,
    "gpt_neox": gpt_neox.layout,
    "llama": llama.layout,
}
ALIASES = gpt2.ALIASES | gpt_neox.ALIASES | llama.ALIASES | toy.ALIASES

_ENCODERS = ("bert", "bart", "t5", "electra", "mpnet")


def family_of(config: Config) -> str:
    if config.get("auto_map"):
        raise PathsumError(
            "This model ships its own code (auto_map in config.json). pathsum never runs a "
            "model's code, so it cannot know what this one computes. Use a standard architecture."
        )
    if config.get("model_type") is None and toy.recognises(config):
        return "toy"
    family = config.text("model_type")
    if family not in _LAYOUTS:
        kind = "an encoder, which predicts no next token" if _is_encoder(family) else "unsupported"
        raise PathsumError(
            f"The model family {family[:80]} is {kind}. pathsum reads {', '.join(_LAYOUTS)} and "
            "the TransformerLens toy models. Try gpt2."
        )
    return family


def assemble(config: Config, checkpoint: Checkpoint) -> Transformer:
    """The model in the normal form. Every setting and every tensor must be accounted for."""
    family = family_of(config)
    if family == "toy":
        weights = toy.build(config, checkpoint)
    else:
        layout = _LAYOUTS[family](config)
        config.only("quantization_config")
        config.only("pruned_heads", {})
        for option in ("add_cross_attention", "is_encoder_decoder", "tie_encoder_decoder"):
            config.only(option, False)
        config.finish()
        weights = build(layout, checkpoint)
    checkpoint.finish()
    return weights


def _is_encoder(family: str) -> bool:
    return any(mark in family for mark in _ENCODERS)
