"""Model families. Each reads one kind of config and says where its tensors are."""

from pathsum.errors import PathsumError
from pathsum.model.checkpoint import Checkpoint
from pathsum.model.config import Config
from pathsum.model.families import gemma4, gpt2_line, hooked, llama_line, qwen_hybrid
from pathsum.model.families.design import build
from pathsum.model.quantised import method_of
from pathsum.model.transformer import Transformer

DESIGNS = gpt2_line.DESIGNS | llama_line.DESIGNS | qwen_hybrid.DESIGNS | gemma4.DESIGNS
ALIASES = gpt2_line.ALIASES | llama_line.ALIASES | hooked.ALIASES

_ENCODERS = ("bert", "bart", "t5", "electra", "mpnet")


def family_of(config: Config) -> str:
    if config.get("auto_map") and str(config.get("model_type")) not in DESIGNS:
        raise PathsumError(
            "This model ships its own code (auto_map in config.json). pathsum never runs a "
            "model's code, so it cannot know what this one computes. Use a standard architecture."
        )
    if config.get("model_type") is None and hooked.recognises(config):
        return "transformer_lens"
    family = config.text("model_type")
    if family not in DESIGNS:
        encoder = any(mark in family for mark in _ENCODERS)
        kind = "an encoder, or has one, and not a decoder alone" if encoder else "unsupported"
        known = ", ".join(sorted(DESIGNS))
        raise PathsumError(
            f"The model family {family[:80]} is {kind}. pathsum reads {known} and TransformerLens "
            "checkpoints."
        )
    return family


def assemble(config: Config, checkpoint: Checkpoint) -> Transformer:
    """The model in the normal form. Every setting and every tensor must be accounted for."""
    family = family_of(config)
    if family == "transformer_lens":
        weights = hooked.build(config, checkpoint)
    else:
        if method := method_of(config):
            config.notes.append(
                f"This model is quantised ({method}). These numbers are for its decoded weights, with "
                "no rounding of activations."
            )
        if config.get("auto_map"):
            config.notes.append(
                f"This model ships its own code (auto_map in {config.where}), which was not run. "
                f"These are the paths of transformers' {family}, and that code may differ from it."
            )
        # transformers makes this change as it reads a file, so a live model is past it.
        if family == "mistral" and config.values.get("layer_types") and not checkpoint.live:
            family = "ministral"
        design = DESIGNS[family](config)
        config.finish()
        weights = build(design, checkpoint)
    checkpoint.finish()
    return weights
