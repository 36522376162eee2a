"""From prompts and options to an experiment on the real model. Rows that cannot be used are noted."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from pathsum.api.ablations import check_fits
from pathsum.api.arguments import prompt_ids
from pathsum.api.cases import case_of
from pathsum.api.dictionaries import dictionaries_of, notes_on
from pathsum.circuits.circuit_file import read_circuit, written_circuit
from pathsum.circuits.experiment import Experiment, Spread, check_room, with_means
from pathsum.circuits.patching import MOST_TOKENS
from pathsum.circuits.scores import own_contrasts
from pathsum.edits.graph import Graph
from pathsum.edits.replacements import Ablation
from pathsum.edits.sites import Place, Site, one_by_one, site_of
from pathsum.errors import PathsumError, check_count
from pathsum.linear.run import freeze
from pathsum.many.prompts import Prompts
from pathsum.many.question import Question
from pathsum.model.cases import Aligned, Case, Where, shared_names
from pathsum.model.loading import Loaded
from pathsum.model.units import neurons_of
from pathsum.progress import track
from pathsum.questions.about import no_prompts

Keep = str | os.PathLike[str] | Iterable[str]


def sites_of(model: Loaded, graph: Graph, texts: Sequence[str], dictionary: object) -> list[Site]:
    dictionaries = dictionaries_of(model, dictionary)
    sites = [site_of(str(text), graph, model.weights, dictionaries) for text in texts]
    if not all(site.places for site in sites):
        raise PathsumError("This model has no heads to patch.")
    return sites


def kept_site(
    model: Loaded,
    graph: Graph,
    keep: Keep,
    notes: list[str],
    ablation: str,
    size: int | None = None,
) -> Site:
    """Everything outside a circuit, which is in a file or is written out. Any note is added."""
    if isinstance(keep, os.PathLike) or (isinstance(keep, str) and _names_a_file(keep)):
        file, contrasted = Path(keep), ablation == "contrast"
        mask = read_circuit(
            file, model.weights, graph, notes, size=size, against_contrast=contrasted
        )
        return Site(f"all but {file.name}", keep=mask)
    if size is not None:
        raise PathsumError("Give only one of edges and keep, unless keep is a file with scores.")
    texts = [keep] if isinstance(keep, str) or not isinstance(keep, Iterable) else list(keep)
    if not texts:
        raise PathsumError("The circuit to keep is an empty list. Give some heads or edges.")
    mask, more = written_circuit(texts, graph, model.weights)
    notes += more
    return Site("all but the circuit given", keep=mask)


def _names_a_file(text: str) -> bool:
    return os.path.exists(text) or text.lower().endswith(".json") or os.sep in text


def swept(sites: Sequence[Site], graph: Graph, cases: Sequence[Case]) -> list[Site]:
    """Every position of every prompt is in one experiment."""
    names = shared_names(cases)
    positions: list[Where] = [(j, j) for j in range(len(cases[0].ids))]
    if names:
        positions = list(map(Aligned, names))
    return [one for site in sites for one in one_by_one(site, graph, positions)]


def patch_cases(
    model: Loaded,
    read: Prompts,
    question: Question,
    sites: Sequence[Site],
    ablation: str,
    *,
    reverse: bool,
) -> list[Case]:
    cases = _cases(model, read, question, sites, paired=reverse or ablation == "contrast")
    if not reverse:
        return cases
    exchanged = []
    for case in _with_contrasts(read, cases):
        # The target stays the prompt's own prediction, and its positions are named as before.
        target = case.target
        if not target and case.direction is None:
            target = freeze(model, [case]).readout.tokens[0]
        ids = case.contrast or case.ids
        tokens = tuple(map(model.vocabulary.label, ids))
        other = replace(case, ids=ids, tokens=tokens, contrast=case.ids, target=target)
        exchanged.append(replace(other, original=case.original or case))
    return exchanged


def check_generating(model: Loaded, cases: Sequence[Case], count: int) -> None:
    check_count("generate", count, MOST_TOKENS, least=0)
    if count == 0:
        return
    for case in cases:
        if case.unanswered().position != case.length - 1:
            raise PathsumError("Tokens are generated after the last position, so leave out `at=`.")
        if case.length + count > model.weights.context:
            raise PathsumError(
                f"A prompt of {case.length:,} tokens and {count} more is past the model's "
                f"{model.weights.context:,}. Generate fewer."
            )


def patch_experiment(
    model: Loaded,
    graph: Graph,
    read: Prompts,
    question: Question,
    cases: list[Case],
    ablation: Ablation,
    sites: Sequence[Site],
    spread: Spread | None,
) -> Experiment:
    check_room(model, graph, cases, edges=any(s.edges or s.keep is not None for s in sites))
    spots = {spot for site in sites for place in site.replaced for spot in place.parts}
    if any(site.keep is not None for site in sites):
        spots |= _outputs(graph)
    for spot in spots:
        check_fits(model, ablation, spot)
    named = dict.fromkeys(
        place.dictionary for site in sites for place in site.places if place.dictionary
    )
    read.notes += notes_on(model, list(named), cases[0])
    return _experiment(model, graph, read, question, cases, ablation, spots, spread)


def circuit_experiment(
    model: Loaded,
    graph: Graph,
    read: Prompts,
    question: Question,
    ablation: str,
    spread: Spread | None,
) -> Experiment:
    cases = _cases(model, read, question, (), paired=ablation == "contrast")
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
    return _experiment(
        model, graph, read, question, cases, Ablation(ablation), _outputs(graph), spread
    )


def neuron_experiment(
    model: Loaded, read: Prompts, question: Question, ablation: str, spread: Spread | None
) -> Experiment:
    cases = _with_contrasts(read, _cases(model, read, question, (), paired=True))
    graph = Graph(model.weights)
    check_room(model, graph, cases, edges=False)
    spots: set[Place] = {Place(neurons_of(layer)) for layer in model.weights.neuron_counts()}
    return _experiment(model, graph, read, question, cases, Ablation(ablation), spots, spread)


def check_holdout(holdout: object) -> None:
    if holdout is not None and not (isinstance(holdout, int | float) and 0 <= holdout < 1):
        raise PathsumError(f"holdout is {holdout}, but it must be a share from 0 up to 1.")


def _cases(
    model: Loaded, read: Prompts, question: Question, sites: Sequence[Site], *, paired: bool
) -> list[Case]:
    """Unless they are `paired`, contrasts only name positions, and no row is lost for its own."""
    places = [place for site in sites for place in site.places]
    wheres = {
        where for place in places for where in (*place.where, place.ignores) if where is not None
    }

    def attempt(asked: Question) -> Case | PathsumError:
        try:
            case = case_of(model, asked)
            for where in wheres:
                case.positions(where)
        except PathsumError as error:
            return error
        return case

    asked = list(map(question.of, read.questions))
    found = list(map(attempt, track(asked, "Tokenizing prompts")))
    if not paired:
        failed = (one for one, case in zip(asked, found, strict=True) if not isinstance(case, Case))
        if any(isinstance(attempt(replace(one, contrast=None)), Case) for one in failed):
            found = [attempt(replace(one, contrast=None)) for one in asked]
    if len(found) == 1 and isinstance(found[0], PathsumError) and not read.skipped:
        raise found[0]
    rows = list(zip(asked, found, strict=True))
    read.skipped += [(one.line, str(case)) for one, case in rows if not isinstance(case, Case)]
    cases = [case for case in found if isinstance(case, Case)]
    if not cases:
        raise no_prompts(read.skipped)
    return cases


def _experiment(
    model: Loaded,
    graph: Graph,
    read: Prompts,
    question: Question,
    cases: list[Case],
    ablation: Ablation,
    spots: set[Place],
    spread: Spread | None,
) -> Experiment:
    if ablation.kind == "contrast":
        cases = _with_contrasts(read, cases)
    elif ablation.kind == "mean":
        ablation = with_means(model, _averaged(model, read, question, cases), spots)
    return Experiment(model, graph, cases, ablation, spread)


def _averaged(
    model: Loaded, read: Prompts, question: Question, cases: Sequence[Case]
) -> Iterator[Sequence[int]]:
    """Each row's contrast, of whatever length, or else its prompt."""
    contrasts = {row.line: question.of(row).contrast for row in read.questions}
    for case in cases:
        if case.contrast or (text := contrasts[case.line]) is None:
            yield (case.contrast or case.ids)[: case.length]
        else:
            yield prompt_ids(model, text, bos=question.bos, chat=question.chat, role="contrast")[0]


def _with_contrasts(read: Prompts, cases: list[Case]) -> list[Case]:
    lacking = [case.line for case in cases if case.contrast is None]
    if len(lacking) == len(cases):
        raise PathsumError(
            "There is no contrast to patch from. Give `contrast=`, or a column of them."
        )
    read.skipped += [(line, "It has no contrast, and other rows do.") for line in lacking]
    return [case for case in cases if case.contrast is not None]


def _outputs(graph: Graph) -> set[Place]:
    return {Place(unit.sublayer) for unit in graph.senders}
