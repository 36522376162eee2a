"""circuits on GPT-2: published heads, and the speed of finding and patching"""

import pathsum

import indirect_object
from harness import MARY, forward_pass, peer_process, prompt_ids, ratio, reference, report, seconds

NAME = "openai-community/gpt2"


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
