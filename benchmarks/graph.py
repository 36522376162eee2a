"""a graph of 40 nodes on GPT-2: time in F, from the prompt to the result's JSON, and to lay it out"""

from functools import partial

import pathsum
from pathsum.draw.graph_layout import graph_layout
from pathsum.questions.graph import diagram_of

from contrast import changed
from harness import MARY, forward_pass, prompt_ids, ratio, reference, report, seconds

NAME, NODES = "openai-community/gpt2", 40
ROUNDS = {15: 9, 128: 5}


def times(model: pathsum.Model, length: int) -> None:
    ids = prompt_ids(NAME, length)
    unit = forward_pass(reference(NAME), ids)
    questions = {
        "frozen": {},
        "the middle token changed": {"contrast": changed(ids)},
        "every token blanked": {"blank": "all"},
        "every token blanked, view step": {"blank": "all", "mlp": "step"},
    }
    if length == 15:
        questions["the README's contrast"] = {"contrast": MARY.replace("John gave", "Mary gave")}
    for name, question in questions.items():

        def graph(question: dict = question) -> pathsum.Result:
            return model.expand(ids, **question).graph(NODES)

        passes, one = ratio(lambda: graph().to_dict(), unit, ROUNDS[length])
        laying = seconds(partial(graph_layout, diagram_of(graph())))
        figures = f"{passes:6.2f} F", f"(F = {one:.3f} s)", f"layout {laying:.2f} s"
        report(f"gpt2, {length} tokens: {name}", *figures)


def main() -> None:
    model = pathsum.load(NAME, device="cpu")
    for length in ROUNDS:
        times(model, length)
