"""Experiments on the real model, which take many prompts as readily as one.

`patch` replaces the sites that it is given. `circuit` and `neurons` find what to keep, and test that.
"""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any, Unpack

from pathsum.asking import arguments
from pathsum.asking.ablations import (
    ablation_for,
    as_wide_as,
    check_fits,
    check_in_the_run,
    replaced_parts,
    with_contrast_model,
)
from pathsum.asking.cases import NO_FUNCTIONS
from pathsum.asking.dictionaries import dictionaries_of, notes_on, target_unit
from pathsum.asking.rows import Many
from pathsum.circuits.circuit_file import read_circuit, write_circuit, written_circuit
from pathsum.circuits.experiment import check_room, check_room_for_neurons
from pathsum.circuits.neuron_file import numbers_of, read_neurons, write_neurons
from pathsum.circuits.patching import MOST_TOKENS
from pathsum.circuits.refining import STEPS, check_cost
from pathsum.circuits.scores import own_contrasts
from pathsum.circuits.search import Wanted, find_circuit, find_neurons
from pathsum.edits.graph import Graph
from pathsum.edits.replacements import ABLATIONS, Ablation
from pathsum.edits.sites import Place, Site, one_by_one, place_of, site_of
from pathsum.errors import PathsumError, check_choice, check_count
from pathsum.files import check_output
from pathsum.linear.run import freeze
from pathsum.many import workers
from pathsum.many.question import (
    PatchOptions,
    Question,
    RowOptions,
    takes_options,
)
from pathsum.model.cases import GHOST, Case, Where, swept_positions
from pathsum.model.loading import Loaded
from pathsum.model.units import neurons_of
from pathsum.progress import track
from pathsum.questions.circuit import FoundCircuit, FoundNeurons
from pathsum.questions.experiment_rows import ExperimentRows, OwnSplit
from pathsum.questions.patch import Patches
from pathsum.questions.words import token_labels

_NEURONS = 100

Keep = str | os.PathLike[str] | Iterable[str]


