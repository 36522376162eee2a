"""circuits on GPT-2: published heads, faithfulness by size, and the speed of finding and patching"""

from itertools import islice

import torch

import pathsum
from pathsum.api.cases import case_of
from pathsum.circuits import discovery, patching, replacements
from pathsum.circuits.graph import Graph
from pathsum.datasets.questions import Question
from pathsum.linearised.cases import batches
from pathsum.linearised.run import freeze

import indirect_object
from harness import MARY, forward_pass, peer_process, prompt_ids, ratio, reference, report, seconds

NAME = "openai-community/gpt2"
SIZES = (50, 100, 200, 400, 800, 1600)


def main() -> None:
    model, rows = pathsum.load(NAME), indirect_object.prompts(48)
    form = "{} of 26 heads, {} of 7 classes, {} of 8 links"
    report(
        "48 prompts with contrasts",
        form.format(*indirect_object.published(model.circuit(rows, bos=False))),
    )
    lone = [{"prompt": MARY, "target": " Mary", "versus": " John"}, *rows[:5]]
    counts = [
        indirect_object.published(model.circuit([row | {"contrast": None}]))[0] for row in lone
    ]
    report("one prompt, no contrast: the README's, and five more", f"{counts} of 26 heads")
    faithfulness(model, rows[:18])

    unit = forward_pass(reference(NAME), prompt_ids(NAME, 15))
    contrast = "When Anna and Paul went to the store, Mark gave a drink to"
    for what, given in (("no contrast", None), ("with a contrast", contrast)):
        times, _ = ratio(
            lambda c=given: model.circuit(MARY, target=" Mary", versus=" John", contrast=c), unit, 3
        )
        report(f"a circuit for one prompt, {what}", f"{times:.1f} F")
    theirs = float(peer_process(3, "hooked.py", "sweep", MARY, contrast)[2].split()[-1])
    ours = seconds(lambda: model.patch(MARY, contrast=contrast))
    report(
        "patching every head",
        f"{theirs / ours:.1f} times faster",
        f"({ours:.1f} s, {theirs:.1f} s)",
    )


def faithfulness(model: pathsum.Model, rows: list[dict[str, str]]) -> None:
    """Edge attribution patching is the same scoring, with the gradient taken at the prompt alone."""
    loaded, graph = model._loaded, Graph(model._loaded.weights)
    cases = [case_of(loaded, Question(**row)) for row in rows]
    runs = [
        (freeze(loaded, some), replacements.contrasts(loaded, some)) for some in batches(cases, 256)
    ]

    def kept(mask: torch.Tensor) -> float:
        return sum(float(patching.kept(batch, graph, mask, other).sum()) for batch, other in runs)

    def scores(steps: tuple[float, ...]) -> torch.Tensor:
        return sum(
            discovery.edge_scores(batch, graph, other, steps).sum(0) for batch, other in runs
        )

    whole, empty = kept(graph.edges), kept(~graph.edges)
    chance = torch.rand(graph.edges.shape, generator=torch.Generator().manual_seed(0))
    methods = {
        "pathsum": scores(discovery.STEPS),
        "edge attribution patching": scores((0,)),
        "random": chance,
    }
    report("faithfulness with this many edges", *(f"{size:5}" for size in SIZES))
    for method, scored in methods.items():
        edges = list(islice(discovery.grow(graph, scored), SIZES[-1]))
        shares = [
            (kept(discovery.mask_of(graph, edges[:n])) - empty) / (whole - empty) for n in SIZES
        ]
        report(f"  {method}", *(f"{share:5.2f}" for share in shares))
