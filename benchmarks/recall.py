"""the share of the proven top 100 that the fast search finds, over twenty prompts"""

import pathsum

from harness import report
from prompts import VARIED


def main() -> None:
    cases = [(name, "carry") for name in ("gpt2", "pythia-70m", "smollm2-135m")]
    for name, view in (*cases, ("pythia-70m", "source"), ("pythia-70m", "step")):
        model, found = pathsum.load(name), []
        for prompt in VARIED:
            paths = model.expand(prompt, mlp=view)
            fast, proven = (
                {r.name for r in paths.top(100, prove=prove)} for prove in (False, True)
            )
            found.append(len(fast & proven) / len(proven))
        mean = sum(found) / len(found)
        report(f"{name}, view {view}", f"{mean:.2%}", f"(worst prompt {min(found):.0%})")
