"""Answers of several tokens, against transformers and enumeration, which take each answer alone."""

import math
import re
from collections import defaultdict

import pytest
import torch

import pathsum
from pathsum import PathsumError

import tiny
from enumeration import assert_largest, assert_same, merged, values_of
from secant_enumeration import list_contrast

PROMPT, CONTRAST = [3, 17, 5], [3, 8, 5]
ROWS = [
    {"prompt": PROMPT, "contrast": CONTRAST, "target": "4 9 2", "versus": "6 1"},
    {"prompt": [3, 1, 5, 7], "contrast": [3, 2, 5, 7], "target": "4 9", "versus": "4 8 1"},
    {"prompt": [2, 6, 5], "contrast": [2, 9, 5], "target": "4", "versus": "4 8"},
    {"prompt": [2, 7, 5], "contrast": [2, 9, 5], "target": "11 12"},
    {"prompt": [2, 8, 5], "contrast": [2, 9, 5], "target": "11", "versus": "12"},
    {"prompt": [2, 4, 5], "contrast": [2, 9, 5], "target": "11"},
]


@pytest.fixture(scope="module")
def reference():
    return tiny.reference_model("gpt2").double()


def log_probability(reference, prompt, answer):
    tokens = list(map(int, answer.split()))
    logits = reference(torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :]
    return sum(float(logits[n].log_softmax(-1)[token]) for n, token in enumerate(tokens))


def values(reference, side="prompt", zeroed=False):
    """Each row's target less its versus. MLP 0 may be zeroed at the prompt's end.

    That takes in the token which both answers begin with, in the rows that have one.
    """

    def value(row, answer):
        prompt = row[side]
        end = len(prompt) + (row["target"][0] == row.get("versus", " ")[0] == "4")

        def zero(module, x, y):
            return (
                y.index_fill(1, torch.arange(y.shape[1])[len(prompt) - 1 : end], 0) if zeroed else y
            )

        with reference.transformer.h[0].mlp.register_forward_hook(zero):
            return log_probability(reference, prompt, answer)

    return [value(row, row["target"]) - value(row, row.get("versus", "")) for row in ROWS]


def mean(numbers):
    return sum(numbers) / len(numbers)


@pytest.mark.parametrize("name", tiny.FAMILIES)
def test_answers_that_share_a_pass_each_get_what_transformers_gives_them_alone(tiny_model, name):
    reference, model = tiny.reference_model(name), tiny_model(name)
    targets, rivals = ["4 9 2", "6 1 1", "4 8 7"], ["6 2", "10"]

    def expected(prompt):
        sides = (
            [log_probability(reference, prompt, a) for a in side] for side in (targets, rivals)
        )
        own, other = (math.log(sum(map(math.exp, side))) for side in sides)
        return own - other

    frozen = model.expand(PROMPT, targets, rivals)
    assert (frozen.total, frozen.error) == pytest.approx((expected(PROMPT), 0), abs=1e-4)
    paths = model.expand(PROMPT, targets, rivals, contrast=CONTRAST)
    assert paths.ends == pytest.approx([expected(PROMPT), expected(CONTRAST)], abs=1e-4)
    assert float(paths.sum("...")) == pytest.approx(paths.total, abs=1e-9)


@pytest.mark.parametrize("name", tiny.VARIED)
def test_the_paths_of_two_answers_are_those_of_each_token_added_up(tiny_model, name):
    model, expected = tiny_model(name), defaultdict(float)
    # The versus's own tokens stand two places later than they would alone.
    for answer, sign, shift in (([4, 9, 2], 1, 0), ([6, 1, 8], -1, 2)):
        for n, token in enumerate(answer):
            ids, other = PROMPT + answer[:n], CONTRAST + answer[:n]
            listing = list_contrast(model, ids, token, contrast=other, metric="logprob")
            for path, value in merged(listing.paths).items():
                places = {"3": str(3 + shift), "4": str(4 + shift)}
                moved = re.sub("(?<=@)[34]", lambda at, places=places: places[at[0]], path)
                expected[moved] += sign * value
    paths = model.expand(PROMPT, "4 9 2", "6 1 8", contrast=CONTRAST)
    top = paths.top(20, prove=True)
    assert_largest(top, expected, 20)
    assert top.count == len(expected)
    assert float(paths.sum(top[0].name)) == pytest.approx(top[0].value)
    assert sum(row.value for row in paths.tree(10)) == pytest.approx(paths.total)


