"""Dictionaries, neurons and features, as a caller gives them."""

from collections.abc import Sequence
from itertools import combinations
from typing import Any

from pathsum.dictionaries.coders import Folded, Matrices
from pathsum.dictionaries.dictionary import Dictionary, code_of
from pathsum.dictionaries.fit import check_fit
from pathsum.dictionaries.reading import Options, dictionary_of
from pathsum.errors import PathsumError
from pathsum.grammar.parser import parse_unit
from pathsum.grammar.patterns import check_name, name_of, named_dictionaries
from pathsum.many.question import Question
from pathsum.model.cases import Case
from pathsum.model.fingerprint import digest_of
from pathsum.model.loading import Loaded
from pathsum.model.recording import record
from pathsum.model.units import Unit


def dictionaries_of(model: Loaded, given: Any) -> tuple[Dictionary, ...]:
    """From `Model.dictionary`, or anything that it takes with no more said, or a list of those."""
    if given is None:
        return ()
    found = tuple(
        one if isinstance(one, Dictionary) else dictionary_of(model, one, Options())
        for one in (given if isinstance(given, list | tuple) else [given])
    )
    for one in found:
        if not one.is_for(model):
            raise PathsumError(
                f"{one.name} was made ready for another model, {one.model[0]}. Give it to this model's "
                "`dictionary` first."
            )
    for one, other in combinations(found, 2):
        if one.layer == other.layer or one.writes == other.writes:
            raise PathsumError(
                f"{one.name} and {other.name} are for the same layer or the same vector. A feature is "
                "known by its layer, so give one dictionary for each. A stream that is "
                "named R1 is in layer 1, and named blocks.0.hook_resid_post it is in layer 0."
            )
    return found


def target_unit(
    model: Loaded, question: Question, dictionaries: Sequence[Dictionary]
) -> Unit | None:
    """The neuron or the feature that a target names, if it names one and is no token."""
    target = question.target
    if isinstance(target, list | tuple) and len(target) == 1:
        (target,) = target
    unit = parse_unit(target)
    if unit is None or _is_token(model, target):
        return None
    for_tokens = question.versus is not None or question.layer is not None or question.raw
    if for_tokens or question.measured != "logit":
        raise PathsumError(
            f"The target {unit} is no token, so it takes no versus, `raw=True`, `layer=` or `metric=`."
        )
    return _checked(model, unit, dictionaries)


def check_no_unit(model: Loaded, tokens: Sequence[object]) -> None:
    """A name such as M10N2326 must not be taken for text where only tokens will do."""
    for token in tokens:
        if parse_unit(token) and not _is_token(model, token):
            raise PathsumError(
                f"{token} is a neuron or a feature. It can be the whole target of paths or of a patch, "
                "but not one of a set, a versus, a row's own target or that of a circuit."
            )


def notes_on(model: Loaded, dictionaries: Sequence[Dictionary], case: Case) -> list[str]:
    """From one prompt of many. A misread dictionary shows on any, and is refused for them all."""
    if not dictionaries:
        return []
    prompt = case.ids[: case.length]
    check_fit(model, dictionaries, prompt)
    trace = record(model.weights, model.embed([prompt]))
    return [note for dictionary in dictionaries for note in code_of(dictionary, trace).notes]


def stored_as(dictionary: Dictionary) -> str:
    """What a stored run knows a dictionary by."""
    coder = dictionary.coder
    matrices = coder.coder if isinstance(coder, Folded) else coder
    if not isinstance(matrices, Matrices):
        raise PathsumError(
            f"{dictionary.name} is run by its own methods, so nothing could tell later whether it had "
            "changed. Leave out the output, or give a dictionary that SAELens or sparsify saved."
        )
    reads, writes = (((u.kind, u.layer), u.port) for u in (dictionary.reads, dictionary.writes))
    placed = dictionary.layer, reads, writes, dictionary.centred
    return digest_of((placed, coder), matrices.decoder.dtype)


def _is_token(model: Loaded, target: Any) -> bool:
    try:
        model.vocabulary.token(target, "a target")
    except PathsumError:
        return False
    return True


def named_unit(model: Loaded, text: object, dictionaries: Sequence[Dictionary]) -> Unit:
    if (unit := parse_unit(text)) is None:
        raise PathsumError(
            f"{str(text)[:80]!r} is not one neuron or feature. Write one like M10N2326 or L8F12."
        )
    return _checked(model, unit, dictionaries)


def _checked(model: Loaded, unit: Unit, dictionaries: Sequence[Dictionary]) -> Unit:
    if unit.kind == "feature":
        named_dictionaries(name_of(unit), dictionaries)
    else:
        check_name(name_of(unit), model.weights)
    return unit