@takes_options
def patch(
    model: Loaded,
    prompts: Many,
    *sites: str,
    reverse: bool = False,
    each: bool = False,
    keep: Keep | None = None,
    generate: int = 0,
    client: Any = None,
    **options: Unpack[PatchOptions],
) -> Patches:
    """Replace parts of the model's run. Each row's value is the measured change in the target.

    Its `frozen` is the change with attention patterns, norms' divisors and MLP gates held fixed, and
    `direct` the part of that which goes straight to the logit. `after` is the target once patched.

    Arguments that are not listed are as in `run`, and apply to each row in place of its own.

    Args:
        prompts: A text, a file, a data frame, or a list of texts or of dicts with prompt, target,
            versus and contrast.
        sites: One experiment each: units ("L9H9@-1", "L9H9:Q", "R5@7", "M10N2326"), blocked
            attention ("head@-1 ignores @2"), edges ("L8H6 -> L9H9:Q") or a path
            ("input@2 > L9H9@14"). With none, and no `keep`, every head is tried in turn.
        contrast: A prompt to take replacements from. If its length differs, each position takes
            what is at the token that it meets.
        blank: Or else the prompt itself with these tokens blanked, as in `expand`.
        contrast_model: Or else another model's run of the same prompt, as in `expand`.
        ablation: "zero", "mean", "position_mean", "contrast" or "noise"; or "set", "add" or "remove"
            a `vector`. The default is contrast if there is one, else zero.
        vector: As wide as the site: the stream's width, or a head's. It may have a row for each
            position of the site.
        scale: Multiplies the vector or the share removed. For noise, its standard deviation. For a
            neuron or a feature, the number to set or add.
        seed: For noise.
        reverse: Run the contrast, with replacements from the prompt.
        each: Try the units and edges of each site one at a time, and after "@*" each position.
        keep: A circuit, as in `circuit`. Every edge outside it is replaced.
        generate: Also continue each prompt greedily by this many tokens, with and without each site.
        client: A Dask client, or a scheduler's address, to run the batches on.
        target: As in `expand`, so it may be a direction, a neuron or a feature. So may `layer`.
        mlp: With "carry", a change along a path also passes through the MLPs on its way.
        metric: What is measured: the target's "logit", "logprob" or "prob", the "kl" divergence
            from the untouched model, or a function of one prompt's logits at the position read. One
            with a second argument also gets the row, as a dict. The default is as in `expand`.
        dictionary: As in `expand`. Sites may then name its features, such as "L8F12@-1".
    """
    if not sites and keep is None:
        sites, each = ("head",), True
    question, graph = Question(**options), Graph(model.weights)
    dictionaries = dictionaries_of(model, question.dictionary)
    model, firing = with_contrast_model(model, question), None
    if unit := target_unit(model, question, dictionaries):
        firing, question = place_of(unit, (), dictionaries), replace(question, target=None)
    if model.other and reverse:
        raise PathsumError(
            "To patch the contrast model, exchange the two, and leave out `reverse=True`."
        )
    parsed = [site_of(str(text), graph, model.weights, dictionaries) for text in sites]
    if not all(site.places for site in parsed):
        raise PathsumError("This model has no heads to patch.")
    parsed = [as_wide_as(site, model, question.vector) for site in parsed]
    if (firing or question.layer is not None) and any(site.path for site in parsed):
        raise PathsumError(
            "A patched path ends at the logits, and this target is read before them. Patch its "
            "edges or its heads instead."
        )
    rows = ExperimentRows(model, graph, prompts, question, firing)
    read = rows.read
    chosen = ablation_for(model, parsed if keep is None else (), question, has_contrast=rows.paired)
    cases = rows.cases(parsed, paired=reverse or chosen.kind == "contrast")
    if reverse:
        cases = [_reversed(model, case) for case in rows.with_contrasts(cases)]
    _check_generating(model, cases, generate)
    if len(cases) == 1:
        check_in_the_run(parsed, cases[0], reverse=reverse)
    if each:
        parsed = _swept(parsed, graph, cases)
    if keep is not None:
        parsed.append(_kept_site(model, graph, keep, read.notes, chosen.kind))
    check_room(model, cases, edges=any(s.edges or s.keep is not None for s in parsed))
    parts = replaced_parts(parsed)
    if keep is not None:
        parts |= _outputs(graph)
        for part in parts:
            check_fits(model, chosen, part)
    places = [*(place for site in parsed for place in site.places), *filter(None, [firing])]
    named = (place.dictionary for place in places if place.dictionary)
    read.notes += notes_on(model, list(dict.fromkeys(named)), cases[0])
    with workers.spreading(model, client) as spread:
        experiment = rows.experiment(cases, chosen, parts, spread)
        experiment.check_time(parsed, generate)
        return Patches(experiment, read, parsed, generate, ranked=each, reverse=reverse)