@pytest.mark.parametrize("name", ["gpt2", "llama", "gemma2", "attn-only", "shortformer"])
def test_a_frozen_answer_is_the_sum_of_its_tokens(tiny_model, name):
    model, expected = tiny_model(name), defaultdict(float)
    for answer, sign in (("4 9 2", 1), ("6 1 8", -1)):
        for paths in model.expand_answer(PROMPT, answer):
            for row in paths.split("through"):
                expected[row.name] += sign * row.value
    assert_same(values_of(model.expand(PROMPT, "4 9 2", "6 1 8").split("through")), expected)


def test_a_frozen_log_probability_takes_the_secant_from_logits_of_zero(tiny_model):
    model = tiny_model("llama")
    paths, size = model.expand(PROMPT, 7, metric="logprob"), tiny.VOCAB
    p = paths.activation("logits@-1").softmax(-1)
    means = (p - 1 / size) / (p.log() + math.log(size))
    slopes = torch.eye(size)[7] - means / means.sum()
    weighted = model.expand(PROMPT, dict(enumerate(slopes.tolist())), raw=True)
    assert (paths.total, paths.constant) == pytest.approx((math.log(p[7]), -math.log(size)))
    assert_same(values_of(paths.split("path")), values_of(weighted.split("path")))
    assert paths.covector("logits@-1").tolist() == pytest.approx(slopes.tolist())
    chance = model.expand(PROMPT, 7, metric="prob")
    assert (chance.total, chance.constant, chance.error) == pytest.approx(
        (float(p[7]), 1 / size, 0)
    )


def test_a_token_that_is_ruled_out_leaves_a_log_probability_exact(tmp_path):
    config, tensors = tiny.toy_checkpoint()
    tensors["unembed.b_U"][2] = -torch.inf
    model = pathsum.load(tiny.save_toy(tmp_path, config, tensors), dtype="float64")
    assert model.expand(PROMPT, "4 9").error == pytest.approx(0, abs=1e-9)


def test_given_patterns_follow_each_answer_alone():
    head = {"ov": [[0.5, 1], [1, -2]], "pattern": [[1, 0, 0], [0.3, 0.7, 0], [0.2, 0.5, 0.3]]}
    model = pathsum.from_matrices([[1, 0], [0, 1], [1, 2]], [[1, 0, 2], [0, 1, -1]], [[head]])
    each = [sum(one.total for one in model.expand_answer([0], a)) for a in ("1 2", "2 1")]
    assert model.expand([0], "1 2", "2 1").total == pytest.approx(each[0] - each[1])


def test_probabilities_weights_and_earlier_positions(tiny_model, reference):
    model = tiny_model("gpt2")
    a, b, c = (log_probability(reference, PROMPT, answer) for answer in ("4 9", "6 1", "4"))
    for expected, paths in (
        (math.exp(a) - math.exp(b), model.expand(PROMPT, "4 9", "6 1", metric="prob")),
        (2 * a - 0.5 * b, model.expand(PROMPT, {"4 9": 2, "6 1": -0.5})),
        (a - b, model.expand([*PROMPT, 7, 7], "4 9", "#6#1", at=2)),
        (c, model.expand(PROMPT, ["4", "4 9"])),  # The longer is one way for the shorter to go on.
    ):
        assert (paths.total, paths.error) == pytest.approx((expected, 0), abs=1e-9)


def test_a_patch_measures_each_row_by_its_whole_log_probability(tiny_model, reference):
    result = tiny_model("gpt2").patch(ROWS, "M0@-1", ablation="zero")
    before, after = values(reference), values(reference, zeroed=True)
    assert [row["total"] for row in result.totals] == pytest.approx(before)
    assert result[0].changes == pytest.approx([a - b for a, b in zip(after, before, strict=True)])
    assert (result.prompts, result.metric, result.first["target"]) == (6, "logprob", '"4 9 2"')


def test_a_patch_can_be_reversed_name_the_answer_and_generate(tiny_model, reference):
    model = tiny_model("gpt2")
    backwards = model.patch(ROWS, "M0", reverse=True)
    assert backwards.total == pytest.approx(mean(values(reference, side="contrast")))
    changes = model.patch(ROWS, "M0@answer", ablation="zero")[0].changes
    assert [change != 0 for change in changes] == [True, True, True, True, False, False]
    alone = [{"prompt": row["prompt"], "contrast": row["contrast"]} for row in ROWS]
    with_answers, without = (
        model.patch(rows, "R1@*", ablation="zero", generate=3) for rows in (ROWS, alone)
    )
    assert with_answers[0].generated == without[0].generated != without.generated


