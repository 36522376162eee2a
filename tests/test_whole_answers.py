"""Answers of several tokens, against transformers reading each answer in one pass."""

import pytest
import torch

from pathsum import PathsumError

import tiny

ROWS = [
    {"prompt": [3, 17, 5], "contrast": [3, 8, 5], "target": "4 9 2", "versus": "6 1"},
    {"prompt": [3, 1, 5, 7], "contrast": [3, 2, 5, 7], "target": "4 9", "versus": "4 8 1"},
    {"prompt": [2, 6, 5], "contrast": [2, 9, 5], "target": "4", "versus": "4 8"},
    {"prompt": [2, 7, 5], "contrast": [2, 9, 5], "target": "11 12"},
    {"prompt": [2, 8, 5], "contrast": [2, 9, 5], "target": "11", "versus": "12"},
]
WHOLE = {"multi_token": "whole"}


@pytest.fixture(scope="module")
def reference():
    return tiny.reference_model("gpt2").double()


def values(reference, metric="logit", side="prompt", zeroed=False):
    """Each row's target less its versus. MLP 0 may be zeroed at the prompt's last position."""

    def value(prompt, answer):
        def zero(module, x, y):
            return y.index_fill(1, torch.tensor([len(prompt) - 1]), 0) if zeroed else y

        tokens = list(map(int, answer.split()))
        with reference.transformer.h[0].mlp.register_forward_hook(zero), torch.no_grad():
            logits = reference(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 :]
        each = (
            logits - logits.mean(-1, keepdim=True) if metric == "logit" else logits.log_softmax(-1)
        )
        return sum(float(each[n, token]) for n, token in enumerate(tokens))

    return [
        value(row[side], row["target"]) - value(row[side], row.get("versus", "")) for row in ROWS
    ]


def mean(numbers):
    return sum(numbers) / len(numbers)


@pytest.mark.parametrize("metric", ["logit", "logprob"])
def test_a_patch_measures_the_sum_over_each_answer(tiny_model, reference, metric):
    result = tiny_model("gpt2").patch(ROWS, "M0@-1", ablation="zero", metric=metric, **WHOLE)
    before, after = values(reference, metric), values(reference, metric, zeroed=True)
    assert [row["total"] for row in result.totals] == pytest.approx(before)
    assert result[0].changes == pytest.approx([a - b for a, b in zip(after, before, strict=True)])
    assert (result.prompts, result.first["target"]) == (5, '"4 9 2"')


def test_a_patch_can_be_reversed_and_can_name_the_answer(tiny_model, reference):
    model = tiny_model("gpt2")
    assert model.patch(ROWS, "M0", reverse=True, **WHOLE).total == pytest.approx(
        mean(values(reference, side="contrast"))
    )
    changes = model.patch(ROWS, "M0@answer", ablation="zero", **WHOLE)[0].changes
    assert [change != 0 for change in changes] == [True, True, True, True, False]


def test_a_circuit_explains_the_difference_in_whole_answers(tiny_model, reference):
    model = tiny_model("gpt2")
    circuit = model.circuit(ROWS, edges=10**6, holdout=0, **WHOLE)
    total, empty = mean(values(reference)), mean(values(reference, side="contrast"))
    assert (circuit.total, circuit.kept, circuit.empty) == pytest.approx((total, total, empty))
    into_logits = sum(edge.value for edge in circuit.edges if edge.receiver == "logits")
    assert (into_logits, circuit.path_sum) == pytest.approx((total - empty, total))
    assert model.circuit(ROWS, edges=5, holdout=0.4, **WHOLE).held_out["prompts"] == 2
    assert model.circuit(ROWS[:1], edges=5, **WHOLE).total == pytest.approx(values(reference)[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": "prob"}, "sum of its tokens"),
        ({"generate": 2}, "no answer given"),
        ({"at": 1}, "end of the prompt"),
        ({"target": ["4 5", "6"]}, "set of answers"),
        ({"target": "4 " * 40}, "past this model's 32"),
        ({"versus": "4 5"}, "are both"),
        ({"multi_token": "all"}, "Choose from first, whole"),
    ],
)
def test_what_is_no_sum_over_one_answer_is_refused(tiny_model, options, message):
    with pytest.raises(PathsumError, match=message):
        tiny_model("gpt2").patch(tiny.IDS, "M0", **WHOLE | {"target": "4 5"} | options)


def test_a_circuit_of_whole_answers_gives_the_prompts_own_positions(tiny_model):
    """The input differs only where the contrast does, however much of the answer follows."""
    model = tiny_model("gpt2")
    short = {"prompt": [3, 17, 5], "contrast": [3, 8, 5], "target": "4 9 2 6 1"}
    longer = {"prompt": [3, 2, 1, 5], "contrast": [3, 2, 7, 5], "target": "7 8 6"}
    for rows, position in (([short], 1), ([short, longer], -2)):
        edges = model.circuit(rows, edges=40, **WHOLE).edges
        assert {edge.position for edge in edges if edge.sender == "input" and edge.value} == {
            position
        }
    assert {row.position for row in model.neurons([short], **WHOLE)} <= {1, 2}


def test_a_run_adds_up_the_paths_of_each_token(tiny_model, reference, tmp_path):
    model, options = tiny_model("gpt2"), {"by": "token", "sums": ["input@answer > ..."], **WHOLE}
    means = model.run(ROWS, output=tmp_path / "run.csv", **options)
    assert [row["total"] for row in means.totals] == pytest.approx(values(reference))
    assert (means.prompts, means.first["versus"]) == (5, '"6 1"')
    split = {row.name: row.value for row in means if row.question == "split"}
    assert sum(split.values()) + means.rest + means.constant == pytest.approx(means.total)
    (named,) = (value for name, value in split.items() if "answer" in name)
    assert named == pytest.approx(means["input@answer > ..."].value) != 0
    again = model.run(ROWS, output=tmp_path / "run.csv", **options)
    assert again.total == pytest.approx(means.total)
    pairs = model.run(ROWS, pairs=True, metric="logprob", **WHOLE)
    ends = [mean(values(reference, "logprob", side)) for side in ("prompt", "contrast")]
    assert (*pairs.ends, pairs.total) == pytest.approx((*ends, ends[0] - ends[1]))
    with pytest.raises(PathsumError, match="largest paths of its own"):
        model.run(ROWS, top=3, **WHOLE)
