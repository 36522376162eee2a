"""A few tokens generated greedily, with an intervention on or without."""

from collections.abc import Sequence
from dataclasses import replace

from pathsum.circuits.graph import Graph
from pathsum.circuits.patching import hooks_for, rerun
from pathsum.circuits.replacements import Ablation
from pathsum.circuits.sites import Site
from pathsum.linearised.cases import Case
from pathsum.linearised.run import freeze
from pathsum.model.loading import Loaded

MOST_TOKENS = 100


def generate(
    model: Loaded,
    cases: Sequence[Case],
    graph: Graph,
    ablation: Ablation,
    site: Site | None,
    count: int,
) -> list[tuple[int, ...]]:
    """Each prompt's next tokens. A contrast is continued by the same ones."""
    cases, length = [case.unanswered() for case in cases], cases[0].length
    for _ in range(count):
        run = freeze(model, cases)
        normed = run.trace.end.output
        if site:
            hooks = hooks_for(run, graph, [site], ablation.on(run))
            normed = rerun(run, hooks, first_layer=site.first_layer)
        logits = model.weights.logits(normed[..., -1, :]).reshape(len(run.cases), -1)
        tokens = logits[:, : model.vocabulary.size].argmax(-1).tolist()
        cases = list(map(_continued, run.cases, tokens))
    return [case.ids[length:] for case in cases]


def _continued(case: Case, token: int) -> Case:
    contrast = None if case.contrast is None else (*case.contrast, token)
    return replace(case, ids=(*case.ids, token), contrast=contrast)