@takes_options
def circuit(
    model: Loaded,
    prompts: Many,
    *,
    ablation: str | None = None,
    edges: int | None = None,
    faithfulness: float | None = None,
    keep: Keep | None = None,
    signed: bool = False,
    output: str | os.PathLike[str] | None = None,
    refine: bool = False,
    steps: int | None = None,
    holdout: float | None = None,
    holdout_by: str | None = None,
    judge: Many | None = None,
    client: Any = None,
    **options: Unpack[RowOptions],
) -> FoundCircuit:
    """Find a circuit, and measure it on the real model. The rows are all heads, strongest first.

    Arguments that are not listed are as in `patch`.

    Args:
        contrast: As in `patch`. With none, contrasts are made by changing single tokens.
        ablation: What the edges outside the circuit carry: "contrast", "mean" or "zero".
        edges: The size of the circuit.
        faithfulness: Or else double its size until it does this share of what the whole model
            does, and overshoots by no more: 0.8 accepts 0.8 to 1.2. That is the default, which
            also stops at a twentieth of all edges.
        keep: Or else measure this circuit: a file, or heads, MLPs and edges such as
            ["L9H9", "L8H6 -> L9H9:Q"]. With a file, `edges` takes that many by its scores.
        signed: Take those with the highest scores, as MIB does, and not the largest in size.
        output: Write the circuit here, in the JSON of MIB and EAP-IG.
        refine: Then learn which edges to keep, for the target and the KL divergence together.
        steps: The budget for that, in steps of four prompts. The default is 200.
        holdout: The share of the prompts that is kept out of the search, to test the circuit.
            The default is a third, if there are 24 or more.
        holdout_by: A column. Whole groups of rows are held out, by their values in it, or those that
            "COLUMN=VALUE" names. If the column has "train", all other rows are held out.
        judge: Or else other prompts, in any form that `prompts` takes, which are all held out.
        client: As in `patch`. Refining runs here.
    """
    if faithfulness is not None and (edges is not None or keep is not None):
        raise PathsumError("Give only one of edges, faithfulness and keep.")
    arguments.check_top(edges, "edges")
    is_share = isinstance(faithfulness, Real) and 0 < float(faithfulness) <= 1
    if faithfulness is not None and not is_share:
        raise PathsumError(f"faithfulness is {faithfulness}, but it must be above 0 and at most 1.")
    if refine and keep is not None:
        raise PathsumError("A circuit that is given is only measured. Leave out `refine=True`.")
    if signed and (keep is None or edges is None):
        raise PathsumError(
            "`signed=True` ranks a file's scores. Give it with `keep=` and `edges=`."
        )
    if steps is not None and not refine:
        raise PathsumError("`steps=` is the budget for refining. Give `refine=True` too.")
    arguments.check_top(steps, "steps")
    split = OwnSplit(holdout, holdout_by, judge).checked(keep)
    ablation = "contrast" if ablation is None else ablation
    check_choice("ablation for a circuit", ablation, ABLATIONS)
    file, graph = _output(output, prompts, judge, keep), Graph(model.weights)
    rows = ExperimentRows(model, graph, prompts, Question(**options), holdout_by=holdout_by)
    given = None
    if keep is not None:
        given = _kept_site(model, graph, keep, rows.read.notes, ablation, edges, signed=signed).keep
    with workers.spreading(model, client) as spread:
        cases, held = split.cases(rows, lambda some: _circuit_cases(some, ablation))
        wanted = Wanted(given, edges, faithfulness, (steps or STEPS) if refine else 0, held)
        experiment = rows.experiment(cases, Ablation(ablation), _outputs(graph), spread)
        check_cost(experiment, wanted.refine_steps)
        found = find_circuit(experiment, wanted)
        if file:
            write_circuit(file, model.weights, graph, found.judged.keep, found.scores.total)
        return FoundCircuit(experiment, rows.read, found)


@takes_options
def neurons(
    model: Loaded,
    prompts: Many,
    *,
    top: int | None = None,
    ablation: str = "contrast",
    keep: Keep | None = None,
    output: str | os.PathLike[str] | None = None,
    holdout: float | None = None,
    holdout_by: str | None = None,
    judge: Many | None = None,
    client: Any = None,
    **options: Unpack[RowOptions],
) -> FoundNeurons:
    """Find the few neurons that make the difference between prompts and their contrasts.

    They are then tested on the real model: with only them kept, and with only them replaced.

    Every prompt needs a contrast. The other arguments are as in `circuit`.

    Args:
        top: How many neurons to choose. The default is 100. Smaller numbers are measured too.
        ablation: What the other neurons hold: their "contrast" values, their "mean" or "zero".
        keep: Measure these neurons, in place of finding some: a file, or names such as "M10N2326".
        output: Write the neurons to this JSON file, best first, for `keep`.
    """
    count = sum(model.weights.neuron_counts().values())
    given = [] if keep is None else _kept_neurons(model, keep)
    top = (len(given) or min(_NEURONS, count)) if top is None else top
    check_count("top", top, len(given) or count)
    split = OwnSplit(holdout, holdout_by, judge).checked(keep)
    file = _output(output, prompts, judge, keep)
    check_choice("ablation for a circuit", ablation, ABLATIONS)
    if callable(options.get("metric")):
        raise PathsumError(NO_FUNCTIONS)
    graph = Graph(model.weights)
    rows = ExperimentRows(model, graph, prompts, Question(**options), holdout_by=holdout_by)
    cases, held = split.cases(rows, lambda some: some.with_contrasts(some.cases((), paired=True)))
    check_room_for_neurons(model, cases)
    parts = {Place(neurons_of(layer)) for layer in model.weights.neuron_counts()}
    with workers.spreading(model, client) as spread:
        experiment = rows.experiment(cases, Ablation(ablation), parts, spread)
        result = FoundNeurons(experiment, rows.read, find_neurons(experiment, top, held, given))
    if file:
        write_neurons(file, model, [row.name for row in result])
    return result


