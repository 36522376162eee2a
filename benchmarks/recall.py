"""the share of the proven top 100 that the fast search finds, over twenty prompts or pairs"""

from collections.abc import Iterable

import pathsum

from harness import report
from prompts import PAIRS, VARIED

NAMES = ("gpt2", "pythia-70m", "smollm2-135m")


def recall(label: str, expansions: Iterable[pathsum.Expansion]) -> None:
    found = []
    for paths in expansions:
        fast, proven = ({r.name for r in paths.top(100, prove=prove)} for prove in (False, True))
        found.append(len(fast & proven) / len(proven))
    report(label, f"{sum(found) / len(found):.2%}", f"(worst {min(found):.0%})")


def contrasts() -> None:
    for name in NAMES:
        model = pathsum.load(name)
        pairs = (model.expand(text, contrast=text.replace(old, new)) for text, old, new in PAIRS)
        recall(f"{name}, contrasts", pairs)


def main() -> None:
    cases = [(name, "carry") for name in NAMES]
    for name, view in (*cases, ("pythia-70m", "source"), ("pythia-70m", "step")):
        model = pathsum.load(name)
        recall(f"{name}, view {view}", (model.expand(prompt, mlp=view) for prompt in VARIED))
    contrasts()
