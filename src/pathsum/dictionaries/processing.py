"""What TransformerLens's weight processing does to the vectors that a dictionary is trained on.

    center_writing_weights   the stream, and what is added to it, lose their own means
    fold_ln                  a norm's gain and bias move into the next matrix, so an MLP's input
                             and SoLU's neurons lack them, and the values' bias takes in the norm's
    fold_value_biases        the mixed values lose the values' bias
    refactor_factored_attn_matrices   the mixed values are turned to a basis of singular vectors

TransformerLens skips a step that would change the model's predictions, and so it is skipped here.
"""

from dataclasses import replace
from typing import NamedTuple

from pathsum.dictionaries.coders import Folded
from pathsum.dictionaries.dictionary import Dictionary
from pathsum.errors import PathsumError
from pathsum.model.linear import NO_NORM, Norm
from pathsum.model.transformer import Transformer
from pathsum.model.units import DIVIDED, NEURONS, NORMED, in_words


class Processing(NamedTuple):
    center_writing_weights: bool = False
    fold_ln: bool = False
    fold_value_biases: bool = False
    refactor_factored_attn_matrices: bool = False


def is_centred_by_lens(weights: Transformer) -> bool:
    """Only a LayerNorm ignores the mean, so a model with RMSNorm is never centred."""
    return weights.final_norm.centre and not _is_shortformer(weights)


def _is_shortformer(weights: Transformer) -> bool:
    return any(each.positions is not None for each in weights.attention_layers.values())


def processed(plain: Dictionary, weights: Transformer, steps: Processing) -> Dictionary:
    """The dictionary, given each vector as a model that went through these steps would have it."""
    if _is_shortformer(weights):
        steps = steps._replace(fold_ln=False)
    found = replace(plain, centred=steps.center_writing_weights and is_centred_by_lens(weights))
    on_stream = found.reads.is_stream or found.writes.is_stream
    if found.centred and on_stream and not weights.embed_norm.is_identity:
        raise _unreadable(plain, "center_writing_weights", "the normed embedding keeps its mean")
    if steps.fold_ln and found.reads.port == NORMED:
        mlp = weights.blocks[found.reads.layer].mlp
        if mlp and mlp.norm.gain is not None:
            found = replace(found, reads=found.reads.at(DIVIDED))
    lost = _folded_away(plain, weights, steps)
    if lost.gain is None and lost.bias is None:
        return found
    return replace(found, coder=Folded(found.coder, lost, plain.reads == plain.writes))


def _folded_away(plain: Dictionary, weights: Transformer, steps: Processing) -> Norm:
    """The gain and the bias that the processed model lacks, in the vector that is reconstructed."""
    _, layer, _, part = plain.writes
    if part == NEURONS and steps.fold_ln:
        inner = weights.neurons(layer).inner_norm
        return Norm(gain=inner.gain, bias=inner.bias)
    if part == "O" and steps.refactor_factored_attn_matrices:
        cause = "the signs of each head's new axes were left to an SVD, and are recorded nowhere"
        raise _unreadable(plain, "refactor_factored_attn_matrices", cause)
    if part == "O" and steps.fold_value_biases and layer in weights.attention_layers:
        heads = weights.attention(layer)
        if heads.bias_varies:
            raise _unreadable(plain, "fold_value_biases", "that changes what this model computes")
        bias = heads.value_bias if steps.fold_ln else heads.value.bias
        return Norm(bias=None if bias is None else heads.by_head(bias).flatten())
    return NO_NORM


def _unreadable(dictionary: Dictionary, step: str, cause: str) -> PathsumError:
    return PathsumError(
        f"{dictionary.name} was trained on {in_words(dictionary.writes)} after TransformerLens's "
        f"{step}. pathsum cannot work out those vectors, as {cause}. Take one that was trained "
        "without it."
    )