def _circuit_cases(rows: ExperimentRows, ablation: str) -> list[Case]:
    model, graph = rows.model, rows.graph
    cases = rows.cases((), paired=ablation == "contrast")
    check_room(model, cases, edges=True, gradients=ablation != "contrast")
    if rows.question.metric == "kl" and ablation != "contrast":
        raise PathsumError(
            "KL has no slope at the whole model, so it scores edges only against a contrast. Leave out "
            "`ablation=`: KL is reported beside any other metric."
        )
    if ablation == "contrast" and not any(case.contrast for case in cases):
        making = track(cases, "Making contrasts")
        cases = [made for case in making for made in own_contrasts(model, graph, case)]
        rows.read.notes.append(
            "No contrast was given, so each was made by putting a random token in place of one that "
            "matters. A contrast of your own, changing only what you study, is sharper."
        )
    return cases


def _reversed(model: Loaded, case: Case) -> Case:
    """The target stays the prompt's own prediction, and its positions are named as before."""
    target = case.target
    if not target and case.direction is None:
        target = freeze(model, [case]).readout.tokens[0]
    ids = case.contrast or case.ids
    tokens = tuple(token_labels(model, ids))
    other = replace(case, ids=ids, tokens=tokens, contrast=case.filled, target=target)
    return replace(other, original=case.original or case)


def _kept_site(
    model: Loaded,
    graph: Graph,
    keep: Keep,
    notes: list[str],
    ablation: str,
    size: int | None = None,
    *,
    signed: bool = False,
) -> Site:
    """Everything outside a circuit, which is in a file or is written out. Any note is added."""
    if file := _file_of(keep):
        contrasted = ablation == "contrast"
        mask = read_circuit(
            file, model.weights, graph, notes, size=size, signed=signed, against_contrast=contrasted
        )
        return Site(f"all but {file.name}", keep=mask)
    if size is not None:
        raise PathsumError("Give only one of edges and keep, unless keep is a file with scores.")
    texts = _written_out(keep)
    if not texts:
        raise PathsumError("The circuit to keep is an empty list. Give some heads or edges.")
    mask, more = written_circuit(texts, graph, model.weights)
    notes += more
    return Site("all but the circuit given", keep=mask)


def _kept_neurons(model: Loaded, keep: Keep) -> list[int]:
    file = _file_of(keep)
    return numbers_of(read_neurons(file, model) if file else _written_out(keep), model)


def _output(output: str | os.PathLike[str] | None, *inputs: object) -> Path | None:
    file = None if output is None else check_output(output, ".json")
    if file and any(isinstance(one, str | os.PathLike) and _same_file(file, one) for one in inputs):
        raise PathsumError(
            f"{file} holds the prompts or the circuit, which would be lost. Give another output."
        )
    return file


def _file_of(keep: Keep) -> Path | None:
    if not isinstance(keep, str):
        return Path(keep) if isinstance(keep, os.PathLike) else None
    is_file = os.path.exists(keep) or keep.lower().endswith(".json") or os.sep in keep
    return Path(keep) if is_file else None


def _written_out(keep: Any) -> list[str]:
    return [keep] if isinstance(keep, str) or not isinstance(keep, Iterable) else list(keep)


def _swept(sites: Sequence[Site], graph: Graph, cases: Sequence[Case]) -> list[Site]:
    """Every position of every prompt is in one experiment."""
    names = swept_positions(cases)
    own = [j for j in cases[0].in_line if cases[0].filled[j] != GHOST]
    positions: list[Where] = [(j, j) for j in own]
    if names:
        positions = list(names)
    return [one for site in sites for one in one_by_one(site, graph, positions)]


def _check_generating(model: Loaded, cases: Sequence[Case], count: int) -> None:
    check_count("generate", count, MOST_TOKENS, least=0)
    if count == 0:
        return
    for case in cases:
        if case.unanswered().position != case.length - 1:
            raise PathsumError("Tokens are generated after the last position, so leave out `at=`.")
        if max(case.length, len(case.contrast_ids)) + count > model.context:
            raise PathsumError(
                f"A prompt of {case.length:,} tokens and {count} more is past the model's "
                f"{model.context:,}. Generate fewer."
            )


def _outputs(graph: Graph) -> set[Place]:
    return {Place(unit.sublayer) for unit in graph.senders}


def _same_file(one: str | os.PathLike[str], other: str | os.PathLike[str]) -> bool:
    return os.path.exists(one) and os.path.exists(other) and os.path.samefile(one, other)
