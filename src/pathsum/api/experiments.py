"""From prompts and options to an experiment on the real model. Rows that cannot be used are noted."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from pathsum.answers.means import no_prompts
from pathsum.api.cases import case_of
from pathsum.circuits.by_hand import written_circuit
from pathsum.circuits.circuit_file import read_circuit
from pathsum.circuits.experiment import Experiment, check_room
from pathsum.circuits.gradients import own_contrasts
from pathsum.circuits.graph import Graph
from pathsum.circuits.sites import Site, one_by_one, site_of
from pathsum.datasets.prompts import Prompts
from pathsum.datasets.questions import Question
from pathsum.errors import PathsumError
from pathsum.linearised.cases import Case
from pathsum.model.loading import Loaded
from pathsum.progress import track

Keep = str | os.PathLike[str] | Iterable[str]


def sites_of(model: Loaded, graph: Graph, texts: Sequence[str], *, each: bool) -> list[Site]:
    sites = [site_of(str(text), graph, model.weights) for text in texts]
    if each:
        sites = [one for site in sites for one in one_by_one(site)]
    if (texts and not sites) or not all(site.places for site in sites):
        raise PathsumError("This model has no heads to patch.")
    return sites


def kept_site(model: Loaded, graph: Graph, keep: Keep, notes: list[str]) -> Site:
    """Everything outside a circuit, which is in a file or is written out. Any note is added."""
    if isinstance(keep, os.PathLike) or (isinstance(keep, str) and _names_a_file(keep)):
        file = Path(keep)
        return Site(f"all but {file.name}", keep=read_circuit(file, model.weights, graph))
    texts = [keep] if isinstance(keep, str) or not isinstance(keep, Iterable) else list(keep)
    if not texts:
        raise PathsumError("The circuit to keep is an empty list. Give some heads or edges.")
    mask, more = written_circuit(texts, graph, model.weights)
    notes += more
    return Site("all but the circuit given", keep=mask)


def _names_a_file(text: str) -> bool:
    return os.path.exists(text) or text.lower().endswith(".json") or os.sep in text


def patch_experiment(
    model: Loaded,
    graph: Graph,
    read: Prompts,
    question: Question,
    ablation: str | None,
    sites: Sequence[Site],
) -> Experiment:
    cases = _cases(model, read, question, sites)
    check_room(model, graph, cases, edges=any(s.edges or s.keep is not None for s in sites))
    contrasted = any(case.contrast for case in cases)
    return _experiment(
        model, graph, read, cases, ablation or ("contrast" if contrasted else "zero")
    )


def circuit_experiment(
    model: Loaded, graph: Graph, read: Prompts, question: Question, ablation: str | None
) -> Experiment:
    cases, ablation = _cases(model, read, question, ()), ablation or "contrast"
    check_room(model, graph, cases, edges=True)
    if question.metric == "kl" and ablation != "contrast":
        raise PathsumError(
            "KL has no slope at the whole model, so it scores edges only against a contrast. Leave out "
            "`ablation=`: KL is reported beside any other metric."
        )
    if ablation == "contrast" and not any(case.contrast for case in cases):
        making = track(cases, "Making contrasts")
        cases = [made for case in making for made in own_contrasts(model, graph, case)]
        read.notes.append(
            "No contrast was given, so each was made by putting a random token in place of one that "
            "matters. A contrast of your own, changing only what you study, is sharper."
        )
    return _experiment(model, graph, read, cases, ablation)


def _cases(model: Loaded, read: Prompts, question: Question, sites: Sequence[Site]) -> list[Case]:
    cases, wheres = [], {where for site in sites for place in site.places for where in place.where}
    for row in read.questions:
        try:
            case = case_of(model, question.of(row))
            for where in wheres:
                case.positions(where)
            cases.append(case)
        except PathsumError as error:
            if len(read.questions) == 1 and not read.skipped:
                raise
            read.skipped.append((row.line, str(error)))
    if not cases:
        raise no_prompts(read.skipped)
    return cases


def _experiment(
    model: Loaded, graph: Graph, read: Prompts, cases: list[Case], ablation: str
) -> Experiment:
    if ablation == "contrast":
        lacking = [case.line for case in cases if case.contrast is None]
        if len(lacking) == len(cases):
            raise PathsumError(
                "There is no contrast to patch from. Give `contrast=`, or a column of them."
            )
        read.skipped += [(line, "It has no contrast, and other rows do.") for line in lacking]
        cases = [case for case in cases if case.contrast is not None]
    return Experiment(model, graph, cases, ablation)
