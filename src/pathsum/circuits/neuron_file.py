"""A ranked set of neurons, in a JSON file or written out."""

import json
from collections.abc import Iterable, Sequence
from itertools import accumulate
from pathlib import Path

from pathsum.errors import PathsumError
from pathsum.files import replacing
from pathsum.grammar.parser import parse_unit
from pathsum.model.config import read_json
from pathsum.model.loading import Loaded
from pathsum.text import quote

FORMAT, VERSION = "pathsum neurons", 1


def write_neurons(path: Path, model: Loaded, names: Sequence[str]) -> None:
    content = {"format": FORMAT, "version": VERSION, "shape": _shape(model), "neurons": names}
    with replacing(path) as temporary:
        temporary.write_text(json.dumps(content, indent=1) + "\n", "utf-8")


def read_neurons(path: Path, model: Loaded) -> list[str]:
    advice = "Give a file that `neurons` wrote, or write them out as in M10N2326."
    content = read_json(path, advice)
    names = content.get("neurons")
    if content.get("format") != FORMAT or not isinstance(names, list):
        raise PathsumError(f"{path} is not a set of neurons. {advice}")
    if (version := content.get("version")) != VERSION:
        raise PathsumError(
            f"{path} has the version {repr(version)[:40]}, and this pathsum reads {VERSION}. If a later "
            "pathsum wrote it, upgrade."
        )
    if content.get("shape", _shape(model)) != _shape(model):
        raise PathsumError(f"{path} is for a model of another shape than {model.name}.")
    return names


def numbers_of(names: Iterable[object], model: Loaded) -> list[int]:
    """Each one's place among all layers' neurons, end to end. One that comes again counts once."""
    counts, numbers = model.weights.neuron_counts(), []
    starts = dict(zip(counts, accumulate(counts.values(), initial=0), strict=False))
    for name in (part.strip() for text in names for part in str(text).split(",")):
        unit = parse_unit(name)
        if not (unit and unit.kind == "neuron" and 0 <= unit.number < counts.get(unit.layer, 0)):
            raise PathsumError(
                f"{quote(name[:80])} is no neuron of {model.name}. Name each one as in M0N1, with no "
                "position."
            )
        numbers.append(starts[unit.layer] + unit.number)
    if not numbers:
        raise PathsumError("There are no neurons to keep. Name some, as in M0N1.")
    return list(dict.fromkeys(numbers))


def _shape(model: Loaded) -> dict[str, int]:
    weights = model.weights
    neurons = sum(weights.neuron_counts().values())
    return {"layers": len(weights.blocks), "width": weights.width, "neurons": neurons}