def test_a_swap_gives_the_frozen_and_the_real_log_probability(tiny_model, reference):
    model = tiny_model("gpt2")
    swap = model.expand(PROMPT, "4 9").swap(1, 8)
    held = model.expand([*PROMPT, 4]).frozen([*CONTRAST, 4]).log_softmax(-1)
    real = log_probability(reference, CONTRAST, "4 9")
    assert (swap.frozen, swap.real) == pytest.approx((float(held[2, 4] + held[3, 9]), real))
    assert sum(swap.gap.values()) == pytest.approx(swap.real - swap.frozen)


def test_a_circuit_explains_the_difference_in_whole_answers(tiny_model, reference):
    model = tiny_model("gpt2")
    circuit = model.circuit(ROWS, edges=10**6, holdout=0)
    total, empty = mean(values(reference)), mean(values(reference, side="contrast"))
    assert (circuit.total, circuit.kept, circuit.empty) == pytest.approx((total, total, empty))
    into_logits = sum(edge.value for edge in circuit.edges if edge.receiver == "logits")
    assert into_logits == pytest.approx(total - empty)
    from_input = {edge.position for edge in circuit.edges if edge.sender == "input" and edge.value}
    assert from_input == {"changed"}
    assert model.circuit(ROWS, edges=5, holdout=0.34).held_out["prompts"] == 2
    made = model.circuit(PROMPT, target="4 9 2", versus="6 1", edges=5, refine=True, steps=2)
    assert made.total == pytest.approx(values(reference)[0])
    assert model.neurons(ROWS, top=3).total == pytest.approx(total)


def test_a_run_and_a_graph_are_of_one_quantity(tiny_model, reference, tmp_path):
    model = tiny_model("gpt2")
    options = {"by": "token", "sums": ["input@answer > ..."], "top": 2, "pairs": False}
    means = model.run(ROWS, output=tmp_path / "run.csv", **options)
    assert [row["total"] for row in means.totals] == pytest.approx(values(reference))
    assert (means.prompts, means.metric, means.first["versus"]) == (6, "logprob", '"6 1"')
    split = {row.name: row.value for row in means if row.question == "split"}
    assert sum(split.values()) + means.rest + means.constant == pytest.approx(means.total)
    assert split["input@answer.only"] == pytest.approx(means["input@answer > ..."].value) != 0
    assert pathsum.open_run(tmp_path / "run.csv").metric == "logprob"
    ends = [mean(values(reference, side)) for side in ("prompt", "contrast")]
    pairs, graph = model.run(ROWS), model.graph(ROWS, top=200)
    assert (*pairs.ends, pairs.contrast) == (*map(pytest.approx, ends), "3 8 5")
    assert (graph.total, graph.inside) == pytest.approx((ends[0] - ends[1],) * 2)


def test_first_is_the_first_token_at_which_the_answers_part(tiny_model, reference):
    means = tiny_model("gpt2").run(ROWS[:3], multi_token="first", pairs=False)
    at_once = reference(torch.tensor([PROMPT])).logits[0, -1]
    later = reference(torch.tensor([[3, 1, 5, 7, 4]])).logits[0, -1]
    expected = [float(at_once[4] - at_once[6]), float(later[9] - later[8])]
    assert ([row["total"] for row in means.totals], means.metric) == (
        pytest.approx(expected),
        "logit",
    )
    assert "no token at which they part" in means.skipped[0]["cause"]


def test_an_answer_that_is_not_measured_costs_no_row_and_still_names_its_place(tiny_model):
    model, row = tiny_model("gpt2"), {"prompt": [3, 4, 9, 5], "target": "4 9", "versus": "6 1"}
    named, numbered = (
        model.run([row], blank=where, metric="kl", sums=["..."]) for where in ("@target", "1..2")
    )
    assert named.total == numbered.total > 0
    assert (
        model.run([row], query="L1H0", source=1).total
        == model.expand(row["prompt"]).query("L1H0", source=1).total
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": "logit"}, "log-probability but no logit. Leave out `metric=`"),
        ({"raw": True}, "Leave out `raw=True`"),
        ({"target": "4 " * 40}, "past this model's 32"),
        ({"versus": "4 5"}, "are both"),
        ({"target": None, "versus": "4 5"}, "needs a target"),
        ({"multi_token": "all"}, "Choose from first, whole"),
    ],
)
def test_what_has_no_meaning_is_refused(tiny_model, options, message):
    with pytest.raises(PathsumError, match=message):
        tiny_model("gpt2").patch(tiny.IDS, "M0", **{"target": "4 5"} | options)
